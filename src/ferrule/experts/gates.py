"""The gated activations, each as a jit function of fp32 tiles and as a PyTorch function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional as F

from ferrule import ops

# gpt-oss's constants.
_LIMIT, _ALPHA = tl.constexpr(7.0), tl.constexpr(1.702)


class Gate(NamedTuple):
    in_kernel: Any
    in_torch: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@triton.jit
def _silu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return ops.silu(gate) * up


@triton.jit
def _gelu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return ops.gelu(gate) * up


@triton.jit
def _gelu_tanh(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return ops.gelu(gate, approximate="tanh") * up


@triton.jit
def _clamped_swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate = ops.clamp_max(gate, _LIMIT)
    return (ops.clamp(up, -_LIMIT, _LIMIT) + 1) * gate * ops.sigmoid(_ALPHA * gate)


def _clamped_swiglu_in_torch(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate = gate.clamp(max=_LIMIT.value)
    return (up.clamp(-_LIMIT.value, _LIMIT.value) + 1) * gate * torch.sigmoid(_ALPHA.value * gate)


GATES = {
    "silu": Gate(_silu, lambda gate, up: F.silu(gate) * up),
    "gelu": Gate(_gelu, lambda gate, up: F.gelu(gate) * up),
    "gelu_tanh": Gate(_gelu_tanh, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    "clamped_swiglu": Gate(_clamped_swiglu, _clamped_swiglu_in_torch),
}
