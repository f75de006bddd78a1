"""Backward formulas of the activations' backwards. Each of those is linear in its first input, the gradient."""

from typing import Any

import torch
from torch import Tensor

from ferrule.ops import backwards, scalar_derivatives
from ferrule.ops.arithmetic import abs, mul, neg, sub_plain, true_divide
from ferrule.ops.backwards import _elu_backward, _gate_gradient, _value_gradient, sigmoid_backward
from ferrule.ops.comparisons import lt
from ferrule.ops.copies import where
from ferrule.ops.elementary import sigmoid
from ferrule.ops.formulas import define


def _elu_double_backward(
    grad: Tensor, grad_output: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Any:
    scaled = mul(mul(grad, grad_output), input_scale)
    return mul(scaled if is_result else _elu_backward(scaled, alpha, scale, input_scale, False, x), lt(x, 0))


def _softplus_double_backward(grad: Tensor, grad_output: Tensor, input: Tensor, beta: float, threshold: float) -> Any:
    x = mul(input, beta)
    return mul(mul(sigmoid_backward(mul(grad, grad_output), sigmoid(x)), lt(x, threshold)), beta)


def _sigmoid_double_backward(grad: Tensor, output: Tensor) -> Any:
    """`grad` times the derivative of `output * (1 - output)`."""
    return mul(grad, sub_plain(1, mul(output, 2)))


# A linear operator is its own derivative, and its parameters' names tell `define` which values to save.
for _kernel in (
    backwards.threshold_backward,
    backwards._leaky_relu_backward,
    backwards.hardtanh_backward,
    backwards.softshrink_backward,
):
    define(_kernel, grad_output=_kernel, input=lambda grad: torch.zeros_like(grad))
define(backwards.hardshrink_backward, grad_out=backwards.hardshrink_backward, input=lambda grad: torch.zeros_like(grad))
define(backwards.native_dropout_backward, grad_output=backwards.native_dropout_backward)
define(_elu_backward, grad_output=_elu_backward, x=_elu_double_backward)
define(backwards.softplus_backward, grad_output=backwards.softplus_backward, input=_softplus_double_backward)
for _kernel, _curvature in (
    (backwards._exact_gelu_backward, scalar_derivatives.exact_gelu_curvature),
    (backwards._tanh_gelu_backward, scalar_derivatives.tanh_gelu_curvature),
):
    define(_kernel, first_order=True, grad_output=_kernel, input=_curvature)
define(
    sigmoid_backward,
    grad_output=sigmoid_backward,
    output=lambda grad, grad_output, output: _sigmoid_double_backward(mul(grad, grad_output), output),
)
define(
    backwards.tanh_backward,
    grad_output=backwards.tanh_backward,
    output=lambda grad, grad_output, output: mul(mul(grad, grad_output), mul(output, -2)),
)
define(
    backwards._log_sigmoid_backward,
    grad_output=backwards._log_sigmoid_backward,
    input=lambda grad, grad_output, input: neg(sigmoid_backward(mul(grad, grad_output), sigmoid(input))),
)
define(
    backwards.hardswish_backward,
    grad_output=backwards.hardswish_backward,
    input=lambda grad, grad_output, input: where(lt(abs(input), 3), true_divide(mul(grad, grad_output), 3), 0),
)
define(
    _value_gradient,
    grad_output=_value_gradient,
    gate=lambda grad, grad_output, gate: _gate_gradient(grad, grad_output, gate),
)
define(
    _gate_gradient,
    grad_output=_gate_gradient,
    value=lambda grad, grad_output, gate: _gate_gradient(grad, grad_output, gate),
    gate=lambda grad, grad_output, value, gate: _sigmoid_double_backward(
        _gate_gradient(mul(grad, grad_output), value, gate), sigmoid(gate)
    ),
)
