"""Copies many tensors into parts of one output, with one launch for up to 64 of them.

Each source has a slot of kernel arguments, and a program selects the slot that its tile belongs to. Unlike a table of
addresses in memory, arguments need no copy to the device, and a launch plan or an export can hold them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ferrule.codegen import emit, pdl, tiles
from ferrule.codegen.emit import OutputSpec, Parameter
from ferrule.codegen.indexed.accesses import Access
from ferrule.codegen.indexed.planner import FLAT, argument_of, identity, parameter_of
from ferrule.codegen.operands import Strided
from ferrule.codegen.traversal import divisor_numbers
from ferrule.codegen.walks import flat_block, round_down, unravel
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.launch.spans import reach
from ferrule.op.layout import Layout, normalize
from ferrule.symbolic.symbols import every, select
from ferrule.triton_api import JITFunction
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_MOST_SLOTS = 64
_MOST_ARGUMENTS = 480  # within the native launcher's limit, and CUDA's 4 KB
_STRIP = tl.constexpr(512)


class Part(NamedTuple):
    """A source that has elements, and the offset in the output at which it starts."""

    value: Value
    operand: Strided
    start: int


class _Form(NamedTuple):
    """What the parts of a launch share."""

    source: Parameter
    out: Parameter
    rank: int
    unit: bool  # whether both innermost strides are 1
    vector: int
    index_bits: int


@triton.jit
def copy_tile(
    visit: tl.constexpr, address: tl.tensor, POINTER: tl.constexpr, out: tl.tensor, start: tl.tensor,
    strides: tl.tuple, divisors: tl.tuple, first: tl.tensor, count: tl.tensor, aligned: tl.tensor,
    TILE: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """The source's alignment is tested here. Specializing on it would take a binary for each mix of sources."""
    if (address % 16 == 0) & (aligned != 0):
        index, lanes = first + tl.arange(0, TILE // VECTOR)[:, None] * VECTOR, tl.arange(0, VECTOR)[None, :]
        operands = tl.multiple_of(address.to(POINTER), 16), out + round_down(start, VECTOR)
        flat_block(visit, operands, strides, index, lanes, unravel(index, divisors), index < count, VECTOR)
    else:  # In strips, or this branch's registers would lower the occupancy of the other.
        for strip in tl.range(first, tl.minimum(first + TILE, count), _STRIP, num_stages=1):
            each = strip + tl.arange(0, _STRIP)
            flat_block(
                visit, (address.to(POINTER), out + start), strides, each, 0, unravel(each, divisors), each < count, 1
            )


@functools.lru_cache(maxsize=4096)
def _kernel(form: _Form, numbers: tuple[str, ...], slots: int) -> JITFunction:
    assert form.out.dtype
    name, pattern = "concatenate", (1 if form.unit else None, *[None] * (form.rank - 1))
    text = emit.fill(
        "indexed/concatenate",
        name=name,
        visit=emit.render_visit(name, (form.source, form.out), 1, (OutputSpec(0, ((),), (form.out.dtype,), False),)),
        unspecialized=[f"{each}_{slot}" for slot in range(slots) for each in ("source", *numbers)],
        numbers={each: emit.number_type(each, form.index_bits) for each in numbers},
        tensor_strides=[emit.strides_text(tensor, pattern) for tensor in range(2)],
        slots=slots,
        rank=form.rank,
        vector=form.vector,
    )
    return emit.define(name, text, {"copy_tile": copy_tile, "scalar_function": identity})


def _described(part: Part, out: Strided, any_sizes: bool) -> tuple[_Form, dict[str, Any]]:
    """The part's form, and the numbers of its slot."""
    shape, strides = part.operand.view.shape, (part.operand.view.strides, out.view.strides)
    layout = Layout(shape[::-1], tuple(x[::-1] for x in strides)) if any_sizes else normalize(shape, strides, leader=1)
    count, vector = math.prod(shape), tiles.vector_length(max(part.operand.dtype.itemsize, out.dtype.itemsize), FLAT)
    unit = not any_sizes and bool(every(each[0] == 1 for each in layout.strides))
    is_narrow = not any_sizes and every(
        each < 2**31 for each in (reach(*part.operand.view)[1], reach(*out.view)[1], count + tiles.MAX_TILE)
    )
    bits = 32 if is_narrow else 64
    numbers = {"start": part.start, "count": count}
    for axis, size in enumerate(layout.sizes[:-1]):
        numbers |= divisor_numbers(axis, select(size == 0, 1, size), bits)
    for tensor, each in enumerate(layout.strides):
        numbers |= {f"stride{tensor}_{axis}": each[axis] for axis in range(unit, len(each))}
    if unit:
        steps = part.start, layout.sizes[0], *(stride for each in layout.strides for stride in each[1:])
        numbers["aligned"] = select(every(each % vector == 0 for each in steps), 1, 0)
    source, target = (parameter_of(each, out.dtype) for each in (part.operand, out))
    return _Form(source, target, len(layout.sizes), unit, vector, bits), numbers


def _launch(
    plan: LaunchPlan, out: Any, form: _Form, members: Sequence[tuple[Any, dict[str, Any]]], **options: Any
) -> None:
    slots = next_power_of_2(len(members))
    # Selecting a slot takes instructions in every thread, so with many slots a thread moves more vectors.
    vectors, warps = (max(slots // 4, 2), 4) if slots <= 16 else (slots // 4, 2)
    tile = vectors * form.vector * 32 * warps
    arguments, first = [], 0
    for source, numbers in members:
        arguments += [source, first, *numbers.values()]
        first += cdiv(numbers["count"], tile)
    arguments += [source, first, *numbers.values()] * (slots - len(members))  # no tile reaches these
    plan.launch(
        _kernel(form, ("first", *numbers), slots),
        (first,),
        out,
        *arguments,
        tile,
        num_warps=warps,
        enable_fp_fusion=True,
        **options,
    )


def add_copies(plan: LaunchPlan, value: Value, out: Strided, parts: Sequence[Part], *, any_sizes: bool = False) -> None:
    """Each part has the output's rank, and is cast to its dtype. With `any_sizes`, no branch depends on sizes."""
    groups: dict[_Form, list[tuple[Any, dict[str, Any]]]] = {}
    for part in parts:
        form, numbers = _described(part, out, any_sizes)
        groups.setdefault(form, []).append((argument_of(plan, Access(part.value, part.operand), form.source), numbers))
    for form, members in groups.items():
        target = argument_of(plan, Access(value, out), form.out)
        most = min(next_power_of_2(_MOST_ARGUMENTS // (2 + len(members[0][1])) + 1) // 2, _MOST_SLOTS)
        for start in range(0, len(members), most):
            _launch(plan, target, form, members[start : start + most], **pdl.options(out.device))
