"""Gradients that are one generated kernel each. At poles and zeros they follow PyTorch's conventions."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ferrule import math as fm
from ferrule.ops.activations import gelu_argument
from ferrule.ops.elementwise import Function, Rules, make_kernel
from ferrule.ops.special import scaled_bessel


def _kernel(scalar: Function) -> Function:
    return make_kernel("gradient", scalar, Rules(either="input other exponent"))


@_kernel
def pow_base(grad: tl.tensor, input: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.where(exponent == 0, 0, grad * (exponent * fm.pow(input, exponent - 1)))


@_kernel
def pow_exponent(grad: tl.tensor, input: tl.tensor, exponent: tl.tensor, result: tl.tensor) -> tl.tensor:
    return grad * tl.where((input == 0) & (exponent >= 0), 0, result * fm.log(input))


@triton.jit
def _inverse_square_length(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    square = x * x + y * y
    return tl.where(square == 0, 0, fm.div(1, square))


@_kernel
def atan2_input(grad: tl.tensor, input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return grad * other * _inverse_square_length(input, other)


@_kernel
def atan2_other(grad: tl.tensor, input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return -grad * input * _inverse_square_length(input, other)


@_kernel
def xlogy_input(grad: tl.tensor, input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where(((input == 0) & (other <= 0)) | ((grad == 0) & (other == other)), 0, grad * fm.log(other))


@_kernel
def xlogy_other(grad: tl.tensor, input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.div(grad * input, other)


@_kernel
def xlog1py_input(grad: tl.tensor, input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where(((input == 0) & (other <= -1)) | ((grad == 0) & (other == other)), 0, grad * fm.log1p(other))


@_kernel
def xlog1py_other(grad: tl.tensor, input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return fm.div(grad * input, other + 1)


@_kernel
def sinc(grad: tl.tensor, input: tl.tensor) -> tl.tensor:
    turn = input * 3.141592653589793
    return tl.where(turn * input == 0, 0, grad * fm.div(turn * fm.cos(turn) - fm.sin(turn), turn * input))


@_kernel
def ndtr(grad: tl.tensor, input: tl.tensor) -> tl.tensor:
    return grad * 0.3989422804014327 * fm.exp(-0.5 * input * input)


@_kernel
def log_ndtr(grad: tl.tensor, input: tl.tensor, result: tl.tensor) -> tl.tensor:
    return grad * 0.3989422804014327 * fm.exp(-0.5 * input * input - result)


@_kernel
def digamma(grad: tl.tensor, input: tl.tensor) -> tl.tensor:
    """The trigamma function, by the derivatives of digamma's recurrence, series and reflection."""
    x = tl.where(input < 0, 1 - input, input)
    steps = tl.zeros_like(x)
    for step in range(10):
        steps += 1 / ((x + step) * (x + step))
    r = 1 / (x + 10)
    s = r * r
    series = 1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * (5 / 66 - s * (691 / 2730 - s * (7 / 6))))))
    value = steps + r + s * (0.5 + r * series)
    sine = fm.sin((input - fm.round(input)) * 3.141592653589793)
    return grad * tl.where(input < 0, fm.div(9.869604401089358, sine * sine) - value, value)


@triton.jit
def _unless_near_0(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """The slope of i1 and i1e, whose formulas divide by x, tends to 1/2. PyTorch gives that for a NaN too."""
    return tl.where(tl.abs(x) > (2.0**-52 if x.dtype.is_fp64() else 2.0**-23), slope, 0.5)


@_kernel
def i1(grad: tl.tensor, input: tl.tensor, result: tl.tensor) -> tl.tensor:
    return grad * _unless_near_0(input, libdevice.cyl_bessel_i0(input) - fm.div(result, input))


@_kernel
def i1e(grad: tl.tensor, input: tl.tensor, result: tl.tensor) -> tl.tensor:
    i0e = scaled_bessel(tl.abs(input), libdevice.cyl_bessel_i0(input), 0)
    return grad * _unless_near_0(input, i0e - tl.abs(result) - fm.div(result, input))


@_kernel
def vector_norm(grad: tl.tensor, input: tl.tensor, result: tl.tensor, ord: float) -> tl.tensor:
    """The power is taken of a ratio, which overflows later than its two parts."""
    slope = fm.pow(fm.div(tl.abs(input), result), ord - 1)
    return grad * tl.where(((input == 0) & (result == result)) | (result == 0), 0, tl.where(input < 0, -slope, slope))


@_kernel
def exact_gelu_curvature(grad: tl.tensor, grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    return grad * grad_output * 0.3989422804014327 * fm.exp(-0.5 * input * input) * (2 - input * input)


@_kernel
def tanh_gelu_curvature(grad: tl.tensor, grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    gate, bend = fm.sigmoid(gelu_argument(input)), 3 * 0.044715 * input * input
    slope = 1.5957691216057308 * (1 + bend)
    change = 2 * 1.5957691216057308 * (1 + 2 * bend) + input * (1 - 2 * gate) * slope * slope
    return grad * grad_output * gate * (1 - gate) * change
