"""The part `operators` of the suite `models`: each one routed, against PyTorch's own. It decides the default list."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import ferrule
from benchmarks import model_cases, operator_cases, turns
from benchmarks.device import device_us
from benchmarks.operator_cases import CASES
from benchmarks.session import Session

ROUNDS = 3
MILLISECONDS = 3
BURSTS, CALLS = 3, 100
COMPILE_THREADS = 8
NOISE = 1.03
GAIN = 1.1
# The cases that are not named after their operator.
OPERATORS = {"to float32": "_to_copy", "fill_": "fill"}


def enable(include=None, exclude=None):
    return ferrule.enable(include, exclude, device=model_cases.DEVICE)


@functools.cache
def _calls() -> dict[str, dict[str, Callable]]:
    layouts = operator_cases.layouts()
    return {
        name: {layout: functools.partial(call, layouts[layout]) for layout in chosen}
        for name, (call, chosen) in CASES.items()
    }


def compile_kernels() -> None:
    """A hundred of them, one after another, would take longer than the timing. What fails here fails there too."""

    def call_each(calls: dict[str, Callable]) -> None:
        for call in calls.values():
            with contextlib.suppress(Exception):
                call()

    cases = _calls().values()
    with enable("all"), ThreadPoolExecutor(COMPILE_THREADS) as pool:
        list(pool.map(call_each, cases))
    torch.cuda.synchronize()


def _checked(calls: dict[str, Callable], operator: str) -> list[str]:
    """Why not all of the calls are routed."""
    expected = []
    for call in calls.values():
        result = call()
        expected.append(result.clone())
        result.zero_()  # an operator that works in place must not find the answer there
    with enable(operator) as routing:
        results = [call() for call in calls.values()]
    for actual, wanted in zip(results, expected, strict=True):
        if actual.dtype != wanted.dtype or not torch.equal(actual, wanted):
            torch.testing.assert_close(actual, wanted, rtol=0.02, atol=0.01 * float(wanted.float().abs().mean()))
    counts = routing.summary().get(operator)
    return sorted(counts.fallbacks) if counts else ["never called"]


def _host_us(call: Callable) -> float:
    bursts = []
    for _ in range(BURSTS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        bursts.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(bursts)


def _times(calls: dict[str, Callable], operator: str) -> dict[str, tuple[float, ...]]:
    """Routed, then PyTorch's own, for each layout."""

    def turn(side: str) -> dict[str, float]:
        with enable(operator if side == "routed" else []):
            return {
                layout: _host_us(call) if layout == "small" else device_us(call, MILLISECONDS)
                for layout, call in calls.items()
            }

    sides = turns.sample(turn, ["routed", "eager"], ROUNDS).values()
    return {layout: tuple(statistics.median(each[layout] for each in side) for side in sides) for layout in calls}


def run(session: Session) -> None:
    verdicts: dict[str, list[str]] = {"faster": [], "level": [], "slower": [], "absent": []}
    added = []
    for name, calls in _calls().items():
        with session.attempt(name):
            operator = OPERATORS.get(name, name)
            if reasons := _checked(calls, operator):
                verdicts["absent"].append(f"{name} ({reasons[0].rstrip('.')})")
                continue
            times = _times(calls, operator)
            for layout, (ours, eager) in times.items():
                label = "host time" if layout == "small" else layout
                session.row(f"{name}, {label}", "us", ours, peers={"eager": eager})
            added.append(times["small"][0] - times["small"][1])
            ratios = [ours / eager for layout, (ours, eager) in times.items() if layout != "small"]
            verdict = "slower" if max(ratios) > NOISE else "faster" if min(ratios) < 1 / GAIN else "level"
            verdicts[verdict].append(name if operator == name else f"{name} (as {operator})")
    subjects = {
        "faster": f"At least {GAIN}x as fast as eager in one layout, and within {NOISE - 1:.0%} in all",
        "level": "Level with eager",
        "slower": f"More than {NOISE - 1:.0%} behind eager in some layout",
        "absent": "Not routed",
    }
    for verdict, subject in subjects.items():
        session.note(subject, ", ".join(verdicts[verdict]) or "none")
    if added:
        session.note("Host time that routing adds to a small call", f"median {statistics.median(added):.1f} us")
