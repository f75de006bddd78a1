"""The parts of the suite `serving` in which mini-sglang runs, unmodified, on ferrule and on FlashInfer."""

import contextlib
import importlib
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks import engine_cases, isolated
from benchmarks.peers import flashinfer
from benchmarks.session import Session

# Qwen3-0.6B, and the engine's own offline benchmark. The cache has room for all requests, whatever the GPU.
# The trtllm back end would replace larger pages with these, and keep their number.
MODEL = {
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
OPTIONS = {"max_extend_tokens": 16384, "cuda_graph_max_bs": 256, "page_size": 64, "num_page_override": 5120}
REQUESTS, LENGTHS = 256, range(100, 1025)
DEADLINE_S = 900
# The library, and the engine's attention back end.
CONTENDERS = {"ferrule": ("ferrule", "fi"), "block tables": ("ferrule", "trtllm"), "flashinfer": ("flashinfer", "fi")}


def _generate(llm, seed: int, counts: list[int]) -> float:
    from minisgl.core import SamplingParams

    chance = random.Random(seed)
    prompts = [chance.choices(range(10000), k=chance.choice(LENGTHS)) for _ in counts]
    options = [SamplingParams(temperature=0.6, ignore_eos=True, max_tokens=count) for count in counts]
    start = time.perf_counter()
    llm.generate(prompts, options)
    return time.perf_counter() - start


def _hide_flashinfers_binaries() -> None:
    """Its prebuilt ones too. That takes importing it, which starts CUDA, and so waits until the engine has."""
    from minisgl.engine import engine

    empty, create_model = Path(os.environ["FERRULE_CACHE_DIR"]).with_name("flashinfer"), engine.create_model
    os.environ["FLASHINFER_WORKSPACE_BASE"] = str(empty)

    def hide_and_create(config: object) -> object:
        importlib.import_module("flashinfer.jit.env").FLASHINFER_AOT_DIR = empty
        return create_model(config)

    engine.create_model = hide_and_create


@contextlib.contextmanager
def _own_builds() -> Iterator[list[float]]:
    """The seconds for which the engine compiles each of its own kernels, whichever library it runs on."""
    from tvm_ffi import cpp

    def timed(build: Callable, *args: object, **options: object) -> object:
        start, module = time.perf_counter(), build(*args, **options)
        seconds.append(time.perf_counter() - start)
        return module

    seconds: list[float] = []
    with mock.patch.multiple(cpp, **{name: partial(timed, getattr(cpp, name)) for name in ("load", "load_inline")}):
        yield seconds


def trial(contender: str, folder: str, kind: str) -> Callable[[], dict]:
    """A start ends with the first answer. If it is "cold", FlashInfer has compiled nothing; ferrule never has."""
    library, backend = CONTENDERS[contender]
    engine_cases.import_engine()
    if kind == "cold" and library == "flashinfer":
        _hide_flashinfers_binaries()

    def measure() -> dict:
        start = time.perf_counter()
        with _own_builds() as builds:
            llm = engine_cases.start(library, folder, attention_backend=backend, **OPTIONS)
            _generate(llm, 0, [4])
        found = {"start": time.perf_counter() - start - sum(builds), "logits": engine_cases.probe(llm)}
        if kind == "throughput":
            _generate(llm, 1, [2 + request // 8 for request in range(REQUESTS)])  # batches of every size
            counts = random.Random(2).choices(LENGTHS, k=REQUESTS)
            found["us"] = 1e6 * _generate(llm, 3, counts) / sum(counts)
        return found

    return measure


@contextlib.contextmanager
def _checkpoint() -> Iterator[tuple[str, engine_cases.Reference]]:
    with tempfile.TemporaryDirectory() as folder:
        engine_cases.save_model(Path(folder), **MODEL)
        reference = engine_cases.Reference(Path(folder))
        torch.cuda.empty_cache()
        yield folder, reference


def _run(session: Session, kind: str, ours: tuple[str, ...]) -> dict[str, dict]:
    """The checked results of those contenders that worked."""
    contenders, found = (*ours, *["flashinfer"] * bool(flashinfer(session))), {}
    with (
        _checkpoint() as (folder, reference),
        isolated.prepared(isolated.Group(trial, contenders, (folder, kind))) as processes,
    ):
        for name, process in processes.items():
            with session.attempt(f"mini-sglang, {name}"):
                results = process.measure(DEADLINE_S)
                session.say(f"{name} started in {results['start']:.1f} s")
                errors = (
                    f"{reference.check(results['logits']):.2%} from float32's; transformers' {reference.own_error:.2%}"
                )
                session.note(f"mini-sglang's logits, {name}", errors)
                found[name] = results
    if "ferrule" in found and "flashinfer" in found:
        error = engine_cases.distance(found["ferrule"]["logits"], found["flashinfer"]["logits"])
        session.note("mini-sglang's logits, on ferrule and on FlashInfer", f"within {error:.2%} of each other")
    return found


def _peers(found: dict[str, dict], key: str) -> dict[str, float]:
    return {"flashinfer": found["flashinfer"][key]} if "flashinfer" in found else {}


def _throughput(session: Session) -> None:
    """FlashInfer's own block-table kernels need Blackwell, so both rows have its wrappers as their peer."""
    found = _run(session, "throughput", ("ferrule", "block tables"))
    for name, case in (("ferrule", "FlashInfer back end"), ("block tables", "trtllm back end")):
        if name in found:
            session.row(f"mini-sglang, an output token, {case}", "us", found[name]["us"], peers=_peers(found, "us"))


def _cold_start(session: Session) -> None:
    """The engine compiles three small kernels of its own, for which neither library is charged."""
    found = _run(session, "cold", ("ferrule",))
    session.row("mini-sglang, cold start", "s", found["ferrule"]["start"], peers=_peers(found, "start"))


def _given_a_checkout(part: Callable[[Session], None]) -> Callable[[Session], None]:
    return lambda session: (
        part(session) if engine_cases.checkout() else session.say(f"Set {engine_cases.VARIABLE} to run it.")
    )


PARTS = {
    "mini-sglang, throughput": _given_a_checkout(_throughput),
    "mini-sglang, cold start": _given_a_checkout(_cold_start),
}
