"""The gated activations, in a kernel and in PyTorch."""

import torch
import triton
import triton.language as tl
from torch.nn import functional as F

from ferrule import ops

# gpt-oss's constants.
_LIMIT, _ALPHA = tl.constexpr(7.0), tl.constexpr(1.702)


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        gate = ops.clamp_max(gate, _LIMIT)
        return (ops.clamp(up, -_LIMIT, _LIMIT) + 1) * gate * ops.sigmoid(_ALPHA * gate)
    elif ACTIVATION == "gelu_tanh":
        return ops.gelu(gate, approximate="tanh") * up
    elif ACTIVATION == "gelu":
        return ops.gelu(gate) * up
    else:
        return ops.silu(gate) * up


def _clamped_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate = gate.clamp(max=_LIMIT.value)
    return (up.clamp(-_LIMIT.value, _LIMIT.value) + 1) * gate * torch.sigmoid(_ALPHA.value * gate)


TORCH_GATES = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": _clamped_swiglu,
}
