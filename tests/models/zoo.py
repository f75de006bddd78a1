"""Tiny models of each architecture, and their comparison with an eager copy."""

import copy

import torch
import transformers
from torch.testing import assert_close

import ferrule

VOCABULARY = 50
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
_DECODER = {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_GEMMA = {"final_logit_softcapping": 2.0, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": 4}),
    "gemma3": ("Gemma3ForCausalLM", {**_DECODER, **_GEMMA, "sliding_window": 4}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**_DECODER, **_EXPERTS, "experts_implementation": "batched_mm"}),
    "bert": ("BertForMaskedLM", {"vocab_size": VOCABULARY, **_NO_DROPOUT}),
    "vit": ("ViTForImageClassification", {"image_size": 8, "patch_size": 4, "num_labels": 5, **_NO_DROPOUT}),
}


def build(name, device="cpu", noise=0.1, **options):
    """Every parameter is random, so that no bias or norm can be dropped unseen."""
    torch.manual_seed(0)
    kind, defaults = ARCHITECTURES[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**{**_SIZES, **defaults, **options}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
    return model.to(device).train()


def pair(name, device="cpu", **options):
    """An accelerated model and its eager twin."""
    eager = build(name, device, **options)
    return ferrule.accelerate(copy.deepcopy(eager)), eager


def batch_for(name, device="cpu", rows=2, length=7, padded=False):
    generator = torch.Generator().manual_seed(length)
    if name == "vit":
        batch = {"pixel_values": torch.randn(rows, 3, 8, 8, generator=generator), "labels": torch.arange(rows) % 5}
    else:
        tokens = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
        batch = {"input_ids": tokens, "labels": tokens.clone()}
        if padded:
            batch["attention_mask"] = torch.ones_like(tokens)
            batch["attention_mask"][0, -2:], batch["labels"][0, -2:] = 0, -100
    return {key: each.to(device) for key, each in batch.items()}


def gradients_of(model):
    return {name: each.grad for name, each in model.named_parameters()}


def compare(model, eager, batch, loss_of=lambda output: output.loss, tolerance=1e-4, autocast=False):
    """Checks the loss, each gradient and the logits of one step. Returns both outputs."""
    outputs = []
    for each in (model, eager):
        each.zero_grad()
        with torch.autocast(each.device.type, torch.bfloat16, enabled=autocast):
            outputs.append(each(**batch))
        loss_of(outputs[-1]).backward()
    close = {"rtol": tolerance, "atol": tolerance}
    assert_close(outputs[0].loss, outputs[1].loss, **close)
    assert_close(gradients_of(model), gradients_of(eager), **close)
    assert outputs[0].logits.dtype == outputs[1].logits.dtype
    assert_close(outputs[0].logits.detach(), outputs[1].logits.detach(), **close)
    return outputs


def reasons_of(model):
    return set(model.ferrule.summary()["forward"].fallbacks)


def cache_of(output):
    """Its name depends on transformers' release."""
    return next(each for each in output.values() if isinstance(each, transformers.Cache))
