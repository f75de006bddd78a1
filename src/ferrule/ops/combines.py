"""The states that several reductions and scans share, with the functions that start and combine them."""

import math

import torch
import triton
import triton.language as tl

from ferrule import math as fm
from ferrule.codegen.rows.stages import row_map_of, vector_map_of
from ferrule.codegen.rows.within_blocks import chunks_max, chunks_sum
from ferrule.math.arithmetic import larger

NO_EXPONENTIALS = (-math.inf, 0)
NO_MOMENTS = (0, 0, 0)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LARGEST_FLOAT32, _LARGEST_FLOAT64 = (tl.constexpr(torch.finfo(each).max) for each in (torch.float32, torch.float64))


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def comparable(input: tl.tensor) -> tl.tensor:
    """Booleans as integers."""
    return input.to(tl.int32) if input.dtype.is_bool() else input


@triton.jit
def one_if_nonzero(input: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Uses the dtype of `count`, which is wide enough for the total."""
    return (input != 0).to(count.dtype)


@triton.jit
def square(input: tl.tensor) -> tl.tensor:
    return input * input


@triton.jit
def average(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    return fm.div(total, count.to(total.dtype))


@triton.jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    """exp2 flushes subnormal results. Squaring the root gets them back, in fewer instructions than `tl.exp` takes."""
    return square(tl.exp2(x * (_LOG2_E / 2))) if x.dtype.is_fp32() else fm.exp(x)


@triton.jit
def one_exponential(input: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return input, tl.full(input.shape, 1, input.dtype)


@vector_map_of(one_exponential)
@triton.jit
def exponentials_of_vectors(input: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    peak = tl.reduce(input, 2, larger)
    gap = input - peak[:, :, None]
    total = tl.sum(tl.exp2(gap * _LOG2_E) if input.dtype.is_fp32() else fm.exp(gap), 2)
    return peak, tl.where(total != total, 1, total)  # an infinite peak, whose gap from itself is NaN


@row_map_of(one_exponential)
@triton.jit
def _exponentials_of_rows(chunks: tl.tuple, masks: tl.tuple, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A softmax takes the same `quick_exp` of each element, so the compiler computes it once."""
    peak = chunks_max([tl.reduce(x, 2, larger) for x in chunks], masks)
    total = chunks_sum([tl.sum(quick_exp(x - peak[:, :, None]), 2) for x in chunks], masks)
    return peak, tl.where(total != total, 1, total)


@triton.jit
def add_exponentials(m: tl.tensor, s: tl.tensor, n: tl.tensor, t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A state (m, s) stands for s * exp(m), where m is the largest exponent. A NaN stays in m."""
    gap = tl.abs(m - n)
    # The minimum turns the NaN of equal infinities into 0. Unlike exp, exp2 spends nothing on subnormal results.
    scale = tl.exp2(tl.minimum(gap * -_LOG2_E, 0)) if m.dtype.is_fp32() else fm.exp(tl.minimum(-gap, 0))
    first = m > n
    return larger(m, n), tl.where(first, s + t * scale, t + s * scale)


@triton.jit
def log_of_exponentials(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    return peak + fm.log(total)


@triton.jit
def one_sample(input: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The Welford state of one element. `input - input` makes the deviation of an infinity NaN."""
    return input, input - input, tl.full(input.shape, 1, input.dtype)


@vector_map_of(one_sample)
@triton.jit
def _moments_of_vectors(input: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    mean = tl.sum(input * (1 / input.shape[2]), 2)
    return mean, tl.sum(square(input - mean[:, :, None]), 2), tl.full(mean.shape, input.shape[2], input.dtype)


@row_map_of(one_sample)
@triton.jit
def _moments_of_rows(chunks: tl.tuple, masks: tl.tuple, count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The corrected two-pass algorithm: the sum of the deviations makes up for the rounding of the first mean."""
    DTYPE: tl.constexpr = chunks[0].dtype
    LARGEST: tl.constexpr = _LARGEST_FLOAT32 if DTYPE.is_fp32() else _LARGEST_FLOAT64
    HUGE: tl.constexpr = 2.0**64 if DTYPE.is_fp32() else 2.0**512
    n = count.to(DTYPE)
    first = chunks_sum([tl.sum(x * (1 / n), 2) for x in chunks], masks)
    # In a constant row of huge values, the first mean's rounding would overflow, itself or when squared.
    largest, huge = tl.full(first.shape, LARGEST, DTYPE), tl.full(first.shape, HUGE, DTYPE)
    mean, is_huge = tl.minimum(tl.maximum(first, -largest), largest), tl.abs(first) > huge
    scale, unit = tl.where(is_huge, tl.full(first.shape, 1 / HUGE, DTYPE), 1), tl.where(is_huge, huge, 1)
    deviations = [x * scale[:, :, None] - (mean * scale)[:, :, None] for x in chunks]
    excess = chunks_sum([tl.sum(x, 2) for x in deviations], masks)
    squares = chunks_sum([tl.sum(square(x), 2) for x in deviations], masks)
    shift = fm.div(excess, n)  # exact for a constant row, whose variance must be 0
    corrected = tl.maximum(squares - excess * shift, 0) * unit * unit
    return (
        tl.where(tl.abs(excess) < float("inf"), mean + shift * unit, first),
        tl.where(squares < float("inf"), corrected, squares + (first - first)),  # NaN for an infinite element
        tl.full(mean.shape, n, DTYPE),
    )


@triton.jit
def add_moments(
    mean_a: tl.tensor, squares_a: tl.tensor, n_a: tl.tensor, mean_b: tl.tensor, squares_b: tl.tensor, n_b: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Welford's merge of (mean, sum of squared deviations, count). Plain sums of squares would cancel."""
    n, step = n_a + n_b, mean_b - mean_a
    shift = tl.where(n_b == 0, 0, step * tl.where(n_a == 0, 1, n_b / n))
    return mean_a + shift, squares_a + squares_b + shift * n_a * step, n
