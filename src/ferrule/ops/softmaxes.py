"""softmax and log_softmax, with their backwards."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.errors import ArgumentError, OperandError
from ferrule.ops import combines
from ferrule.ops.combines import quick_exp
from ferrule.ops.elementwise import FLOATS, Function
from ferrule.ops.groups import Group
from ferrule.ops.rows import make_reduction

group = Group("Softmax and norms")


@triton.jit
def _peak_and_inverse(peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return peak, 1 / (total + (peak - peak))  # An infinite peak makes the whole row NaN.


@triton.jit
def _share(peak: tl.tensor, inverse: tl.tensor, input: tl.tensor) -> tl.tensor:
    return quick_exp(input - peak) * inverse


@triton.jit
def _peak_and_log(peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return peak, fm.log(total + (peak - peak))


@triton.jit
def _log_share(peak: tl.tensor, log: tl.tensor, input: tl.tensor) -> tl.tensor:
    return input - peak - log


@triton.jit
def _weighted(grad_output: tl.tensor, output: tl.tensor) -> tl.tensor:
    return grad_output * output


@triton.jit
def _share_gradient(total: tl.tensor, grad_output: tl.tensor, output: tl.tensor) -> tl.tensor:
    return output * (grad_output - total)


@triton.jit
def _unweighted(grad_output: tl.tensor) -> tl.tensor:
    return grad_output


@triton.jit
def _log_share_gradient(total: tl.tensor, grad_output: tl.tensor, output: tl.tensor) -> tl.tensor:
    return grad_output - quick_exp(output) * total


def _backward_kernel(name: str, map: Any, then: Any) -> Function:
    """Builds a softmax backward. Its `dtype` is the result's, and does not convert the inputs."""

    def check(grad_output: Tensor, output: Tensor, *options: Any) -> None:
        if (grad_output.shape, grad_output.dtype) != (output.shape, output.dtype):
            raise OperandError(f"{name}: the gradient must have the shape and dtype of the output.")

    def like(grad_output: Tensor, output: Tensor, dim: int, keepdim: bool, dtype: torch.dtype | None) -> Any:
        return getattr(torch, name)(grad_output, output, dim, output.dtype).to(dtype or output.dtype)

    rules: dict[str, Any] = {"dtypes": FLOATS, "single": True, "check": check, "result": lambda *inputs: inputs[-1]}
    return make_reduction(name, combines.add, 0, map, None, then, like=like, **rules)


def _forward_kernel(name: str, finalize: Any, then: Any) -> Function:
    def check(input: Tensor, dim: int | None, *options: Any) -> None:
        if dim is None:
            raise ArgumentError(f"{name}: dim must be a whole number, not None.")

    state = combines.add_exponentials, combines.NO_EXPONENTIALS, combines.one_exponential
    return make_reduction(name, *state, finalize, then, dtypes=FLOATS, single=True, check=check)


_gradient = _backward_kernel("_softmax_backward_data", _weighted, _share_gradient)
_log_gradient = _backward_kernel("_log_softmax_backward_data", _unweighted, _log_share_gradient)
_softmax = _forward_kernel("softmax", _peak_and_inverse, _share)
_log_softmax = _forward_kernel("log_softmax", _peak_and_log, _log_share)


def _for_aten(name: str, kernel: Function) -> Function:
    def run(input: Tensor, dim: int, half_to_float: bool, *, out: Any = None) -> Any:
        if half_to_float and input.dtype != torch.float16:
            raise OperandError(f"{name}: half_to_float is for float16, not {input.dtype}.")
        return kernel(input, dim, False, torch.float32 if half_to_float else None, out=out)

    return run


def _narrowed(name: str, grad_output: Tensor, input_dtype: torch.dtype) -> torch.dtype | None:
    if grad_output.dtype == input_dtype:
        return None
    if (grad_output.dtype, input_dtype) != (torch.float32, torch.float16):
        raise OperandError(f"{name}: a gradient in {grad_output.dtype} does not go with an input in {input_dtype}.")
    return input_dtype


@group.function(aten="_softmax", core=_for_aten("softmax", _softmax))
def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Any = None) -> Any:
    return _softmax(input, dim, False, None if dtype is None or dtype == input.dtype else dtype, out=out)


@group.function(aten="_log_softmax", core=_for_aten("log_softmax", _log_softmax))
def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Any = None) -> Any:
    return _log_softmax(input, dim, False, None if dtype is None or dtype == input.dtype else dtype, out=out)


@group.function(module="torch.ops.aten")
def _softmax_backward_data(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *, out: Any = None
) -> Any:
    dtype = _narrowed("_softmax_backward_data", grad_output, input_dtype)
    return _gradient(grad_output, output, dim, False, dtype, out=out)


@group.function(module="torch.ops.aten")
def _log_softmax_backward_data(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *, out: Any = None
) -> Any:
    dtype = _narrowed("_log_softmax_backward_data", grad_output, input_dtype)
    return _log_gradient(grad_output, output, dim, False, dtype, out=out)
