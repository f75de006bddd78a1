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


@triton.jit
def cached_cos_sin(
    cache: tl.tensor, rows: tl.tensor, position: tl.tensor, DIMS: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of a cos and sin cache for one position or a column of them. NaN for a position that it lacks."""
    pairs = tl.arange(0, PAIRS)[None, :]
    row, held = cache + position.to(tl.int64) * DIMS + pairs, (position >= 0) & (position < rows) & (pairs < DIMS // 2)
    return tl.load(row, held, float("nan")), tl.load(row + DIMS // 2, held, float("nan"))


@triton.jit
def load_pairs(
    heads: tl.tensor, inside: tl.tensor, DIMS: tl.constexpr, INTERLEAVE: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and second members of each head's pairs. `heads` is a column of pointers, and `inside` its mask."""
    if INTERLEAVE:  # One dense load, since loads with a stride of 2 are not vectorized.
        dims = tl.arange(0, 2 * PAIRS)[None, :]
        x, y = tl.split(tl.load(heads + dims, inside & (dims < DIMS), 0).reshape(heads.shape[0], PAIRS, 2))
    else:
        pairs = tl.arange(0, PAIRS)[None, :]
        mask = inside & (pairs < DIMS // 2)
        x, y = tl.load(heads + pairs, mask, 0), tl.load(heads + DIMS // 2 + pairs, mask, 0)
    return x, y


@triton.jit
def store_pairs(
    heads: tl.tensor, inside: tl.tensor, x: tl.tensor, y: tl.tensor, DIMS: tl.constexpr, INTERLEAVE: tl.constexpr
) -> None:
    if INTERLEAVE:
        dims = tl.arange(0, 2 * x.shape[1])[None, :]
        tl.store(heads + dims, tl.join(x, y).reshape(x.shape[0], 2 * x.shape[1]), inside & (dims < DIMS))
    else:
        pairs = tl.arange(0, x.shape[1])[None, :]
        tl.store(heads + pairs, x, inside & (pairs < DIMS // 2))
        tl.store(heads + DIMS // 2 + pairs, y, inside & (pairs < DIMS // 2))
