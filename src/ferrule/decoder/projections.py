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
from ferrule.decoder.parts import Dense, Gate, Linear, Norm, widths_of
from ferrule.decoder.projection_kernels import VECTOR, project_row, project_rows
from ferrule.decoder.stream_kernels import gated, widened
from ferrule.gemm.composition import MOST_FUSED_ROWS
from ferrule.hardware import properties
from ferrule.quant.reference import serves
from ferrule.settings import current
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.triton_api.host_math import cdiv, next_power_of_2

# Beyond this many rows a product is no longer bound by its weights, and goes to cuBLAS.
_MOST_ROWS = 64
# The longest row of a weight that registers hold.
_MOST_ROW_BYTES = 1 << 16
_INVARIANT_STEP_ROWS, _INVARIANT_PREFILL_ROWS = 32, 128
_WARP = 32
_INTERPRETED_PROCESSORS, _LEAST_SHARED_MEMORY = 4, 48 << 10


class RowTile(NamedTuple):
    """Of `project_row`."""

    outputs: int
    warps: int


class Tile(NamedTuple):
    """Of `project_rows`. `ahead` is the bytes of each weight row that are prefetched."""

    rows: int
    outputs: int
    depth: int
    splits: int
    stages: int
    ahead: int


def row_tile(depth: int, itemsize: int, matrices: int) -> RowTile:
    """A program holds about 16 KB of weights, and a thread at most 256 bytes of one row."""
    outputs = next_power_of_2(max((16 << 10) // (depth * itemsize * matrices), 1) + 1) // 2
    warps = max(
        min(next_power_of_2(cdiv(depth, VECTOR.value * _WARP)), 4), cdiv(depth * itemsize * matrices, 256 * _WARP)
    )
    return RowTile(min(outputs, 16), next_power_of_2(warps))


def tile_for(rows: int, outputs: int, depth: int, itemsize: int, matrices: int, device: properties.Properties) -> Tile:
    """K is split until each processor has about two programs, which also share its shared memory."""
    is_prefill, width = rows > _MOST_ROWS, 64
    step = min(
        (128 if is_prefill or matrices > 1 or itemsize > 2 else 256) // itemsize, next_power_of_2(max(depth, 16))
    )
    wanted = 1 if is_prefill else 2 * (device.multiprocessors or _INTERPRETED_PROCESSORS) // cdiv(outputs, width)
    steps = cdiv(depth, step)
    splits = cdiv(steps, cdiv(steps, max(min(wanted, steps // 4, 8), 1)))  # so that none is empty
    room = max((device.shared_memory or 0) // 2 - 2048, _LEAST_SHARED_MEMORY)
    stages = min(room // ((width * matrices + rows) * step * itemsize), 4)
    return Tile(rows, width, step, splits, max(stages, 2), 0 if is_prefill else 1024 // matrices)


def _operands(linears: Sequence[Any]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...] | None, tuple[int, ...]]:
    weights, biases = zip(*linears, strict=True)
    return weights, None if biases[0] is None else biases, tuple(weight.shape[0] for weight in weights)


def _in_torch(x: Tensor, linear: Dense) -> Tensor:
    if x.is_cpu and current().batch_invariant:
        bias = None if linear.bias is None else widened(linear.bias)
        return F.linear(widened(x), widened(linear.weight), bias).to(x.dtype)
    return F.linear(x, *linear)


def _split(out: Tensor, widths: list[int]) -> list[Tensor]:
    ends = itertools.accumulate(widths)
    return [out[:, end - width : end] for width, end in zip(widths, ends, strict=True)] if widths[1:] else [out]


class Projector:
    """Multiplies the rows of one pass. In a step, `counters` is the cache's. A prefill has none."""

    def __init__(self, like: Tensor, counters: Tensor | None) -> None:
        self._counters, rows, invariant = counters, len(like), current().batch_invariant
        # The rows of a tile, or 0 if PyTorch multiplies by plain weights.
        if serves(like) or (not invariant and (counters is None or rows > _MOST_ROWS)):
            self._rows = 0
        elif invariant:
            self._rows = _INVARIANT_PREFILL_ROWS if counters is None else _INVARIANT_STEP_ROWS
        else:
            self._rows = 1 if rows == 1 else max(next_power_of_2(rows), 16)

    def _has_kernel(self, linears: Sequence[Linear]) -> bool:
        """Whether one of the kernels for plain weights multiplies by all of these."""
        kinds = {each.bias is None if isinstance(each, Dense) else None for each in linears}
        return self._rows > 0 and kinds in ({True}, {False})

    def _is_one_row(self, x: Tensor) -> bool:
        return self._rows == 1 and x.shape[1] * x.itemsize <= _MOST_ROW_BYTES

    def takes_gate(self, linear: Linear) -> bool:
        return not isinstance(linear, Dense) and 0 < self._rows <= MOST_FUSED_ROWS

    def takes_norm(self, x: Tensor, norm: Norm, linears: Sequence[Linear]) -> bool:
        if len(linears) == 1 and self.takes_gate(linears[0]):  # matmul's norm has no shift, and would overflow fp16
            return not norm.shift and x.dtype != torch.float16
        return self._is_one_row(x) and self._has_kernel(linears)

    def takes_residual(self) -> bool:
        return self._rows > 0

    def __call__(
        self,
        x: Tensor,
        linears: Sequence[Linear],
        *,
        prologue: Norm | Gate | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> list[Tensor]:
        """Each layer's result, or with an activation the gated one. Pass only what the `takes` methods allow."""
        if not self._has_kernel(linears):
            parts = [part for each in linears for part in self._multiply_one(x, each, prologue, residual)]
            return parts if activation is None else [gated(parts[0], parts[1], activation)]
        sizes = widths_of(*linears[: 1 if activation else None])
        out = x.new_empty(len(x), sum(sizes))
        if self._is_one_row(x):
            assert not isinstance(prologue, Gate)
            self._launch_one_row(out, x, linears, sizes, prologue, activation, residual)
        else:
            self._launch_rows(out, x, linears, sizes, activation, residual)
        return _split(out, sizes)

    def _multiply_one(
        self, x: Tensor, linear: Linear, prologue: Norm | Gate | None, residual: Tensor | None
    ) -> list[Tensor]:
        if self._has_kernel([linear]):
            return self(x, [linear])
        if isinstance(x, SymbolicTensor):  # A rehearsal can neither call PyTorch nor tune.
            return _split(x.new_empty(len(x), sum(widths_of(linear))), widths_of(linear))
        if isinstance(linear, Dense):
            return [_in_torch(x, linear)]
        return _split(lowbit_products.multiply(x, linear, prologue, residual), widths_of(linear))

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
        self, out: Tensor, x: Tensor, linears: Sequence[Linear], sizes: list[int], activation: str | None,
        residual: Tensor | None,
    ) -> None:  # fmt: skip
        (weights, biases, all_sizes), (rows, depth), matrices = _operands(linears), x.shape, 2 if activation else 1
        tile = tile_for(max(self._rows, 16), sum(sizes), depth, x.itemsize, matrices, properties.device(x.device))
        grid = cdiv(rows, tile.rows), sum(cdiv(size, tile.outputs) for size in sizes), tile.splits
        partials = counters = None
        if tile.splits > 1:
            count = grid[0] * grid[1] * tile.splits * matrices * tile.rows * tile.outputs
            partials, counters = x.new_empty(count, dtype=torch.float32), self._counters
        is_aligned = depth * x.itemsize % 32 == 0 and all(weight.data_ptr() % 16 == 0 for weight in weights)
        last_split = depth - (tile.splits - 1) * cdiv(depth, tile.splits * tile.depth) * tile.depth
        ahead = min(tile.ahead // x.itemsize, last_split) if is_aligned and pdl.is_supported(x.device) else 0
        project_rows[grid](
            *(out, x, weights, biases, residual, partials, counters, rows, sum(sizes), all_sizes, depth, activation),
            *(tile.rows, tile.outputs, tile.depth, tile.splits, ahead),
            num_stages=tile.stages,
            **launch_options(x.device),
        )
