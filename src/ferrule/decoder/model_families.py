"""Reads a transformers model as an `Architecture`, or refuses it. Every module must be the one that its family has."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ferrule.decoder.lowbit_experts import ExpertList, StackedExperts
from ferrule.decoder.lowbit_products import joined
from ferrule.decoder.parts import MLP, Architecture, Attention, Dense, Experts, Layer, Linear, Norm, Rope, widths_of
from ferrule.errors import UnsupportedError
from ferrule.lowbit.linear_module import Linear as LowBitLinear
from ferrule.lowbit.products import packed_of
from ferrule.quant.checks import FLOATS
from ferrule.torch_api.modules import forward_hooks, has_other_hooks, is_sharded


class Refusal(UnsupportedError):
    """The decoder would not compute what this model does. The message is the reason, in a few words."""


class Family(NamedTuple):
    """How a family differs from Llama. Biases are read from the modules."""

    prefix: str  # of its classes' names
    windows: str | None = None  # "all" layers slide, or those that `layer_types` names
    head_norms: bool = False
    sinks: bool = False
    router: str | None = None  # the attribute of a layer of experts
    gemma: bool = False  # scaled embeddings, four norms that multiply by 1 + w, a RoPE for each layer type, a soft cap


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", "all"),
    "qwen2": Family("Qwen2", "layer_types"),
    "qwen3": Family("Qwen3", "layer_types", head_norms=True),
    "qwen3_moe": Family("Qwen3Moe", "all", head_norms=True, router="gate"),
    "gemma3": Family("Gemma3", "layer_types", head_norms=True, gemma=True),
    "gpt_oss": Family("GptOss", "layer_types", sinks=True, router="router"),
}
ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh", "GELUActivation": "gelu"}
# The other types change their frequencies with the length.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ATTENTIONS = (None, "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
_EXPERTS = (None, "auto", "eager", "grouped_mm", "batched_mm")
_MAX_HEAD_DIM = 256
_LOWBIT = LowBitLinear, ExpertList, StackedExperts


def is_untouched(module: nn.Module) -> bool:
    """Whether the instance has no hook, and no `forward` of its own."""
    return not (forward_hooks(module) or has_other_hooks(module) or "forward" in vars(module))


def is_original(function: Any) -> bool:
    """Whether a function and all that it wraps come from the libraries. `functools.wraps` copies `__module__`."""
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    inner = getattr(function, "__wrapped__", None)
    return home.partition(".")[0] in ("transformers", "torch", "kernels") and (inner is None or is_original(inner))


class _Reader:
    def __init__(self, model: Any, is_plain: Callable[[nn.Module], bool]) -> None:
        self._home, self._model, self._is_plain = type(model).__module__, model, is_plain
        homes = {f"transformers.models.{name}.modeling_{name}": family for name, family in FAMILIES.items()}
        name, self._has_vision = type(model).__name__, type(model).__name__ == "Gemma3ForConditionalGeneration"
        if self._home not in homes or not (self._has_vision or name == f"{homes[self._home].prefix}ForCausalLM"):
            raise Refusal(f"the architecture {name} is not supported")
        self._family, self._config = homes[self._home], model.config.get_text_config()
        self._ropes: dict[str | None, Rope] = {}
        self._original_classes: set[type] = set()
        self._like: Tensor | None = None
        body = self._own(model.model, "Model").language_model if self._has_vision else model.model
        self._body = self._own(body, "Model", "TextModel")

    def _check(self, module: Any, is_expected: bool) -> Any:
        kind = type(module)
        if not is_expected:
            raise Refusal(f"a module was replaced by a {kind.__module__}.{kind.__name__}")
        if kind not in self._original_classes and kind not in _LOWBIT and not is_original(kind.forward):
            raise Refusal(f"{kind.__name__}.forward was replaced")
        self._original_classes.add(kind)
        if not self._is_plain(module):
            raise Refusal(f"a {kind.__name__} has a hook, or a forward of its own")
        if is_sharded(module):
            raise Refusal("the parameters are sharded")
        return module

    def _is_own(self, module: Any, *suffixes: str) -> bool:
        kind = type(module)
        return kind.__module__ == self._home and kind.__name__.removeprefix(self._family.prefix) in suffixes

    def _own(self, module: Any, *suffixes: str) -> Any:
        return self._check(module, self._is_own(module, *suffixes))

    def _tensor(self, tensor: Any, *, any_float: bool = False) -> Any:
        if tensor is None:
            return None
        if type(tensor) not in (Tensor, nn.Parameter):
            raise Refusal(f"a parameter is a {type(tensor).__name__}")
        like = self._like = tensor if self._like is None else self._like
        if tensor.device != like.device:
            raise Refusal("the model is on several devices")
        if tensor.dtype not in FLOATS or not (any_float or tensor.dtype == like.dtype):
            raise Refusal("the parameters are not all of one dtype among bfloat16, float16 and float32")
        if not tensor.is_contiguous():
            raise Refusal("a parameter is not contiguous")
        return tensor

    def _linear(self, module: Any) -> Linear:
        if type(module) is LowBitLinear:
            if self._like is not None and module.qweight.device != self._like.device:
                raise Refusal("the model is on several devices")
            self._check(module, True)
            return module
        self._check(module, type(module) is nn.Linear)
        return Dense(self._tensor(module.weight), self._tensor(module.bias))

    def _norm(self, module: Any) -> Norm:
        self._own(module, "RMSNorm")
        # Only these two round to the input's dtype after they multiply by the weight.
        weight = self._tensor(module.weight, any_float=self._family.gemma or self._family.sinks)
        eps = module.eps if self._family.gemma else module.variance_epsilon
        return Norm(weight, float(eps), float(self._family.gemma))

    def _activation(self, module: Any) -> str:
        kind = type(module)
        if kind.__name__ not in ACTIVATIONS:
            raise Refusal(f"the activation {kind.__name__} is not supported")
        self._check(module, kind is nn.SiLU or kind.__module__ == "transformers.activations")
        return ACTIVATIONS[kind.__name__]

    def _rope(self, layer_type: str | None) -> int:
        key = layer_type if self._family.gemma else None
        if key not in self._ropes:
            module, start = self._own(self._body.rotary_emb, "RotaryEmbedding"), f"{key}_" if key else ""
            if (kind := module.rope_type[key] if key else module.rope_type) not in _ROPE_TYPES:
                raise Refusal(f"the RoPE type {kind!r} is not supported")
            frequencies = self._tensor(getattr(module, f"{start}inv_freq"), any_float=True)
            self._ropes[key] = Rope(frequencies, float(getattr(module, f"{start}attention_scaling")))
        return list(self._ropes).index(key)

    def _attention(self, module: Any, index: int) -> Attention:
        family = self._family
        self._own(module, "Attention")
        if not module.is_causal or not getattr(self._config, "is_causal", True):
            raise Refusal("the attention is not causal")
        if module.training and module.attention_dropout:
            raise Refusal("dropout is on")
        if module.layer_idx != index:
            raise Refusal("the layers were reordered")
        layer_type = self._config.layer_types[index] if family.windows == "layer_types" else None
        if layer_type not in (None, "full_attention", "sliding_attention"):
            raise Refusal(f"the layer type {layer_type!r} is not supported")
        window = self._config.sliding_window if family.windows == "all" or layer_type == "sliding_attention" else None
        q_norm, k_norm = (self._norm(module.q_norm), self._norm(module.k_norm)) if family.head_norms else (None, None)
        if q_norm and k_norm and q_norm.eps != k_norm.eps:
            raise Refusal("the norms of queries and keys differ in eps")
        qkv = joined([self._linear(each) for each in (module.q_proj, module.k_proj, module.v_proj)])
        sinks = self._tensor(module.sinks, any_float=True) if family.sinks else None
        out = self._linear(module.o_proj)
        return Attention(qkv, out, q_norm, k_norm, sinks, float(module.scaling), window, self._rope(layer_type))

    def _lowbit_experts(self, experts: Any, routing: Dense, top_k: int, renormalize: bool) -> Experts:
        stacks: Any
        if is_stacked := type(self._check(experts, True)) is StackedExperts:
            stacks = self._linear(experts.gate_up_proj), self._linear(experts.down_proj)
        elif (stacks := experts.stacks()) is None:
            raise Refusal("low-bit experts have a hook or an adapter, or differ in their layouts")
        if any(packed_of(each).parts["data"].device != routing.weight.device for each in stacks):
            raise Refusal("the model is on several devices")
        return Experts(routing, top_k, renormalize, stacks[0], stacks[1], None, None, experts.activation, is_stacked)

    def _experts(self, block: Any, router: Any) -> Experts:
        self._own(router, "TopKRouter")
        routing = Dense(self._tensor(router.weight), self._tensor(getattr(router, "bias", None)))
        if type(block.experts) in (ExpertList, StackedExperts):
            return self._lowbit_experts(
                block.experts, routing, router.top_k, self._family.sinks or router.norm_topk_prob
            )
        experts = self._own(block.experts, "Experts")
        if (kind := self._config._experts_implementation) not in _EXPERTS:
            raise Refusal(f"the experts' implementation {kind!r} is not supported")
        gate_up, down = self._tensor(experts.gate_up_proj), self._tensor(experts.down_proj)
        if not self._family.sinks:
            activation = self._activation(experts.act_fn)
            return Experts(routing, router.top_k, router.norm_topk_prob, gate_up, down, None, None, activation, False)
        if (experts.alpha, experts.limit) != (1.702, 7.0):
            raise Refusal("the experts' gate has other constants than gpt-oss")
        biases = self._tensor(experts.gate_up_proj_bias), self._tensor(experts.down_proj_bias)
        return Experts(routing, router.top_k, True, gate_up.mT, down.mT, *biases, "clamped_swiglu", True)

    def _mlp(self, module: Any) -> MLP | Experts:
        self._own(module, "MLP", "SparseMoeBlock")
        if self._family.router and hasattr(module, "experts"):
            return self._experts(module, getattr(module, self._family.router))
        gate_up = joined([self._linear(module.gate_proj), self._linear(module.up_proj)])
        return MLP(gate_up, self._linear(module.down_proj), self._activation(module.act_fn))

    def _layer(self, module: Any, index: int) -> Layer:
        self._own(module, "DecoderLayer")
        first, second = self._norm(module.input_layernorm), self._norm(module.post_attention_layernorm)
        attention, mlp = self._attention(module.self_attn, index), self._mlp(module.mlp)
        if not self._family.gemma:
            return Layer(first, attention, None, second, mlp, None)
        third, fourth = self._norm(module.pre_feedforward_layernorm), self._norm(module.post_feedforward_layernorm)
        return Layer(first, attention, second, third, mlp, fourth)

    def _heads(self, layers: tuple[Layer, ...]) -> tuple[int, int, int]:
        dim = self._body.layers[0].self_attn.head_dim
        sizes = {tuple(widths_of(*layer.attention.qkv)) for layer in layers}
        q, k, v = next(iter(sizes))
        if len(sizes) > 1 or k != v or k % dim or q % k:
            raise Refusal("the layers differ in their heads")
        if dim > _MAX_HEAD_DIM or any(2 * len(rope.frequencies) != dim for rope in self._ropes.values()):
            raise Refusal(f"the heads have over {_MAX_HEAD_DIM} dims, or RoPE turns only some of them")
        return q // dim, k // dim, dim

    def read(self) -> Architecture:
        model, body, config, gemma = self._check(self._model, True), self._body, self._config, self._family.gemma
        if config._attn_implementation not in _ATTENTIONS:
            raise Refusal(f"the attention implementation {config._attn_implementation!r} is not supported")
        for name in ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward"):
            if (function := getattr(sys.modules[self._home], name, None)) and not is_original(function):
                raise Refusal(f"{name} was replaced")
        table = body.embed_tokens
        self._check(table, self._is_own(table, "TextScaledWordEmbedding") if gemma else type(table) is nn.Embedding)
        if table.max_norm is not None:
            raise Refusal("the embedding has a max_norm")
        embedding = self._tensor(table.weight)
        if embedding.device.type not in ("cpu", "cuda"):
            raise Refusal(f"the model is on the device {embedding.device.type!r}")
        if len(body.layers) != config.num_hidden_layers or not body.layers:
            raise Refusal("the number of layers is not the config's")
        layers = tuple(self._layer(layer, index) for index, layer in enumerate(body.layers))
        scale = self._tensor(table.embed_scale, any_float=True) if gemma else None
        soft_cap = config.final_logit_softcapping if gemma and not self._has_vision else None
        end = self._norm(body.norm), self._linear(model.lm_head), soft_cap
        return Architecture(embedding, scale, tuple(self._ropes.values()), layers, *end, *self._heads(layers))


def describe(model: nn.Module, is_plain: Callable[[nn.Module], bool]) -> Architecture:
    with torch.no_grad():
        return _Reader(model, is_plain).read()
