"""Decides whether a prologue or an epilogue is fused into the GEMM kernel, or runs as an operator of its own."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.codegen.definition import Elementwise
from ferrule.codegen.inspection import scalar_function
from ferrule.codegen.schema import Promotion
from ferrule.errors import ArgumentError, OperandError
from ferrule.gemm import functors
from ferrule.gemm.backend_choice import prefers_torch
from ferrule.gemm.inference import FIXED_INPUTS, PROLOGUE_OPERANDS, GemmOptions
from ferrule.gemm.prologues import rms_weighted
from ferrule.gemm.quantized import Quantization
from ferrule.op.backward_rules import is_tracked
from ferrule.op.sharding import is_dtensor
from ferrule.quant.checks import FLOATS, check_tensor
from ferrule.settings import current
from ferrule.symbolic.trace import active
from ferrule.torch_api.modes import is_any_autocast_enabled
from ferrule.triton_api.inlining import inline_form

# Each tile of columns repeats a fused prologue. With more rows, that is likely to cost more than a launch.
MOST_FUSED_ROWS = 16
_OFFSETS, _FIRST_OF_PROLOGUE = FIXED_INPUTS.index("offsets"), FIXED_INPUTS.index(PROLOGUE_OPERANDS[0])
_IN_FP32 = (Promotion.DEFAULT, Promotion.INT_TO_FLOAT)


def as_fused(
    prologue: Any, operands: Sequence[Any], a: torch.Tensor, *, in_float32: bool = False
) -> tuple[Any, Sequence[Any]] | None:
    """The kernel's function and its operands, or None if the kernel would type them otherwise than an operator does.

    `in_float32` says that the kernel keeps `a * weight` in fp32, which in fp16 could overflow before a norm's division.
    """
    if functors.is_rms_norm(prologue):
        if len(operands) > 2:
            raise ArgumentError(f"matmul: the prologue rms_norm takes a weight and eps, not {len(operands)} operands.")
        weight, eps = (*operands, None, None)[:2]
        suits = weight is None or getattr(weight, "shape", None) == a.shape[-1:]
        if not suits or type(eps) is not float or (a.dtype == torch.float16 and not in_float32):
            return None
        function, operands = rms_weighted, (1.0 if weight is None else weight, eps)
    elif (function := scalar_function(functors.jit_function(prologue))) is None:
        raise ArgumentError(f"matmul: the prologue must be a @triton.jit function or an operator, not {prologue!r}.")
    if isinstance(prologue, Elementwise) and prologue.schema.outputs[0].promotion not in _IN_FP32:
        return None
    are_floats = all(type(each) is float or getattr(each, "dtype", None) == a.dtype for each in operands)
    has_constants = any(each.is_constexpr for each in function.params[: 1 + len(operands)])
    return (function, operands) if are_floats and not has_constants and len(operands) <= 2 else None


def _gains_from_fusion(function: Any, a: torch.Tensor, options: GemmOptions, values: Sequence[Any]) -> bool:
    """Neither batch invariance nor an export, whose paths must allocate alike, can let the number of rows choose."""
    on_torch = prefers_torch(a.device, options.backend)
    if on_torch or a.dtype not in FLOATS or options.split_k not in (None, 1) or current().batch_invariant:
        return False
    if active() or is_any_autocast_enabled() or is_tracked(values) or any(map(is_dtensor, values)):
        return False
    most_rows = MOST_FUSED_ROWS
    if options.quantization and Quantization(*options.quantization).is_repacked:
        most_rows = int(function is rms_weighted)  # dequantizing leaves few instructions to spare
    if isinstance(is_few := math.prod(a.shape[:-1]) <= most_rows, bool):
        return is_few
    from ferrule.torch_api.symbolic import statically_known_true

    return statically_known_true(is_few)  # a guard would tie a graph with dynamic sizes to few rows, or to many


def _in_groups(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """With zeros in the rows past the last offset."""
    return torch.where(torch.arange(x.shape[0], device=x.device)[:, None] < offsets[-1], x, 0)


def _with_prologue(
    prologue: Any, operands: Sequence[Any], options: GemmOptions, inputs: tuple[Any, ...]
) -> tuple[Any, tuple[Any, ...]]:
    """The function that is left for the kernel, if any, and the kernel's inputs."""
    check_tensor("matmul", "a", a := inputs[0], least_rank=1)
    fused = as_fused(prologue, operands, a)
    if fused and _gains_from_fusion(fused[0], a, options, (*inputs, *operands)):
        padded = (*fused[1], None, None)[:2]
        return fused[0], (*inputs[:_FIRST_OF_PROLOGUE], *padded, *inputs[len(FIXED_INPUTS) :])
    if not isinstance(result := functors.run_alone(prologue, a, operands), torch.Tensor):
        raise ArgumentError("matmul: the prologue must return one value.")
    if result.shape != a.shape:
        shapes = f"broadcast 'a' from {tuple(a.shape)} to {tuple(result.shape)}"
        raise OperandError(f"matmul: the prologue's operands must broadcast to the shape of 'a', but they {shapes}.")
    return None, (result.to(a.dtype), *inputs[1:])


def _has_backward(epilogue: Any) -> bool:
    return epilogue.backward is not None if isinstance(epilogue, Elementwise) else inline_form(epilogue) is not None


def _with_differentiable_epilogue(matmul: Any, epilogue: Any, options: GemmOptions, inputs: tuple[Any, ...]) -> Any:
    """The operator takes the fp32 accumulator and widened operands, as in the kernel, and saves what its rule reads."""
    dtype = matmul.result_dtype(functors.jit_function(epilogue), options, inputs)
    plain = tuple(options._replace(out_dtype=torch.float32, operand_count=0))
    accumulator = matmul.multiply(None, None, plain, inputs[: len(FIXED_INPUTS)], None)
    operands = [x.float() if getattr(x, "dtype", None) in FLOATS else x for x in inputs[len(FIXED_INPUTS) :]]
    result = functors.run_alone(epilogue, accumulator, operands).to(dtype)
    return result if inputs[_OFFSETS] is None else _in_groups(result, inputs[_OFFSETS])


def multiply(
    matmul: Any, epilogue: Any, prologue: Any, operands: Sequence[Any], options: Any, inputs: tuple[Any, ...], out: Any
) -> Any:
    """`matmul` is the operator's definition, and `operands` are the prologue's."""
    if prologue is not None:
        if inputs[_OFFSETS] is not None and is_tracked(operands):
            # Rows of no group may hold anything, and must not reach the operands' gradients.
            matmul.result_dtype(functors.jit_function(epilogue), GemmOptions(*options), inputs)
            inputs = _in_groups(inputs[0], inputs[_OFFSETS]), *inputs[1:]
        prologue, inputs = _with_prologue(prologue, operands, GemmOptions(*options), inputs)
    if out is None and _has_backward(epilogue) and is_tracked(inputs):
        return _with_differentiable_epilogue(matmul, epilogue, GemmOptions(*options), inputs)
    return matmul.multiply(functors.jit_function(epilogue), prologue, options, inputs, out)
