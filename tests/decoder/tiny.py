"""Tiny models of every family, with random weights in which every part matters."""

import copy

import torch
import transformers

import ferrule

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 7},
    "qwen2": {**MIXED, "use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": YARN},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [1]},
    "gemma3_text": {**MIXED, "query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0},
    "gpt_oss": {**MIXED, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN},
}


def build(family, dtype=torch.float32, device="cpu", **changes):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | FAMILIES[family] | changes))
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    model.config._experts_implementation = "eager"
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.normal_(0, 0.3 if parameter.ndim == 1 else config.hidden_size**-0.5)
        parameter += "norm" in name and family != "gemma3_text"
    return model.eval()


def quantize(model, format):
    """All linear layers but the head."""
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.layers.set_submodule(name, ferrule.quant.Linear.from_linear(module, format))
    return model


def prompts(model, lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(model.config.vocab_size, (n,), generator=generator).to(model.device) for n in lengths]


def expected_logits(model, sequences, steps):
    """transformers' logits at each sequence's last `steps + 1` positions, as [steps + 1, batch, vocabulary]."""
    return torch.stack([model(each[None], use_cache=False).logits[0, -steps - 1 :] for each in sequences], 1)


def decoded_logits(decoder, sequences, steps, cache=None):
    """The same, from a prefill and `steps` steps."""
    cache, starts = cache or decoder.new_cache(len(sequences)), [each[: len(each) - steps] for each in sequences]
    logits = [decoder.prefill(torch.cat(starts), [len(each) for each in starts], cache)]
    for at in range(-steps, 0):
        cache.reserve([length + 1 for length in cache.lengths.tolist()])
        logits.append(decoder.step(torch.stack([each[at] for each in sequences]), cache))
    return torch.stack(logits)
