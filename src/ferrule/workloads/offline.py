"""`ferrule tune`: hands a workload's problems to GPUs, and stores the results.

Each worker is one GPU, local or on a cluster, and has a thread here. Workers with the same hardware share a queue that
starts out with the whole workload.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ferrule.errors import summarize
from ferrule.locks import Lock
from ferrule.store.records import Family, Problem, Winner
from ferrule.tune.check_names import check_name, on_made_up_data
from ferrule.tune.contest import is_up_to_date
from ferrule.tune.coordination import TuningLease
from ferrule.tune.family_cache import FamilyCache
from ferrule.workloads.offline_sweep import ASK_THE_PROGRAM, OfflineSweep
from ferrule.workloads.protocol import Event, Job, Worker, WorkerLostError
from ferrule.workloads.replay import Hardware, Programs, Replay
from ferrule.workloads.workload import Workload

# How often one worker may be lost, and how many workers may be lost on one problem.
_MAX_LOSSES = 3


@dataclass(frozen=True)
class Outcome:
    kernel: str
    key: str
    device: str
    status: str  # tuned, stored (there was a winner already), or failed
    winner: str = ""
    reason: str = ""
    fatal: dict[str, str] = field(default_factory=dict)  # the configs that ended a process, and how


class _StoppedError(Exception):
    pass


class _NoStartError(Exception):
    pass


@dataclass
class _Unit:
    """Variants that share a problem. Within a bucket, pruning may deny the others the first one's winner."""

    replays: list[Replay]
    losses: int = 0


@dataclass
class _Group:
    waiting: collections.deque[_Unit]
    unfinished: int


class _WorkerClient:
    """A blocking interface to a worker, for its thread. `sleep` raises once tuning is stopped."""

    def __init__(
        self, worker: Worker, sleep: Callable[[float], None], progress: Callable[[str, int, int], None]
    ) -> None:
        self._worker, self._sleep, self._progress = worker, sleep, progress
        self._events: collections.deque[Event] = collections.deque()
        self._kernel = ""

    def restart(self, is_needed: Callable[[], bool] = lambda: True) -> Hardware:
        self._worker.start()
        self._events.clear()
        kind, *details = self.next_event(is_needed)
        if kind != "ready":
            raise _NoStartError(f"its process did not start: {details[-1]}")
        hardware: Hardware = details[0]
        return hardware

    def begin(self, job: Job) -> None:
        self._kernel = job.variant.kernel
        self._worker.begin(job)

    def next_event(self, is_needed: Callable[[], bool] = lambda: True) -> Event:
        while True:
            while not self._events:
                self._sleep(0)
                if not is_needed():
                    raise _StoppedError
                self._events.extend(self._worker.poll())
            if (event := self._events.popleft())[0] != "progress":
                return event
            self._progress(self._kernel, *event[1:])


class OfflineTuner:
    """`report` gets each outcome. `progress` gets a worker's number, its kernel, and the configs done and in all."""

    def __init__(
        self, workload: Workload, report: Callable[[Outcome], None], progress: Callable[[int, str, int, int], None]
    ) -> None:
        self._workload, self._report, self._progress = workload, report, progress
        programs = Programs(workload.programs)
        units: dict[object, list[Replay]] = {}
        for variant in sorted(workload.variants.values(), key=lambda variant: bool(variant.obstacle)):
            if (tuning := variant.tuning) and (len(tuning.configs) > 1 or tuning.reference):
                name = variant.kernel, variant.code, tuning.timer, tuning.key, tuning.buckets, tuning.dtypes
                units.setdefault((*name, tuning.constants), []).append(programs.replay(variant))
        self._units = list(units.values())
        self._groups: dict[Hardware, _Group] = {}
        self._families: dict[Family, FamilyCache] = {}
        self._lock = Lock()
        self._stop = threading.Event()
        self.troubles: list[str] = []  # errors of workers, as opposed to problems

    @property
    def size(self) -> int:
        """The number of problems for each kind of hardware."""
        return len(self._units)

    @property
    def counts(self) -> tuple[int, int]:
        """Problems finished and in all, over the hardware met so far."""
        groups = list(self._groups.values())
        total = self.size * max(len(groups), 1)
        return self.size * len(groups) - sum(group.unfinished for group in groups), total

    def run(self, workers: Sequence[Callable[[], Worker]]) -> None:
        """`workers` are factories, called again if a worker is lost. After Ctrl-C, the timings so far are stored."""
        ended = [threading.Event() for _ in workers]  # an interrupted `Thread.join` takes its thread for finished
        for number, worker in enumerate(workers):
            threading.Thread(target=self._serve, args=(number, worker, ended[number]), daemon=True).start()
        try:
            for event in ended:
                event.wait()
        finally:
            self._stop.set()
            for event in ended:
                event.wait()
        for hardware, group in self._groups.items():
            for unit in group.waiting:
                self._finish(group, self._failure(unit.replays[0], hardware, "no GPU of this model was left"))

    def _serve(self, number: int, make_worker: Callable[[], Worker], ended: threading.Event) -> None:
        try:
            for losses in range(_MAX_LOSSES):
                try:
                    with contextlib.closing(make_worker()) as worker:
                        client = _WorkerClient(worker, self._sleep, functools.partial(self._progress, number))
                        # A worker's first start always completes, since its GPU may be of a new model.
                        return self._work(client, client.restart(self._has_work) if losses else client.restart())
                except WorkerLostError as error:
                    self.troubles.append(f"lost a worker: {error}")
        except _StoppedError:
            pass
        except Exception as error:
            self.troubles.append(
                f"a GPU was not used: {error if isinstance(error, _NoStartError) else summarize(error)}"
            )
        finally:
            ended.set()

    def _sleep(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise _StoppedError

    def _has_work(self) -> bool:
        return not self._groups or any(group.unfinished for group in list(self._groups.values()))

    def _work(self, client: _WorkerClient, hardware: Hardware) -> None:
        with self._lock:
            group = self._groups.setdefault(hardware, _Group(collections.deque(map(_Unit, self._units)), self.size))
        while group.unfinished:  # the queue may be empty now, but a lost worker puts its unit back
            with self._lock:
                unit = group.waiting.popleft() if group.waiting else None
            if unit is None:
                self._sleep(0.05)
                continue
            try:
                outcomes = list(self._tune_unit(client, hardware, unit))
            except _StoppedError:
                raise
            except Exception as error:  # the other workers must not wait for this unit for ever
                unit.losses += 1
                if unit.losses < _MAX_LOSSES:
                    group.waiting.appendleft(unit)
                else:
                    self._finish(group, self._failure(unit.replays[0], hardware, f"its workers kept failing: {error}"))
                raise
            self._finish(group, *outcomes)

    def _finish(self, group: _Group, *outcomes: Outcome) -> None:
        with self._lock:
            group.unfinished -= 1
            for outcome in outcomes:
                self._report(outcome)

    @staticmethod
    def _failure(replay: Replay, hardware: Hardware, reason: str) -> Outcome:
        return Outcome(replay.variant.kernel, replay.tuning.shown, hardware.model, "failed", reason=reason)

    def _tune_unit(self, client: _WorkerClient, hardware: Hardware, unit: _Unit) -> Iterator[Outcome]:
        first = unit.replays[0]
        try:
            with self._lock:
                problem = first.problem(hardware)
                if problem.family not in self._families:
                    check = functools.partial(check_name, first.tuning.verify, first.tuning.reference)
                    self._families[problem.family] = FamilyCache(problem.family, first.tuning.home, check)
        except Exception as error:
            yield self._failure(first, hardware, f"it cannot be rebuilt: {summarize(error)}")
            return
        yield (outcome := self._tune(client, first, problem))
        narrowed: dict[Problem, Replay] = {}
        for replay in unit.replays if outcome.winner and problem.buckets != "{}" else ():
            if outcome.winner not in (allowed := [config.name for config in replay.tuning.configs]):
                narrowed.setdefault(problem.narrowed(allowed), replay)
        yield from (self._tune(client, replay, subset) for subset, replay in narrowed.items())

    def _tune(self, client: _WorkerClient, replay: Replay, problem: Problem) -> Outcome:
        tuning, known = replay.tuning, self._families[problem.family]
        checked = check_name(tuning.verify, tuning.reference)
        outcome = Outcome(replay.variant.kernel, tuning.shown, problem.family.device, "failed")
        allowed = [config.name for config in tuning.configs]
        try:
            with self._lock:  # variants share their decoders
                exact, lacks_indices = replay.is_exact(problem), not replay.variant.obstacle and replay.lacks_indices()
        except Exception as error:
            return dataclasses.replace(outcome, reason=f"it cannot be rebuilt: {summarize(error)}")

        def accepts(winner: Winner) -> bool:
            if known.rule.is_disputed():  # no timing would count, and made-up data might hide the dispute
                return True
            checks = checked, on_made_up_data(checked)
            current_enough = any(is_up_to_date(winner, tuning.search, check) for check in checks)
            return current_enough and known.may_serve(problem, winner, exact=exact)

        if (stored := known.history(problem).winner) and accepts(stored):
            return dataclasses.replace(outcome, status="stored", winner=stored.config)
        if obstacle := replay.variant.obstacle:
            return dataclasses.replace(outcome, reason=f"{obstacle}. {ASK_THE_PROGRAM}")
        with TuningLease(problem, accepts, self._sleep) as lease:
            if lease.theirs:
                return dataclasses.replace(outcome, status="stored", winner=lease.theirs.config)
            program = self._workload.programs[replay.variant.program]
            history = lease.history.over(known.shipped.get(problem))
            with self._lock:
                known.learn_history(problem, history)
                seeds, withheld = known.seeds(problem, allowed), known.rule.barred(allowed, problem, exact=exact)
            job = Job(
                replay.variant,
                program,
                problem,
                history,
                on_made_up_data(checked),
                seeds,
                known.rule.fatal,
                withheld,
                known.rule.is_disputed(problem),
            )
            sweep = OfflineSweep(job, lease, lacks_indices=lacks_indices)
            failure = sweep.run(client)
        fatal = {name: timing.reason for name, timing in sweep.fatal.items()}
        with self._lock:
            known.learn(problem, sweep.stored.values(), sweep.winner)
        if sweep.winner is None:
            return dataclasses.replace(outcome, reason=failure, fatal=fatal)
        return dataclasses.replace(outcome, status="tuned", winner=sweep.winner.config, fatal=fatal)
