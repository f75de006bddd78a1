"""`ferrule.matmul` on symbols."""

import math
from typing import TYPE_CHECKING, Any

import torch

from ferrule.bundles.tracing.expressions import Values, evaluate
from ferrule.bundles.tracing.launches import pinned
from ferrule.bundles.tracing.operands import (
    broadcast,
    like_examples_or_else,
    require_apart,
    require_fit,
    spread_strides,
)
from ferrule.bundles.tracing.paths import Inexpressible, current
from ferrule.bundles.tracing.symbols import is_symbol, node_of, require, value_of
from ferrule.bundles.tracing.tensors import SymbolicTensor, allocate
from ferrule.errors import BackendError
from ferrule.generate.layout import Ints, View
from ferrule.hardware.properties import Properties
from ferrule.kernel.decorators import autotune
from ferrule.products import choice, spaces
from ferrule.products.arguments import INPUTS, Options, Result, check
from ferrule.products.calls import allows_tf32
from ferrule.products.plans import Plan, chunk_length
from ferrule.products.problems import Problem, describe
from ferrule.products.template import multiply
from ferrule.quant.checks import chosen
from ferrule.settings import current as settings

if TYPE_CHECKING:
    from ferrule.bundles.tracing.tracer import Tracer

_OWNER = "matmul"
# Between the tiles for one token and those for a batch.
_GENERAL_ROWS = 64


class _TracedPlan(Plan):
    """Only whether K is split selects a plan, and not how that was decided."""

    def _split_like(self) -> Problem:
        return self._problem

    def _chunk_length(self) -> int:
        problem = self._split_like()
        length: int = value_of(
            current().merged(lambda: node_of(chunk_length(problem, self._multiprocessors)), node_of(problem.K))
        )
        return length


class _GeneralPlan(_TracedPlan):
    """For any sizes and strides."""

    def _split_like(self) -> Problem:
        """Python joins a batch that shares b to the rows. The same split gives the same sums."""
        problem = self._problem
        if any(is_symbol(stride) or stride for stride in problem.b.strides[:-2]):
            return problem
        return problem._replace(M=problem.M * math.prod(problem.sizes), sizes=())

    def _rows(self) -> int:
        return _GENERAL_ROWS

    def _tuner(self, family: spaces.Family) -> Any:
        return autotune([spaces.space_of(family)[0]], [])(multiply)

    def _shortcuts(self) -> dict[str, Any]:
        multiples = dict.fromkeys(("M_MULTIPLE", "N_MULTIPLE", "K_MULTIPLE"), 1)
        return {**multiples, "FEW_ROWS": False, "A_ALONG_K": False, "B_ALONG_K": False}


def _unmerged(view: View, shape: Ints, kept: bool) -> Ints:
    strides = spread_strides(view, len(shape))
    return (*strides[: len(shape) - len(view.shape)], *view.strides) if kept else strides


def _as_in(example: Values, value: Any) -> Any:
    def number(each: Any) -> Any:
        return evaluate(each.node, example) if is_symbol(each) else each

    if isinstance(value, SymbolicTensor):
        shape, strides = list(map(number, value.shape)), list(map(number, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    return number(value)


def _result(checked: Result, options: Options, inputs: dict[str, Any]) -> Result:
    """`arguments.check` has seen an example. These are its rules for the sizes."""
    a, b, grouped = inputs["a"], inputs["b"], inputs["offsets"] is not None
    b_shape = (*b.shape[:-2], options.packing[0], b.shape[-2]) if options.packing else tuple(b.shape)
    rows, columns = tuple(a.shape[-2:-1]), b_shape[-1:] if len(b_shape) > 1 else ()
    require(a.shape[-1] == b_shape[-1 - len(columns)], f"{_OWNER}: 'a' and 'b' differ in K")
    batch = broadcast(_OWNER, {"a": a.shape[:-2], "b": b_shape[:-2]})
    own_batch, M, N = () if grouped else batch, (*rows, 1)[0], (*columns, 1)[0]
    shape = (*own_batch, *rows, *columns)
    wholes = {"scale_a": (*own_batch, M, 1), "scale_b": (*batch, 1, N), "bias": (*batch, N) if grouped else shape}
    for name, value in inputs.items():
        if isinstance(value, SymbolicTensor) and (name in wholes or name.startswith("operands")):
            require_fit(_OWNER, name, value.shape, wholes.get(name, shape), exact=False)
    if grouped:
        fits = (inputs["offsets"].shape[0] == batch[0]) & inputs["offsets"].contiguity() & (batch[0] > 0)
        require(fits, f"{_OWNER}: 'offsets' must be contiguous, with the end of each of b's groups")
    return checked._replace(shape=shape, batch=batch, M=M, N=N, K=a.shape[-1])


def _takes_descriptors(problem: Problem, aligned: bool, here: Properties, backend: str) -> bool:
    refusal = (
        choice.suits_descriptors(problem, aligned, here) if here.matches(choice.HOPPER) else f"it needs {choice.HOPPER}"
    )
    if refusal and backend == "hopper":
        raise BackendError(f"{_OWNER}: the back end 'hopper' cannot run this: {refusal}.")
    return not refusal and backend != "portable"


def call_product(tracer: "Tracer", args: tuple[Any, ...], out: Any) -> Any:
    epilogue, options, inputs = (
        args[0],
        Options(*pinned("an option of matmul", args[1])),
        dict(zip(INPUTS, args[2:], strict=False)),
    )
    for name, value in {**inputs, "out": out}.items():
        if isinstance(value, torch.Tensor) and not isinstance(value, SymbolicTensor):
            raise Inexpressible(f"{name!r} of {_OWNER} is from elsewhere. Pass it to the function as an argument")
    chosen(_OWNER, "back end", options.backend, dict.fromkeys(("auto", *choice.matmul.backends)))
    path = current()
    example = (path.examples() or path.exploration.examples)[0]
    checked = check(epilogue, options, {name: _as_in(example, x) for name, x in inputs.items()}, _as_in(example, out))
    result = _result(checked, options, inputs)
    out = allocate(result.shape, result.dtype) if out is None else out
    require_fit(_OWNER, "out", out.shape, result.shape, exact=True)
    facts = options, inputs, out, result, allows_tf32(inputs["a"].dtype), settings().batch_invariant

    def as_planned() -> None:
        problem = describe(*facts)
        aligned = not (inputs["a"].data_ptr() | inputs["b"].data_ptr() | out.data_ptr()) % 16
        with_descriptors = _takes_descriptors(problem, aligned, tracer.here, options.backend)
        _TracedPlan(problem, tracer.here, with_descriptors=with_descriptors).run(epilogue, (*inputs.values(),), out)

    def general() -> None:
        problem = describe(*facts, spread=_unmerged)
        for size in (problem.M, problem.N, *problem.sizes):
            require(size > 0)
        _GeneralPlan(problem, tracer.here, with_descriptors=False).run(epilogue, (*inputs.values(),), out)

    def launch() -> None:
        if math.prod(result.shape) != 0:
            read = {name: x for name, x in inputs.items() if isinstance(x, SymbolicTensor)}
            per_element = ("operands", "bias") if inputs["offsets"] is None else ("operands",)
            require_apart(_OWNER, {"out": out}, read, in_place=[name for name in read if name.startswith(per_element)])
            like_examples_or_else(as_planned, general)

    path.aside(launch)
    return out
