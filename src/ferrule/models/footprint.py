"""How much memory a model takes, and how fast that memory lets it generate."""

import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ferrule.hardware import host, properties


def least_bytes(config: Any, quantize: str | None) -> int:
    """A lower bound, from the config alone. Any low-bit checkpoint is taken to have 4 bits."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    bits = plain = 8 * (config.dtype or torch.bfloat16).itemsize
    if quantize or getattr(config, "quantization_config", None):
        bits = 8 if quantize == "fp8" else 4
    table = model.get_input_embeddings().weight
    return sum(each.numel() * (plain if each is table else bits) for each in model.parameters()) // 8


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.available_memory()


def _host_bandwidth(tensors: list[Tensor]) -> float:
    """The CPU states none, so this times a pass over the weights."""
    start = time.perf_counter()
    for each in tensors:
        each.detach().flatten().view(torch.uint8).amax()
    return sum(each.nbytes for each in tensors) / (time.perf_counter() - start)


def token_rate_limit(model: Any) -> float | None:
    """Tokens a second for one request, if each only had to read its weights once."""
    tensors = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if each.numel()}
    config, table = model.config, model.get_input_embeddings().weight
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    share = getattr(config, "num_experts_per_tok", experts) / experts if experts else 1
    read = sum(each.nbytes * (share if ".experts." in name else 1) for name, each in tensors.items())
    if getattr(model.get_output_embeddings(), "weight", None) is not table:
        read -= table.nbytes
    on_gpu = model.device.type == "cuda"
    bandwidth = properties.device(model.device).peak_bandwidth if on_gpu else _host_bandwidth([*tensors.values()])
    return bandwidth / read if bandwidth else None
