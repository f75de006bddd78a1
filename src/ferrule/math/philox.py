"""Random numbers as pure functions of a 64-bit key and an element's index, from Philox4x32-10.

The key's stream is the four words of counter 0, then those of counter 1, and so on. An element takes one word of it,
or two in float64. So a value depends on neither layout nor tile, and a backward can compute it again. Neighbours
share a counter, and the compiler evaluates it once where a thread holds them together, as it does in a vector.
"""

import triton
import triton.language as tl

from ferrule.math.elementary import cos, log


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x.to(tl.uint32), (x.to(tl.uint64) >> 32).to(tl.uint32)


@triton.jit
def _unsigned(index: tl.tensor) -> tl.tensor:
    """Its quotients are shifts to LLVM, which then finds the equal ones among a thread's vectors."""
    return index.to(tl.uint64 if index.dtype.primitive_bitwidth == 64 else tl.uint32)


@triton.jit
def _words(key: tl.tensor, index: tl.tensor, SHARING: tl.constexpr) -> tl.tuple:
    """The four words of a counter that SHARING elements have. `tl.philox` would take twice the multiplications."""
    # Triton sees that neighbours' quotients are equal, but not their shifts.
    a, b = _halves(_unsigned(index) // SHARING)
    c, d = tl.zeros_like(a), tl.zeros_like(a)
    low_key, high_key = _halves(key)
    for _ in tl.static_range(10):
        first_low, first_high = _halves(a.to(tl.uint64) * 0xD2511F53)
        second_low, second_high = _halves(c.to(tl.uint64) * 0xCD9E8D57)
        a, b, c, d = second_high ^ b ^ low_key, second_low, first_high ^ d ^ high_key, first_low
        low_key = tl.add(low_key, 0x9E3779B9, sanitize_overflow=False)
        high_key = tl.add(high_key, 0xBB67AE85, sanitize_overflow=False)
    return a, b, c, d


@triton.jit
def _pair(key: tl.tensor, index: tl.tensor, SHARING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The element's half of its counter's words."""
    a, b, c, d = _words(key, index, SHARING)
    first = (index & (SHARING // 2)) == 0
    return tl.where(first, a, c), tl.where(first, b, d)


@triton.jit
def _joined(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (high.to(tl.uint64) << 32) | low.to(tl.uint64)


@triton.jit
def random_word(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The stream's uint32 at this index."""
    even, odd = _pair(key, index, 4)
    return tl.where((index & 1) == 0, even, odd)


@triton.jit
def random_pair(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The stream's uint64 at this index."""
    low, high = _pair(key, index, 2)
    return _joined(low, high)


@triton.jit
def uniform(key: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Uniform in [0, 1). Half types round down, so none reaches 1, and each t that they hold has P(u < t) = t."""
    if DTYPE.is_fp64():
        return (random_pair(key, index) >> 11).to(tl.float64) * 2.0**-53
    else:
        bits = ((random_word(key, index) >> 8).to(tl.float32) * 2.0**-24).to(tl.int32, bitcast=True)
        DROPPED: tl.constexpr = 23 - DTYPE.fp_mantissa_width
        return (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True).to(DTYPE)


@triton.jit
def _cos_of_turns(turns: tl.tensor) -> tl.tensor:
    """In float32, within half a turn of 0. The sine's series needs none of the range reduction that `cos` does."""
    x = (0.25 - tl.abs(turns)) * 6.283185307179586
    square = x * x
    series = 1 / 120 + square * (-1 / 5040 + square * (1 / 362880 - square * (1 / 39916800)))
    return x + x * square * (square * series - 1 / 6)


@triton.jit
def normal(key: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Standard normal, in float64 for that DTYPE and otherwise in float32.

    By Box-Muller: two neighbours share a radius and an angle. The odd one goes back a quarter turn, for the sine.
    """
    if DTYPE.is_fp64():
        a, b, c, d = _words(key, index, 2)
        fraction = (_joined(a, b).to(tl.float64) + 0.5) * 2.0**-64
        turns = (_joined(c, d) - ((index & 1).to(tl.uint64) << 62)).to(tl.int64).to(tl.float64) * 2.0**-64
        cosine = cos(turns * 6.283185307179586)
    else:
        a, b = _pair(key, index, 4)
        fraction = (a.to(tl.float32) + 0.5) * 2.0**-32
        angle = tl.sub(b, (index & 1).to(tl.uint32) << 30, sanitize_overflow=False)
        cosine = _cos_of_turns(angle.to(tl.int32).to(tl.float32) * 2.0**-32)
    return tl.sqrt(-2 * log(fraction)) * cosine
