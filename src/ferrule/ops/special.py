"""Error, gamma and Bessel functions, and their relatives."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ferrule import math as fm
from ferrule.ops.groups import Group

group = Group("Special functions")
_SPECIAL = "torch.special"


@group.operator("INT_TO_FLOAT")
def erf(input: tl.tensor) -> tl.tensor:
    return fm.erf(input)


@group.operator("INT_TO_FLOAT")
def erfc(input: tl.tensor) -> tl.tensor:
    return fm.erfc(input)


@group.operator("INT_TO_FLOAT")
def erfinv(input: tl.tensor) -> tl.tensor:
    return fm.erfinv(input)


@group.operator("INT_TO_FLOAT")
def lgamma(input: tl.tensor) -> tl.tensor:
    return fm.lgamma(input)


@group.operator("INT_TO_FLOAT", module=_SPECIAL)
def erfcx(input: tl.tensor) -> tl.tensor:
    return libdevice.erfcx(input)


@group.operator("INT_TO_FLOAT", module=_SPECIAL)
def ndtr(input: tl.tensor) -> tl.tensor:
    return 0.5 * fm.erfc(input * -0.7071067811865476)


@group.operator("INT_TO_FLOAT", module=_SPECIAL)
def log_ndtr(input: tl.tensor) -> tl.tensor:
    t = input * 0.7071067811865476
    far_left = fm.log(0.5 * libdevice.erfcx(-t)) - t * t  # There the probability itself would underflow.
    return tl.where(input < -1, far_left, fm.log1p(-0.5 * fm.erfc(t)))


@group.operator("INT_TO_FLOAT", module=_SPECIAL)
def entr(input: tl.tensor) -> tl.tensor:
    return tl.where(input < 0, -float("inf"), tl.where(input == 0, 0, -input * fm.log(input)))


@group.operator("INT_TO_FLOAT", module=_SPECIAL, either="input other")
def xlog1py(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where((input == 0) & (other == other), 0, input * fm.log1p(other))


@triton.jit
def _positive_digamma(x: tl.tensor) -> tl.tensor:
    """Ten steps of psi(x) = psi(x + 1) - 1/x bring any x to where Stirling's series is exact in float64."""
    steps = tl.zeros_like(x)
    for step in range(10):
        steps += 1 / (x + step)
    far = x + 10
    s = 1 / (far * far)
    series = 1 / 240 - s * (1 / 132 - s * (691 / 32760 - s * (1 / 12)))
    series = s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * series)))
    return fm.log(far) - 0.5 / far - series - steps


@group.operator("INT_TO_FLOAT")
def digamma(input: tl.tensor) -> tl.tensor:
    value = _positive_digamma(tl.where(input < 0, 1 - input, input))
    offset = input - fm.round(input)  # exact, and with the same tangent
    reflected = tl.where(offset == 0, float("nan"), value - 3.141592653589793 / fm.tan(offset * 3.141592653589793))
    return tl.where(input == 0, fm.div(-1, input), tl.where(input < 0, reflected, value))


@triton.jit
def scaled_bessel(size: tl.tensor, unscaled: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """I(size) / e^size. Hankel's expansion takes over well before I overflows."""
    step = 1 / (8 * size)
    series = tl.zeros_like(size) + 1
    for k in tl.static_range(12, 0, -1):
        series = 1 + series * step * (((2 * k - 1) * (2 * k - 1) - 4 * ORDER * ORDER) / k)
    return tl.where(size < 50, unscaled * fm.exp(-size), series * 0.3989422804014327 * fm.rsqrt(size))


@triton.jit
def _unless_infinite(x: tl.tensor, value: tl.tensor) -> tl.tensor:
    """NaN where x is infinite, as PyTorch's Bessel functions give."""
    return tl.where(fm.isinf(x), float("nan"), value)


@group.operator("INT_TO_FLOAT")
def i0(input: tl.tensor) -> tl.tensor:
    return _unless_infinite(input, libdevice.cyl_bessel_i0(input))


@group.operator("INT_TO_FLOAT", module=_SPECIAL)
def i0e(input: tl.tensor) -> tl.tensor:
    return scaled_bessel(tl.abs(input), libdevice.cyl_bessel_i0(input), 0)


@group.operator("INT_TO_FLOAT", module=_SPECIAL)
def i1(input: tl.tensor) -> tl.tensor:
    return _unless_infinite(input, libdevice.cyl_bessel_i1(input))


@group.operator("INT_TO_FLOAT", module=_SPECIAL)
def i1e(input: tl.tensor) -> tl.tensor:
    return fm.copysign(scaled_bessel(tl.abs(input), libdevice.cyl_bessel_i1(input), 1), input)
