"""Suite `tuning`: how long a first call takes, and how good the config that it picks is."""

import contextlib
import functools
import importlib.util
import statistics
from collections.abc import Iterator

import triton

from benchmarks import background, cold, isolated, stock
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS, Problem, Values, matmul_problem, require_close

FINALISTS = 6
POLICIES = {"race": "racing", "guided": "guided"}
JUDGED_BUCKETS = (4096, 512)
# Only there to end a hang.
FERRULE_DEADLINE_S = 120
TRITON_DEADLINE_S = 300


def _spell(values: Values) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def _distinct(candidates: list[Values]) -> list[Values]:
    return list({_spell(values): values for values in candidates}.values())


@contextlib.contextmanager
def _binaries_of(process: isolated.Process) -> Iterator[None]:
    """Judging needs the binaries that a trial has already compiled."""
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(process.triton_cache)
        yield


def _measure(session: Session, part: str, processes: dict[str, isolated.Process]) -> Iterator[tuple[str, object]]:
    """The outcome of each contender that succeeds. Triton is slow, so it runs only if there is something to compare."""
    succeeded = False
    for contender, process in processes.items():
        if contender == "triton" and not succeeded:
            return
        outcome = None
        with session.attempt(f"{part}, {contender}"):
            outcome = process.measure(TRITON_DEADLINE_S if contender == "triton" else FERRULE_DEADLINE_S)
        if outcome is not None:
            succeeded = True
            yield contender, outcome


def _judge(session: Session, case: str, kernel, problem: Problem, outcomes: dict[str, dict]) -> None:
    ranking = (outcomes.get("triton") or next(iter(outcomes.values())))["ranking"]
    finalists = _distinct([*ranking[:FINALISTS], *(outcome["winner"] for outcome in outcomes.values())])
    stock.compile_all(kernel, [problem], finalists)
    finalists = [values for values in finalists if stock.fits(kernel, problem, values)]
    times = stock.time_at_length(kernel, problem, finalists)
    session.say(f"{case}: the best is {_spell(finalists[times.index(min(times))])}")
    won = {contender: times[finalists.index(outcome["winner"])] for contender, outcome in outcomes.items()}
    peers = {"triton": won.pop("triton")} if "triton" in won else {}
    for policy, time in won.items():
        session.row(f"{case}, winner, {POLICIES[policy]}", "us", time, floor=min(times), peers=peers)


def _group(session: Session, part: str) -> isolated.Group:
    peers = ("triton",) if session.peers else ()
    if part == "background":
        return isolated.Group(background.serve, ("background",))
    if part == "fla":
        return isolated.Group(cold.delta_rule, ("ferrule", *peers) if importlib.util.find_spec("fla") else ())
    return isolated.Group(cold.tune_workload, (*POLICIES, *peers), (part,))


def prepare(session: Session, parts: list[str]) -> contextlib.AbstractContextManager[None]:
    """Each process takes seconds to import torch, so all do that at once."""
    return isolated.ahead(_group(session, part) for part in parts)


def _workload(name: str, session: Session) -> None:
    workload = WORKLOADS[name]
    with isolated.prepared(_group(session, name)) as processes:
        by_size = {size: {} for size in workload.sizes}
        for contender, outcomes in _measure(session, name, processes):
            for size, outcome in zip(workload.sizes, outcomes, strict=False):
                by_size[size][contender] = outcome
                session.say(
                    f"{name} {size}, {contender}: {outcome['seconds']:.3f} s, "
                    f"{len(outcome['ranking'])} configs timed, {_spell(outcome['winner'])}"
                )

        kernel = triton.jit(workload.source)
        for (size, outcomes), state in zip(by_size.items(), ("cold", "new shape"), strict=True):
            case = f"{name} {workload.key[0]}={size}"
            peers = {"triton": outcomes["triton"]["seconds"]} if "triton" in outcomes else {}
            policies = [policy for policy in POLICIES if policy in outcomes]
            for policy in policies:
                session.row(f"{case}, {state}, {POLICIES[policy]}", "s", outcomes[policy]["seconds"], peers=peers)
            if policies:
                with session.attempt(f"{case}, winners"), _binaries_of(processes.get("triton", processes["race"])):
                    _judge(session, case, kernel, workload.problem(size), outcomes)


def _delta_rule(session: Session) -> None:
    if not importlib.util.find_spec("fla"):
        session.say("skipped: fla-core is not installed")
        return
    outcomes = {}
    with isolated.prepared(_group(session, "fla")) as processes:
        for contender, outcome in _measure(session, "fla", processes):
            outcomes[contender] = outcome
            session.say(f"fla, {contender}: {', '.join(f'{k} {v:.1f} s' for k, v in outcome['seconds'].items())}")
    if "ferrule" not in outcomes:
        return
    ours = outcomes.pop("ferrule")
    for name, tensor in ours["tensors"].items():
        if not tensor.isfinite().all():
            raise AssertionError(f"{name} is not finite")
        for theirs in outcomes.values():
            # Two configs round their bf16 intermediates differently, through several kernels.
            require_close(name, tensor, theirs["tensors"][name], tolerance=0.05)
    for step, seconds in ours["seconds"].items():
        peers = {peer: theirs["seconds"][step] for peer, theirs in outcomes.items()}
        session.row(f"FLA chunk_delta_rule, first {step}", "s", seconds, peers=peers)


def _describe_waits(calls: list[dict], first_number: int) -> str:
    waits = sorted(1e3 * call["host"] for call in calls)
    slowest = sorted(enumerate(calls, first_number), key=lambda pair: -pair[1]["host"])[:5]
    named = ", ".join(
        f"call {number} (M={call['length']}) {1e3 * call['host']:.2f} ms"
        f" of which {1e3 * call['working']:.2f} on its own thread, {1e3 * call['collecting']:.2f} garbage collection"
        for number, call in slowest
    )
    return f"p50 {waits[len(waits) // 2]:.3f} ms, p99 {waits[len(waits) * 99 // 100]:.2f} ms; slowest: {named}"


def _judge_bucket(session: Session, kernel, bucket: int, winner: Values) -> None:
    # Multiples of 16 are a second specialization, which would double the compiling for one length in 16.
    served = sorted(m for m in background.served_lengths() if background.bucket(m) == bucket and m % 16)
    problems = [matmul_problem(served[len(served) * eighth // 8]) for eighth in (1, 3, 5, 7)]
    candidates = WORKLOADS["matmul"].all_values()
    stock.compile_all(kernel, problems, candidates)
    candidates = [values for values in candidates if stock.fits(kernel, problems[0], values)]
    candidates.sort(key=lambda values: stock.median_us(kernel, problems[2], values, 2))
    close = sorted(candidates[:24], key=lambda values: sum(stock.median_us(kernel, p, values, 4) for p in problems))
    finalists = _distinct([winner, *close[:FINALISTS]])
    by_length = [stock.time_at_length(kernel, problem, finalists, rounds=3) for problem in problems]
    means = [statistics.mean(times) for times in zip(*by_length, strict=True)]
    case = f"background, winner for M={bucket // 2 + 1}..{bucket}"
    session.say(f"{case}: {_spell(winner)}; the best is {_spell(finalists[means.index(min(means))])}")
    session.row(case, "us", means[0], floor=min(means))


def _background(session: Session) -> None:
    with isolated.prepared(_group(session, "background")) as processes:
        outcome = processes["background"].measure(FERRULE_DEADLINE_S)
        (first, *calls), later, winners = outcome["calls"], outcome["later"], outcome["winners"]
        session.row("background, first call", "s", first["total"])
        session.row("background, longest host wait after it", "s", max(call["host"] for call in calls))
        session.row("background, longest call and synchronize after it", "s", max(call["total"] for call in calls))
        session.note("Host waits in background mode", _describe_waits(calls, 2))
        buckets = {background.bucket(m) for m in background.served_lengths()}
        convergence = (
            f"{len(winners)} of {len(buckets)} buckets after {len(later)} more calls in {outcome['seconds']:.1f} s"
        )
        if later:
            convergence += f", whose host waits were {_describe_waits(later, background.CALLS + 1)}"
        session.note("Convergence in background mode", convergence)

        kernel = triton.jit(WORKLOADS["matmul"].source)
        for bucket in JUDGED_BUCKETS:
            if bucket not in winners:
                session.fail(f"background, bucket {bucket}", f"not converged; those that have: {sorted(winners)}")
                continue
            with session.attempt(f"background, bucket {bucket}"), _binaries_of(processes["background"]):
                _judge_bucket(session, kernel, bucket, winners[bucket])


PARTS = {
    **{name: functools.partial(_workload, name) for name in WORKLOADS},
    "background": _background,
    "fla": _delta_rule,
}
