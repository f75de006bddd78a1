"""The launches that put the first k elements of each row in order. A sort has k equal to the row's length.

One launch serves a row that fits a tile. For a longer one, each tile leaves a sorted run, and further launches merge
the runs. For a small k, one pass first finds the best key of each group of neighbours. The first k elements
lie in the first k groups, which are chosen by the same plan, so only about 2 sqrt(length * k) records are ever sorted.
No step depends on the data, or uses an atomic.
"""

import math
from typing import Any, NamedTuple

import torch

from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.layout import Ints, packed_strides
from ferrule.ops.sorting.kernels import best_of_groups, merge_runs, restore_nans, sort_tiles
from ferrule.symbolic.symbols import pinned, select
from ferrule.triton_api.host_math import cdiv, next_power_of_2

# Positions have 32 bits, and those of the padding go up to twice the length and a tile.
MAX_LENGTH = 2**29
# The most records that one program sorts. Where runs are merged anyway, half of that is quicker.
TILE = 1024
# A row up to this long is sorted as it is, since grouping takes two more launches.
UNGROUPED = 1024
_SMALLEST_GROUP, _LARGEST_GROUP = 4, 256
_SMALLEST_TILE, _RECORDS_OF_A_WARP = 128, 256
_GROUPING_BLOCK, _MERGING_BLOCK, _RESTORING_BLOCK = 4096, 512, 1024
# With few records a launch costs more than a search, so each pass merges this many runs, and not two.
_WIDE_MERGE, _WIDE_MERGING_BLOCK, FEW_RECORDS = 4, 128, 1 << 19
_FALLBACK_TILE = 256
_NO_OPERANDS = None, None, None  # only the last merge reads or writes the tensors


class Rows(NamedTuple):
    """A tensor of the plan. Its strides are the one along a row, then those across the rows, innermost first."""

    tensor: Value
    strides: Ints


class SortPlanner(NamedTuple):
    plan: LaunchPlan
    device: torch.device
    across: Ints  # the sizes across the rows, innermost first
    k: int
    any_sizes: bool = False  # for an export's fallback: one tile width, no groups, and whole runs until the last merge

    def _scratch(self, width: int, dtype: torch.dtype) -> Rows:
        shape = (width, *self.across)
        tensor = self.plan.allocate((math.prod(shape),), (1,), dtype, self.device)
        return Rows(tensor, packed_strides(shape, range(len(shape))))

    def _group_size(self, length: int) -> int:
        """Balances the number of groups against their candidates, which should fit a tile. 1 means no grouping."""
        if self.any_sizes or length <= UNGROUPED or length < self.k * _SMALLEST_GROUP**2:
            return 1
        group = _SMALLEST_GROUP
        while group < _LARGEST_GROUP and group * group * self.k < length and 2 * group * self.k <= TILE:
            group *= 2
        return group

    def add(self, tensors: tuple[Rows, ...], itemsize: int, length: int, descending: bool) -> None:
        """`tensors` has the input, the indices and, if they are wanted, the values."""
        k, rows, sizes = self.k, math.prod(self.across), self.across[:-1]
        key = {8: torch.int64, 4: torch.int32}.get(itemsize, torch.int16)
        groups, slots = None, length
        if (group := self._group_size(length)) > 1:
            best, chosen = self._scratch(cdiv(length, group), key), self._scratch(k, torch.int64)
            arguments = tensors[0].tensor, best.tensor, tensors[0].strides, sizes, length, int(descending)
            self._launch(best_of_groups, rows * cdiv(length, _GROUPING_BLOCK), *arguments, group, _GROUPING_BLOCK)
            self.add((best, chosen), key.itemsize, cdiv(length, group), False)
            groups, slots = chosen.tensor, k * group

        if self.any_sizes:
            block = kept = _FALLBACK_TILE
        else:
            block = pinned("the tile's width", next_power_of_2(slots) if slots <= TILE else TILE // 2)
            kept = pinned("the run's length", min(next_power_of_2(k), block))
        height, tiles = max(_SMALLEST_TILE // block, 1), cdiv(slots, block)
        narrow = not self.any_sizes and key == torch.int16 and bool(length + tiles * block <= 2**16)
        words = (torch.int32,) if narrow else (torch.int64, torch.int32) if key == torch.int64 else (torch.int64,)
        runs = self._runs(tiles * kept, words) if slots > block else None
        operands = tuple(each.tensor for each in tensors), tuple(each.strides for each in tensors), sizes
        self._launch(
            sort_tiles,
            cdiv(rows, height) * tiles,
            *(*operands, groups, runs, rows, length, slots, k, int(descending), group, narrow, height, block, kept),
            num_warps=max(block // _RECORDS_OF_A_WARP, 1),
        )
        if runs:
            self._merge(operands, runs, words, tiles * kept, kept)

    def add_nan_restoring(self, tensors: tuple[Rows, ...]) -> None:
        """For a whole sort that was done elsewhere, on a copy of the input in which all NaNs are the same."""
        operands = tuple(each.tensor for each in tensors), tuple(each.strides for each in tensors), self.across[:-1]
        programs = math.prod(self.across) * cdiv(self.k, _RESTORING_BLOCK)
        self._launch(restore_nans, programs, *operands, self.k, _RESTORING_BLOCK)

    def _runs(self, count: int, words: tuple[torch.dtype, ...]) -> tuple[Value, ...]:
        return tuple(self._scratch(count, each).tensor for each in words)

    def _merge(
        self, operands: tuple[Any, ...], runs: tuple[Value, ...], words: tuple[torch.dtype, ...], count: int, run: int
    ) -> None:
        """Each row has `count` records. Its last run may be short."""
        rows = math.prod(self.across)
        ways = _WIDE_MERGE if not self.any_sizes and rows * count <= FEW_RECORDS else 2
        if self.any_sizes:
            run = self._merge_whole(runs, self._runs(count, words), rows, count, run)
        elif count > ways * run:
            spare = self._runs(count, words)
            while count > ways * run:
                whole, merged_run = ways * run, run
                while merged_run < whole and merged_run < self.k:
                    merged_run *= 2
                merged_count = count // whole * merged_run + min(count % whole, merged_run)
                self._merge_pass(rows, ways, _NO_OPERANDS, runs, spare, count, run, merged_count, merged_run)
                runs, spare, count, run = spare, runs, merged_count, merged_run
        self._merge_pass(rows, ways, operands, runs, None, count, run, self.k, self.k)

    def _merge_whole(self, runs: tuple[Value, ...], spare: tuple[Value, ...], rows: int, count: int, run: int) -> Any:
        """Leaves at most two runs in `runs`, and returns their length. It takes no branch.

        The passes come in pairs, to `spare` and back, and those that a shorter row does not need have empty grids.
        """
        last = run
        while 2 * run < MAX_LENGTH:
            active, last = select(count > 2 * run, rows, 0), select(count > 2 * run, 4 * run, last)
            for source, target in ((runs, spare), (spare, runs)):
                self._merge_pass(active, 2, _NO_OPERANDS, source, target, count, run, count, 2 * run)
                run *= 2
        return last

    def _merge_pass(self, rows: int, ways: int, operands: Any, runs: Any, merged: Any, count: int, *rest: int) -> None:
        block = _MERGING_BLOCK if ways == 2 else _WIDE_MERGING_BLOCK
        self._launch(merge_runs, rows * cdiv(count, block), *operands, runs, merged, count, *rest, ways, block)

    def _launch(self, kernel: Any, programs: int, *arguments: Any, num_warps: int = 4) -> None:
        self.plan.launch(kernel, (programs,), *arguments, num_warps=num_warps, enable_fp_fusion=False)
