"""The kernels that quantize to FP4 and back. A program takes ROWS rows of COLUMNS blocks."""

import torch
import triton
import triton.language as tl

from ferrule.kernel.decorators import jit
from ferrule.math.arithmetic import larger
from ferrule.quant.codes import (
    NVFP4_BLOCK,
    decode,
    decode_scale,
    encode,
    encode_scale,
    prescaling,
    ratio,
    scale_column_offset,
    scale_row_offset,
    times,
)
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_TILE = 8192


def tiling(rows: int, width: int, block: int, tile_rows: int) -> tuple[int, dict[str, int]]:
    """The grid size for `rows` rows of `width` scales, and the kernels' constexprs."""
    columns = min(next_power_of_2(width), 2048 // block)
    height = _TILE // (columns * block)
    constants = {"BLOCK": block, "TILE_ROWS": tile_rows, "ROWS": height, "COLUMNS": columns}
    return cdiv(rows, height) * cdiv(width, columns), constants


def split_global_scale(scale: torch.Tensor | float | None) -> tuple[torch.Tensor | None, float]:
    """Returns (tensor, 1.0) or (None, number), since an operator's schema has no union type."""
    return (scale, 1.0) if isinstance(scale, torch.Tensor) else (None, 1.0 if scale is None else float(scale))


def rows_per_scale(rows: int, global_scales: torch.Tensor | None) -> int | None:
    return None if global_scales is None or global_scales.numel() == 1 else rows // global_scales.numel()


@triton.jit
def _block_coords(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(width, COLUMNS)
    block = tl.arange(0, ROWS * COLUMNS)[:, None]
    return tl.program_id(0) // across * ROWS + block // COLUMNS, tl.program_id(0) % across * COLUMNS + block % COLUMNS


@triton.jit
def _global_scale(given: tl.tensor, row: tl.tensor, rows: tl.tensor, rows_per_scale: tl.tensor) -> tl.tensor:
    """`given` is a number or a pointer. With `rows_per_scale`, it points at one scale for each that many rows."""
    if rows_per_scale is not None:
        return tl.load(given + row // rows_per_scale, row < rows, other=1.0)
    elif given.dtype.is_ptr():
        return tl.load(given)
    else:
        return given


@jit(do_not_specialize=["rows", "padded_rows"])
def quantize_fp4(
    x: tl.tensor,
    global_scale: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    length: tl.tensor,
    packed_length: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    rows_per_scale: tl.tensor,
    BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IN_HARDWARE: tl.constexpr,
) -> None:
    PIECE: tl.constexpr = 8
    row, column = _block_coords(width, ROWS, COLUMNS)
    # Each load takes one vector of a block, so that one thread holds the whole block and computes its scale once.
    pieces = ()  # type: tl.tuple
    for index in tl.static_range(BLOCK // PIECE):
        at = column * BLOCK + (index * PIECE + tl.arange(0, PIECE)[None, :])
        piece = tl.load(x + row.to(tl.int64) * row_stride + at.to(tl.int64) * stride, (row < rows) & (at < length), 0.0)
        pieces = pieces + (piece.to(tl.float32),)
    magnitudes = tl.abs(pieces[0])
    for index in tl.static_range(1, len(pieces)):
        magnitudes = larger(magnitudes, tl.abs(pieces[index]))
    amax = tl.reduce(magnitudes, 1, larger, keep_dims=True)

    if BLOCK == NVFP4_BLOCK:
        tensor_scale = _global_scale(global_scale, row, rows, rows_per_scale)
        prescale, power = prescaling(tensor_scale)
        byte = encode_scale(amax * power, tensor_scale * prescale, BLOCK, IN_HARDWARE)
        factor = ratio(tensor_scale * prescale, decode_scale(byte, BLOCK, IN_HARDWARE))
    else:
        byte, power = encode_scale(amax, None, BLOCK, IN_HARDWARE), 1.0
        factor = ((254 - byte.to(tl.int32)) << 23).to(tl.float32, bitcast=True)
    scale_offset = scale_row_offset(row, width, TILE_ROWS) + scale_column_offset(column, TILE_ROWS)
    tl.store(scales + scale_offset, byte, (row < padded_rows) & (column < width))

    packed = ()  # type: tl.tuple
    for index in tl.static_range(len(pieces)):
        magnitude = times(tl.abs(pieces[index]), factor) if BLOCK == NVFP4_BLOCK else tl.abs(pieces[index]) * factor
        even, odd = encode(magnitude, power, pieces[index]).reshape(ROWS * COLUMNS, PIECE // 2, 2).split()
        packed = packed + ((even + odd * 16).to(tl.uint8),)
    if len(packed) == 4:
        joined = tl.join(tl.join(packed[0], packed[1]), tl.join(packed[2], packed[3])).permute(0, 3, 2, 1)
    else:
        joined = tl.join(packed[0], packed[1]).permute(0, 2, 1)
    at = column * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    mask = (row < rows) & (at < packed_length)
    tl.store(data + row.to(tl.int64) * packed_length + at, joined.reshape(ROWS * COLUMNS, BLOCK // 2), mask)


@jit(do_not_specialize=["rows", "start_row"])
def dequantize_fp4(
    data: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    start_row: tl.tensor,
    length: tl.tensor,
    packed_length: tl.tensor,
    width: tl.tensor,
    rows_per_scale: tl.tensor,
    BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _block_coords(width, ROWS, COLUMNS)
    at = column * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    packed = tl.load(data + row.to(tl.int64) * packed_length + at, (row < rows) & (at < packed_length))
    scale_offset = scale_row_offset(row + start_row, width, TILE_ROWS) + scale_column_offset(column, TILE_ROWS)
    scale = decode_scale(tl.load(scales + scale_offset, (row < rows) & (column < width)), BLOCK, False)
    values = tl.interleave(decode(packed), decode(packed >> 4)) * scale
    if BLOCK == NVFP4_BLOCK:
        values = tl.div_rn(values, _global_scale(global_scale, row, rows, rows_per_scale))
    at = column * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row.to(tl.int64) * length + at, values, (row < rows) & (at < length))
