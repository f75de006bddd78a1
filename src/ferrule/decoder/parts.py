"""The parts that every family of decoders is made of. They refer to a model's own tensors, and copy none."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ferrule.lowbit.joined_linear import JoinedLinear
from ferrule.lowbit.linear_module import Linear as LowBitLinear


class Dense(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


LowBit = LowBitLinear | JoinedLinear
Linear = Dense | LowBit


class Norm(NamedTuple):
    """An RMS norm that multiplies by `weight + shift`."""

    weight: Tensor
    eps: float
    shift: float


class Rope(NamedTuple):
    """Dim i is paired with dim i + D / 2, and the pair turns by `frequencies[i]` radians a position."""

    frequencies: Tensor
    magnitude: float


class Attention(NamedTuple):
    qkv: tuple[Linear, ...]
    out: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    sinks: Tensor | None
    scale: float
    window: int | None  # how many keys a query sees, counting its own
    rope: int  # an index into `Architecture.ropes`


class MLP(NamedTuple):
    gate_up: tuple[Linear, ...]
    down: Linear
    activation: str


class Experts(NamedTuple):
    """The last six are `ferrule.moe`'s arguments."""

    router: Dense
    top_k: int
    renormalize: bool
    gate_up: Tensor | nn.Module
    down: Tensor | nn.Module
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    interleaved: bool


class Layer(NamedTuple):
    """Each half has a norm of its input. Gemma also norms each half's output, before the residual is added."""

    attention_norm: Norm
    attention: Attention
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp: MLP | Experts
    mlp_out_norm: Norm | None


class Architecture(NamedTuple):
    embedding: Tensor
    embedding_scale: Tensor | None
    ropes: tuple[Rope, ...]
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear
    soft_cap: float | None  # of the logits
    q_heads: int
    kv_heads: int
    head_dim: int

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def device(self) -> torch.device:
        return self.embedding.device


def widths_of(*linears: Linear) -> list[int]:
    """The number of outputs of each layer, also of those that were joined."""
    layers = [each for linear in linears for each in (linear.layers if isinstance(linear, JoinedLinear) else [linear])]
    return [each.weight.shape[0] if isinstance(each, Dense) else each.out_features for each in layers]
