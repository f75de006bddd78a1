"""Suite `models`: whole models under `ferrule.enable()`, and each common operator routed against PyTorch's own."""

import contextlib
import functools
import math
import statistics
from collections.abc import Iterator

from benchmarks import model_peers, operators, turns
from benchmarks.model_cases import WORKLOADS, Workload
from benchmarks.session import Session

_workloads: dict[str, Workload] = {}
_peers: list[model_peers.Peer] = []
_candidates: list[str] = []


def _enable(routed: str):
    """Takes names with commas between them. One with a minus before it is left out."""
    names = [name.strip() for name in routed.split(",") if name.strip()]
    excluded = [name[1:] for name in names if name.startswith("-")]
    return operators.enable([name for name in names if not name.startswith("-")], excluded)


def compare(candidates: list[str]) -> None:
    """Times these sets of operators beside the default one. A wrong name raises now, before any time is spent."""
    for routed in candidates:
        _enable(routed).undo()
    _candidates[:] = candidates


def _routings(case: str) -> dict[str, str]:
    """What each row routes."""
    everything = {f"{case}, every operator routed": "all"} if case.startswith("Llama") else {}
    return {case: "default", **({f"{case}, routing {each}": each for each in _candidates} or everything)}


def _warm(case: str) -> None:
    workload = WORKLOADS[case]()
    _workloads[case] = workload
    for routed in _routings(case).values():
        with _enable(routed):
            workload.step()


@contextlib.contextmanager
def prepare(session: Session, chosen: list[str]) -> Iterator[None]:
    """Everything compiles now, side by side, so that the timing has the machine to itself."""
    cases = [case for case in chosen if case in WORKLOADS]
    with model_peers.started(cases if session.peers else []) as running:
        _peers[:] = running
        if "operators" in chosen:
            with session.attempt("compiling the operators"):
                operators.compile_kernels()
                session.say("compiled the operators")
        for case in cases:
            with session.attempt(f"preparing {case}"):
                _warm(case)
                session.say(f"prepared {case}")
        for peer in running:
            peer.wait()
        yield


def _check(session: Session, label: str, workload: Workload, routed: str) -> None:
    with _enable(routed) as routing:
        results = workload.results()
    workload.check(results)
    summary = routing.summary()
    if not any(counts.routed for counts in summary.values()):
        raise AssertionError("Nothing was routed")
    calls = [
        f"{name} {counts.routed}" + f" (and {counts.fell_back} fell back)" * bool(counts.fell_back)
        for name, counts in sorted(summary.items())
    ]
    session.note(f"Routed in a step of {label}", ", ".join(calls))


def _time_peers(session: Session, case: str) -> dict[str, float]:
    peers = [peer for peer in _peers if peer.case == case]
    times = {peer.name: time for peer in peers if (time := peer.measure()) is not None}
    if peers:  # also without a failure, so that the note of an earlier run is replaced
        failures = [f"{peer.name} ({peer.failure.rstrip('.')})" for peer in peers if peer.name not in times]
        session.note(f"Peers that failed on {case}", "; ".join(failures) or "none")
    return times


def _model(case: str, session: Session) -> None:
    workload, right = _workloads[case], {}
    for label, routed in _routings(case).items():
        with session.attempt(label):
            _check(session, label, workload, routed)
            right[label] = routed

    def turn(label: str) -> float:
        with _enable(right.get(label, "")):
            return workload.turn_us()

    labels = [*right, "eager"]
    samples = turns.sample(turn, labels, math.ceil(workload.rounds / len(labels)) * len(labels))
    eager = samples.pop("eager")
    peers = {"eager": statistics.median(eager), **_time_peers(session, case)}
    for label, times in samples.items():
        session.row(label, "us", statistics.median(times), peers=peers)
        session.note(f"Over eager's time, {label}", turns.ratio(times, eager))


PARTS = {**{case: functools.partial(_model, case) for case in WORKLOADS}, "operators": operators.run}
