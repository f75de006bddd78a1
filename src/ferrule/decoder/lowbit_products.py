"""Products with `quant.Linear` layers, whose kernels take a norm, a gate and a residual as `ferrule.matmul` does."""

import contextlib
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ferrule import ops
from ferrule.decoder.parts import Gate, Linear, LowBit, Norm
from ferrule.errors import ArgumentError
from ferrule.experts.gates import apply_gate
from ferrule.lowbit.linear_module import Linear as LowBitLinear
from ferrule.lowbit.products import packed_of


@triton.jit
def _silu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return apply_gate(gate, up, "silu")


@triton.jit
def _gelu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return apply_gate(gate, up, "gelu")


@triton.jit
def _tanh_gelu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return apply_gate(gate, up, "gelu_tanh")


_GATES = {"silu": _silu_gate, "gelu": _gelu_gate, "gelu_tanh": _tanh_gelu_gate}


def joined(linears: Sequence[Linear]) -> tuple[Linear, ...]:
    """Low-bit layers as one, if one kernel can multiply by them. Their tensors become slices of the joined ones."""
    if all(isinstance(each, LowBitLinear) for each in linears):
        with contextlib.suppress(ArgumentError):  # they differ in their formats
            if packed_of(whole := LowBitLinear.join(linears)) is not None:  # type: ignore[arg-type]
                return (whole,)
    return tuple(linears)


def multiply(x: Tensor, linear: LowBit, prologue: Norm | Gate | None, residual: Tensor | None) -> Tensor:
    options: dict[str, Any] = {} if residual is None else {"epilogue": ops.add, "operands": (residual,)}
    if isinstance(prologue, Norm):
        options |= {"prologue": ops.rms_norm, "prologue_operands": (prologue.weight, prologue.eps)}
    elif prologue:
        options |= {"prologue": _GATES[prologue.activation], "prologue_operands": (prologue.up,)}
    return linear.multiply(x, **options)
