"""A model that the decoder does not describe exactly is refused, with the reason."""

import functools

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from ferrule.decoder.model_families import Refusal
from ferrule.decoder.model_passes import Decoder
from tests.decoder import tiny


class Wrapped(nn.Linear):
    pass


class Subclass(transformers.LlamaForCausalLM):
    pass


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def mlp(model):
    return model.model.layers[1].mlp


CHANGES = {
    "architecture Subclass": lambda model, patch: patch(model, "__class__", Subclass),
    "replaced by a .*Wrapped": lambda model, patch: patch(mlp(model), "up_proj", Wrapped(48, 80)),
    "activation ReLU": lambda model, patch: patch(mlp(model), "act_fn", nn.ReLU()),
    "LlamaMLP has a hook": lambda model, _: mlp(model).register_forward_pre_hook(print),
    "forward of its own": lambda model, patch: patch(model.lm_head, "forward", print),
    "LlamaMLP.forward was": lambda model, patch: patch(type(mlp(model)), "forward", wrapped(type(mlp(model)).forward)),
    "apply_rotary_pos_emb was": lambda _, patch: patch(modeling_llama, "apply_rotary_pos_emb", lambda *args: args),
    "RoPE type 'dynamic'": lambda model, patch: patch(model.model.rotary_emb, "rope_type", "dynamic"),
    "several devices": lambda model, _: mlp(model).to("meta"),
    "one dtype": lambda model, _: mlp(model).to(torch.bfloat16),
    "dropout": lambda model, patch: patch(model.train().model.layers[0].self_attn, "attention_dropout", 0.1),
    "number of layers": lambda model, patch: patch(model.model, "layers", model.model.layers[:1]),
    "reordered": lambda model, patch: patch(model.model, "layers", model.model.layers[::-1]),
    "implementation 'mine'": lambda model, patch: patch(model.config, "_attn_implementation", "mine"),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_model_is_refused(reason, monkeypatch):
    Decoder(model := tiny.build("llama"))
    CHANGES[reason](model, monkeypatch.setattr)
    with pytest.raises(Refusal, match=reason):
        Decoder(model)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_with_transformers_defaults_is_taken(family):
    config = transformers.AutoConfig.for_model(family, **tiny.SIZES | tiny.FAMILIES[family])
    Decoder(transformers.AutoModelForCausalLM.from_config(config))
