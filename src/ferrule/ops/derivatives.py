"""Backward formulas, written in the library's operators. Any other kernel reruns PyTorch's operator for its gradient.

A formula takes `grad`, and by name the values that it reads: inputs, the `result` and its `indices`. For the input
being differentiated, it may take just the `layout` or, as `typed`, just the dtype. Only values that the wanted formulas
read are saved.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.codegen.rows.axes import wrapped_dims
from ferrule.op.autograd import Backward
from ferrule.ops import (
    activations,
    arithmetic,
    backwards,
    comparisons,
    copies,
    elementary,
    extremes,
    powers,
    random,
    reductions,
    rounding,
    scans,
    softmaxes,
    special,
    statistics,
)
from ferrule.ops.arithmetic import _div_floor, _div_trunc, add_plain, mul, neg, sub_plain, true_divide
from ferrule.ops.comparisons import eq, ge, gt, le, lt
from ferrule.ops.copies import where
from ferrule.ops.elementwise import Function

_UNSAVED = ("layout", "typed")


def _define(*kernels: Any, first_order: bool = False, **formulas: Function) -> None:
    """`formulas` are keyed by input name. With `first_order`, `create_graph=True` uses PyTorch's derivative."""
    for kernel in kernels:
        definition = kernel._definition
        definition.backward = _backward(
            [each.name for each in definition.schema.inputs], formulas, first_order and definition.backward
        )


def _backward(names: list[str], formulas: dict[str, Function], second_order: Any) -> Backward:
    positions = {name: position for position, name in enumerate([*names, "result", "indices"])}
    by_input = {positions[name]: formula for name, formula in formulas.items()}
    parameters = {position: list(inspect.signature(each).parameters)[1:] for position, each in by_input.items()}
    reads = {at: [at if name in _UNSAVED else positions[name] for name in each] for at, each in parameters.items()}

    def saves(wanted: tuple[int, ...]) -> set[int]:
        return {positions[name] for position in wanted for name in parameters[position] if name not in _UNSAVED}

    def rule(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        if second_order and torch.is_grad_enabled():
            found: Sequence[Any] = second_order.rule(grads, saved[: len(names)], wanted)
            return found
        return [by_input[position](grads[0], *[saved[each] for each in reads[position]]) for position in wanted]

    measured = tuple(position for position, each in parameters.items() if "layout" in each)
    return Backward(rule, saves, with_outputs=True, recordable=True, measured=measured, first_gradient_only=True)


def _same(grad: Tensor) -> Tensor:
    return grad


def _zero(grad: Tensor) -> Tensor:
    return torch.zeros_like(grad)


def _unreduced(reduced: Tensor, layout: Any, dim: Any, keepdim: bool) -> Tensor:
    """With an axis of 1 for each that was reduced."""
    for axis in () if keepdim else wrapped_dims("sum", dim, len(layout.shape)):
        reduced = reduced.unsqueeze(axis)
    return reduced


def _spread(grad: Tensor, layout: Any, dim: Any, keepdim: bool) -> Tensor:
    """The gradient of a sum, as a view."""
    return _unreduced(grad, layout, dim, keepdim).expand(layout.shape)


def _by_shares(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    grad, result = (_unreduced(each, input, dim, keepdim) for each in (grad, result))
    return mul(grad, elementary.exp(sub_plain(input, result)))


def _among_ties(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    grad, result = (_unreduced(each, input, dim, keepdim) for each in (grad, result))
    ties = eq(input, result)
    return mul(true_divide(grad, reductions._sum(ties, dim, True)), ties)


def _along_the_vector(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    grad, result = (_unreduced(each, input, dim, keepdim) for each in (grad, result))
    return mul(grad, where(eq(result, 0), 0, true_divide(input, result)))


def _by_signs(grad: Tensor, input: Tensor, dim: Any, keepdim: bool) -> Any:
    return mul(_unreduced(grad, input, dim, keepdim), arithmetic.sign(input))


def _from_the_mean(grad: Tensor, input: Tensor, correction: float, dim: Any, keepdim: bool) -> Any:
    """The gradient of a variance. With no degrees of freedom, PyTorch has a rule of its own for the whole tensor."""
    freedom = _count(input, dim) - correction
    grad, deviation = _unreduced(grad, input, dim, keepdim), sub_plain(input, reductions._mean(input, dim, True))
    if (dim is None or not input.ndim) and freedom <= 0:
        return mul(grad, mul(arithmetic.abs(deviation), math.inf))
    return mul(mul(grad, 2 / freedom if freedom else math.inf), deviation)


def _of_deviation(grad: Tensor, input: Tensor, result: Tensor, correction: float, dim: Any, keepdim: bool) -> Any:
    return _from_the_mean(where(eq(result, 0), 0, true_divide(grad, mul(result, 2))), input, correction, dim, keepdim)


def _where_chosen(wins: Function) -> dict[str, Any]:
    """For `fmax` or `fmin`. A tie goes to the input."""

    def is_chosen(input: Tensor, other: Tensor) -> Any:
        return add_plain(wins(input, other), comparisons.isnan(other))

    return {
        "input": lambda grad, input, other: where(is_chosen(input, other), grad, 0),
        "other": lambda grad, input, other: where(is_chosen(input, other), 0, grad),
    }


def _unless(loses: Function) -> dict[str, Any]:
    """For `maximum` or `minimum`. A tie shares the gradient."""

    def share(grad: Tensor, ours: Tensor, theirs: Tensor) -> Any:
        return where(loses(ours, theirs), 0, where(eq(ours, theirs), mul(grad, 0.5), grad))

    return {
        "input": lambda grad, input, other: share(grad, input, other),
        "other": lambda grad, input, other: share(grad, other, input),
    }


def _gaussian(x: Tensor) -> Any:
    return elementary.exp(neg(mul(x, x)))


def _count(layout: Any, dim: Any) -> Any:
    return math.prod(layout.shape[axis] for axis in wrapped_dims("mean", dim, len(layout.shape)))


def _spread_evenly(grad: Tensor, layout: Any, dim: Any, keepdim: bool) -> Tensor:
    return _spread(true_divide(grad, _count(layout, dim)), layout, dim, keepdim)


def _to_indices(grad: Tensor, indices: Tensor, layout: Any, dim: int, keepdim: bool) -> Tensor:
    if layout.shape and not keepdim:
        grad, indices = grad.unsqueeze(dim), indices.unsqueeze(dim)
    return grad.new_zeros(layout.shape).scatter(dim, indices, grad)


def _softmax_formula(kernel: Function) -> Function:
    return lambda grad, result, typed, dim, dtype: kernel(grad, result, dim, False, dtype and typed.dtype)


_define(add_plain, input=_same, other=_same)
_define(arithmetic.add_scaled, input=_same, other=lambda grad, alpha: mul(grad, alpha))
_define(arithmetic.sub_plain, input=_same, other=lambda grad: neg(grad))
_define(arithmetic.sub_scaled, input=_same, other=lambda grad, alpha: mul(grad, -alpha))
_define(neg, input=lambda grad: neg(grad))
_define(mul, input=lambda grad, other: mul(grad, other), other=lambda grad, input: mul(grad, input))
_define(
    true_divide,
    input=lambda grad, other: true_divide(grad, other),
    other=lambda grad, input, other: mul(neg(grad), true_divide(true_divide(input, other), other)),
)
_define(arithmetic.reciprocal, input=lambda grad, result: mul(neg(grad), mul(result, result)))
_define(
    arithmetic.add_product,
    input=_same,
    tensor1=lambda grad, tensor2, value: mul(grad, mul(tensor2, value)),
    tensor2=lambda grad, tensor1, value: mul(grad, mul(tensor1, value)),
)
_define(
    arithmetic.add_quotient,
    input=_same,
    tensor1=lambda grad, tensor2, value: mul(grad, true_divide(value, tensor2)),
    tensor2=lambda grad, tensor1, tensor2, value: mul(grad, true_divide(mul(tensor1, -value), mul(tensor2, tensor2))),
)
_define(
    arithmetic.lerp,
    input=lambda grad, weight: mul(grad, sub_plain(1, weight) if isinstance(weight, Tensor) else 1 - weight),
    end=lambda grad, weight: mul(grad, weight),
    weight=lambda grad, input, end: mul(grad, sub_plain(end, input)),
)
_define(
    arithmetic.copysign,
    input=lambda grad, input, result: mul(grad, where(eq(input, 0), 0, true_divide(result, input))),
    other=_zero,
)
_define(_div_floor, _div_trunc, input=_zero, other=_zero)
_define(arithmetic.sign, rounding.ceil, rounding.floor, rounding.trunc, rounding._round, input=_zero)
_define(rounding._round_scaled, input=_zero)
_define(rounding.frac, *copies._CONVERTERS.values(), input=_same)

_define(arithmetic.abs, input=lambda grad, input: mul(grad, arithmetic.sign(input)))
_define(
    arithmetic.remainder,
    input=_same,
    other=lambda grad, input, other: mul(neg(grad), _div_floor(input, other)),
)
_define(arithmetic.fmod, input=_same, other=lambda grad, input, other: mul(neg(grad), _div_trunc(input, other)))
_define(rounding._replace, input=lambda grad, input: mul(grad, comparisons.isfinite(input)))
_define(comparisons.maximum, **_unless(lt))
_define(comparisons.minimum, **_unless(gt))
_define(comparisons.fmax, **_where_chosen(ge))
_define(comparisons.fmin, **_where_chosen(le))
_define(
    comparisons.at_least,
    input=lambda grad, input, min: where(ge(input, min), grad, 0),
    min=lambda grad, input, min: where(lt(input, min), grad, 0),
)
_define(
    comparisons.at_most,
    input=lambda grad, input, max: where(le(input, max), grad, 0),
    max=lambda grad, input, max: where(gt(input, max), grad, 0),
)
_define(
    comparisons._between,
    input=lambda grad, input, min, max: where(mul(ge(input, min), le(input, max)), grad, 0),
    min=lambda grad, input, min, max: where(mul(lt(input, min), lt(min, max)), grad, 0),
    max=lambda grad, input, min, max: where(add_plain(gt(input, max), lt(max, min)), grad, 0),
)

_define(powers.square, input=lambda grad, input: mul(grad, mul(input, 2)))
_define(
    powers.cheap_pow,
    input=lambda grad, input, KNOWN: mul(grad, mul(input if KNOWN == 2 else powers.pow(input, KNOWN - 1), KNOWN)),
)
_define(
    powers.hypot,
    input=lambda grad, input, result: mul(grad, true_divide(input, result)),
    other=lambda grad, other, result: mul(grad, true_divide(other, result)),
)
_define(powers.sqrt, input=lambda grad, result: true_divide(grad, mul(result, 2)))
_define(powers.rsqrt, input=lambda grad, result: mul(mul(grad, -0.5), powers.pow(result, 3)))
_define(elementary.exp, input=lambda grad, result: mul(grad, result))
_define(elementary.exp2, input=lambda grad, result: mul(mul(grad, result), math.log(2)))
_define(elementary.expm1, input=lambda grad, result: mul(grad, add_plain(result, 1)))
_define(elementary.tan, input=lambda grad, result: mul(grad, add_plain(mul(result, result), 1)))
_define(elementary.log, input=lambda grad, input: true_divide(grad, input))
_define(elementary.log2, input=lambda grad, input: true_divide(grad, mul(input, math.log(2))))
_define(elementary.log10, input=lambda grad, input: true_divide(grad, mul(input, math.log(10))))
_define(elementary.log1p, input=lambda grad, input: true_divide(grad, add_plain(input, 1)))
_define(elementary._logit, first_order=True, input=lambda grad, input, eps: backwards._logit_backward(grad, input, eps))
_define(
    elementary.logaddexp,
    input=lambda grad, input, other: mul(grad, elementary.sigmoid(sub_plain(input, other))),
    other=lambda grad, input, other: mul(grad, elementary.sigmoid(sub_plain(other, input))),
)
_define(elementary.sin, input=lambda grad, input: mul(grad, elementary.cos(input)))
_define(elementary.cos, input=lambda grad, input: mul(grad, neg(elementary.sin(input))))
_define(elementary.sinh, input=lambda grad, input: mul(grad, elementary.cosh(input)))
_define(elementary.cosh, input=lambda grad, input: mul(grad, elementary.sinh(input)))
_define(elementary.asin, input=lambda grad, input: mul(grad, powers.rsqrt(sub_plain(1, mul(input, input)))))
_define(elementary.acos, input=lambda grad, input: mul(neg(grad), powers.rsqrt(sub_plain(1, mul(input, input)))))
_define(elementary.atan, input=lambda grad, input: true_divide(grad, add_plain(mul(input, input), 1)))
_define(elementary.asinh, input=lambda grad, input: mul(grad, powers.rsqrt(add_plain(mul(input, input), 1))))
_define(elementary.acosh, input=lambda grad, input: mul(grad, powers.rsqrt(sub_plain(mul(input, input), 1))))
_define(elementary.atanh, input=lambda grad, input: true_divide(grad, sub_plain(1, mul(input, input))))
_define(special.erf, input=lambda grad, input: mul(grad, mul(_gaussian(input), 2 / math.sqrt(math.pi))))
_define(special.erfc, input=lambda grad, input: mul(grad, mul(_gaussian(input), -2 / math.sqrt(math.pi))))
_define(special.lgamma, input=lambda grad, input: mul(grad, special.digamma(input)))
_define(special.i0, input=lambda grad, input: mul(grad, special.i1(input)))
_define(elementary.deg2rad, input=lambda grad: mul(grad, math.pi / 180))
_define(elementary.rad2deg, input=lambda grad: mul(grad, 180 / math.pi))

_define(elementary.sigmoid, input=lambda grad, result: backwards.sigmoid_backward(grad, result))
_define(elementary.tanh, input=lambda grad, result: backwards.tanh_backward(grad, result))
_define(activations._relu, input=lambda grad, result: backwards.threshold_backward(grad, result, 0))
_define(activations._relu6, input=lambda grad, input: backwards.hardtanh_backward(grad, input, 0, 6))
_define(activations._exact_gelu, input=lambda grad, input: backwards._exact_gelu_backward(grad, input))
_define(activations._tanh_gelu, input=lambda grad, input: backwards._tanh_gelu_backward(grad, input))
_define(activations._silu, first_order=True, input=lambda grad, input: backwards.silu_backward(grad, input))
_define(activations._mish, first_order=True, input=lambda grad, input: backwards.mish_backward(grad, input))
_define(activations._hardswish, input=lambda grad, input: backwards.hardswish_backward(grad, input))
_define(activations._hardsigmoid, input=lambda grad, input: backwards.hardsigmoid_backward(grad, input))
_define(activations.logsigmoid, input=lambda grad, input: backwards._log_sigmoid_backward(grad, input))
_define(
    activations._leaky_relu,
    input=lambda grad, input, negative_slope: backwards._leaky_relu_backward(grad, input, negative_slope),
)
_define(
    activations._elu,
    input=lambda grad, input, alpha, scale, input_scale: backwards._elu_backward(
        grad, alpha, scale, input_scale, False, input
    ),
)
_define(
    activations.softplus,
    input=lambda grad, input, beta, threshold: backwards.softplus_backward(grad, input, beta, threshold),
)
_define(
    activations._clip,
    input=lambda grad, input, min_val, max_val: backwards.hardtanh_backward(grad, input, min_val, max_val),
)
_define(activations._cut_off, input=lambda grad, input, threshold: backwards.threshold_backward(grad, input, threshold))
_define(activations.hardshrink, input=lambda grad, input, lambd: backwards.hardshrink_backward(grad, input, lambd))
_define(activations._softshrink, input=lambda grad, input, lambd: backwards.softshrink_backward(grad, input, lambd))
_define(activations.tanhshrink, input=lambda grad, input: mul(grad, powers.square(elementary.tanh(input))))
_define(
    activations.softsign,
    input=lambda grad, input: true_divide(grad, powers.square(add_plain(arithmetic.abs(input), 1))),
)
_define(
    activations._prelu,
    input=lambda grad, input, weight: where(gt(input, 0), grad, mul(weight, grad)),
    weight=lambda grad, input: where(gt(input, 0), 0, mul(input, grad)),
)
_define(
    activations._gated,
    value=lambda grad, gate: backwards._value_gradient(grad, gate),
    gate=lambda grad, value, gate: backwards._gate_gradient(grad, value, gate),
)

_define(copies.overwrite, input=_zero, src=_same)
_define(copies.filled, input=_zero, value=_same)
_define(copies._masked, input=lambda grad, mask: where(mask, 0, grad), value=lambda grad, mask: where(mask, grad, 0))
_define(
    where,
    input=lambda grad, condition: where(condition, grad, 0),
    other=lambda grad, condition: where(condition, 0, grad),
)
_define(copies._flipped, input=lambda grad, dims: copies._flipped(grad, dims))
_define(random.drop, input=lambda grad, key, threshold, scale: random.drop(grad, key, threshold, scale))

_define(reductions._sum, input=_spread)
_define(reductions._mean, input=_spread_evenly)
_define(reductions._logsumexp, input=_by_shares)
_define(extremes.largest, extremes.smallest, input=_among_ties)
_define(statistics._var, input=_from_the_mean)
_define(statistics._std, input=_of_deviation)
_define(statistics._NORMS[1], input=_by_signs)
_define(statistics._NORMS[2], input=_along_the_vector)
_define(extremes.max_along, extremes.min_along, input=_to_indices)
_define(scans._cumsum, input=lambda grad, dim, reverse: scans._cumsum(grad, dim, not reverse, None))
_define(softmaxes._softmax, input=_softmax_formula(softmaxes._gradient))
_define(softmaxes._log_softmax, input=_softmax_formula(softmaxes._log_gradient))
