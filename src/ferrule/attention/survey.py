"""The back ends that typical attention calls would get on a device, for `ferrule doctor`."""

import torch

from ferrule.attention import appending, merge_ops, rope
from ferrule.attention.backend_choice import choose
from ferrule.attention.problem import Problem
from ferrule.backends.dispatcher import Explanation
from ferrule.hardware.properties import Properties


def explain_attention(device: Properties) -> dict[str, Explanation]:
    """For 32 query heads and 8 KV heads of 128 dims, and for MLA with 128 heads."""
    dtype = torch.bfloat16 if "bf16" in device.features else torch.float16
    usual = Problem(32, 8, 128, 128, 16, dtype, dtype, dtype, 1.0, mask="causal")
    latent = usual._replace(q_heads=128, kv_heads=1, head_dim=512, value_dim=512, positional_dim=64)
    calls = {"decode": (usual, usual.group), "prefill": (usual, 128), "MLA": (latent, 128)}
    return {name: choose.explain(problem, rows, device, False) for name, (problem, rows) in calls.items()}


def explain_small_operators(tensor: torch.Tensor) -> dict[str, Explanation]:
    """Their back end depends only on the tensors' device."""
    return {
        "append": appending._append.explain(tensor, tensor, (), (), ()),
        "merge": merge_ops._stack.explain(tensor, tensor, tensor, tensor),
        "RoPE": rope._rotate.explain(tensor, tensor, (), tensor, None, None),
    }
