"""Suite `generation`: transformers' `generate` under `ferrule.accelerate`, on real shapes with random weights.

A token's time is that of an answer of 129 tokens less that of its first, with top-k and top-p, after 512 tokens.
The peers have no 4-bit layers, so they keep bf16 in those rows. The peer `compile` is slow to compile, so all its
processes start together, and nothing is timed until they are ready.
"""

import contextlib
import functools
import gc
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import ferrule
from benchmarks import device, generation_peers, isolated
from benchmarks import generation_cases as cases
from benchmarks.generation_cases import SAMPLING, TOKENS, Case
from benchmarks.peers import flashinfer
from benchmarks.session import Session

ROUNDS, EAGER_TOKENS, FIRST_TOKENS, DEADLINE_S = 3, 12, 32, 300
LONG_PROMPT, LARGE, SMALL = 2048, "Qwen3-8B", "Llama-1B"
CASES = {
    str(case): case
    for case in (
        *(Case(name, 1) for name in cases.MODELS),
        *(Case(LARGE, 32), Case(LARGE, 1, "int4"), Case(LARGE, 1, "nvfp4")),
    )
}
_peer_times: dict[Case, dict[str, float]] = {}


def _compiled_group(case: Case) -> isolated.Group:
    return isolated.Group(generation_peers.compiled_trial, ("compile",), (case.model, str(case.batch)))


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _require_fast_path(model: nn.Module) -> None:
    if fallbacks := model.ferrule.summary()["generate"].fallbacks:
        raise AssertionError(f"generate was left to transformers: {list(fallbacks)}")


def _check(model: nn.Module, inputs: dict[str, torch.Tensor]) -> None:
    """The logits of the prompt and of six steps, against one forward of the plain model."""
    found = model.generate(**inputs, **SAMPLING, max_new_tokens=7, return_dict_in_generate=True, output_logits=True)
    _require_fast_path(model)
    model.ferrule.undo()
    expected = model(found.sequences[:2, :-1], logits_to_keep=7, use_cache=False).logits
    cases.require_close("ferrule", torch.stack(found.logits, 1)[:2], expected)
    ferrule.accelerate(model)


def _answer_seconds(model: nn.Module, inputs: dict[str, torch.Tensor], tokens: int) -> float:
    answer = functools.partial(model.generate, **inputs, **SAMPLING, max_new_tokens=tokens)
    return statistics.median(cases.seconds(answer) for _ in range(ROUNDS))


def _time_peers(session: Session, case: Case, model: nn.Module) -> dict[str, float]:
    times = {}
    with isolated.prepared(_compiled_group(case)) as processes, session.attempt(f"{case}, compile"):
        times["compile"] = processes["compile"].measure(DEADLINE_S)
    for _ in range(2):  # cuDNN's attention first plans each new length
        times["eager"] = generation_peers.loop_us(model, case.batch, EAGER_TOKENS)
    if library := flashinfer(session):
        with session.attempt(f"{case}, flashinfer"):
            times["flashinfer"] = generation_peers.flashinfer_us(library, model, case.model, case.batch)
    return times


def _token(case: Case, session: Session) -> None:
    _release_memory()
    model, plain = cases.build(case.model), case._replace(format=None)
    if session.peers and plain not in _peer_times:
        _peer_times[plain] = _time_peers(session, plain, model)
    if case.format:
        cases.quantize(model, case.format)
    inputs = cases.prompt(model, case.batch)
    _check(ferrule.accelerate(model), inputs)
    model.generate(**inputs, **SAMPLING, max_new_tokens=4)  # which captures the step
    us = 1e6 * (_answer_seconds(model, inputs, TOKENS + 1) - _answer_seconds(model, inputs, 1)) / TOKENS
    _require_fast_path(model)
    floor = cases.token_bytes(model, case.batch) / device.bytes_per_us()
    session.row(f"{case}, a token", "us", us, floor=floor, peers=_peer_times.get(plain))


def _first_token(session: Session) -> None:
    _release_memory()
    model, times, peaks = cases.build(LARGE), {}, {}
    inputs = cases.prompt(model, 1, LONG_PROMPT)
    for name in (*["eager"] * session.peers, "ferrule"):
        if name == "ferrule":
            _check(ferrule.accelerate(model), inputs)
        torch.cuda.reset_peak_memory_stats()
        model.generate(**inputs, **SAMPLING, max_new_tokens=4)
        peaks[name], times[name] = torch.cuda.max_memory_allocated() / 2**20, 1e6 * _answer_seconds(model, inputs, 1)
    _require_fast_path(model)
    session.row(f"{LARGE}, the first token after {LONG_PROMPT}", "us", times.pop("ferrule"), peers=times)
    session.row(f"{LARGE}, peak memory after {LONG_PROMPT}", "MiB", peaks.pop("ferrule"), peers=peaks)


def first_call_trial(contender: str) -> Callable[[], float]:
    generation_peers.use_empty_inductor_cache()
    model = cases.build(SMALL)
    inputs = cases.prompt(model, 1) | SAMPLING | (generation_peers.STATIC if contender == "compile" else {})

    def answer() -> None:
        (ferrule.accelerate(model) if contender == "ferrule" else model).generate(**inputs, max_new_tokens=FIRST_TOKENS)
        if contender == "ferrule":
            _require_fast_path(model)

    return lambda: cases.seconds(answer)


def _first_call(session: Session) -> None:
    """Each contender has two processes that share their caches, which are empty for the first."""
    with contextlib.ExitStack() as stack:
        pairs = {}
        for name in ("ferrule", *["eager", "compile"] * session.peers):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            pairs[name] = [isolated.Process(first_call_trial, (name,), folder) for _ in range(2)]
        processes = [process for pair in pairs.values() for process in pair]
        for process in processes:
            stack.enter_context(process.child)
            stack.callback(process.child.kill)
        for process in processes:
            process.child.stdout.read()  # until it is ready
        for at, state in enumerate(("nothing cached", "a second process")):
            times = {name: pair[at].measure(DEADLINE_S) for name, pair in pairs.items()}
            session.row(
                f"{SMALL}, the first call of {FIRST_TOKENS} tokens, {state}", "s", times.pop("ferrule"), peers=times
            )


PARTS = {name: functools.partial(_token, case) for name, case in CASES.items()}
PARTS |= {"first token": _first_token, "first call": _first_call}


@contextlib.contextmanager
def prepare(session: Session, chosen: list[str]) -> Iterator[None]:
    groups = {_compiled_group(CASES[name]) for name in chosen if name in CASES and session.peers}
    with isolated.ahead(groups):
        yield
