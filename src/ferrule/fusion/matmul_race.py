"""Runs a matmul with its neighbours in the faster way: in `ferrule.matmul`'s kernel, or as cuBLAS and other kernels."""

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ferrule.backends.dispatcher import Explanation, dispatch
from ferrule.fusion import scalars
from ferrule.fusion.region_specs import KernelSpec, MatmulSpec, RegionSpec
from ferrule.gemm.composition import MOST_FUSED_ROWS
from ferrule.gemm.definition import MATMUL
from ferrule.gemm.inference import FIXED_INPUTS, INPUTS, PROLOGUE_OPERANDS, GemmOptions
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan
from ferrule.op.recording import is_exporting
from ferrule.settings import current
from ferrule.triton_api import JITFunction

# An epilogue saves two passes over the result, which take as long as about 500 steps of K. Past this many steps, that
# is within the difference between two GEMM kernels, and not worth the seconds that a race takes.
LONGEST_RACED = 4096
_thread = threading.local()
# Either makes a call at once, or adds it to a launch plan.
Call = Callable[..., Any]


@contextlib.contextmanager
def watching() -> Iterator[dict[str, Explanation]]:
    """Collects the choices that this thread's calls make, by their specs' digests."""

    def choose(step: FusedMatmul, digest: str, *arguments: Any) -> Any:
        result = fused_matmul(step, digest, *arguments)
        choices[digest] = fused_matmul.explain(step, digest, *arguments)
        return result

    choices, _thread.choose = dict[str, Explanation](), choose
    try:
        yield choices
    finally:
        vars(_thread).pop("choose", None)


def _at_once(function: Callable[..., Any], /, *args: Any) -> Any:
    return function(*args)


def _functor(kernel: KernelSpec, first: int, with_axes: Sequence[int]) -> JITFunction:
    """It takes the region's inputs, and the one at `first` before the others. One with axes must promote as a block."""
    names = dict(zip(kernel.reads, kernel.parameters, strict=True))
    blocks = [f"{names[at]} = tl.broadcast({names[at]}, {names[first]})[0]" for at in with_axes if at != first]
    parameters = [names[at] for at in sorted(names, key=lambda at: (at != first, at))]
    return scalars.define(kernel.name, parameters, [*blocks, *kernel.statements])


def _leading_sizes(call: Call, a: Any) -> Any:
    return call(operator.getitem, call(getattr, a, "shape"), slice(-1))


class FusedMatmul:
    """Takes b, the bias if any, a or the prologue's inputs, and then the epilogue's other inputs.

    Call it only on symbolic tensors. For real ones there is `add_to`.
    """

    def __init__(self, spec: MatmulSpec, function_for: Callable[[RegionSpec], Any]) -> None:
        self.spec = spec
        self._before: Any = spec.prologue and function_for(spec.prologue)
        self._after: Any = spec.epilogue and function_for(spec.epilogue)
        self._leading, self._trailing = (each.inputs - 1 if each else 0 for each in (spec.prologue, spec.epilogue))

    @functools.cached_property
    def _functors(self) -> tuple[JITFunction | None, JITFunction | None]:
        spec = self.spec
        return (
            spec.prologue and _functor(spec.prologue.in_turn[0], spec.leader, ()),
            spec.epilogue and _functor(spec.epilogue.in_turn[0], spec.product, spec.with_axes),
        )

    def _arguments(self, b: Any, *inputs: Any) -> tuple[Any, ...]:
        """a, b, the bias, and the operands of the prologue and of the epilogue."""
        bias, inputs = (inputs[0], inputs[1:]) if self.spec.has_bias else (None, inputs)
        at, count = self.spec.leader, self._leading + 1
        return inputs[at], b, bias, inputs[:at] + inputs[at + 1 : count], inputs[count:]

    def _with_prologue(self, call: Call, a: Any, leading: Sequence[Any]) -> Any:
        at = self.spec.leader
        return call(operator.getitem, call(self._before, *leading[:at], a, *leading[at:]), 0) if self._before else a

    def _separately(self, call: Call, a: Any, b: Any, bias: Any, leading: Any, trailing: Any) -> Any:
        a = self._with_prologue(call, a, leading)
        if call is _at_once:  # the neighbours' kernels are being compiled ahead
            product = a.new_empty((*a.shape[:-1], b.shape[1]) if self._after else (math.prod(a.shape[:-1]), b.shape[1]))
        else:
            rows = call(torch.flatten, a, 0, -2)
            product = call(torch.addmm, bias, rows, b) if self.spec.has_bias else call(torch.mm, rows, b)
            product = call(torch.unflatten, product, 0, _leading_sizes(call, a)) if self._after else product
        at = self.spec.product
        if not self._after:
            return product
        return call(operator.getitem, call(self._after, *trailing[:at], product, *trailing[at:]), 0)

    def _together(self, has_few_rows: bool, call: Call, a: Any, b: Any, bias: Any, leading: Any, trailing: Any) -> Any:
        prologue, epilogue = self._functors
        if not has_few_rows:
            a, prologue, leading = self._with_prologue(call, a, leading), None, ()
        named = {"a": a, "b": b, "bias": bias} | dict(zip(PROLOGUE_OPERANDS, leading, strict=False))
        named |= dict(zip(INPUTS[len(FIXED_INPUTS) :], trailing, strict=False))
        options = tuple(GemmOptions("auto", None, self.spec.dtype, None, len(trailing)))
        result = call(native.run_operands, MATMUL, epilogue, prologue, options, *map(named.get, INPUTS), None)
        return result if epilogue else call(operator.methodcaller("flatten", 0, -2), result)

    def _plan_of(self, way: Callable[..., Any]) -> Callable[..., Any]:
        plan = LaunchPlan(5)
        lists = zip(plan.operands[3:], (self._leading, self._trailing), strict=True)
        items = [[plan.call(operator.getitem, each, at) for at in range(count)] for each, count in lists]
        plan.result = way(plan.call, *plan.operands[:3], *items)
        return plan.assemble()

    @functools.cached_property
    def separately(self) -> Callable[..., Any]:
        return self._plan_of(self._separately)

    @functools.cached_property
    def together(self) -> Callable[..., Any]:
        plan, ways = LaunchPlan(5), tuple(self._plan_of(functools.partial(self._together, x)) for x in (False, True))
        rows = plan.call(math.prod, _leading_sizes(plan.call, plan.operands[0]))
        way: Any = plan.call(operator.getitem, ways, plan.call(operator.le, rows, MOST_FUSED_ROWS))
        plan.result = plan.call(way, *plan.operands)
        return plan.assemble()

    def add_to(self, plan: LaunchPlan, *inputs: Any) -> Any:
        """The dispatcher's fast path and both of its back ends are native, so a known winner runs with no Python."""
        choose: Any = plan.call(getattr, _thread, "choose", fused_matmul)
        return (plan.call(choose, self, self.spec.digest, bool(self._after), *self._arguments(*inputs)),)

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor]:
        way = functools.partial(self._together, False) if is_exporting() else self._separately  # C++ has no cuBLAS
        return (way(_at_once, *self._arguments(*inputs)),)


def _may_gain(has_epilogue: bool, a: torch.Tensor) -> str | None:
    if current().batch_invariant:
        return "under batch_invariant, no size may choose the kernel"
    if math.prod(a.shape[:-1]) <= MOST_FUSED_ROWS:
        return None
    if not has_epilogue:
        return f"with over {MOST_FUSED_ROWS} rows, each tile of columns would repeat the prologue"
    return f"K is over {LONGEST_RACED}, so the epilogue would save too little" if a.shape[-1] > LONGEST_RACED else None


@dispatch(race=True, key=["digest", "a", "b"], writes=[])
def fused_matmul(
    step: Any, digest: str, has_epilogue: bool, a: Any, b: Any, bias: Any, leading: Any, trailing: Any
) -> Any:
    """`a` is the prologue's whole input, if there is one. `leading` and `trailing` are the functors' operands."""


def _back_end(name: str) -> Callable[..., Any]:
    """Runs the step's plan of this name. The partial only carries the signature that the dispatcher asks for."""
    plan = LaunchPlan(8)
    way: Any = plan.call(getattr, plan.operands[0], name)
    plan.result = plan.call(way, *plan.operands[3:])
    return functools.update_wrapper(functools.partial(plan.assemble()), fused_matmul, updated=())


fused_matmul.register("cuBLAS")(_back_end("separately"))
fused_matmul.register("fused", targets=["sm_80+", "amd", "cpu"], check=_may_gain)(_back_end("together"))
