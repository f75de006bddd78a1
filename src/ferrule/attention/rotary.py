"""Rotary position embedding inside a kernel.

An angle is a 32-bit fraction of a turn, so position times frequency wraps round by itself, and long positions lose
nothing to a range reduction.
"""

import triton
import triton.language as tl


@triton.jit
def cos_sin(positions: tl.tensor, frequencies: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The cosine and sine of each position times each frequency. Positions may be negative."""
    phase = positions.to(tl.uint32)[:, None] * frequencies.to(tl.uint32)[None, :]
    half = phase.to(tl.int32).to(tl.float32) * (3.141592653589793 / 2**32)  # within a quarter turn of zero
    z = half * half
    sin = half * (1 - z * (1 / 6 - z * (1 / 120 - z * (1 / 5040 - z * (1 / 362880 - z * (1 / 39916800))))))
    cos = 1 - z * (1 / 2 - z * (1 / 24 - z * (1 / 720 - z * (1 / 40320 - z * (1 / 3628800 - z * (1 / 479001600))))))
    return (cos - sin) * (cos + sin), 2 * sin * cos


@triton.jit
def rotate_by(x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    wide_x, wide_y = x.to(tl.float32), y.to(tl.float32)
    return (wide_x * cos - wide_y * sin).to(x.dtype), (wide_y * cos + wide_x * sin).to(x.dtype)


@triton.jit
def rotate(x: tl.tensor, y: tl.tensor, positions: tl.tensor, frequencies: tl.tensor) -> tl.tuple:
    cos, sin = cos_sin(positions, frequencies)
    return rotate_by(x, y, cos, sin)
