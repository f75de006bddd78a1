"""`ferrule.matmul`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.codegen.pointwise import Pointwise
from ferrule.errors import ArgumentError, OperandError
from ferrule.gemm import composition
from ferrule.gemm.definition import HANDLE, MATMUL
from ferrule.gemm.inference import MAX_OPERANDS
from ferrule.gemm.quantized import GroupScales, QuantizedWeight
from ferrule.op.torch_states import untraced
from ferrule.quant.tensor import FP4Tensor
from ferrule.triton_api import JITFunction
from ferrule.triton_api.inlining import inline_form

_SEQUENCES = tuple, list  # `tuple | list` would build a union on every call


def matmul(
    a: torch.Tensor,
    b: torch.Tensor | FP4Tensor | QuantizedWeight,
    *,
    bias: torch.Tensor | None = None,
    scale_a: torch.Tensor | float | GroupScales | None = None,
    scale_b: torch.Tensor | float | None = None,
    epilogue: Any = None,
    operands: Sequence[Any] = (),
    prologue: Any = None,
    prologue_operands: Sequence[Any] = (),
    offsets: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    split_k: int | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """`epilogue((a * scale_a) @ (b * scale_b) + bias, *operands)`, summed in fp32 and rounded once.

    a, b      shaped as for `torch.matmul`. b may be the transpose of an FP4Tensor
    scale_a   one number, or one for each row of a; scale_b likewise for b's columns. FP8 needs both
    epilogue  a scalar `@triton.jit` function, or an elementwise operator of `ferrule.ops`
    operands  the epilogue's other arguments: numbers, or tensors that broadcast to the result
    prologue  replaces a by `prologue(a, *prologue_operands)`. Like an epilogue, or `ops.rms_norm` with (weight, eps)
    offsets   for a grouped GEMM, where each group's rows of a end. b has a matrix for each group
    split_k   how many programs split K; by default, as many as fill the GPU
    backend   "auto", "portable", "hopper" or "torch"
    """
    if not isinstance(operands, _SEQUENCES) or len(operands) > MAX_OPERANDS:
        shown = len(operands) if isinstance(operands, _SEQUENCES) else f"a {type(operands).__name__}"
        raise ArgumentError(f"matmul: operands must be a tuple of up to {MAX_OPERANDS} values, not {shown}.")
    if not isinstance(prologue_operands, _SEQUENCES) or (prologue is None and prologue_operands):
        raise ArgumentError("matmul: prologue_operands must be a tuple, and needs a prologue to take it.")
    packing = quantization = block_scales = global_scale = block_zeros = block_scales_a = None
    if isinstance(b, FP4Tensor):
        if not b.transposed:
            raise OperandError(
                f"matmul: 'b' is an FP4Tensor of the shape {tuple(b.shape)}, whose blocks run along its last axis. "
                "They must run along K: quantize the [N, K] weight, and pass its .T."
            )
        packing = b.original_shape[-1], b.start_row, b.layout
        block_scales, global_scale = b.scales, b.global_scale
        b = b.data
    elif isinstance(b, QuantizedWeight):
        quantization, by_column = tuple(b.quantization), None if b.row_scales is None else b.row_scales.unsqueeze(-2)
        global_scale, scale_b = (by_column, None) if b.quantization.divides else (None, by_column)
        b, block_scales, block_zeros, _ = b.tensors
        if isinstance(scale_a, GroupScales):
            block_scales_a, scale_a = scale_a.values, None
    options = backend, split_k, out_dtype, packing, len(operands), quantization
    scales = block_scales, global_scale, scale_a, scale_b
    inputs = a, b, *scales, bias, offsets, block_zeros, block_scales_a, None, None, *operands
    if is_dynamo_compiling():
        result: torch.Tensor = _under_dynamo(epilogue, prologue, prologue_operands, options, inputs, out)
    elif prologue is None and (epilogue is None or type(epilogue) is JITFunction):
        result = MATMUL.multiply(epilogue, None, options, inputs, out)
    else:
        result = _compose(epilogue, prologue, prologue_operands, options, inputs, out)
    return result


def _compose(epilogue: Any, prologue: Any, *others: Any) -> Any:
    epilogue, prologue = (each._definition if isinstance(each, Pointwise) else each for each in (epilogue, prologue))
    return composition.multiply(MATMUL, epilogue, prologue, *others)


_outside_the_graph = untraced(_compose)


def _handle(given: Any) -> str | None:
    if isinstance(given, Pointwise):
        return given._graph_handle
    form = inline_form(given)
    return None if form is None else form.handle


def _under_dynamo(epilogue: Any, prologue: Any, *others: Any) -> Any:
    """Dynamo gives no way to name a bare jit function, so one breaks the graph."""
    from ferrule.op.dynamo_node import call_method

    if any(each is not None and _handle(each) is None for each in (epilogue, prologue)):
        return _outside_the_graph(epilogue, prologue, *others)
    return call_method(HANDLE, "compose_in_graph", (_handle(epilogue), _handle(prologue)), *others)
