"""The peers of the suite `generation`: transformers' own loop, and a captured step of FlashInfer and cuBLAS."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import generation_cases as cases
from benchmarks.device import device_us, in_a_graph
from benchmarks.sampling import Case as Sampler
from ferrule.attention import rope_cos_sin_cache

HEAD_DIM, PAGE, WORKSPACE_BYTES = 128, 16, 128 << 20
STATIC = {"cache_implementation": "static"}


def loop_us(model: nn.Module, batch: int, tokens: int, **options: str) -> float:
    """transformers waits for the GPU in every step, so a logits processor's clock gives a token's time."""
    times = []

    def note_time(_: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    inputs = cases.prompt(model, batch)
    model.generate(**inputs, **cases.SAMPLING, max_new_tokens=tokens, logits_processor=[note_time], **options)
    return 1e6 * statistics.median(after - before for before, after in itertools.pairwise(times[1:]))


def use_empty_inductor_cache() -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] + "-inductor"


def compiled_trial(_: str, name: str, batch: str) -> Callable[[], float]:
    """With a static cache, transformers compiles the step and captures it."""
    use_empty_inductor_cache()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # the trials prepare side by side
    model = cases.build(name)
    loop_us(model, int(batch), 32, **STATIC)
    return lambda: loop_us(model, int(batch), 32, **STATIC)


class _Step:
    """As a serving engine has it: joined weights, fused norms and a paged cache. It always decodes one position."""

    def __init__(self, library: ModuleType, model: nn.Module, past: list[tuple[Tensor, Tensor]]) -> None:
        self.library, self.model, config = library, model, model.config
        batch, kv_heads, length, _ = past[0][0].shape
        self.heads, pages = (config.num_attention_heads, kv_heads, kv_heads), length // PAGE + 1
        self.caches = [
            [F.pad(each.transpose(1, 2), (0, 0, 0, 0, 0, pages * PAGE - length)).reshape(-1, PAGE, kv_heads, HEAD_DIM)
             .contiguous() for each in pair]
            for pair in past
        ]  # fmt: skip
        ramp = torch.arange(batch * pages + 1, dtype=torch.int32, device=cases.DEVICE)
        self.requests, self.positions = ramp[:batch], ramp.new_full((batch,), length)
        self.paging = ramp[:-1], ramp[: batch + 1] * pages, ramp.new_full((batch,), length % PAGE + 1)
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=cases.DEVICE)
        self.wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        ids, indptr, last = self.paging
        self.wrapper.plan(indptr, ids, last, *self.heads[:2], HEAD_DIM, PAGE, q_data_type=model.dtype)
        self.cos_sin = rope_cos_sin_cache(HEAD_DIM, length + 1, config.rope_parameters, cases.DEVICE)
        self.qkv = [self._joined(layer.self_attn, "q_proj", "k_proj", "v_proj") for layer in model.model.layers]
        self.gate_up = [self._joined(layer.mlp, "gate_proj", "up_proj") for layer in model.model.layers]

    @staticmethod
    def _joined(module: nn.Module, *names: str) -> Tensor | None:
        return torch.cat([getattr(module, name).weight for name in names]) if hasattr(module, names[0]) else None

    def _attention(self, x: Tensor, module: nn.Module, index: int) -> Tensor:
        q, k, v = F.linear(x, self.qkv[index]).unflatten(1, (-1, HEAD_DIM)).split(self.heads, 1)
        for heads, norm in ((q, module.q_norm), (k, module.k_norm)) if hasattr(module, "q_norm") else ():
            self.library.rmsnorm(heads, norm.weight, norm.variance_epsilon, out=heads)
        flat, cache = (q.flatten(1), k.flatten(1)), tuple(self.caches[index])
        self.library.apply_rope_with_cos_sin_cache_inplace(self.positions, *flat, HEAD_DIM, self.cos_sin)
        self.library.append_paged_kv_cache(k, v, self.requests, self.positions, cache, *self.paging)
        return module.o_proj(self.wrapper.run(q, cache).flatten(1))

    def _mlp(self, x: Tensor, module: nn.Module, index: int) -> Tensor:
        if self.gate_up[index] is not None:
            return module.down_proj(self.library.silu_and_mul(F.linear(x, self.gate_up[index])))
        # For one token, on PyTorch's grouped GEMM.
        (_, weights, ids), experts = module.gate(x), module.experts
        ids, order = ids[0].sort()
        ends = torch.searchsorted(ids, torch.arange(experts.num_experts, device=x.device), right=True, out_int32=True)
        both = F.grouped_mm(x.repeat(len(ids), 1), experts.gate_up_proj.mT, offs=ends)
        return weights[:, order] @ F.grouped_mm(self.library.silu_and_mul(both), experts.down_proj.mT, offs=ends)

    def logits(self, tokens: Tensor) -> Tensor:
        body = self.model.model
        residual, eps = body.embed_tokens(tokens), body.norm.variance_epsilon
        x = self.library.rmsnorm(residual, body.layers[0].input_layernorm.weight, eps)
        next_norms = [*(layer.input_layernorm for layer in body.layers[1:]), body.norm]
        for index, (layer, next_norm) in enumerate(zip(body.layers, next_norms, strict=True)):
            x = self._attention(x, layer.self_attn, index)
            self.library.fused_add_rmsnorm(x, residual, layer.post_attention_layernorm.weight, eps)
            x = self._mlp(x, layer.mlp, index)
            self.library.fused_add_rmsnorm(x, residual, next_norm.weight, eps)
        return self.model.lm_head(x).float()


def flashinfer_us(library: ModuleType, model: nn.Module, name: str, batch: int) -> float:
    """The device's time for a step with sampling, and none of the host's.

    Smaller heads are paired into heads of 128, which moves the same bytes and spares FlashInfer minutes of compiling.
    """
    config = model.config
    if (together := HEAD_DIM // config.head_dim) > 1:
        heads = {key: getattr(config, key) // together for key in ("num_attention_heads", "num_key_value_heads")}
        model = cases.build(name, head_dim=HEAD_DIM, **heads)
    tokens = cases.prompt(model, batch, cases.CONTEXT)["input_ids"]
    expected = model(tokens, logits_to_keep=1, use_cache=True)
    cache = next(each for each in expected.values() if hasattr(each, "layers"))
    step = _Step(library, model, [(layer.keys[:, :, :-1], layer.values[:, :, :-1]) for layer in cache.layers])
    last, sampler = tokens[:, -1].clone(), Sampler(cases.TOP_K, cases.TOP_P)
    cases.require_close("flashinfer", step.logits(last), expected.logits[:, 0])
    return device_us(in_a_graph(lambda: lambda: sampler.flashinfer(library.sampling, step.logits(last))), 100)
