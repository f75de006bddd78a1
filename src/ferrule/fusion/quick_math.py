"""Cheaper forms of some functions. A GPU has about six instructions to spend for each byte that a kernel moves.

Each is within a few units in the last place of float32, since later operators may magnify its error.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ferrule.math import cast
from ferrule.ops.half_precision import logistic
from ferrule.quant.codes import to_e4m3


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    """Below 0.4, where the difference would cancel, it is a least-squares polynomial."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, -0.047778439, 0.13277238), square, -0.33331859), square, 1.0)
    difference = tl.fma(libdevice.fast_dividef(1.0, tl.exp2(x * 2.8853900817779268) + 1), -2.0, 1.0)
    return tl.where(square < 0.16, x * series, difference)


@triton.jit
def peak_and_total(peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Ends an online softmax. An infinite peak makes the sum NaN, as subtracting it first would."""
    return peak, total + (peak - peak)


@triton.jit
def quick_silu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    """For half types, with the sigmoid that `silu` has, so that a kernel with both computes it once."""
    gate = logistic(x, x)
    return grad.to(tl.float32) * gate * tl.fma(x.to(tl.float32), 1 - gate, 1.0)


@triton.jit
def shared_div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """For many `x` and one `y`: a multiplication, corrected by its remainder so that ties stay ties."""
    scale = tl.where(tl.abs(y) < 2.0**-100, 2.0**32, tl.where(tl.abs(y) > 2.0**100, 2.0**-32, 1.0))
    x, y = x * scale, y * scale  # so that the reciprocal is a normal number
    inverse = 1.0 / y
    quotient = x * inverse
    corrected = tl.fma(tl.fma(quotient, y * -1.0, x), inverse, quotient)
    return tl.where(tl.abs(corrected) > 0, corrected, quotient)  # infinities give NaN, and a zero may lose its sign


@triton.jit
def e4m3_codes(x: tl.tensor, IN_HARDWARE: tl.constexpr, SATURATE: tl.constexpr) -> tl.tensor:
    """The instruction always saturates. Otherwise an overflow is NaN, whose code follows the largest value's."""
    x = cast(x, tl.float32)
    codes = to_e4m3(x, IN_HARDWARE)
    return codes if SATURATE else codes | (tl.abs(x) > 464).to(tl.uint8)
