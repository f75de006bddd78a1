"""Runs a matmul with its neighbours in the faster way: in `ferrule.matmul`'s kernel, or as cuBLAS and other kernels."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ferrule.backends.dispatcher import Explanation, dispatch
from ferrule.fusion import scalars
from ferrule.fusion.region_specs import KernelSpec, MatmulSpec, RegionSpec
from ferrule.gemm.composition import MOST_FUSED_ROWS
from ferrule.gemm.function import matmul
from ferrule.op.recording import is_exporting
from ferrule.settings import current
from ferrule.symbolic.trace import active
from ferrule.triton_api import JITFunction

# An epilogue saves two passes over the result, which take as long as about 500 steps of K. Past this many steps, that
# is within the difference between two GEMM kernels, and not worth the seconds that a race takes.
LONGEST_RACED = 4096
_thread = threading.local()


@contextlib.contextmanager
def watching() -> Iterator[dict[str, Explanation]]:
    """Collects the choices that this thread's calls make, by their specs' digests."""
    vars(_thread)["choices"] = choices = dict[str, Explanation]()
    try:
        yield choices
    finally:
        vars(_thread).pop("choices", None)


def _functor(kernel: KernelSpec, first: int, with_axes: Sequence[int]) -> JITFunction:
    """It takes the region's inputs, and the one at `first` before the others. One with axes must promote as a block."""
    names = dict(zip(kernel.reads, kernel.parameters, strict=True))
    blocks = [f"{names[at]} = tl.broadcast({names[at]}, {names[first]})[0]" for at in with_axes if at != first]
    parameters = [names[at] for at in sorted(names, key=lambda at: (at != first, at))]
    return scalars.define(kernel.name, parameters, [*blocks, *kernel.statements])


class FusedMatmul:
    """Takes b, the bias if any, a or the prologue's inputs, and then the epilogue's other inputs."""

    def __init__(self, spec: MatmulSpec, function_for: Callable[[RegionSpec], Any]) -> None:
        self.spec = spec
        self._before: Any = spec.prologue and function_for(spec.prologue)
        self._after: Any = spec.epilogue and function_for(spec.epilogue)

    @functools.cached_property
    def _functors(self) -> tuple[JITFunction | None, JITFunction | None]:
        spec = self.spec
        return (
            spec.prologue and _functor(spec.prologue.in_turn[0], spec.leader, ()),
            spec.epilogue and _functor(spec.epilogue.in_turn[0], spec.product, spec.with_axes),
        )

    def _with_leader(self, a: torch.Tensor, leading: Sequence[Any]) -> torch.Tensor:
        found: torch.Tensor = self._before(*leading[: self.spec.leader], a, *leading[self.spec.leader :])[0]
        return found

    def separately(self, a: Any, b: Any, bias: Any, leading: Sequence[Any], trailing: Sequence[Any]) -> Any:
        a = self._with_leader(a, leading) if self._before else a
        if active():  # the neighbours' kernels are being compiled ahead
            product = a.new_empty((math.prod(a.shape[:-1]), b.shape[1]))
        else:
            product = torch.mm(a.flatten(0, -2), b) if bias is None else torch.addmm(bias, a.flatten(0, -2), b)
        if not self._after:
            return product
        at = self.spec.product
        return self._after(*trailing[:at], product.view(*a.shape[:-1], b.shape[1]), *trailing[at:])[0]

    def together(self, a: Any, b: Any, bias: Any, leading: Sequence[Any], trailing: Sequence[Any]) -> Any:
        prologue, epilogue = self._functors
        if prologue and (active() or not _has_few_rows(a)):
            a, prologue, leading = self._with_leader(a, leading), None, ()
        options: Any = {"epilogue": epilogue, "operands": trailing, "prologue": prologue, "prologue_operands": leading}
        result = matmul(a, b, bias=bias, out_dtype=self.spec.dtype, **options)
        return result if epilogue else result.flatten(0, -2)

    def __call__(self, b: torch.Tensor, *inputs: Any) -> tuple[torch.Tensor]:
        spec = self.spec
        bias, inputs = (inputs[0], inputs[1:]) if spec.has_bias else (None, inputs)
        count = spec.prologue.inputs if spec.prologue else 1
        arguments = (
            inputs[spec.leader],
            b,
            bias,
            inputs[: spec.leader] + inputs[spec.leader + 1 : count],
            inputs[count:],
        )
        if active():  # an export has no cuBLAS
            return ((self.together if is_exporting() else self.separately)(*arguments),)
        result = fused_matmul(self, spec.digest, bool(spec.epilogue), *arguments)
        if (choices := vars(_thread).get("choices")) is not None:
            choices[spec.digest] = fused_matmul.explain(self, spec.digest, bool(spec.epilogue), *arguments)
        return (result,)


def _has_few_rows(a: torch.Tensor) -> bool:
    return math.prod(a.shape[:-1]) <= MOST_FUSED_ROWS


def _may_gain(has_epilogue: bool, a: torch.Tensor) -> str | None:
    if current().batch_invariant:
        return "under batch_invariant, no size may choose the kernel"
    if _has_few_rows(a):
        return None
    if not has_epilogue:
        return f"with over {MOST_FUSED_ROWS} rows, each tile of columns would repeat the prologue"
    return f"K is over {LONGEST_RACED}, so the epilogue would save too little" if a.shape[-1] > LONGEST_RACED else None


@dispatch(race=True, key=["digest", "a", "b"], writes=[])
def fused_matmul(
    step: Any, digest: str, has_epilogue: bool, a: Any, b: Any, bias: Any, leading: Any, trailing: Any
) -> Any:
    """`a` is the prologue's whole input, if there is one. `leading` and `trailing` are the functors' operands."""


@fused_matmul.register("cuBLAS")
def _separately(
    step: Any, digest: str, has_epilogue: bool, a: Any, b: Any, bias: Any, leading: Any, trailing: Any
) -> Any:
    return step.separately(a, b, bias, leading, trailing)


@fused_matmul.register("fused", targets=["sm_80+", "amd", "cpu"], check=_may_gain)
def _together(
    step: Any, digest: str, has_epilogue: bool, a: Any, b: Any, bias: Any, leading: Any, trailing: Any
) -> Any:
    return step.together(a, b, bias, leading, trailing)
