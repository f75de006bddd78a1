"""FP4 encoding: e2m1 values, two per byte with the even one in the low nibble, and their block scales."""

import torch
import triton
import triton.language as tl

from ferrule.hardware.properties import Properties, device
from ferrule.math import float_to_fp8, fp8_to_float

# The number of elements that share a scale. The kernels tell the formats apart by block size.
NVFP4_BLOCK, MXFP4_BLOCK = tl.constexpr(16), tl.constexpr(32)
# Adding this rounds an fp32 to an integer, ties to even, and leaves that in the low bits.
_ROUNDER = tl.constexpr(2.0**23)


def converts_fp8(where: torch.device | Properties) -> bool:
    """Whether the device has instructions for e4m3 and e5m2, which the kernels call IN_HARDWARE."""
    found = device(where)
    return found.vendor == "nvidia" and "fp8" in found.features


@triton.jit
def prescaling(scale: tl.tensor) -> tl.tuple:
    """A power of two that moves `scale` far enough from fp32's limits for `ratio`, and the inverse of that power.

    For a negative scale the power is NaN, and so is all that it quantizes.
    """
    large, small = scale > 2.0**64, scale < 2.0**-64
    return (
        tl.where(large, 2.0**-64, tl.where(small, tl.where(scale < 0, float("nan"), 2.0**64), 1.0)),
        tl.where(large, 2.0**64, tl.where(small, 2.0**-64, 1.0)),
    )


@triton.jit
def ratio(top: tl.tensor, bottom: tl.tensor) -> tl.tuple:
    """top / bottom as a (high, low) pair of floats, for `times`. It is 0 unless bottom is positive."""
    reciprocal = tl.where(bottom > 0, 1.0 / bottom, 0.0)
    high = top * reciprocal
    return high, tl.fma(high, bottom * -1.0, top) * reciprocal


@triton.jit
def times(x: tl.tensor, factor: tl.tuple) -> tl.tensor:
    """x times a `ratio`. As accurate as a division, so ties stay ties, at the cost of two multiplications."""
    return tl.fma(x, factor[0], x * factor[1])


@triton.jit
def to_e4m3(x: tl.tensor, IN_HARDWARE: tl.constexpr) -> tl.tensor:
    return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if IN_HARDWARE else float_to_fp8(x, "float8_e4m3fn", True)


@triton.jit
def encode(magnitude: tl.tensor, power: tl.tensor, signed: tl.tensor) -> tl.tensor:
    """The nearest e2m1 code for magnitude * power, with the sign of `signed`, in the low byte of a uint32.

    The code is the minimum of four linear functions of the value, so rounding it sends a tie to the even code.
    """
    code = tl.minimum(magnitude * (power * 2.0) + _ROUNDER, magnitude * power + (_ROUNDER + 2))
    code = tl.minimum(code, tl.minimum(magnitude * (power * 0.5) + (_ROUNDER + 4), _ROUNDER + 7))
    return code.to(tl.uint32, bitcast=True) | (signed.to(tl.uint32, bitcast=True) >> 28 & 8)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    """The fp32 values of the low nibbles. A code's bits are those of a subnormal or tiny fp16."""
    codes = codes.to(tl.uint16)
    return ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@triton.jit
def encode_scale(amax: tl.tensor, global_scale: tl.tensor, BLOCK: tl.constexpr, IN_HARDWARE: tl.constexpr) -> tl.tensor:
    """The scale byte for a block with this amax."""
    if BLOCK == NVFP4_BLOCK:
        finite = tl.minimum(amax, 1e4 / global_scale, tl.PropagateNan.ALL)  # far past the largest scale
        # A bit operation on this byte makes ptxas 12.8 miscompile the conversion.
        return to_e4m3(times(finite, ratio(global_scale, tl.full((), 6.0, tl.float32))), IN_HARDWARE)
    else:
        # 6 is 1.5 * 2**2, so the exponent rounds up once the fraction is past a half.
        bits = amax.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        return tl.where(bits >= 0x7F800000, 0xFF, tl.maximum(((bits + 0x3FFFFF) >> 23) - 2, 0)).to(tl.uint8)


@triton.jit
def decode_scale(byte: tl.tensor, BLOCK: tl.constexpr, IN_HARDWARE: tl.constexpr) -> tl.tensor:
    if BLOCK == NVFP4_BLOCK:
        return (
            byte.to(tl.float8e4nv, bitcast=True).to(tl.float32) if IN_HARDWARE else fp8_to_float(byte, "float8_e4m3fn")
        )
    else:
        bits = tl.where(byte == 0xFF, 0x7FC00000, tl.maximum(byte.to(tl.int32) << 23, 1 << 22))
        return bits.to(tl.float32, bitcast=True)


@triton.jit
def scale_row_offset(row: tl.tensor, width: tl.tensor, TILE_ROWS: tl.constexpr) -> tl.tensor:
    """Plus `scale_column_offset`, a scale's byte offset. `width` includes padding. A linear layout has TILE_ROWS=1."""
    first = (row // TILE_ROWS * TILE_ROWS).to(tl.int64) * width
    if TILE_ROWS == 128:
        return first + (row % 32 * 16 + row % 128 // 32 * 4)
    else:
        return first + row % TILE_ROWS * 4


@triton.jit
def scale_column_offset(column: tl.tensor, TILE_ROWS: tl.constexpr) -> tl.tensor:
    return column if TILE_ROWS == 1 else column // 4 * (4 * TILE_ROWS) + column % 4
