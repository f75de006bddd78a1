"""The operators that autograd calls for the gradients of activations."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.errors import OperandError, UnsupportedError
from ferrule.ops.activations import gelu_argument, halves, is_approximate, softplus_tanh
from ferrule.ops.elementwise import FLOATS, NUMBERS, as_new, same_dtype
from ferrule.ops.groups import Group
from ferrule.ops.half_precision import rounded, widened
from ferrule.ops.joins import cat

group = Group("Backwards of activations", "torch.ops.aten")
aten = torch.ops.aten


@group.operator("NO_OPMATH", dtypes=NUMBERS, numbers="threshold")
def threshold_backward(grad_output: tl.tensor, input: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(widened(input) <= rounded(threshold, input), 0, grad_output)


@group.kernel("leaky_relu_backward", dtypes=FLOATS, like=lambda *inputs: aten.leaky_relu_backward(*inputs, False))
def _leaky_relu_backward(grad_output: tl.tensor, input: tl.tensor, negative_slope: float) -> tl.tensor:
    return tl.where(input > 0, grad_output, grad_output * negative_slope)


@group.function()
def leaky_relu_backward(
    grad_output: Tensor, input: Tensor, negative_slope: float, self_is_result: bool, *, out: Tensor | None = None
) -> Any:
    if self_is_result and negative_slope < 0:
        raise OperandError("leaky_relu_backward: with a negative slope, the result does not tell the input's sign.")
    return _leaky_relu_backward(grad_output, input, negative_slope, out=out)


@group.kernel("elu_backward", dtypes=FLOATS)
def _elu_backward(
    grad_output: tl.tensor, alpha: float, scale: float, input_scale: float, is_result: tl.constexpr, x: tl.tensor
) -> tl.tensor:
    left = x + alpha * scale if is_result else alpha * scale * fm.exp(x * input_scale)
    return grad_output * tl.where(x <= 0, input_scale * left, scale)


@group.function()
def elu_backward(
    grad_output: Tensor,
    alpha: float,
    scale: float,
    input_scale: float,
    is_result: bool,
    self_or_result: Tensor,
    *,
    out: Tensor | None = None,
) -> Any:
    if is_result and alpha < 0:
        raise OperandError("elu_backward: with a negative alpha, the result does not tell the input's sign.")
    return _elu_backward(grad_output, alpha, scale, input_scale, is_result, self_or_result, out=out)


@group.kernel("gelu_backward", dtypes=FLOATS)
def _exact_gelu_backward(grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    density = 0.3989422804014327 * tl.exp(-0.5 * input * input)
    return grad_output * (0.5 * (1 + tl.erf(input * 0.7071067811865476)) + input * density)


@group.kernel("gelu_backward", dtypes=FLOATS, like=lambda *inputs: aten.gelu_backward(*inputs, approximate="tanh"))
def _tanh_gelu_backward(grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    gate = 0.5 * (1 + fm.tanh(0.5 * gelu_argument(input)))
    slope = 1.5957691216057308 * (1 + 3 * 0.044715 * input * input)
    return grad_output * (gate + input * gate * (1 - gate) * slope)


@group.function()
def gelu_backward(grad_output: Tensor, input: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Any:
    kernel = _tanh_gelu_backward if is_approximate("gelu_backward", approximate) else _exact_gelu_backward
    return kernel(grad_output, input, out=out)


@group.operator(dtypes=FLOATS)
def silu_backward(grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    gate = fm.sigmoid(input)
    return grad_output * gate * (1 + input * (1 - gate))


_ONE_DTYPE = "The gradient and the input must have one dtype."


def _check_mish(grad_output: Tensor, input: Tensor) -> None:
    if grad_output.dtype != input.dtype:
        raise UnsupportedError(f"mish_backward got {grad_output.dtype} and {input.dtype}. {_ONE_DTYPE}")


@group.operator(dtypes=FLOATS, check=_check_mish, exceptions=[_ONE_DTYPE])
def mish_backward(grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    gate = softplus_tanh(input)
    return grad_output * (gate + input * fm.sigmoid(input) * (1 - gate * gate))


@group.operator(dtypes=FLOATS)
def sigmoid_backward(grad_output: tl.tensor, output: tl.tensor) -> tl.tensor:
    return grad_output * (1 - output) * output


@group.operator(dtypes=FLOATS)
def tanh_backward(grad_output: tl.tensor, output: tl.tensor) -> tl.tensor:
    return grad_output * (1 - output * output)


@group.operator(dtypes=FLOATS)
def softplus_backward(grad_output: tl.tensor, input: tl.tensor, beta: float, threshold: float) -> tl.tensor:
    return tl.where(input * beta > threshold, grad_output, grad_output * fm.sigmoid(input * beta))


def _like_log_sigmoid(grad_output: Tensor, input: Tensor) -> Tensor:
    return grad_output * torch.sigmoid(-input)


@group.kernel(
    "log_sigmoid_backward", dtypes=FLOATS, casts=False, check=same_dtype("log_sigmoid_backward"), like=_like_log_sigmoid
)
def _log_sigmoid_backward(grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    return grad_output * fm.sigmoid(-input)


@group.function(exceptions=["The buffer is not read, as in PyTorch on a GPU."])
def log_sigmoid_backward(grad_output: Tensor, input: Tensor, buffer: Tensor, *, out: Tensor | None = None) -> Any:
    return _log_sigmoid_backward(grad_output, input, out=out)


@group.kernel(
    "logit_backward", dtypes=FLOATS, like=lambda g, x, eps: aten.logit_backward(g, x, eps if eps >= 0 else None)
)
def _logit_backward(grad_output: tl.tensor, input: tl.tensor, eps: float) -> tl.tensor:
    """A negative `eps` stands for none."""
    margin = tl.maximum(eps, 0)
    outside = (input < margin) | (input > 1 - margin)
    return tl.where(outside, tl.where(eps < 0, float("nan"), 0.0), fm.div(grad_output, input * (1 - input)))


@group.function()
def logit_backward(grad_output: Tensor, input: Tensor, eps: float | None = None, *, out: Tensor | None = None) -> Any:
    return _logit_backward(grad_output, input, -1.0 if eps is None else eps, out=out)


@group.operator(dtypes=FLOATS)
def hardtanh_backward(grad_output: tl.tensor, input: tl.tensor, min_val: float, max_val: float) -> tl.tensor:
    return tl.where((input <= min_val) | (input >= max_val), 0, grad_output)


@group.operator(dtypes=FLOATS)
def hardsigmoid_backward(grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(input) < 3, grad_output * 0.1666666716337204, 0)  # PyTorch's sixth is a float32.


@group.operator(dtypes=FLOATS, casts=False)
def hardswish_backward(grad_output: tl.tensor, input: tl.tensor) -> tl.tensor:
    return tl.where(input <= -3, 0, tl.where(input < 3, grad_output * (input * (1 / 3) + 0.5), grad_output))


@group.operator("NO_OPMATH", dtypes=FLOATS)
def hardshrink_backward(grad_out: tl.tensor, input: tl.tensor, lambd: float) -> tl.tensor:
    return tl.where(tl.abs(widened(input)) <= rounded(lambd, input), 0, grad_out)


@group.operator("NO_OPMATH", dtypes=FLOATS)
def softshrink_backward(grad_output: tl.tensor, input: tl.tensor, lambd: float) -> tl.tensor:
    return tl.where(tl.abs(widened(input)) <= rounded(lambd, input), 0, grad_output)


@group.kernel("glu_backward", dtypes=FLOATS, like=lambda grad, gate: grad * gate.sigmoid())
def _value_gradient(grad_output: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return grad_output * fm.sigmoid(gate)


@group.kernel(
    "glu_backward", dtypes=FLOATS, like=lambda g, value, gate: aten.sigmoid_backward(g * value, gate.sigmoid())
)
def _gate_gradient(grad_output: tl.tensor, value: tl.tensor, gate: tl.tensor) -> tl.tensor:
    opening = fm.sigmoid(gate)
    return grad_output * value * opening * (1 - opening)


@group.function()
def glu_backward(grad_output: Tensor, input: Tensor, dim: int) -> Any:
    value, gate = halves("glu_backward", input, dim)
    if grad_output.shape != value.shape or grad_output.dtype != input.dtype:
        raise OperandError(f"glu_backward: the gradient must be {input.dtype} of the shape {tuple(value.shape)}.")
    if torch.is_grad_enabled() and (grad_output.requires_grad or input.requires_grad):
        return cat([_value_gradient(grad_output, gate), _gate_gradient(grad_output, value, gate)], dim)
    result = input.new_empty(input.shape)
    first, second = halves("glu_backward", result, dim)
    _value_gradient(grad_output, gate, out=first)
    _gate_gradient(grad_output, value, gate, out=second)
    return as_new(result)


def _check_kept(grad_output: Tensor, mask: Tensor, scale: float) -> None:
    if mask.dtype != torch.bool:
        raise OperandError(f"native_dropout_backward: the mask must be bool, not {mask.dtype}.")


@group.operator("INT_TO_FLOAT", apart="mask", casts=False, check=_check_kept)
def native_dropout_backward(grad_output: tl.tensor, mask: tl.tensor, scale: float) -> tl.tensor:
    return mask.to(grad_output.dtype) * grad_output * scale
