"""Quantized weights as `matmul` takes them from `quant.Linear`, and their dequantization."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ferrule.gemm import fragments, repacked
from ferrule.gemm.repacked import STEP, TILE_ROWS
from ferrule.kernel.decorators import jit
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.quant import reference
from ferrule.triton_api.host_math import cdiv

BYTES = "bytes"
_TILES_OF_A_PROGRAM = 4


class Quantization(NamedTuple):
    """A scale covers `block_rows` rows and `group` columns of an [N, K] weight."""

    format: str  # "int4", "nvfp4" or "mxfp4", all repacked; or BYTES, for row-major FP8 or int8
    N: int
    K: int
    block_rows: int
    group: int
    divides: bool = False  # whether the row scales are divisors, as a reciprocal would round

    @property
    def is_repacked(self) -> bool:
        return self.format != BYTES


class GroupScales(NamedTuple):
    """The scales of a for each 128 columns, beside a weight in blocks of as many."""

    values: torch.Tensor  # contiguous fp32 [groups, M], with M rounded up to a multiple of 4, for TMA


@dataclass(frozen=True)
class QuantizedWeight:
    """It stands for matmul's b, and so for the weight's transpose. The tensors are contiguous, and those of a stack
    have one more leading axis.

    scales      as repacked.py describes them. For bytes they are fp32 [N / block_rows, K / group], or None
    zeros       for int4. Without them every zero is 8
    row_scales  fp32 [N], or None
    """

    quantization: Quantization
    data: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.data, self.scales, self.zeros, self.row_scales

    def matrix(self, index: int) -> "QuantizedWeight":
        """One of a stack."""
        others = (None if each is None else each[index] for each in self.tensors[1:])
        return QuantizedWeight(self.quantization, self.data[index], *others)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        """[N, K], or a stack of those."""
        shape = (*self.data.shape[:-2], self.quantization.N, self.quantization.K)
        return _DEQUANTIZE([New(shape, dtype)], *self.tensors, tuple(self.quantization))[0]


def dequantize_rows(weight: QuantizedWeight, first: int, end: int) -> torch.Tensor:
    """Some rows of one matrix in fp32, with PyTorch, and without the row scales. `first` starts a row tile."""
    (format, _, K, block_rows, group, _), scales = weight.quantization, weight.scales
    if format == BYTES:
        values = weight.data[first:end].float()
        if scales is None:
            return values
        scales = scales[torch.arange(first, end, device=scales.device) // block_rows]
        return values.mul_(scales.repeat_interleave(group, 1)[:, :K])
    assert scales is not None
    rows, tiles, padded = end - first, slice(first // TILE_ROWS, cdiv(end, TILE_ROWS)), cdiv(K, STEP) * STEP
    pairs = repacked.restore(weight.data[tiles], rows, padded // 2, is_fp4=format != "int4")
    scales = repacked.restore_groups(scales[tiles], group)[:rows].contiguous()
    if format != "int4":
        return reference.unpack_fp4(pairs, scales, padded, 0, padded // group, group, 1)[:, :K]
    zeros = 8 if weight.zeros is None else repacked.restore_groups(weight.zeros[tiles], group)[:rows, :, None]
    codes = torch.stack([pairs & 15, pairs >> 4], -1).view(rows, -1, group)
    return codes.float().sub_(zeros).mul_(scales[..., None]).flatten(1)[:, :K]


@jit
def dequantize_repacked(
    out: tl.tensor, weights: tl.tuple, row_scales: tl.tensor, N: tl.tensor, K: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, DIVIDES: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (blocks of rows, steps, matrices)."""
    matrix, row_tiles, k = tl.program_id(2).to(tl.int64), tl.cdiv(N, 16), tl.program_id(1) * 128
    tiles = matrix * row_tiles + tl.minimum(tl.program_id(0) * TILES + tl.arange(0, TILES), row_tiles - 1)
    rows = tl.program_id(0) * TILES * 16 + tl.arange(0, TILES * 16)[:, None]
    for half in tl.static_range(2):
        values = fragments.load(
            weights, tiles, tl.full((TILES,), k, tl.int32), half, K, True, tl.float32, FORMAT, GROUP, 0
        )
        if row_scales is not None:
            scales = tl.load(row_scales + matrix * N + rows, rows < N, 1.0)
            values = tl.div_rn(values, scales) if DIVIDES else values * scales
        columns = k + 64 * half + tl.arange(0, 64)[None, :]
        tl.store(out + (matrix * N + rows) * K + columns, values, (rows < N) & (columns < K))


def _dequantize(out: torch.Tensor, data: torch.Tensor, scales: Any, zeros: Any, row_scales: Any, fields: Any) -> None:
    format, N, K, _, group, divides = quantization = Quantization(*fields)
    if format != BYTES and not reference.runs_on_torch(out):
        grid = cdiv(N, _TILES_OF_A_PROGRAM * TILE_ROWS), cdiv(K, STEP), out.numel() // (N * K)
        dequantize_repacked[grid](
            out, (data, scales, zeros), row_scales, N, K, format, group, divides, _TILES_OF_A_PROGRAM
        )
        return
    weight = QuantizedWeight(quantization, data, scales, zeros, row_scales)
    for index, target in enumerate(out.view(-1, N, K)):
        matrix = weight.matrix(index) if out.ndim > 2 else weight
        values = dequantize_rows(matrix, 0, N)
        if matrix.row_scales is not None:
            values = (values.div_ if divides else values.mul_)(matrix.row_scales[:, None])
        target.copy_(values)


_DEQUANTIZE = Handwritten("quant.dequantize_weight", _dequantize)
