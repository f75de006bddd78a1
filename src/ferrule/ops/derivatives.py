"""Backward formulas of the elementwise operators. formulas.py describes their parameters."""

import math
from typing import Any

import torch
from torch import Tensor

from ferrule.ops import (
    activations,
    arithmetic,
    backwards,
    comparisons,
    copies,
    elementary,
    powers,
    random,
    rounding,
    special,
)
from ferrule.ops import scalar_derivatives as scalar
from ferrule.ops.arithmetic import _div_floor, _div_trunc, add_plain, mul, neg, sub_plain, true_divide
from ferrule.ops.comparisons import eq, ge, gt, le, lt, ne
from ferrule.ops.copies import where
from ferrule.ops.elementwise import Function
from ferrule.ops.formulas import define


def _same(grad: Tensor) -> Tensor:
    return grad


def _zero(grad: Tensor) -> Tensor:
    return torch.zeros_like(grad)


def _fmax_formulas(wins: Function) -> dict[str, Any]:
    """For `fmax` or `fmin`. A tie goes to the input."""

    def is_chosen(input: Tensor, other: Tensor) -> Any:
        return add_plain(wins(input, other), comparisons.isnan(other))

    return {
        "input": lambda grad, input, other: where(is_chosen(input, other), grad, 0),
        "other": lambda grad, input, other: where(is_chosen(input, other), 0, grad),
    }


def _maximum_formulas(loses: Function) -> dict[str, Any]:
    """For `maximum` or `minimum`. A tie shares the gradient."""

    def share(grad: Tensor, ours: Tensor, theirs: Tensor) -> Any:
        return where(loses(ours, theirs), 0, where(eq(ours, theirs), mul(grad, 0.5), grad))

    return {
        "input": lambda grad, input, other: share(grad, input, other),
        "other": lambda grad, input, other: share(grad, other, input),
    }


def _gaussian(x: Tensor) -> Any:
    return elementary.exp(neg(mul(x, x)))


define(add_plain, input=_same, other=_same)
define(arithmetic.add_scaled, input=_same, other=lambda grad, alpha: mul(grad, alpha))
define(arithmetic.sub_plain, input=_same, other=lambda grad: neg(grad))
define(arithmetic.sub_scaled, input=_same, other=lambda grad, alpha: mul(grad, -alpha))
define(neg, input=lambda grad: neg(grad))
define(mul, input=lambda grad, other: mul(grad, other), other=lambda grad, input: mul(grad, input))
define(
    true_divide,
    input=lambda grad, other: true_divide(grad, other),
    other=lambda grad, input, other: mul(neg(grad), true_divide(true_divide(input, other), other)),
)
define(arithmetic.reciprocal, input=lambda grad, result: mul(neg(grad), mul(result, result)))
define(
    arithmetic.add_product,
    input=_same,
    tensor1=lambda grad, tensor2, value: mul(grad, mul(tensor2, value)),
    tensor2=lambda grad, tensor1, value: mul(grad, mul(tensor1, value)),
)
define(
    arithmetic.add_quotient,
    input=_same,
    tensor1=lambda grad, tensor2, value: mul(grad, true_divide(value, tensor2)),
    tensor2=lambda grad, tensor1, tensor2, value: mul(grad, true_divide(mul(tensor1, -value), mul(tensor2, tensor2))),
)
define(
    arithmetic.lerp,
    input=lambda grad, weight: mul(grad, sub_plain(1, weight) if isinstance(weight, Tensor) else 1 - weight),
    end=lambda grad, weight: mul(grad, weight),
    weight=lambda grad, input, end: mul(grad, sub_plain(end, input)),
)
define(
    arithmetic.copysign,
    input=lambda grad, input, result: mul(grad, where(eq(input, 0), 0, true_divide(result, input))),
    other=_zero,
)
define(_div_floor, _div_trunc, input=_zero, other=_zero)
define(arithmetic.sign, rounding.ceil, rounding.floor, rounding.trunc, rounding._round, input=_zero)
define(rounding._round_scaled, arithmetic.angle, input=_zero)
define(arithmetic.nextafter, input=lambda grad, input, other: where(ne(input, other), grad, 0), other=_zero)
define(rounding.frac, *copies._CONVERTERS.values(), input=_same)

define(arithmetic.abs, input=lambda grad, input: mul(grad, arithmetic.sign(input)))
define(
    arithmetic.remainder,
    input=_same,
    other=lambda grad, input, other: mul(neg(grad), _div_floor(input, other)),
)
define(arithmetic.fmod, input=_same, other=lambda grad, input, other: mul(neg(grad), _div_trunc(input, other)))
define(rounding._replace, input=lambda grad, input: mul(grad, comparisons.isfinite(input)))
define(comparisons.maximum, **_maximum_formulas(lt))
define(comparisons.minimum, **_maximum_formulas(gt))
define(comparisons.fmax, **_fmax_formulas(ge))
define(comparisons.fmin, **_fmax_formulas(le))
define(
    comparisons.at_least,
    input=lambda grad, input, min: where(ge(input, min), grad, 0),
    min=lambda grad, input, min: where(lt(input, min), grad, 0),
)
define(
    comparisons.at_most,
    input=lambda grad, input, max: where(le(input, max), grad, 0),
    max=lambda grad, input, max: where(gt(input, max), grad, 0),
)
define(
    comparisons._between,
    input=lambda grad, input, min, max: where(mul(ge(input, min), le(input, max)), grad, 0),
    min=lambda grad, input, min, max: where(mul(lt(input, min), lt(min, max)), grad, 0),
    max=lambda grad, input, min, max: where(add_plain(gt(input, max), lt(max, min)), grad, 0),
)

define(powers.square, input=lambda grad, input: mul(grad, mul(input, 2)))
define(
    powers.cheap_pow,
    input=lambda grad, input, KNOWN: mul(grad, mul(input if KNOWN == 2 else powers.pow(input, KNOWN - 1), KNOWN)),
)
define(
    powers.hypot,
    input=lambda grad, input, result: mul(grad, true_divide(input, result)),
    other=lambda grad, other, result: mul(grad, true_divide(other, result)),
)
define(powers.sqrt, input=lambda grad, result: true_divide(grad, mul(result, 2)))
define(powers.rsqrt, input=lambda grad, result: mul(mul(grad, -0.5), powers.pow(result, 3)))
define(elementary.exp, input=lambda grad, result: mul(grad, result))
define(elementary.exp2, input=lambda grad, result: mul(mul(grad, result), math.log(2)))
define(elementary.expm1, input=lambda grad, result: mul(grad, add_plain(result, 1)))
define(elementary.tan, input=lambda grad, result: mul(grad, add_plain(mul(result, result), 1)))
define(elementary.log, input=lambda grad, input: true_divide(grad, input))
define(elementary.log2, input=lambda grad, input: true_divide(grad, mul(input, math.log(2))))
define(elementary.log10, input=lambda grad, input: true_divide(grad, mul(input, math.log(10))))
define(elementary.log1p, input=lambda grad, input: true_divide(grad, add_plain(input, 1)))
define(elementary._logit, first_order=True, input=lambda grad, input, eps: backwards._logit_backward(grad, input, eps))
define(
    elementary.logaddexp,
    input=lambda grad, input, other: mul(grad, elementary.sigmoid(sub_plain(input, other))),
    other=lambda grad, input, other: mul(grad, elementary.sigmoid(sub_plain(other, input))),
)
define(elementary.sin, input=lambda grad, input: mul(grad, elementary.cos(input)))
define(elementary.cos, input=lambda grad, input: mul(grad, neg(elementary.sin(input))))
define(elementary.sinh, input=lambda grad, input: mul(grad, elementary.cosh(input)))
define(elementary.cosh, input=lambda grad, input: mul(grad, elementary.sinh(input)))
define(elementary.asin, input=lambda grad, input: mul(grad, powers.rsqrt(sub_plain(1, mul(input, input)))))
define(elementary.acos, input=lambda grad, input: mul(neg(grad), powers.rsqrt(sub_plain(1, mul(input, input)))))
define(elementary.atan, input=lambda grad, input: true_divide(grad, add_plain(mul(input, input), 1)))
define(elementary.asinh, input=lambda grad, input: mul(grad, powers.rsqrt(add_plain(mul(input, input), 1))))
define(elementary.acosh, input=lambda grad, input: mul(grad, powers.rsqrt(sub_plain(mul(input, input), 1))))
define(elementary.atanh, input=lambda grad, input: true_divide(grad, sub_plain(1, mul(input, input))))
define(special.erf, input=lambda grad, input: mul(grad, mul(_gaussian(input), 2 / math.sqrt(math.pi))))
define(special.erfc, input=lambda grad, input: mul(grad, mul(_gaussian(input), -2 / math.sqrt(math.pi))))
define(special.lgamma, input=lambda grad, input: mul(grad, special.digamma(input)))
define(special.i0, input=lambda grad, input: mul(grad, special.i1(input)))
define(
    special.erfinv,
    input=lambda grad, input: mul(grad, true_divide(math.sqrt(math.pi) / 2, _gaussian(special.erfinv(input)))),
)
define(
    special.erfcx,
    input=lambda grad, input, result: mul(grad, sub_plain(mul(mul(input, 2), result), 2 / math.sqrt(math.pi))),
)
define(special.entr, input=lambda grad, input: mul(grad, sub_plain(-1, elementary.log(input))))
define(
    special.i0e,
    input=lambda grad, input, result: mul(grad, sub_plain(special.i1e(input), mul(arithmetic.sign(input), result))),
)
define(
    elementary.logaddexp2,
    input=lambda grad, input, other: true_divide(grad, add_plain(elementary.exp2(sub_plain(other, input)), 1)),
    other=lambda grad, input, other: true_divide(grad, add_plain(elementary.exp2(sub_plain(input, other)), 1)),
)
define(elementary.deg2rad, input=lambda grad: mul(grad, math.pi / 180))
define(elementary.rad2deg, input=lambda grad: mul(grad, 180 / math.pi))

# The parameters of a scalar function say what it reads, as those of a formula do.
define(powers.general_pow, first_order=True, input=scalar.pow_base, exponent=scalar.pow_exponent)
define(elementary.atan2, first_order=True, input=scalar.atan2_input, other=scalar.atan2_other)
define(elementary.xlogy, first_order=True, input=scalar.xlogy_input, other=scalar.xlogy_other)
define(special.xlog1py, first_order=True, input=scalar.xlog1py_input, other=scalar.xlog1py_other)
define(elementary.sinc, first_order=True, input=scalar.sinc)
define(special.ndtr, first_order=True, input=scalar.ndtr)
define(special.log_ndtr, first_order=True, input=scalar.log_ndtr)
define(special.digamma, first_order=True, input=scalar.digamma)
define(special.i1, first_order=True, input=scalar.i1)
define(special.i1e, first_order=True, input=scalar.i1e)

define(elementary.sigmoid, input=lambda grad, result: backwards.sigmoid_backward(grad, result))
define(elementary.tanh, input=lambda grad, result: backwards.tanh_backward(grad, result))
define(activations._relu, input=lambda grad, result: backwards.threshold_backward(grad, result, 0))
define(activations._relu6, input=lambda grad, input: backwards.hardtanh_backward(grad, input, 0, 6))
define(activations._exact_gelu, input=lambda grad, input: backwards._exact_gelu_backward(grad, input))
define(activations._tanh_gelu, input=lambda grad, input: backwards._tanh_gelu_backward(grad, input))
define(activations._silu, first_order=True, input=lambda grad, input: backwards.silu_backward(grad, input))
define(activations._mish, first_order=True, input=lambda grad, input: backwards.mish_backward(grad, input))
define(activations._hardswish, input=lambda grad, input: backwards.hardswish_backward(grad, input))
define(activations._hardsigmoid, input=lambda grad, input: backwards.hardsigmoid_backward(grad, input))
define(activations.logsigmoid, input=lambda grad, input: backwards._log_sigmoid_backward(grad, input))
define(
    activations._leaky_relu,
    input=lambda grad, input, negative_slope: backwards._leaky_relu_backward(grad, input, negative_slope),
)
define(
    activations._elu,
    input=lambda grad, input, alpha, scale, input_scale: backwards._elu_backward(
        grad, alpha, scale, input_scale, False, input
    ),
)
define(
    activations.softplus,
    input=lambda grad, input, beta, threshold: backwards.softplus_backward(grad, input, beta, threshold),
)
define(
    activations._clip,
    input=lambda grad, input, min_val, max_val: backwards.hardtanh_backward(grad, input, min_val, max_val),
)
define(activations._cut_off, input=lambda grad, input, threshold: backwards.threshold_backward(grad, input, threshold))
define(activations.hardshrink, input=lambda grad, input, lambd: backwards.hardshrink_backward(grad, input, lambd))
define(activations._softshrink, input=lambda grad, input, lambd: backwards.softshrink_backward(grad, input, lambd))
define(activations.tanhshrink, input=lambda grad, input: mul(grad, powers.square(elementary.tanh(input))))
define(
    activations.softsign,
    input=lambda grad, input: true_divide(grad, powers.square(add_plain(arithmetic.abs(input), 1))),
)
define(
    activations._prelu,
    input=lambda grad, input, weight: where(gt(input, 0), grad, mul(weight, grad)),
    weight=lambda grad, input: where(gt(input, 0), 0, mul(input, grad)),
)
define(
    activations._gated,
    value=lambda grad, gate: backwards._value_gradient(grad, gate),
    gate=lambda grad, value, gate: backwards._gate_gradient(grad, value, gate),
)

define(copies.overwrite, input=_zero, src=_same)
define(copies.filled, input=_zero, value=_same)
define(copies._masked, input=lambda grad, mask: where(mask, 0, grad), value=lambda grad, mask: where(mask, grad, 0))
define(
    where,
    input=lambda grad, condition: where(condition, grad, 0),
    other=lambda grad, condition: where(condition, 0, grad),
)
define(copies._flipped, input=lambda grad, dims: copies._flipped(grad, dims))
define(random.drop, input=lambda grad, key, threshold, scale: random.drop(grad, key, threshold, scale))
