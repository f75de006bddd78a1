"""The states that several reductions and scans share, with the functions that start and combine them."""

import math

import triton
import triton.language as tl

from ferrule import math as fm
from ferrule.codegen.rows.stages import vector_map_of
from ferrule.math.arithmetic import larger

NO_EXPONENTIALS = (-math.inf, 0)
NO_MOMENTS = (0, 0, 0)
_LOG2_E = tl.constexpr(math.log2(math.e))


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


@triton.jit
def add_moments(
    mean_a: tl.tensor, squares_a: tl.tensor, n_a: tl.tensor, mean_b: tl.tensor, squares_b: tl.tensor, n_b: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Welford's merge of (mean, sum of squared deviations, count). Plain sums of squares would cancel."""
    n, step = n_a + n_b, mean_b - mean_a
    shift = tl.where(n_b == 0, 0, step * tl.where(n_a == 0, 1, n_b / n))
    return mean_a + shift, squares_a + squares_b + shift * n_a * step, n
