"""Sorts the items into groups that one pair of kernels can reduce, and works out each group's launches."""

import functools
import math
from collections.abc import Sequence

from ferrule.codegen import tiles
from ferrule.codegen.list_binding import Lists
from ferrule.codegen.lists import chunks
from ferrule.codegen.lists.items import Item
from ferrule.codegen.lists.kernels import UNALIGNED_STEP, ListSpec
from ferrule.codegen.lists.planner import LaunchGroup, cells_of, sort_into_groups, tabled_among
from ferrule.codegen.lists.reductions import kernels
from ferrule.codegen.operands import Strided
from ferrule.codegen.planner import computations, parameters_of, slot_of
from ferrule.codegen.rows.axes import index_strides, rows_of
from ferrule.codegen.rows.stages import Stages
from ferrule.op.layout import Ints, expanded_strides
from ferrule.triton_api import knobs

# A program reads a chunk, one block at a time. The bytes are those of all inputs together.
CHUNK_BYTES = 64 << 10
BLOCK_BYTES, LONGEST_BLOCK = 16 << 10, 4096
NUM_WARPS = 4
# How many chunks' states a program of the second launch reads at once.
SLOTS = 2048


def _flat_strides(strides: Sequence[Ints], shape: Ints, indexed: bool) -> list[int] | None:
    """Stride 1 for each tensor that is dense in traversal order, and 0 for a single element. None if one is neither."""
    if math.prod(shape) <= 1:
        return [1] * len(strides)
    dims = tuple(range(len(shape)))
    moves = [any(stride and size > 1 for size, stride in zip(shape, each, strict=True)) for each in strides]
    if not any(moves):
        return None
    along = rows_of(shape, [*strides, *[index_strides(shape, dims)] * indexed], dims, moves.index(True), False).along
    flat = all(each in ((0,), (1,)) for each in along.strides)
    return [stride for (stride,) in along.strides[: len(strides)]] if flat else None


class ReductionPlanner:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._count = stages, len(stages.inputs)
        self.kernel = functools.cache(functools.partial(kernels.build, stages))

    def _spec(self, listed: Sequence[bool], item: Item) -> ListSpec | None:
        stages, (operands, results, *_) = self._stages, item
        if stages.full_outputs or results.device.type == "meta" or knobs.runtime.interpret:
            return None
        parameters = parameters_of(stages.schema, operands, results)
        strides = {
            position: expanded_strides(operand.view, results.shape)
            for position, operand in enumerate(operands[: self._count])
            if isinstance(operand, Strided) and not parameters[position].by_value
        }
        flat = _flat_strides(list(strides.values()), results.shape, stages.uses_index)
        if flat is None:
            return None
        computed = computations(stages.functions, stages.schema, parameters, results, exact=True)
        tabled = tabled_among(parameters[: self._count], listed)
        singles = tuple(position for position, stride in zip(strides, flat, strict=True) if not stride)
        return ListSpec(stages.without_options(parameters), len(computed), computed, tabled, singles)

    def _group(self, spec: ListSpec, indices: list[int], items: Sequence[Item]) -> LaunchGroup:
        first = items[indices[0]]
        operands, device = self._stages.without_options(first.operands), first.results.device
        itemsizes = [dtype.itemsize for dtype in spec.walked().values()]
        spec = spec._replace(vector=tiles.VECTOR_BYTES // max(itemsizes))
        element = 1 << (sum(itemsizes) - 1).bit_length()
        chunk, block = CHUNK_BYTES // element, min(BLOCK_BYTES // element, LONGEST_BLOCK)
        counts = [math.prod(items[index].results.shape) for index in indices]
        header, total = chunks.header(counts, chunk)
        bits = 32 if max(counts) + chunk < 2**31 else 64
        grids: dict[kernels.Phase, int] = {"parts": total, "merge": len(indices)}
        return LaunchGroup(
            device,
            spec,
            tuple(map(slot_of, operands, spec.parameters)),
            indices,
            header,
            cells_of(spec, indices, len(items)),
            [(self.kernel(spec, bits, phase), size) for phase, size in grids.items() if size],
            (len(indices), total, sum(counts)),
            tiles.Tile((chunk, block, min(block, UNALIGNED_STEP), SLOTS), NUM_WARPS),
        )

    def groups(self, lists: Lists, items: Sequence[Item]) -> list[LaunchGroup]:
        """For a call that reduces whole tensors and is given no outputs."""
        found = sort_into_groups(items, functools.partial(self._spec, lists.listed))
        return [self._group(spec, indices, items) for spec, indices in found]
