"""Suite `serving`: all that an engine calls in a step, and then a whole engine, beside FlashInfer and eager PyTorch."""

import contextlib
import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import decoder_layers, engine, engine_cases, experts, paged_attention, sampling
from benchmarks.peers import flashinfer
from benchmarks.session import Session

PARTS = paged_attention.PARTS | decoder_layers.PARTS | sampling.PARTS | experts.PARTS | engine.PARTS

# bfloat16 with heads of 128 dims, and no position encoding, window or cap.
_ATTENTION = (*[torch.bfloat16] * 3, torch.int32, 128, 128, 0, False, False)
# FlashInfer's modules: the function in flashinfer.jit that describes each, and its arguments.
_MODULES = {
    "norm": ("norm", "gen_norm_module", ()),
    "silu": ("activation", "gen_act_and_mul_module", ("silu",)),
    "rope": ("rope", "gen_rope_module", ()),
    "page": ("page", "gen_page_module", ()),
    "sampling": ("sampling", "gen_sampling_module", ()),
    "decode": ("attention", "gen_batch_decode_module", _ATTENTION),
    "fa2": ("attention", "gen_batch_prefill_module", ("fa2", *_ATTENTION, False)),
    "fa3": ("attention", "gen_batch_prefill_module", ("fa3", *_ATTENTION, False)),
}
# By part. A module that is not listed is compiled when it is first called.
_NEEDED = {
    "planning": ("fa2", "fa3"),
    "block table, decode": ("fa2",),
    "block table, prefill": ("fa3",),
    "norms and activations": ("norm", "silu"),
    "RoPE": ("norm", "rope", "page"),
    "sampling": ("sampling",),
    "mini-sglang, throughput": ("norm", "silu", "rope", "sampling", "decode", "fa2"),
}


def _compile_flashinfer(names: set[str]) -> None:
    if torch.cuda.get_device_capability()[0] != 9:
        names = names - {"fa3"}
    specs = [
        getattr(importlib.import_module(f"flashinfer.jit.{module}"), function)(*arguments)
        for module, function, arguments in map(_MODULES.get, sorted(names))
    ]
    with ThreadPoolExecutor(len(_MODULES)) as pool:
        list(pool.map(lambda spec: spec.build_and_load(), specs))


@contextlib.contextmanager
def prepare(session: Session, chosen: list[str]) -> Iterator[None]:
    """FlashInfer's modules take minutes to compile one after another, so they are compiled together first."""
    parts = [name for name in chosen if name not in engine.PARTS or engine_cases.checkout()]
    if flashinfer(session):
        with session.attempt("compiling FlashInfer"):
            _compile_flashinfer({name for part in parts for name in _NEEDED.get(part, ())})
            session.say("FlashInfer's modules are compiled")
    yield
