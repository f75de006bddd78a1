"""Low-bit replacements for transformers' modules of experts. Their `state_dict` has the checkpoint's names."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ferrule.lowbit.linear_module import Linear

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
STACKS = "gate_up_proj", "down_proj"


@dataclass(frozen=True)
class Gate:
    """An activation by transformers' name, or with `alpha` and `limit` gpt-oss's clamped SwiGLU."""

    activation: str
    alpha: float = 0.0
    limit: float = 0.0

    @staticmethod
    def of(experts: Any) -> "Gate | None":
        """None unless the module is one of experts, and its gate is known."""
        if type(experts).__name__ == "GptOssExperts":
            return Gate("clamped_swiglu", experts.alpha, experts.limit)
        is_usual = getattr(getattr(experts, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
        name = getattr(experts.config, "hidden_act", None) if is_usual and experts.has_gate else None
        return Gate(name) if name and isinstance(experts.act_fn, type(ACT2FN[name])) else None

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.activation != "clamped_swiglu":
            return ACT2FN[self.activation](gate) * up  # type: ignore[no-any-return]
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)


class ExpertList(nn.ModuleList):
    """Experts with three layers each, which run one after another."""

    def __init__(self, experts: list[dict[str, Linear]], gate: Gate) -> None:
        super().__init__(nn.ModuleDict(each) for each in experts)
        self.gate = gate

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for index in expert_ids.unique().tolist():
            (tokens, slots), expert = torch.where(expert_ids == index), self[index]
            rows = x[tokens]
            y = expert.down_proj(self.gate(expert.gate_proj(rows), expert.up_proj(rows)))
            total.index_add_(0, tokens, (y * expert_weights[tokens, slots, None]).to(x.dtype))
        return total


def _rename(state: dict[str, Any], prefix: str, old: str, new: str) -> None:
    for stack in STACKS:
        stem = prefix + stack
        for key in [key for key in state if key.startswith(stem + old)]:
            state[stem + new + key.removeprefix(stem + old)] = state.pop(key)


def _to_checkpoint_names(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    _rename(state, prefix, ".", "_")


def _to_module_names(module: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    _rename(state, prefix, "_", ".")


class StackedExperts(nn.Module):
    """Two weights with a leading axis of experts. Gate and up rows alternate."""

    def __init__(self, gate_up_proj: Linear, down_proj: Linear, gate: Gate, count: int) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.gate, self.num_experts = gate_up_proj, down_proj, gate, count
        self.register_state_dict_post_hook(_to_checkpoint_names)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_to_module_names)  # type: ignore[no-untyped-call]

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        ids, order = expert_ids.flatten().sort(stable=True)
        experts = torch.arange(self.num_experts, device=x.device)
        offsets = torch.searchsorted(ids, experts, right=True, out_int32=True)
        both = self.gate_up_proj(x[order // expert_ids.shape[1]], offsets)
        y: Tensor = self.down_proj(self.gate(both[:, ::2], both[:, 1::2]), offsets)
        return (y[order.argsort()].view(*expert_ids.shape, -1) * expert_weights[..., None]).sum(1).to(x.dtype)
