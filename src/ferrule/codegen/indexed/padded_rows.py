"""A pad of large contiguous rows that the general kernel could only move element by element."""

import functools
import math
from typing import NamedTuple

from ferrule.codegen import emit, pdl, walks
from ferrule.codegen.emit import Parameter
from ferrule.codegen.indexed import lookups, realigning
from ferrule.codegen.indexed.accesses import Access, Bounds, Lookup, integer
from ferrule.codegen.indexed.planner import argument_of, parameter_of
from ferrule.codegen.operands import Strided
from ferrule.codegen.tiles import VECTOR_BYTES
from ferrule.codegen.traversal import divisor_numbers
from ferrule.launch.plans import LaunchPlan
from ferrule.op.layout import Ints, contiguous_strides
from ferrule.triton_api import JITFunction
from ferrule.triton_api.host_math import cdiv

FEWEST_ELEMENTS = 1 << 20  # that repay another binary
# In a shorter row, most columns lie near an end.
FEWEST_VECTORS = 8
_THREADS = 128


class _Axis(NamedTuple):
    size: int  # in the result
    stride: int  # in the source
    padding: Lookup | None


def _axes(shape: Ints, source: Access) -> list[_Axis]:
    """Innermost first. Beyond the first, neighbours that are not padded are merged where their strides allow."""
    padded = {each.source.strides.index(1): each for each in source.lookups}
    found: list[_Axis] = []
    for axis in reversed(range(len(shape))):
        lookup = padded.get(axis)
        stride = lookup.stride if lookup else source.strides[axis]
        if len(found) > 1 and not (lookup or found[-1].padding) and stride == found[-1].size * found[-1].stride:
            found[-1] = found[-1]._replace(size=found[-1].size * shape[axis])
        else:
            found.append(_Axis(shape[axis], stride, lookup))
    return found


@functools.lru_cache(maxsize=256)
def _kernel(
    mode: Bounds, padded: tuple[bool, ...], value: Parameter, itemsize: int, numbers: tuple[str, ...], bits: int
) -> JITFunction:
    types = {name: emit.number_type(name, 64 if name.startswith("stride") else bits) for name in numbers}
    declared = emit.declared("value", value)
    text = emit.fill("indexed/padded_rows", mode=mode, padded=padded, value=declared, itemsize=itemsize, numbers=types)
    helpers = walks.unravel, lookups.bounded, lookups.both, realigning.copy_padded
    return emit.define("pad_rows", text, {each.__name__: each for each in helpers})


def _tile(length: int) -> tuple[int, int]:
    """For a row of `length` vectors: the threads that share it, and the vectors that each of them moves."""
    if length < 2048:  # The columns near the ends go one by one, so few threads would make many trips to memory.
        return (16, 1) if length <= 16 else (32, 1) if length <= 32 else (32, 2)
    return _THREADS, 4


def add_padded_rows(plan: LaunchPlan, source: Access, store: Access) -> bool:
    """Adds the launch, if this kernel suits the pad. The source's lookups are all of coordinates."""
    tensor, out = source.operand, store.operand
    assert isinstance(tensor, Strided) and isinstance(out, Strided)
    shape, vector = out.view.shape, VECTOR_BYTES // out.dtype.itemsize
    if not source.lookups or tensor.negated or out.negated or math.prod(shape) < FEWEST_ELEMENTS:
        return False
    (width, step, padding), *outer = _axes(shape, source)
    extent, before = (padding.size, padding.number) if padding else (width, 0)
    if step != 1 or out.view.strides != contiguous_strides(shape):
        return False
    if (extent < FEWEST_VECTORS * vector) | (width < FEWEST_VECTORS * vector):
        return False
    mode, outer = source.lookups[0].bounds, outer or [_Axis(1, 0, None)]
    is_aligned = all(each % vector == 0 for each in (width, extent, before, *(axis.stride for axis in outer)))
    if is_aligned and (mode == "constant" or not padding):
        return False

    rows = math.prod(shape[:-1])
    sizes = [rows, width + extent, *(axis.size + axis.padding.size for axis in outer if axis.padding)]
    bits = 32 if all(each < 2**30 for each in sizes) else 64
    threads, vectors = _tile(width // vector)
    blocks = cdiv(width // vector, threads * vectors)
    numbers = {"rows": rows, "width": width, "extent": extent, "before": before, "blocks": blocks}
    for at, (size, stride, lookup) in enumerate(outer):
        numbers |= divisor_numbers(at, size, bits) if at < len(outer) - 1 else {}
        numbers |= {f"extent{at}": lookup.size, f"before{at}": lookup.number} if lookup else {}
        numbers[f"stride{at}"] = stride
    value = source.other or integer(0)
    assert value.operand
    parameter, padded = parameter_of(value.operand, out.dtype), tuple(axis.padding is not None for axis in outer)
    plan.launch(
        _kernel(mode, padded, parameter, out.dtype.itemsize, tuple(numbers), bits),
        (cdiv(rows, _THREADS // threads) * blocks,),
        *(store.value, source.value, argument_of(plan, value, parameter), *numbers.values()),
        *(_THREADS // threads, threads, vectors),
        num_warps=4,
        enable_fp_fusion=True,
        **pdl.options(out.device),
    )
    return True
