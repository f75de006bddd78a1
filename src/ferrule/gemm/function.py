"""`ferrule.matmul`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.codegen.pointwise import Pointwise
from ferrule.errors import ArgumentError, OperandError
from ferrule.gemm.definition import HANDLE, MATMUL
from ferrule.gemm.inference import MAX_OPERANDS
from ferrule.op.modes import untraced
from ferrule.quant.tensor import FP4Tensor
from ferrule.triton_api import JITFunction
from ferrule.triton_api.inlining import inline_form

_outside_the_graph = untraced(MATMUL.multiply)


def matmul(
    a: torch.Tensor,
    b: torch.Tensor | FP4Tensor,
    *,
    bias: torch.Tensor | None = None,
    scale_a: torch.Tensor | float | None = None,
    scale_b: torch.Tensor | float | None = None,
    epilogue: Any = None,
    operands: Sequence[Any] = (),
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
    offsets   for a grouped GEMM, where each group's rows of a end. b has a matrix for each group
    split_k   how many programs split K; by default, as many as fill the GPU
    backend   "auto", "portable", "hopper" or "torch"
    """
    if not isinstance(operands, tuple | list) or len(operands) > MAX_OPERANDS:
        shown = len(operands) if isinstance(operands, tuple | list) else f"a {type(operands).__name__}"
        raise ArgumentError(f"matmul: operands must be a tuple of up to {MAX_OPERANDS} values, not {shown}.")
    packing = block_scales = global_scale = None
    if isinstance(b, FP4Tensor):
        if not b.transposed:
            raise OperandError(
                f"matmul: 'b' is an FP4Tensor of the shape {tuple(b.shape)}, whose blocks run along its last axis. "
                "They must run along K: quantize the [N, K] weight, and pass its .T."
            )
        packing = b.original_shape[-1], b.start_row, b.layout
        block_scales, global_scale = b.scales, b.global_scale
        b = b.data
    options = backend, split_k, out_dtype, packing, len(operands)
    inputs = a, b, block_scales, global_scale, scale_a, scale_b, bias, offsets, *operands
    if is_dynamo_compiling():
        return _under_dynamo(epilogue, options, inputs, out)
    if epilogue is not None and type(epilogue) is not JITFunction:
        if isinstance(epilogue, Pointwise):
            epilogue = epilogue._definition.functions[0]
        elif form := inline_form(epilogue):
            epilogue = form.epilogue
    return MATMUL.multiply(epilogue, options, inputs, out)


def _under_dynamo(epilogue: Any, options: tuple[Any, ...], inputs: tuple[Any, ...], out: Any) -> torch.Tensor:
    """Dynamo gives no way to name a bare jit function, so one breaks the graph."""
    from ferrule.op.dynamo import call_method

    result: torch.Tensor
    if epilogue is None or isinstance(epilogue, Pointwise):
        handle = None if epilogue is None else epilogue._graph_handle
        result = call_method(HANDLE, "multiply_in_graph", handle, options, inputs, out)
    elif (form := inline_form(epilogue)) is not None:
        result = call_method(HANDLE, "multiply_in_graph", form.handle, options, inputs, out)
    else:
        result = _outside_the_graph(epilogue, options, inputs, out)
    return result
