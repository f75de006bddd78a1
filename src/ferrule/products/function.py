"""`ferrule.matmul`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.errors import ArgumentError, OperandError
from ferrule.generate.pointwise import Pointwise
from ferrule.products.arguments import MAX_OPERANDS
from ferrule.products.calls import CALLS
from ferrule.quant.tensor import FP4Tensor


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
    epilogue  a scalar `@triton.jit` function. Its `operands` are numbers, or tensors that broadcast to the result
    offsets   for a grouped product, where each group's rows of a end. b has a matrix for each group
    split_k   how many programs share each sum; by default, as many as fill the GPU
    backend   "auto", "portable" or "hopper"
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
        from ferrule.products import tracing

        return tracing.under_dynamo(epilogue, options, inputs, out)
    return CALLS.run(
        epilogue._calls.functions[0] if isinstance(epilogue, Pointwise) else epilogue, options, inputs, out
    )
