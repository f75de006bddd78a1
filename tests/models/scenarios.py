"""Ways to train a model with fused layers, each against eager. The tests run them on the CPU and on a GPU."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

import ferrule
from ferrule.models import acceleration, fused_layers
from ferrule.summary import Counts

from . import zoo


def captures():
    return counters["stats"]["unique_graphs"]


def check_architecture(name, device):
    """Three layers are one graph, or two where their windows differ. Another shape captures nothing."""
    model, eager = zoo.pair(name, device)
    before = captures()
    outputs = zoo.compare(model, eager, zoo.batch_for(name, device))
    assert captures() - before <= 1 + (name == "gemma3")
    before = captures()
    zoo.compare(model, eager, zoo.batch_for(name, device, rows=3, length=5))
    assert captures() == before
    assert model.ferrule.summary()["forward"] == Counts(2, {acceleration.NO_HEAD: 2} if name == "vit" else {})
    if name not in ("bert", "vit"):
        ours, theirs = ([(x.keys, x.values, x.get_seq_length()) for x in zoo.cache_of(each).layers] for each in outputs)
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def padding(device):
    model, eager = zoo.pair("qwen3", device)
    zoo.compare(model, eager, zoo.batch_for("qwen3", device, padded=True))
    assert model.ferrule.summary()["forward"] == Counts(1)


def autocast(device):
    model, eager = zoo.pair("qwen3", device)
    zoo.compare(model, eager, zoo.batch_for("qwen3", device), tolerance=0.05, autocast=True)
    assert model.ferrule.summary()["forward"] == Counts(1)


def _checkpointing(reentrant, device):
    model, eager = zoo.pair("llama", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch, saved = zoo.batch_for("llama", device), []
    zoo.compare(model, eager, batch)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape[-1:]) or x, lambda x: x):
        model(**batch)
    assert saved and (model.config.intermediate_size,) not in saved
    zoo.compare(model, eager, batch | {"output_attentions": True})
    assert model.ferrule.summary()["forward"] == Counts(3, {fused_layers.HOOKED: 1})


def checkpointing(device):
    _checkpointing(False, device)


def reentrant_checkpointing(device):
    _checkpointing(True, device)


def dropout_is_recomputed_as_it_was(device):
    gradients = []
    for reentrant in (None, False, True):
        model = ferrule.accelerate(zoo.build("bert", device, hidden_dropout_prob=0.3, num_hidden_layers=1))
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**zoo.batch_for("bert", device)).loss.backward()
        gradients.append(zoo.gradients_of(model))
    assert_close(gradients[1:], gradients[:1] * 2, rtol=1e-4, atol=1e-4)


def hidden_states_and_hooks(device):
    """transformers leaves a hook on each attention, which must neither stop the fusing nor split the graphs."""
    model, eager = zoo.pair("llama", device)
    batch, before = zoo.batch_for("llama", device), captures()
    for each in (model, eager):
        each.model.layers[1].register_forward_hook(lambda module, args, output: output * 2)
    outputs = zoo.compare(
        model, eager, batch | {"output_hidden_states": True}, lambda x: x.hidden_states[1].mean() + x.loss
    )
    assert_close(*(each.hidden_states for each in outputs), rtol=1e-4, atol=1e-4)
    assert captures() - before <= 1 and zoo.reasons_of(model) == set()
    for each in (model, eager):
        each.model.layers[2].mlp.register_forward_hook(lambda module, args, output: output + 1)
    zoo.compare(model, eager, batch)
    assert zoo.reasons_of(model) == {fused_layers.HOOKED}


def router_loss(device):
    model, eager = zoo.pair("qwen3_moe", device, output_router_logits=True, router_aux_loss_coef=0.5)
    zoo.compare(model, eager, zoo.batch_for("qwen3_moe", device))
    assert model.ferrule.summary()["forward"] == Counts(1, {fused_layers.HOOKED: 1})


def grouped_experts(device):
    """Every token goes to every expert, so that rounding cannot change the routing."""
    options = {"experts_implementation": "grouped_mm", "num_experts_per_tok": 4, "num_hidden_layers": 2}
    (model, eager), batch = zoo.pair("qwen3_moe", device, **options), zoo.batch_for("qwen3_moe", device)
    zoo.compare(model, eager, batch)
    before = captures()
    zoo.compare(model.bfloat16(), eager.bfloat16(), batch, tolerance=0.05)
    assert captures() - before <= 1 and model.ferrule.summary()["forward"] == Counts(2, {fused_layers.EXPERTS: 1})


def decoding_by_hand(device):
    model, eager = zoo.pair("llama", device)
    tokens, logits = zoo.batch_for("llama", device)["input_ids"], []
    for each in (model, eager):
        cache = zoo.cache_of(each(tokens[:, :5].contiguous()))
        logits.append(each(tokens[:, 5:], past_key_values=cache).logits)
    assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert model.ferrule.summary()["forward"] == Counts(1, {fused_layers.CACHED: 1})


def _lora(is_accelerated_first, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    base = zoo.build("llama", device)
    model = peft.get_peft_model(ferrule.accelerate(base) if is_accelerated_first else base, config)
    eager, batch, before = copy.deepcopy(model), zoo.batch_for("llama", device), captures()
    zoo.compare(model if is_accelerated_first else ferrule.accelerate(model), eager, batch)
    assert captures() - before <= 2  # the first layer's input needs no gradient
    with model.disable_adapter(), eager.disable_adapter():
        assert_close(model(**batch).loss, eager(**batch).loss)
    assert model.ferrule.summary()["forward"] == Counts(2)


def lora(device):
    _lora(False, device)


def lora_added_later(device):
    _lora(True, device)


ALL = [
    padding,
    autocast,
    checkpointing,
    reentrant_checkpointing,
    dropout_is_recomputed_as_it_was,
    hidden_states_and_hooks,
    router_loss,
    grouped_experts,
    decoding_by_hand,
    lora,
    lora_added_later,
]
