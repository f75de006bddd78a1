"""Matmuls with `quant.Linear` layers, whose kernels take a norm and a residual as `ferrule.matmul` does."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ferrule import ops
from ferrule.decoder.parts import Linear, LowBit, Norm
from ferrule.errors import ArgumentError
from ferrule.gemm.backend_choice import ONE_BINARY
from ferrule.lowbit.linear_module import Linear as LowBitLinear
from ferrule.lowbit.products import packed_of, product


def joined(linears: Sequence[Linear]) -> tuple[Linear, ...]:
    """Low-bit layers as one, if one kernel can multiply by them. Their tensors become slices of the joined ones."""
    if all(isinstance(each, LowBitLinear) for each in linears):
        with contextlib.suppress(ArgumentError):  # they differ in their formats
            if packed_of(whole := LowBitLinear.join(linears)) is not None:  # type: ignore[arg-type]
                return (whole,)
    return tuple(linears)


def multiply(x: Tensor, linear: LowBit, norm: Norm | None, residual: Tensor | None, *, is_prefill: bool) -> Tensor:
    options: dict[str, Any] = {} if residual is None else {"epilogue": ops.add, "operands": (residual,)}
    if norm:
        options |= {"prologue": ops.rms_norm, "prologue_operands": (norm.weight, norm.eps)}
    return product(packed_of(linear), x, bias=linear.bias, backend=ONE_BINARY if is_prefill else "auto", **options)
