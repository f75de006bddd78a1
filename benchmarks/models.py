"""Suite `models`: whole models under `ferrule.enable()`, and each common operator routed against PyTorch's own."""

import contextlib
import functools
import statistics
from collections.abc import Iterator

from benchmarks import model_peers, operators
from benchmarks.model_cases import WORKLOADS, Workload
from benchmarks.operators import enable
from benchmarks.session import Session

ROUNDS = 5

_workloads: dict[str, Workload] = {}
_peers: list[model_peers.Peer] = []


def _routings(case: str) -> dict[str, str]:
    """What each row includes."""
    everything = {f"{case}, every operator routed": "all"} if case.startswith("Llama") else {}
    return {case: "default", **everything}


def _warm(case: str) -> None:
    workload = WORKLOADS[case]()
    _workloads[case] = workload
    for included in _routings(case).values():
        with enable(included):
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


def _check(session: Session, label: str, workload: Workload, included: str) -> None:
    with enable(included) as routing:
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


def _model(case: str, session: Session) -> None:
    workload, right = _workloads[case], {}
    for label, included in _routings(case).items():
        with session.attempt(label):
            _check(session, label, workload, included)
            right[label] = included
    samples = {label: [] for label in [*right, "eager"]}
    for _ in range(ROUNDS):
        for label, turns in samples.items():
            with enable(right.get(label, [])):
                turns.append(workload.turn_us())
    times = {"eager": statistics.median(samples.pop("eager"))}
    for peer in _peers:
        if peer.case == case and (time := peer.measure()) is not None:
            times[peer.name] = time
        elif peer.case == case:
            session.note(f"{case}, {peer.name}", peer.failure.rstrip("."))
    for label, turns in samples.items():
        session.row(label, "us", statistics.median(turns), peers=times)


PARTS = {**{case: functools.partial(_model, case) for case in WORKLOADS}, "operators": operators.run}
