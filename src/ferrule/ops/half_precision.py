"""Helpers for fp16 and bf16: conversions, and fast approximations where libdevice would make a kernel compute-bound.

Each approximation takes x in its tensor's dtype, and returns fp32 or fp64.
"""

import triton
import triton.language as tl

from ferrule import math as fm


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """Half types as fp32."""
    return x.to(tl.float32) if x.dtype.is_fp16() or x.dtype.is_bf16() else x


@triton.jit
def rounded(number: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Rounds a threshold to the tensor's dtype, before it is compared with the elements."""
    return widened(fm.cast(number, like.dtype))


@triton.jit
def _logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def logistic(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """sigmoid(x), as accurate as the dtype of `like` needs."""
    return _logistic(widened(x)) if like.dtype.primitive_bitwidth == 16 else fm.sigmoid(x)


@triton.jit
def hyperbolic_tangent(x: tl.tensor) -> tl.tensor:
    if x.dtype.primitive_bitwidth == 16:
        a = widened(x)
        return tl.where(tl.abs(a) < 0.04, a * (1 - a * a * (1 / 3)), 2 * _logistic(2 * a) - 1)
    else:
        return fm.tanh(x)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    a = widened(x)
    if x.dtype.primitive_bitwidth == 16:
        # Abramowitz and Stegun's 26.2.17 is within 1e-7, as is 1 + erf in fp32.
        t = 1 / (1 + 0.2316419 * tl.abs(a))
        series = 0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        tail = t * series * tl.exp2(a * a * -0.7213475204444817 - 1.3257480647361595)
        return tl.where(a < 0, tail, 1 - tail)
    else:
        return 0.5 * (1 + tl.erf(a * 0.7071067811865476))
