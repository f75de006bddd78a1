"""The activations of `torch.nn.functional`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.codegen.rows.axes import axis_of
from ferrule.errors import OperandError
from ferrule.op.backward_rules import is_tracked
from ferrule.ops.checks import check_fits
from ferrule.ops.elementwise import FLOATS, NUMBERS, same_dtype
from ferrule.ops.groups import Group
from ferrule.ops.half_precision import logistic, normal_cdf, rounded, widened
from ferrule.ops.joins import cat
from ferrule.torch_api.operators import prelu_kernel

group = Group("Activations", "torch.nn.functional")
aten = torch.ops.aten


@triton.jit
def gelu_argument(x: tl.tensor) -> tl.tensor:
    """Twice the argument of tanh in GELU's approximation, since (1 + tanh(u)) / 2 is sigmoid(2 u)."""
    return 1.5957691216057308 * (x + 0.044715 * x * x * x)


@triton.jit
def softplus_tanh(x: tl.tensor) -> tl.tensor:
    """tanh(log(1 + e^x)), which is a rational function of e^x."""
    e = fm.exp(fm.minimum(x, 20.0))
    rise = e * (e + 2)
    return rise / (rise + 2)


@group.kernel("relu", dtypes=NUMBERS)
def _relu(input: tl.tensor) -> tl.tensor:
    return fm.maximum(input, 0)


@group.function(core=_relu)
def relu(input: Tensor, inplace: bool = False) -> Any:
    return _relu(input, out=input) if inplace else _relu(input)


@group.kernel("relu6", dtypes=NUMBERS)
def _relu6(input: tl.tensor) -> tl.tensor:
    return fm.clamp(input, 0, 6)


@group.function(core=_relu6)
def relu6(input: Tensor, inplace: bool = False) -> Any:
    return _relu6(input, out=input if inplace else None)


@group.kernel("leaky_relu", dtypes=FLOATS)
def _leaky_relu(input: tl.tensor, negative_slope: float = 0.01) -> tl.tensor:
    return tl.where(input > 0, input, input * negative_slope)


@group.function(core=_leaky_relu)
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return _leaky_relu(input, negative_slope, out=input if inplace else None)


@group.kernel("prelu", dtypes=FLOATS, check=same_dtype("prelu"), like=lambda *inputs: prelu_kernel(*inputs))
def _prelu(input: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(input > 0, input, input * weight)


@group.function(aten="_prelu_kernel", core=_prelu)
def prelu(input: Tensor, weight: Tensor) -> Any:
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise OperandError(
            f"prelu: the weight has the shape {tuple(weight.shape)}, but must have 1 or {channels} values."
        )
    return _prelu(input, weight.reshape([weight.numel() if axis == 1 else 1 for axis in range(input.ndim)]))


@group.kernel("elu", dtypes=FLOATS, like=lambda *inputs: aten.elu(*inputs))
def _elu(input: tl.tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> tl.tensor:
    return tl.where(input > 0, input * scale, fm.expm1(input * input_scale) * (alpha * scale))


@group.function(core=_elu)
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Any:
    return _elu(input, alpha, out=input if inplace else None)


def _celu(input: Tensor, alpha: float = 1.0, *, out: Tensor | None = None) -> Any:
    if alpha == 0:
        raise OperandError("celu: alpha cannot be 0.")
    return _elu(input, alpha, 1.0, 1 / alpha, out=out)


@group.function(core=_celu)
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Any:
    return _celu(input, alpha, out=input if inplace else None)


def _selu(input: Tensor, *, out: Tensor | None = None) -> Any:
    return _elu(input, 1.6732632423543772, 1.0507009873554805, out=out)


@group.function(core=_selu)
def selu(input: Tensor, inplace: bool = False) -> Any:
    return _selu(input, out=input if inplace else None)


@group.kernel("gelu", "NO_OPMATH", dtypes=FLOATS)
def _exact_gelu(input: tl.tensor) -> tl.tensor:
    return widened(input) * normal_cdf(input)


@group.kernel("gelu", "NO_OPMATH", dtypes=FLOATS, like=lambda input: aten.gelu(input, approximate="tanh"))
def _tanh_gelu(input: tl.tensor) -> tl.tensor:
    return widened(input) * logistic(gelu_argument(widened(input)), input)


def is_approximate(operator: str, approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise OperandError(f"{operator}: approximate must be 'none' or 'tanh', not {approximate!r}.")
    return approximate == "tanh"


@group.function()
def gelu(input: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Any:
    return (_tanh_gelu if approximate != "none" and is_approximate("gelu", approximate) else _exact_gelu)(
        input, out=out
    )


@group.kernel("silu", "NO_OPMATH", dtypes=FLOATS)
def _silu(input: tl.tensor) -> tl.tensor:
    return widened(input) * logistic(input, input)


@group.function(core=_silu)
def silu(input: Tensor, inplace: bool = False) -> Any:
    return _silu(input, out=input) if inplace else _silu(input)


@group.kernel("mish", dtypes=FLOATS)
def _mish(input: tl.tensor) -> tl.tensor:
    return input * softplus_tanh(input)


@group.function(core=_mish)
def mish(input: Tensor, inplace: bool = False) -> Any:
    return _mish(input, out=input if inplace else None)


@group.kernel("glu", dtypes=FLOATS, casts=False, like=lambda value, gate: value * gate.sigmoid())
def _gated(value: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return value * fm.sigmoid(gate)


class _Halves(torch.autograd.Function):
    """The backward of two slices would pad each gradient with zeros, and add them."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int) -> Any:
        ctx.dim = dim
        return halves("glu", input, dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return cat(grads, ctx.dim), None


def halves(operator: str, input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if not input.ndim:
        raise OperandError(f"{operator} does not support 0-dim tensors, which cannot be halved.")
    size = input.shape[axis_of(operator, dim, input.ndim)]
    if size % 2:
        raise OperandError(f"{operator}: dimension {dim} is halved, so it must be even, but has the size {size}.")
    if is_tracked([input]):
        return _Halves.apply(input, dim)  # type: ignore[no-any-return]
    return input.narrow(dim, 0, size // 2), input.narrow(dim, size // 2, size // 2)


@group.function()
def glu(input: Tensor, dim: int = -1, *, out: Tensor | None = None) -> Any:
    return _gated(*halves("glu", input, dim), out=out)


@group.operator(dtypes=FLOATS)
def softplus(input: tl.tensor, beta: float = 1.0, threshold: float = 20.0) -> tl.tensor:
    return tl.where(input * beta > threshold, input, fm.log1p(fm.exp(input * beta)) / beta)


def _log_sigmoid_forward(input: Tensor) -> tuple[Tensor, Tensor]:
    """Only PyTorch's backward for CPUs reads the second result."""
    return logsigmoid(input), input.new_empty(0) if input.is_cuda else input.abs().neg().exp().contiguous()


@group.operator(dtypes=FLOATS, overloads={"log_sigmoid_forward.default": _log_sigmoid_forward})
def logsigmoid(input: tl.tensor) -> tl.tensor:
    return fm.minimum(input, 0) - fm.log1p(fm.exp(-tl.abs(input)))


@group.operator("INT_TO_FLOAT", exceptions=["The largest integers do not wrap when 1 is added."])
def softsign(input: tl.tensor) -> tl.tensor:
    return input / (tl.abs(input) + 1)


@group.operator("INT_TO_FLOAT", dtypes=NUMBERS)
def tanhshrink(input: tl.tensor) -> tl.tensor:
    return input - fm.tanh(input)


@group.kernel("hardtanh", dtypes=NUMBERS, numbers="min_val max_val", like=lambda *inputs: aten.hardtanh(*inputs))
def _clip(input: tl.tensor, min_val: tl.tensor, max_val: tl.tensor) -> tl.tensor:
    return fm.clamp(input, fm.cast(min_val, input.dtype), fm.cast(max_val, input.dtype))


def _hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, *, out: Tensor | None = None) -> Any:
    if input.dtype == torch.uint8 and min(int(min_val), int(max_val)) < 0:
        raise OperandError("hardtanh: an unsigned dtype cannot have negative limits.")
    check_fits("hardtanh", min_val, input)
    check_fits("hardtanh", max_val, input)
    return _clip(input, min_val, max_val, out=out)


@group.function(core=_hardtanh)
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    if min_val > max_val:
        raise OperandError(f"hardtanh: min_val cannot be greater than max_val, but {min_val} > {max_val}.")
    return _hardtanh(input, min_val, max_val, out=input if inplace else None)


@group.kernel("hardsigmoid", dtypes=FLOATS)
def _hardsigmoid(input: tl.tensor) -> tl.tensor:
    return fm.clamp(input + 3, 0, 6) * (1 / 6)


@group.function(core=_hardsigmoid)
def hardsigmoid(input: Tensor, inplace: bool = False) -> Any:
    return _hardsigmoid(input, out=input if inplace else None)


@group.kernel("hardswish", dtypes=FLOATS)
def _hardswish(input: tl.tensor) -> tl.tensor:
    return input * (fm.clamp(input + 3, 0, 6) * (1 / 6))


@group.function(core=_hardswish)
def hardswish(input: Tensor, inplace: bool = False) -> Any:
    return _hardswish(input, out=input if inplace else None)


@group.operator("NO_OPMATH", dtypes=FLOATS)
def hardshrink(input: tl.tensor, lambd: float = 0.5) -> tl.tensor:
    return tl.where(tl.abs(widened(input)) <= rounded(lambd, input), 0, input)


@group.kernel("softshrink", "NO_OPMATH", dtypes=FLOATS)
def _softshrink(input: tl.tensor, lambd: float) -> tl.tensor:
    x, limit = widened(input), rounded(lambd, input)
    return tl.where(tl.abs(x) <= limit, 0, x - fm.copysign(limit, x))


@group.function()
def softshrink(input: Tensor, lambd: float = 0.5, *, out: Tensor | None = None) -> Any:
    if not lambd >= 0:
        raise OperandError(f"softshrink: lambd must be at least 0, not {lambd}.")
    check_fits("softshrink", lambd, input)
    return _softshrink(input, lambd, out=out)


@group.kernel("threshold", "NO_OPMATH", dtypes=NUMBERS, numbers="threshold value", casts=True)
def _cut_off(input: tl.tensor, threshold: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(widened(input) <= rounded(threshold, input), fm.cast(value, input.dtype), input)


def _threshold(input: Tensor, threshold: float, value: float, *, out: Tensor | None = None) -> Any:
    check_fits("threshold", threshold, input)
    check_fits("threshold", value, input)
    return _cut_off(input, threshold, value, out=out)


@group.function(core=_threshold)
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Any:
    return _threshold(input, threshold, value, out=input if inplace else None)
