"""An operator's call on symbols: its own inference and launch plan, and the checks of its outputs as conditions."""

import functools
import itertools
from typing import Any

from ferrule.bundles.tracing.fused_calls import call_fused
from ferrule.bundles.tracing.paths import current
from ferrule.bundles.tracing.statements import BinaryLaunch, Block, statements
from ferrule.fusion.fused import Fused
from ferrule.launch import signature
from ferrule.op.buffers import tensor_behind
from ferrule.op.definition import Definition, Planning
from ferrule.op.inference import Inferred
from ferrule.op.layout import View, spread_strides
from ferrule.op.overlap import Region, alternate
from ferrule.op.plan_cache import RecordedFunction
from ferrule.op.rehearsal import replay
from ferrule.symbolic.proxies import SymbolicTensor, allocate, lies_as
from ferrule.symbolic.symbols import every, never, pinned, require, select, some
from ferrule.symbolic.trace import Inexpressible


def _suggests_row_major(x: SymbolicTensor) -> Any:
    """Whether PyTorch would make an elementwise result row-major, going by this operand's layout."""
    pairs = itertools.combinations(spread_strides(View(x.shape, x.stride()), x.ndim), 2)
    return x.as_in_python & every((outer > inner) | (outer == 0) for outer, inner in pairs)


def _outputs(call: Inferred) -> list[Any]:
    """The call's outputs. New ones are row-major, so that their strides take no branch."""
    outputs = list(call.given)
    for at, (name, new) in enumerate(zip(call.names[len(call.inputs) :], call.outputs, strict=True)):
        if (given := outputs[at]) is None:
            outputs[at] = allocate(new.shape, new.dtype)
            followed = (x for x in call.values if isinstance(x, SymbolicTensor) and call.follows_inputs)
            outputs[at].as_in_python = every(map(_suggests_row_major, followed))
        else:
            fits = given.ndim == len(new.shape) and every(a == b for a, b in zip(given.shape, new.shape, strict=True))
            require(fits, f"{call.operator}: {name!r} must have the shape of the result")
    return outputs


def _end(x: SymbolicTensor) -> Any:
    """The address after the last element. C++ takes no negative strides."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + (last + 1) * x.itemsize


def _require_no_overlap(definition: Definition[Any], call: Inferred, written: int, other: int) -> None:
    """Views whose address ranges meet pass only if they take separate parts of each row, or alias exactly."""
    out, x = call.values[written], call.values[other]
    a, b = out.data_ptr(), x.data_ptr()
    if (a < _end(x)) & (b < _end(out)):
        ours, theirs = (
            Region("", each.data_ptr(), each.itemsize, View(each.shape, each.stride())) for each in (out, x)
        )
        periods = (select(stride > 0, stride, 1) * out.itemsize for stride in out.stride())
        apart = (x.numel() == 0) | (out.numel() == 0) | some(alternate(ours, theirs, period) for period in periods)
        if other in definition.aliasable(call, written - len(call.inputs)) and x.itemsize == out.itemsize:
            strides = spread_strides(View(x.shape, x.stride()), out.ndim)
            apart |= (a == b) & lies_as(out.shape, out.stride(), strides[len(strides) - out.ndim :])
        require(
            apart, f"{call.operator}: {call.names[written]!r} overlaps {call.names[other]!r}, or interleaves with it"
        )


def _require_apart(definition: Definition[Any], call: Inferred) -> None:
    for written, out in enumerate(call.given, len(call.inputs)):
        repeats = some((size > 1) & (stride == 0) for size, stride in zip(out.shape, out.stride(), strict=True))
        why = f"{call.operator}: more than one element of {call.names[written]!r} refers to a single memory location"
        require(never(repeats & (out.numel() > 0)), why)
        for other in (at for at in range(written) if isinstance(call.values[at], SymbolicTensor)):
            current().aside(functools.partial(_require_no_overlap, definition, call, written, other))


def _has_refused_binary(block: Block) -> bool:
    tracer = current().exploration.tracer
    binaries = [] if tracer.is_ahead else [each.binary for each in statements(block) if isinstance(each, BinaryLaunch)]
    if binaries:
        tracer.start_compiles()
    for binary in binaries:
        binary.finish()
    return any(binary.refusal for binary in binaries)


def _launch(definition: Definition[Any], values: tuple[Any, ...]) -> None:
    """A call that takes the same planner branches as an example gets that example's plan. The rest get a fallback."""
    path, call = current(), definition.infer(values)
    if not call.has_work():
        return
    _require_apart(definition, call)

    def follow(planning: Planning | None) -> None:
        own = definition.infer(values)  # afresh, since a call caches values that depend on a branch
        planning = planning or functools.partial(definition.plan, own, definition.shrinks[0])
        replay(definition.whole_plan(own, own.outputs, planning), values)

    guides = [path.guide] if path.guide is not None else path.examples()
    blocks = [path.branch(functools.partial(follow, None), guide) for guide in guides]
    for alternatives in definition.fallback_plans(call) if path.guide is None else ():
        for planning in alternatives:
            block = path.branch(functools.partial(follow, planning))
            if planning is alternatives[-1] or not _has_refused_binary(block):
                break
        blocks.append(block)
    path.first_of([block for place, block in enumerate(blocks) if block not in blocks[:place]])


def call_operator(table: Any, key: object, *arguments: Any) -> Any:
    if isinstance(table, Fused):
        return call_fused(table.function, *arguments)
    if isinstance(table, RecordedFunction):
        return table.function(*arguments[0])
    current().note(*arguments)
    if not isinstance(table, Definition):
        raise Inexpressible("it calls something other than `kernel[grid](...)` or one of ferrule's operators")
    values = list(table.bind(*arguments))
    for position, (name, value) in enumerate(zip(table.operand_names, values, strict=False)):
        if tensor_behind(value) is not None and not isinstance(value, SymbolicTensor):
            raise Inexpressible(f"{name!r} of {table.name} is from elsewhere. Pass it to the function as a tensor")
        if table.kinds[position] == signature.CONSTEXPR:
            values[position] = pinned(name, value)
    call = table.infer(tuple(values))
    outputs = _outputs(call)
    current().aside(functools.partial(_launch, table, (*call.inputs, *outputs)))
    return tuple(outputs) if len(outputs) > 1 else outputs[0]
