"""Suite `training`: the forward and backward of a model under `ferrule.accelerate`.

Each contender has a process of its own, with empty caches. There is no optimizer, whose cost is the same for all.
"""

import importlib.util
import os
import statistics
import time
from collections.abc import Callable

import torch

import ferrule
from benchmarks import isolated
from benchmarks.session import Session

DEVICE = "cuda"
CASE = "Qwen3, 8 layers of 2048, 4 x 2048 tokens"
BATCH = 4, 2048
SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
WARM_STEPS, TIMED_STEPS, DEADLINE_S = 3, 15, 240
TOLERANCES = {"ferrule": 0.05, "peers": 0.1}  # of a gradient beside eager's, in the 2-norm: both are in bf16
ROWS = {"step": "us", "peak memory": "MiB", "first step": "s"}


def _liger(model: torch.nn.Module) -> torch.nn.Module:
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3(model=model)
    return model


CONTENDERS = {"eager": lambda model: model, "ferrule": ferrule.accelerate, "compile": torch.compile, "liger": _liger}


def trial(contender: str) -> Callable[[], dict]:
    import transformers

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] + "-inductor"
    config = transformers.Qwen3Config(**SIZES, tie_word_embeddings=True, use_cache=False)  # Trainer makes no cache
    with torch.device(DEVICE):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, BATCH)

    def step(model: Callable) -> tuple[float, float]:
        """The loss, and the seconds that it took."""
        plain.zero_grad()
        start = time.perf_counter()
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        torch.cuda.synchronize()
        return loss.item(), time.perf_counter() - start

    def measure() -> dict:
        start = time.perf_counter()
        step(model := CONTENDERS[contender](plain))
        first = time.perf_counter() - start
        for _ in range(WARM_STEPS):
            step(model)
        torch.cuda.reset_peak_memory_stats()
        losses, seconds = zip(*(step(model) for _ in range(TIMED_STEPS)), strict=True)
        return {
            "step": 1e6 * statistics.median(seconds),
            "peak memory": torch.cuda.max_memory_allocated() / 2**20,
            "first step": first,
            "loss": losses[-1],
            "gradients": {name: each.grad[:256].float().cpu() for name, each in plain.named_parameters()},
            "left to PyTorch": list(plain.ferrule.summary()["forward"].fallbacks) if contender == "ferrule" else [],
        }

    return measure


def _check(contender: str, outcome: dict, eager: dict) -> None:
    assert not outcome["left to PyTorch"], outcome["left to PyTorch"]
    assert abs(outcome["loss"] / eager["loss"] - 1) < 0.005, f"a loss of {outcome['loss']}, not {eager['loss']}"
    for name, expected in eager["gradients"].items():
        error = ((outcome["gradients"][name] - expected).norm() / expected.norm()).item()
        assert error < TOLERANCES.get(contender, TOLERANCES["peers"]), f"the gradient of {name} is off by {error:.3f}"


def _step(session: Session) -> None:
    """Eager runs even without peers, as the reference."""
    peers = ["compile", *["liger"] * bool(importlib.util.find_spec("liger_kernel"))] if session.peers else []
    with isolated.prepared(isolated.Group(trial, ("eager", "ferrule", *peers))) as processes:
        outcomes = {"eager": processes["eager"].measure(DEADLINE_S)}
        for name in ("ferrule", *peers):
            with session.attempt(f"{CASE}, {name}"):
                _check(name, outcome := processes[name].measure(DEADLINE_S), outcomes["eager"])
                outcomes[name] = outcome
    if ours := outcomes.pop("ferrule", None):
        for row, unit in ROWS.items():
            theirs = {name: each[row] for name, each in outcomes.items() if session.peers}
            session.row(f"{CASE}, {row}", unit, ours[row], peers=theirs)


PARTS = {CASE: _step}
