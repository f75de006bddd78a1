"""A pass's linear layers: which kernel multiplies, what it takes in as a prologue or an epilogue, and its tile.

Tiles follow from the sizes by rule, so nothing is tuned. Under `batch_invariant` they ignore the number of rows.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ferrule.codegen import pdl
from ferrule.decoder import lowbit_products
from ferrule.decoder.overlapping import launch_options
from ferrule.decoder.parts import Dense, Linear, Norm, widths_of
from ferrule.decoder.projection_kernels import VECTOR, project_row, project_rows
from ferrule.decoder.stream_kernels import gated, widened
from ferrule.hardware import properties
from ferrule.quant.reference import runs_on_torch
from ferrule.settings import current
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.triton_api.host_math import cdiv, next_power_of_2

# Beyond this many rows a matmul is no longer bound by its weights, and goes to cuBLAS.
_MOST_ROWS = 64
# The longest row of a weight that registers hold.
_MOST_ROW_BYTES = 1 << 16
_INVARIANT_STEP_ROWS, _INVARIANT_PREFILL_ROWS = 32, 128
_WARP, _MOST_SPLITS = 32, 8
_LEAST_OUTPUTS, _USUAL_OUTPUTS, _MOST_OUTPUTS = 16, 64, 128  # of a program of `project_rows`
_STEP_BYTES = 256  # of each weight row, in one iteration of the mainloop
_INTERPRETED_PROCESSORS, _LEAST_SHARED_MEMORY = 4, 48 << 10


class RowTile(NamedTuple):
    """Of `project_row`."""

    outputs: int
    warps: int


class Tile(NamedTuple):
    """Of `project_rows`. `ahead` is the bytes of each weight row that are prefetched."""

    rows: int
    outputs: int
    used: int  # of the outputs. The others only pad the tile to a power of 2
    depth: int
    splits: int
    stages: int
    ahead: int


def row_tile(depth: int, itemsize: int, matrices: int) -> RowTile:
    """A program holds up to 32 KB of weights, and a thread at most 128 bytes of one row."""
    row_bytes = depth * itemsize * matrices
    outputs = next_power_of_2(max((32 << 10) // row_bytes, 1) + 1) // 2
    warps = max(min(cdiv(depth, VECTOR.value * _WARP), 4), min(cdiv(row_bytes, 128 * _WARP), 16))
    return RowTile(min(outputs, 8), next_power_of_2(warps))


def _share(sizes: Sequence[int], programs: int) -> int | None:
    """The fewest outputs for each program with which so many programs suffice, or None if they are over a tile's."""
    choices = range(_LEAST_OUTPUTS, _MOST_OUTPUTS + 1, 8)
    return next((used for used in choices if sum(cdiv(size, used) for size in sizes) <= programs), None)


def tile_for(
    rows: int, sizes: Sequence[int], depth: int, itemsize: int, matrices: int, may_split: bool,
    device: properties.Properties,
) -> Tile:  # fmt: skip
    """Each processor runs one program, or two in turn, with an equal share of the weights and a deep pipeline.

    A layer that is too large for that, or a prefill, takes smaller programs, two at a time on each processor.
    """
    processors, is_prefill = device.multiprocessors or _INTERPRETED_PROCESSORS, rows > _MOST_ROWS
    step = min(_STEP_BYTES // itemsize, next_power_of_2(max(depth, 16)))
    splits = min(processors // cdiv(sum(sizes), _USUAL_OUTPUTS), cdiv(depth, step) // 2, _MOST_SPLITS) * may_split or 1
    used = None if is_prefill else _share(sizes, processors // splits) or _share(sizes, 2 * processors)
    sharing, used = (1, used) if used else (2, _USUAL_OUTPUTS)
    width, room = next_power_of_2(used), max((device.shared_memory or 0) // sharing - 2048, _LEAST_SHARED_MEMORY)
    column_bytes = (width * matrices + rows) * itemsize
    if width < _USUAL_OUTPUTS and splits == 1:
        step = min(2 * step, next_power_of_2(max(depth, 16)))
    while step > 16 and 3 * step * column_bytes > room:
        step //= 2
    steps = cdiv(depth, step)
    splits = cdiv(steps, cdiv(steps, splits))  # so that none is empty
    stages = min(room // (step * column_bytes), 7 if sharing == 1 else 4, cdiv(steps, splits) + 1)
    return Tile(rows, width, used, step, splits, max(stages, 2), 0 if is_prefill else 1024 // matrices)


def _operands(linears: Sequence[Any]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...] | None, tuple[int, ...]]:
    weights, biases = zip(*linears, strict=True)
    return weights, None if biases[0] is None else biases, tuple(weight.shape[0] for weight in weights)


def _in_torch(x: Tensor, linear: Dense) -> Tensor:
    if x.is_cpu and current().batch_invariant:
        bias = None if linear.bias is None else widened(linear.bias)
        return F.linear(widened(x), widened(linear.weight), bias).to(x.dtype)
    return F.linear(x, *linear)


def _split(out: Tensor, widths: list[int]) -> list[Tensor]:
    """`out.split(widths, 1)`, which a rehearsal's symbolic tensors lack."""
    ends = itertools.accumulate(widths)
    return [out[:, end - width : end] for width, end in zip(widths, ends, strict=True)] if widths[1:] else [out]


class Projector:
    """Multiplies the rows of one pass."""

    def __init__(self, like: Tensor, is_prefill: bool) -> None:
        self.is_prefill, rows, invariant = is_prefill, len(like), current().batch_invariant
        # The rows of a tile, or 0 if PyTorch multiplies by plain weights.
        if runs_on_torch(like) or (not invariant and (is_prefill or rows > _MOST_ROWS)):
            self._rows = 0
        elif invariant:
            self._rows = _INVARIANT_PREFILL_ROWS if is_prefill else _INVARIANT_STEP_ROWS
        else:
            self._rows = 1 if rows == 1 else max(next_power_of_2(rows), 16)

    def _has_kernel(self, linears: Sequence[Linear]) -> bool:
        """Whether one of the kernels for plain weights multiplies by all of these."""
        kinds = {each.bias is None if isinstance(each, Dense) else None for each in linears}
        return self._rows > 0 and kinds in ({True}, {False})

    def _is_one_row(self, x: Tensor) -> bool:
        return self._rows == 1 and x.shape[1] * x.itemsize <= _MOST_ROW_BYTES

    def takes_norm(self, x: Tensor, norm: Norm, linears: Sequence[Linear]) -> bool:
        """Every program repeats a fused norm, which pays only for one row."""
        if len(linears) == 1 and not isinstance(linears[0], Dense):
            return self._rows == 1 and not norm.shift and x.dtype != torch.float16  # as matmul's prologue needs
        return self._is_one_row(x) and self._has_kernel(linears)

    def takes_residual(self) -> bool:
        return self._rows > 0

    def __call__(
        self,
        x: Tensor,
        linears: Sequence[Linear],
        *,
        norm: Norm | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> list[Tensor]:
        """Each layer's result, or with an activation the gated one. Pass only what the `takes` methods allow."""
        if not self._has_kernel(linears):
            parts = [part for each in linears for part in self._multiply_one(x, each, norm, residual)]
            return parts if activation is None else [gated(parts[0], parts[1], activation)]
        sizes = widths_of(*linears[: 1 if activation else None])
        out = x.new_empty(len(x), sum(sizes))
        if self._is_one_row(x):
            self._launch_one_row(out, x, linears, sizes, norm, activation, residual)
        else:
            self._launch_rows(out, x, linears, sizes, self._tile(x, sizes, activation, False), activation, residual)
        return _split(out, sizes)

    def in_splits(self, x: Tensor, linear: Linear) -> Tensor | None:
        """The result as a sum over splits of K, [splits, rows, outputs] in fp32, or None if it is not worth splitting.

        The next norm's kernel adds them up, which is quicker than a sum by the last split to finish.
        """
        if not self._has_kernel([linear]) or self._is_one_row(x) or self._rows > _MOST_ROWS:
            return None
        if (tile := self._tile(x, sizes := widths_of(linear), None, True)).splits == 1:
            return None
        out = x.new_empty(tile.splits, len(x), sizes[0], dtype=torch.float32)
        self._launch_rows(out, x, [linear], sizes, tile, None, None)
        return out

    def _tile(self, x: Tensor, sizes: list[int], activation: str | None, may_split: bool) -> Tile:
        shape = max(self._rows, 16), sizes, x.shape[1]
        return tile_for(*shape, x.itemsize, 2 if activation else 1, may_split, properties.device(x.device))

    def _multiply_one(self, x: Tensor, linear: Linear, norm: Norm | None, residual: Tensor | None) -> list[Tensor]:
        if self._has_kernel([linear]):
            return self(x, [linear])
        if isinstance(x, SymbolicTensor):  # A rehearsal can neither call PyTorch nor tune.
            return _split(x.new_empty(len(x), sum(widths_of(linear))), widths_of(linear))
        if isinstance(linear, Dense):
            return [_in_torch(x, linear)]
        return _split(
            lowbit_products.multiply(x, linear, norm, residual, is_prefill=self.is_prefill), widths_of(linear)
        )

    def _launch_one_row(
        self, out: Tensor, x: Tensor, linears: Sequence[Linear], sizes: list[int], norm: Norm | None,
        activation: str | None, residual: Tensor | None,
    ) -> None:  # fmt: skip
        (weights, biases, all_sizes), depth = _operands(linears), x.shape[1]
        tile = row_tile(depth, x.itemsize, 2 if activation else 1)
        lanes = tile.warps * _WARP
        project_row[(sum(cdiv(size, tile.outputs) for size in sizes),)](
            *(out, x, weights, biases, residual, *(norm or (None, None, 0.0)), all_sizes, depth, activation),
            *(tile.outputs, lanes, cdiv(depth, lanes * VECTOR.value)),
            num_warps=tile.warps,
            **launch_options(x.device),
        )

    def _launch_rows(
        self, out: Tensor, x: Tensor, linears: Sequence[Linear], sizes: list[int], tile: Tile, activation: str | None,
        residual: Tensor | None,
    ) -> None:  # fmt: skip
        (weights, biases, all_sizes), (rows, depth) = _operands(linears), x.shape
        grid = cdiv(rows, tile.rows), sum(cdiv(size, tile.used) for size in sizes), tile.splits
        is_aligned = depth * x.itemsize % 32 == 0 and all(weight.data_ptr() % 16 == 0 for weight in weights)
        last_split = depth - (tile.splits - 1) * cdiv(depth, tile.splits * tile.depth) * tile.depth
        ahead = min(tile.ahead // x.itemsize, last_split) if is_aligned and pdl.is_supported(x.device) else 0
        project_rows[grid](
            *(out, x, weights, biases, residual, rows, sum(sizes), all_sizes, depth, activation),
            *(tile.rows, tile.outputs, tile.used, tile.depth, tile.splits, ahead),
            num_warps=8 if tile.outputs > _USUAL_OUTPUTS else 4,
            num_stages=tile.stages,
            **launch_options(x.device),
        )
