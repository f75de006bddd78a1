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


def _unsqueezed(reduced: Tensor, layout: Any, dim: Any, keepdim: bool) -> Tensor:
    """The tensor as `keepdim=True` would have shaped it."""
    for axis in () if keepdim else wrapped_dims("sum", dim, len(layout.shape)):
        reduced = reduced.unsqueeze(axis)
    return reduced


def _sum_backward(grad: Tensor, layout: Any, dim: Any, keepdim: bool) -> Tensor:
    return _unsqueezed(grad, layout, dim, keepdim).expand(layout.shape)


def _logsumexp_backward(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    grad, result = (_unsqueezed(each, input, dim, keepdim) for each in (grad, result))
    return mul(grad, elementary.exp(sub_plain(input, result)))


def _amax_backward(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    grad, result = (_unsqueezed(each, input, dim, keepdim) for each in (grad, result))
    ties = eq(input, result)
    return mul(true_divide(grad, reductions._sum(ties, dim, True)), ties)


def _l2_norm_backward(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    grad, result = (_unsqueezed(each, input, dim, keepdim) for each in (grad, result))
    return mul(grad, where(eq(result, 0), 0, true_divide(input, result)))


def _l1_norm_backward(grad: Tensor, input: Tensor, dim: Any, keepdim: bool) -> Any:
    return mul(_unsqueezed(grad, input, dim, keepdim), arithmetic.sign(input))


def _var_backward(grad: Tensor, input: Tensor, correction: float, dim: Any, keepdim: bool) -> Any:
    """With no degrees of freedom left, PyTorch has a separate rule for the variance of a whole tensor."""
    freedom = _count(input, dim) - correction
    grad, deviation = _unsqueezed(grad, input, dim, keepdim), sub_plain(input, reductions._mean(input, dim, True))
    if (dim is None or not input.ndim) and freedom <= 0:
        return mul(grad, mul(arithmetic.abs(deviation), math.inf))
    return mul(mul(grad, 2 / freedom if freedom else math.inf), deviation)


def _std_backward(grad: Tensor, input: Tensor, result: Tensor, correction: float, dim: Any, keepdim: bool) -> Any:
    return _var_backward(where(eq(result, 0), 0, true_divide(grad, mul(result, 2))), input, correction, dim, keepdim)


def _count(layout: Any, dim: Any) -> Any:
    return math.prod(layout.shape[axis] for axis in wrapped_dims("mean", dim, len(layout.shape)))


def _mean_backward(grad: Tensor, layout: Any, dim: Any, keepdim: bool) -> Tensor:
    return _sum_backward(true_divide(grad, _count(layout, dim)), layout, dim, keepdim)


def _scatter_to_indices(grad: Tensor, indices: Tensor, layout: Any, dim: int, keepdim: bool) -> Any:
    if layout.shape and not keepdim:
        grad, indices = grad.unsqueeze(dim), indices.unsqueeze(dim)
    return _SCATTER.placed(dim, layout.shape, grad, indices)


def _softmax_backward(kernel: Function) -> Function:
    return lambda grad, result, typed, dim, dtype: kernel(grad, result, dim, False, dtype and typed.dtype)


def _max_backward(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    """Like `_amax_backward` it shares the gradient among ties, but NaNs count as ties too."""
    grad, result = (_unsqueezed(each, input, dim, keepdim) for each in (grad, result))
    ties = add_plain(eq(input, result), comparisons.isnan(input))
    return mul(true_divide(grad, reductions._sum(ties, dim, True)), ties)


def _inf_norm_backward(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool) -> Any:
    return mul(arithmetic.sign(input), _max_backward(grad, arithmetic.abs(input), result, dim, keepdim))


def _p_norm_backward(grad: Tensor, input: Tensor, result: Tensor, ord: float, dim: Any, keepdim: bool) -> Any:
    grad, result = (_unsqueezed(each, input, dim, keepdim) for each in (grad, result))
    return scalar_derivatives.vector_norm(grad, input, result, ord)


def _var_mean_backward(grads: Sequence[Tensor], input: Tensor, correction: float, dim: Any, keepdim: bool) -> Any:
    of_variance = _var_backward(grads[0], input, correction, dim, keepdim)
    return add_plain(of_variance, _mean_backward(grads[1], input, dim, keepdim))


def _prod_backward(grad: Tensor, input: Tensor, result: Tensor, dim: Any, keepdim: bool, dtype: Any) -> Any:
    """The product of the other elements. For a row's only zero, no division gives it."""
    grad, result = (_unsqueezed(each, input, dim, keepdim) for each in (grad, result))
    is_zero = eq(input, 0)
    others = reductions._prod(where(is_zero, 1, input), dim, True, dtype)
    at_zeros = where(eq(reductions._sum(is_zero, dim, True), 1), others, result)
    return mul(grad, where(is_zero, at_zeros, true_divide(result, input)))


def _cumprod_backward(grad: Tensor, input: Tensor, result: Tensor, dim: int, dtype: Any) -> Any:
    """No result depends on an element after a row's first zero. For that zero, the products are taken without it."""
    is_zero = eq(input, 0)
    zeros = scans._cumsum(is_zero, dim, False, None)
    is_before, is_first = eq(zeros, 0), mul(is_zero, eq(zeros, 1))
    before = true_divide(scans._cumsum(where(is_before, mul(grad, result), 0), dim, True, None), input)
    without = scans._cumprod(where(is_first, 1, input), dim, False, dtype)
    return where(is_before, before, where(is_first, scans._cumsum(mul(grad, without), dim, True, None), 0))


def _logcumsumexp_backward(grad: Tensor, input: Tensor, result: Tensor, dim: int) -> Any:
    """Sums in logarithms, so that nothing overflows. That takes one pass for each sign of the gradient."""

    def where_positive(grad: Tensor) -> Any:
        logs = where(gt(grad, 0), elementary.log(grad), torch.finfo(grad.dtype).min)
        return elementary.exp(add_plain(scans._logcumsumexp(sub_plain(logs, result), dim, True, None), input))

    return sub_plain(where_positive(grad), where_positive(neg(grad)))


def _converted(grad: Tensor, like: Tensor) -> Any:
    return grad if grad.dtype == like.dtype else _to_copy(grad, dtype=like.dtype)


def _row_sums(values: Tensor, dim: int) -> Any:
    return reductions._sum(values, dim, True)


define(reductions._sum, input=_sum_backward)
define(reductions._mean, input=_mean_backward)
define(reductions._logsumexp, input=_logsumexp_backward)
define(extremes.largest, extremes.smallest, input=_amax_backward)
define(statistics._var, input=_var_backward)
define(statistics._std, input=_std_backward)
define(statistics._NORMS[1], input=_l1_norm_backward)
define(statistics._NORMS[2], input=_l2_norm_backward)
define(extremes.max_along, extremes.min_along, input=_scatter_to_indices)
define(scans._cumsum, input=lambda grad, dim, reverse: scans._cumsum(grad, dim, not reverse, None))
define(softmaxes._softmax, input=_softmax_backward(softmaxes._gradient))
define(softmaxes._log_softmax, input=_softmax_backward(softmaxes._log_gradient))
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
define(reductions._prod, first_order=True, input=_prod_backward)
define(extremes.max_of_all, extremes.min_of_all, input=_max_backward)
define(statistics._var_mean, every_gradient=True, input=_var_mean_backward)
define(statistics._NORMS[0], input=lambda grad, layout: grad.new_zeros(layout.shape))
define(statistics._NORMS[math.inf], statistics._NORMS[-math.inf], input=_inf_norm_backward)
define(statistics._positive_norm, statistics._negative_norm, first_order=True, input=_p_norm_backward)
define(scans._cumprod, first_order=True, input=_cumprod_backward)
define(scans._logcumsumexp, first_order=True, input=_logcumsumexp_backward)
define(
    scans._cummax, scans._cummin, input=lambda grad, indices, dim: _SCATTER_ADD.summed(dim, grad.shape, grad, indices)
)
_SORT.backward = _TOPK.backward = backward_from(
    ("input", "k", "dim", "descending"),
    {"input": lambda grad, indices, layout, dim: _scatter_to_indices(grad, indices, layout, dim, True)},
)
