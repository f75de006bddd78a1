"""The models of the suite `generation`, with random weights, and their floors."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import ferrule

DEVICE = "cuda"
PROMPT, TOKENS = 512, 128
CONTEXT = PROMPT + TOKENS // 2  # in the middle of the answer
TOP_K, TOP_P = 50, 0.9
SAMPLING = {"do_sample": True, "top_k": TOP_K, "top_p": TOP_P}
# Of logits beside transformers', in the 2-norm. Both are in bf16.
TOLERANCE = 0.1


def _sizes(family: str, layers: int, hidden: int, mlp: int, heads: tuple[int, int, int], vocabulary: int) -> dict:
    names = "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"
    names += "num_attention_heads", "num_key_value_heads", "head_dim"
    return dict(zip(names, (family, layers, hidden, mlp, vocabulary, *heads), strict=True))


_TIED = {"tie_word_embeddings": True}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "Qwen3-0.6B": _sizes("qwen3", 28, 1024, 3072, (16, 8, 128), 151936) | _TIED,
    "Llama-1B": _sizes("llama", 16, 2048, 8192, (32, 8, 64), 128256) | _TIED,
    "Qwen3-8B": _sizes("qwen3", 36, 4096, 12288, (32, 8, 128), 151936),
    # A quarter of the layers and of the vocabulary, so that the head has its true share of a token.
    "a quarter of Qwen3-30B-A3B": _sizes("qwen3_moe", 12, 2048, 6144, (32, 4, 128), 37984) | _EXPERTS,
}


class Case(NamedTuple):
    model: str
    batch: int
    format: str | None = None  # of the layers' weights. The head stays in bf16

    def __str__(self) -> str:
        return f"{self.model}{f' in {self.format}' if self.format else ''}, batch of {self.batch}"


def build(name: str, **changes: int) -> nn.Module:
    """No token ends an answer."""
    import transformers

    sizes = MODELS[name] | changes | {"max_position_embeddings": 32768, "bos_token_id": None, "eos_token_id": None}
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(**sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.pad_token_id = 0
    return model.eval().requires_grad_(False)


def quantize(model: nn.Module, format: str) -> None:
    for module in list(model.model.layers.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, ferrule.quant.Linear.from_linear(child, format))


def prompt(model: nn.Module, batch: int, length: int = PROMPT) -> dict[str, torch.Tensor]:
    tokens = torch.randint(1, model.config.vocab_size, (batch, length), device=DEVICE)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def token_bytes(model: nn.Module, batch: int) -> float:
    """The weights and the KV cache, read once. Of the experts, one token's share."""
    config = model.config
    share = config.num_experts_per_tok / config.num_experts if hasattr(config, "num_experts") else 1
    tensors = model.model.layers.state_dict().items()
    weights = sum(tensor.nbytes * (share if ".experts." in name else 1) for name, tensor in tensors)
    cache = config.num_hidden_layers * batch * CONTEXT * 2 * config.num_key_value_heads * config.head_dim
    return weights + model.lm_head.weight.nbytes + cache * model.dtype.itemsize


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def require_close(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    """By the median token, since a rounding may choose another expert for a few."""
    error = ((found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).median().item()
    if not error < TOLERANCE:
        raise AssertionError(f"{name}'s logits are off by {error:.3g}")
