"""Low-bit replacements for transformers' modules of experts. Their `state_dict` has the checkpoint's names."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.errors import ArgumentError
from ferrule.experts.gates import TORCH_GATES
from ferrule.experts.layer import moe
from ferrule.lowbit.joined_linear import JoinedLinear
from ferrule.lowbit.linear_module import Linear
from ferrule.lowbit.products import packed_of
from ferrule.op.backward_rules import is_tracked
from ferrule.torch_api.modules import has_global_hooks, survey

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
STACKS = "gate_up_proj", "down_proj"


class ExpertList(nn.ModuleList):
    """Experts with three layers each. `activation` is as for `ferrule.moe`."""

    def __init__(self, experts: list[list[Linear]], activation: str) -> None:
        super().__init__(nn.ModuleDict(dict(zip(PROJECTIONS, each, strict=True))) for each in experts)
        self.activation, self._layers = activation, [layer for each in experts for layer in each]
        # In a tuple, so that the layers are not registered twice.
        self._stacks: tuple[JoinedLinear, JoinedLinear] | None = None
        with contextlib.suppress(ArgumentError):  # the layers differ in their formats
            self._stacks = Linear.stack([each[:2] for each in experts]), Linear.stack([each[2] for each in experts])

    def stacks(self) -> tuple[JoinedLinear, JoinedLinear] | None:
        """The weights for `ferrule.moe`, unless a layer was replaced or hooked, or they cannot be stacked."""
        is_hooked = has_global_hooks() or any(each is not self for each in survey(self, {"forward"})[0])
        if is_hooked or self._stacks is None or [each for expert in self for each in expert.children()] != self._layers:
            return None
        return self._stacks if all(packed_of(each) for each in self._stacks) else None

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """`moe` has no gradient, so training runs one expert after another."""
        if (stacks := self.stacks()) and not is_tracked([x, expert_weights, *(each.bias for each in self._layers)]):
            return moe(x, *stacks, expert_ids, expert_weights, activation=self.activation)
        total = torch.zeros_like(x)
        for index in expert_ids.unique().tolist():
            tokens, slots = torch.where(expert_ids == index)
            (gate, up, down), rows = map(self[index].get_submodule, PROJECTIONS), x[tokens]
            y = down(TORCH_GATES[self.activation](gate(rows), up(rows)))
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

    def __init__(self, gate_up_proj: Linear, down_proj: Linear, activation: str, count: int) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj
        self.activation, self.num_experts = activation, count
        self.register_state_dict_post_hook(_to_checkpoint_names)
        self.register_load_state_dict_pre_hook(_to_module_names)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        ids, order = expert_ids.flatten().sort(stable=True)
        experts = torch.arange(self.num_experts, device=x.device)
        offsets = torch.searchsorted(ids, experts, right=True, out_int32=True)
        both = self.gate_up_proj(x[order // expert_ids.shape[1]], offsets)
        y: Tensor = self.down_proj(TORCH_GATES[self.activation](both[:, ::2], both[:, 1::2]), offsets)
        return (y[order.argsort()].view(*expert_ids.shape, -1) * expert_weights[..., None]).sum(1).to(x.dtype)
