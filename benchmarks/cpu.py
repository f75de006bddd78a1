"""Generated operators on CPU tensors, beside eager PyTorch and, where there is something to fuse, `torch.compile`."""

import contextlib
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import ferrule
from benchmarks.cpu_cases import CASES, FUSED, OTHER, ROWS, SINGLE, Case
from benchmarks.session import Session

NEEDS_GPU = False
ROUNDS = 15
BURST_SECONDS = 0.012
# One thread that waits for a core holds up the others, so a round counts only if it waited less than this share.
MOST_WAITING, PATIENCE_SECONDS = 0.05, 30
# The most that ferrule's time may be, over each peer's.
GOALS = {FUSED: {"eager": 0.5, "compile": 1.1}, SINGLE: {"eager": 1.2}, ROWS: {"eager": 1.2}, OTHER: {}}


@contextlib.contextmanager
def prepare(session: Session, chosen: list[str]) -> Iterator[None]:
    """With an empty cache, so that first calls compile."""
    session.note("Threads", str(torch.get_num_threads()))
    with tempfile.TemporaryDirectory() as cache, ferrule.settings(cpu_backend="halide", cache_dir=cache):
        yield


def _seconds(call: Callable[[], object], count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _seconds_without_a_core() -> float:
    """How long this process's threads have waited for one, as Linux counts it."""
    return sum(int(path.read_text().split()[1]) for path in Path("/proc/self/task").glob("*/schedstat")) / 1e9


def _medians(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Microseconds. The contenders take turns, and each burst follows a call that is not timed."""
    counts = {name: max(int(BURST_SECONDS / min(_seconds(call) for _ in range(3))), 2) for name, call in calls.items()}
    samples = {name: [] for name in calls}
    give_up = time.monotonic() + PATIENCE_SECONDS
    while len(samples["ferrule"]) < ROUNDS:
        if time.monotonic() > give_up:
            raise SystemExit("Other programs keep taking the cores. Run it later, or with OMP_NUM_THREADS=1.")
        start, waited, times = time.perf_counter(), _seconds_without_a_core(), {}
        for name, call in calls.items():
            call()
            times[name] = _seconds(call, counts[name]) * 1e6
        if _seconds_without_a_core() - waited < MOST_WAITING * (time.perf_counter() - start):
            for name, each in times.items():
                samples[name].append(each)
    return {name: statistics.median(times) for name, times in samples.items()}


def _check(case: Case, operands: list[torch.Tensor], found: torch.Tensor) -> None:
    exact = case.eager(*(each.double() for each in operands))
    assert found.dtype == case.eager(*operands).dtype
    if not found.is_floating_point():
        assert torch.equal(found, exact)
        return
    # Where terms cancel, the error follows their size and not the result's. They are computed in float32.
    terms = math.sqrt(operands[0].numel() / exact.numel()) * operands[0].abs().max().item()
    torch.testing.assert_close(
        found.double(),
        exact,
        rtol=4 * torch.finfo(found.dtype).eps,
        atol=8 * torch.finfo().eps * max(terms, exact.abs().max().item()),
    )


def _part(kind: str, session: Session) -> None:
    ratios = {peer: {} for peer in GOALS[kind]}
    waits = []
    for case in (each for each in CASES if each.kind == kind):
        with session.attempt(case.title):
            torch.manual_seed(0)
            operands = case.operands()
            calls = {"ferrule": functools.partial(case.ours, *operands)}
            waits.append(_seconds(calls["ferrule"]))
            _check(case, operands, calls["ferrule"]())
            if session.peers:
                calls["eager"] = functools.partial(case.eager, *operands)
            if session.peers and kind == FUSED:
                calls["compile"] = functools.partial(
                    torch.compile(case.eager, dynamic=False, fullgraph=True), *operands
                )
            times = _medians(calls)
            ours = times.pop("ferrule")
            session.row(case.title, "us", ours, peers=times)
            for peer in ratios.keys() & times.keys():
                ratios[peer][case.title] = ours / times[peer]
    for peer, found in ratios.items():
        if found:
            goal = GOALS[kind][peer]
            misses = "".join(f"; {ratio:.2f}x for {title}" for title, ratio in found.items() if ratio > goal)
            met, mean = sum(ratio <= goal for ratio in found.values()), statistics.geometric_mean(found.values())
            summary = f"{met} of {len(found)} cases, with a geometric mean of {mean:.2f}x{misses}"
            session.note(f"Goal for {kind}, at most {goal}x the time of {peer}", summary)
    session.note(f"First call of {kind}", f"{statistics.median(waits):.2f} s at the median, {max(waits):.2f} s at most")


PARTS = {kind: functools.partial(_part, kind) for kind in GOALS}
