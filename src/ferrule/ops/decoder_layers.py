"""The norms and gated activations of a decoder layer, in the forms that serving engines call. PyTorch has none of them.

A norm takes its tensors, `eps`, `weight`, a `shift` that is added to the weight, and the dimension -1.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ferrule.errors import OperandError
from ferrule.ops import combines
from ferrule.ops.activations import gelu_argument
from ferrule.ops.elementwise import FLOATS, Function, Rules, make_kernel
from ferrule.ops.half_precision import logistic, normal_cdf, widened
from ferrule.ops.norms import _check_shapes, _inverse_root
from ferrule.ops.rows import make_reduction


@triton.jit
def _normed(rstd: tl.tensor, input: tl.tensor, weight: tl.tensor, shift: float) -> tl.tensor:
    return input * rstd * (widened(weight) + shift)


@triton.jit
def _square_of_sum(input: tl.tensor, residual: tl.tensor) -> tl.tensor:
    return (input + residual) * (input + residual)


@triton.jit
def _normed_and_sum(
    rstd: tl.tensor, input: tl.tensor, residual: tl.tensor, weight: tl.tensor, shift: float
) -> tuple[tl.tensor, tl.tensor]:
    return _normed(rstd, input + residual, weight, shift), input + residual


def _check(input: Tensor, eps: float, weight: Tensor, *options: Any) -> None:
    _check_shapes("rmsnorm", input, tuple(input.shape[-1:]), weight)


def _check_with_residual(input: Tensor, residual: Tensor, *others: Any) -> None:
    if (residual.shape, residual.dtype) != (input.shape, input.dtype):
        raise OperandError(
            f"fused_add_rmsnorm: the residual is {residual.dtype} {list(residual.shape)}, but must be like the input, "
            f"{input.dtype} {list(input.shape)}."
        )
    _check(input, *others)


def _in_torch(input: Tensor, eps: float, weight: Tensor, shift: float, *options: Any) -> Tensor:
    wide = input if input.itemsize > 2 else input.float()
    return functional.rms_norm(wide, input.shape[-1:], weight.to(wide.dtype) + shift, eps).to(input.dtype)


rms_norm: Any = make_reduction(
    "rmsnorm", combines.add, 0, combines.square, _inverse_root, _normed, dtypes=FLOATS, check=_check, like=_in_torch
)
# Gives the norm of the sum, and the sum.
add_rms_norm: Any = make_reduction(
    "fused_add_rmsnorm",
    *(combines.add, 0, _square_of_sum, _inverse_root, _normed_and_sum),
    outputs="DEFAULT DEFAULT",
    dtypes=FLOATS,
    check=_check_with_residual,
)


def _silu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return widened(gate) * logistic(gate, gate) * widened(up)


def _gelu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return widened(gate) * normal_cdf(gate) * widened(up)


def _tanh_gelu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return widened(gate) * logistic(gelu_argument(widened(gate)), gate) * widened(up)


def _gated(name: str, scalar: Function, activation: Function) -> Function:
    rules = Rules("NO_OPMATH", dtypes=FLOATS, casts=False)
    return make_kernel(name, scalar, rules, lambda gate, up: activation(gate) * up)


silu_and_mul = _gated("silu_and_mul", _silu_gate, functional.silu)
gelu_and_mul = _gated("gelu_and_mul", _gelu_gate, functional.gelu)
gelu_tanh_and_mul = _gated("gelu_tanh_and_mul", _tanh_gelu_gate, lambda x: functional.gelu(x, approximate="tanh"))
