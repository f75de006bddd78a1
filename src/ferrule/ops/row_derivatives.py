"""Backward formulas of the reductions, scans and sorts. formulas.py describes their parameters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.codegen.rows.axes import wrapped_dims
from ferrule.ops import (
    arithmetic,
    comparisons,
    elementary,
    extremes,
    reductions,
    scalar_derivatives,
    scans,
    softmaxes,
    statistics,
)
from ferrule.ops.arithmetic import add_plain, mul, neg, sub_plain, true_divide
from ferrule.ops.comparisons import eq, gt
from ferrule.ops.copies import _to_copy, where
from ferrule.ops.elementwise import Function
from ferrule.ops.formulas import backward_from, define
from ferrule.ops.scatter_gather import _SCATTER, _SCATTER_ADD
from ferrule.ops.sorting.sort_and_topk import _SORT, _TOPK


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


def _count(layout: Any, dim: Any) -> Any:
    return math.prod(layout.shape[axis] for axis in wrapped_dims("mean", dim, len(layout.shape)))


def _spread_evenly(grad: Tensor, layout: Any, dim: Any, keepdim: bool) -> Tensor:
    return _spread(true_divide(grad, _count(layout, dim)), layout, dim, keepdim)


def _to_indices(grad: Tensor, indices: Tensor, layout: Any, dim: int, keepdim: bool) -> Any:
    if layout.shape and not keepdim:
        grad, indices = grad.unsqueeze(dim), indices.unsqueeze(dim)
    return _SCATTER.placed(dim, layout.shape, grad, indices)


def _softmax_formula(kernel: Function) -> Function:
    return lambda grad, result, typed, dim, dtype: kernel(grad, result, dim, False, dtype and typed.dtype)


def _among_equals(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    """As `_among_ties`, but NaNs tie too."""
    grad, result = (_unreduced(each, input, dim, keepdim) for each in (grad, result))
    ties = add_plain(eq(input, result), comparisons.isnan(input))
    return mul(true_divide(grad, reductions._sum(ties, dim, True)), ties)


def _of_extreme_norm(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    return mul(arithmetic.sign(input), _among_equals(grad, arithmetic.abs(input), result, dim, keepdim))


def _of_any_norm(grad: Tensor, input: Tensor, result: Tensor, ord: float, dim: Any, keepdim: bool) -> Any:
    grad, result = (_unreduced(each, input, dim, keepdim) for each in (grad, result))
    return scalar_derivatives.vector_norm(grad, input, result, ord)


def _of_both_moments(grads: Sequence[Tensor], input: Tensor, correction: float, dim: Any, keepdim: bool) -> Any:
    of_variance = _from_the_mean(grads[0], input, correction, dim, keepdim)
    return add_plain(of_variance, _spread_evenly(grads[1], input, dim, keepdim))


def _of_product(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool, dtype: Any) -> Any:
    """The product of the other elements. For a row's only zero, no division gives it."""
    grad, result = (_unreduced(each, input, dim, keepdim) for each in (grad, result))
    is_zero = eq(input, 0)
    others = reductions._prod(where(is_zero, 1, input), dim, True, dtype)
    at_zeros = where(eq(reductions._sum(is_zero, dim, True), 1), others, result)
    return mul(grad, where(is_zero, at_zeros, true_divide(result, input)))


def _of_running_product(grad: Tensor, input: Tensor, result: Tensor, dim: int, dtype: Any) -> Any:
    """No result depends on an element after a row's first zero. For that zero, the products are taken without it."""
    is_zero = eq(input, 0)
    zeros = scans._cumsum(is_zero, dim, False, None)
    is_before, is_first = eq(zeros, 0), mul(is_zero, eq(zeros, 1))
    before = true_divide(scans._cumsum(where(is_before, mul(grad, result), 0), dim, True, None), input)
    without = scans._cumprod(where(is_first, 1, input), dim, False, dtype)
    return where(is_before, before, where(is_first, scans._cumsum(mul(grad, without), dim, True, None), 0))


def _by_running_shares(grad: Tensor, input: Tensor, result: Tensor, dim: int) -> Any:
    """Sums in logarithms, so that nothing overflows. That takes one pass for each sign of the gradient."""

    def where_positive(grad: Tensor) -> Any:
        logs = where(gt(grad, 0), elementary.log(grad), torch.finfo(grad.dtype).min)
        return elementary.exp(add_plain(scans._logcumsumexp(sub_plain(logs, result), dim, True, None), input))

    return sub_plain(where_positive(grad), where_positive(neg(grad)))


def _converted(grad: Tensor, like: Tensor) -> Any:
    return grad if grad.dtype == like.dtype else _to_copy(grad, dtype=like.dtype)


def _row_sums(values: Tensor, dim: int) -> Any:
    return reductions._sum(values, dim, True)


define(reductions._sum, input=_spread)
define(reductions._mean, input=_spread_evenly)
define(reductions._logsumexp, input=_by_shares)
define(extremes.largest, extremes.smallest, input=_among_ties)
define(statistics._var, input=_from_the_mean)
define(statistics._std, input=_of_deviation)
define(statistics._NORMS[1], input=_by_signs)
define(statistics._NORMS[2], input=_along_the_vector)
define(extremes.max_along, extremes.min_along, input=_to_indices)
define(scans._cumsum, input=lambda grad, dim, reverse: scans._cumsum(grad, dim, not reverse, None))
define(softmaxes._softmax, input=_softmax_formula(softmaxes._gradient))
define(softmaxes._log_softmax, input=_softmax_formula(softmaxes._log_gradient))
define(
    softmaxes._gradient,
    grad_output=lambda grad, output, dim: softmaxes._gradient(_converted(grad, output), output, dim, False, None),
    output=lambda grad, grad_output, output, dim: sub_plain(
        mul(grad, sub_plain(grad_output, _row_sums(mul(grad_output, output), dim))),
        mul(grad_output, _row_sums(mul(grad, output), dim)),
    ),
)
define(
    softmaxes._log_gradient,
    grad_output=lambda grad, output, dim: sub_plain(grad, _row_sums(mul(grad, elementary.exp(output)), dim)),
    output=lambda grad, grad_output, output, dim: mul(
        mul(grad, elementary.exp(output)), neg(_row_sums(grad_output, dim))
    ),
)
define(reductions._prod, first_order=True, input=_of_product)
define(extremes.max_of_all, extremes.min_of_all, input=_among_equals)
define(statistics._var_mean, every_gradient=True, input=_of_both_moments)
define(statistics._NORMS[0], input=lambda grad, layout: grad.new_zeros(layout.shape))
define(statistics._NORMS[math.inf], statistics._NORMS[-math.inf], input=_of_extreme_norm)
define(statistics._positive_norm, statistics._negative_norm, first_order=True, input=_of_any_norm)
define(scans._cumprod, first_order=True, input=_of_running_product)
define(scans._logcumsumexp, first_order=True, input=_by_running_shares)
define(
    scans._cummax, scans._cummin, input=lambda grad, indices, dim: _SCATTER_ADD.summed(dim, grad.shape, grad, indices)
)
_SORT.backward = _TOPK.backward = backward_from(
    ("input", "k", "dim", "descending"),
    {"input": lambda grad, indices, layout, dim: _to_indices(grad, indices, layout, dim, True)},
)
