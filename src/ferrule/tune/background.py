"""Tuning across later calls.

The sweep runs unchanged on a thread of its own, but that thread never touches a tensor. It hands over a batch of steps
and sleeps. Later calls work through the batch on their own thread and stream, with copies of their arguments, and
so need not share the GIL with it.
"""

import collections
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from dataclasses import dataclass, field
from typing import Any

from ferrule import log
from ferrule.errors import TuningError, summarize
from ferrule.locks import start_thread
from ferrule.store.records import Winner
from ferrule.tune import gil
from ferrule.tune.bench import Item, T, interleave
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate
from ferrule.tune.coordination import TuningLease
from ferrule.tune.crash_log import CrashLog
from ferrule.tune.scratch import OUT_OF_MEMORY, CannotTuneError
from ferrule.tune.sweep import Sweep, SweepTask
from ferrule.tune.trials import Trials

# A call's time budget for trials. It stops when one more step, as long as its last, would exceed this.
_SLICE_SECONDS = 0.004
# A call that has already taken this long, as to load a binary, runs no trials.
_BUSY_SECONDS = 0.0015
_STEP_US = 800
# A step waits for the device, and so for all queued work. A call whose stream takes longer than this to drain is
# skipped, up to _MAX_PASSED_OVER times in a row.
_DRAIN_SECONDS = 0.001
_MAX_PASSED_OVER = 256
# A key gets a thread only after this many calls, since many keys never recur.
_CALLS_BEFORE_START = 3
# The polling interval while another process tunes. Each query of the store takes the GIL from the calls.
_POLL_SECONDS = 0.5


class _CancelledError(Exception):
    pass


@dataclass
class _Batch:
    step: Callable[[Trials, Any], Any]
    items: Sequence[Any]
    on_device: bool
    results: list[Any] = field(default_factory=list)
    done: Future[None] = field(default_factory=Future)

    def end(self, error: Exception | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            self.done.set_exception(error) if error else self.done.set_result(None)


class BackgroundSweep:
    cheap_us = 0.0  # every sample delays a call

    def __init__(self, task: SweepTask, accepts: Callable[[Winner], object]) -> None:
        self.task, self._accepts = task, accepts
        self.outcome: Future[None] = Future()
        self.found: tuple[Sweep, Candidate] | None = None
        self.theirs: Winner | None = None  # the winner of a process that finished first
        self.seconds = 0.0
        self.process = os.getpid()
        self._batch: _Batch | None = None
        self._lending = threading.Lock()
        self._shapes: collections.Counter[object] = collections.Counter()
        self._shape: object = None
        self._crash_log: CrashLog | None = None
        self._cancelled = False
        self._excused = False
        self._passed_over = 0
        self._waited = 0.0
        self._anchor: Candidate | None = None
        self._anchor_us = 0.0
        self._anchor_in_call = 0.0

    # The sweep's thread.

    def _run(self, call: Call) -> None:
        try:
            with gil.searching(), TuningLease(self.task.problem, self._accepts, self._sleep, background=True) as lease:
                self.theirs = lease.theirs or self._sweep(call, lease)
            self.outcome.set_result(None)
        except Exception as error:
            if not isinstance(error, _CancelledError):
                log.logger.warning("%s: tuning in the background stopped: %s", call.name, summarize(error))
            self.outcome.set_exception(error.with_traceback(None))

    def _sleep(self, seconds: float) -> None:
        with gil.asleep():
            time.sleep(max(seconds, _POLL_SECONDS))
        if self._cancelled:
            raise _CancelledError

    def _sweep(self, call: Call, lease: TuningLease) -> Winner | None:
        with contextlib.closing(CrashLog(self.task.problem.family)) as self._crash_log:
            sweep = Sweep(self.task, call, lease.history, lease.record)
            self.found = sweep, sweep.run(self)
        return sweep.overtaken_by(self.found[1])

    def use(self, action: Callable[[Trials], T]) -> T:
        return self.each(lambda trials, _: action(trials), [None])[0]

    def each(self, step: Callable[[Trials, Item], T], items: Sequence[Item], *, on_device: bool = True) -> list[T]:
        if not items:
            return []
        asked = time.monotonic()
        batch = self._batch = _Batch(step, items, on_device)
        if self._cancelled:
            raise _CancelledError
        try:
            with gil.asleep():
                batch.done.result()
            return batch.results
        finally:
            self._batch = None
            self._waited += time.monotonic() - asked

    def await_any(self, compiles: Sequence[Future[Any]], timeout: float | None = None) -> None:
        if not any(future.done() for future in compiles):
            with gil.asleep():
                wait(compiles, timeout, FIRST_COMPLETED)

    def waited(self) -> float:
        return self._waited

    def sample(self, candidates: Sequence[Candidate], rounds: int, *, careful: bool) -> list[list[float]]:
        """Calls differ in size, so each timing is scaled by that of an anchor config, timed in the same call."""
        anchor = self._anchor = self._anchor or candidates[0]
        groups = _groups([c for c in candidates if c is not anchor]) * rounds
        if not groups and not self._anchor_us:
            groups = [[]]
        step = functools.partial(self._time_group, anchor=anchor, careful=careful)
        figures: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
        for group, scaled in zip(groups, self.each(step, groups), strict=True):
            for candidate, figure in zip(group, scaled, strict=True):
                figures[candidate].append(figure)
        figures[anchor] = [self._anchor_us] * rounds
        best = min(candidates, key=lambda candidate: max(figures[candidate]))
        if not careful and max(figures[best]) < 0.8 * self._anchor_us:  # a slow anchor makes every step slow
            self._anchor, self._anchor_us = best, max(figures[best])
        return [figures[candidate] for candidate in candidates]

    # The callers' threads.

    def _time_group(self, trials: Trials, group: list[Candidate], *, anchor: Candidate, careful: bool) -> list[float]:
        """Brief timings in one call share a run of the anchor. Careful ones rerun it, to average out its noise."""
        again = careful or not self._anchor_in_call
        figures = [figure for [figure] in interleave(trials, [anchor, *group] if again else group, 1)]
        if again:
            self._anchor_in_call = figures.pop(0)
        self._anchor_us = self._anchor_us or self._anchor_in_call
        return [figure * self._anchor_us / self._anchor_in_call for figure in figures]

    def cancel(self) -> None:
        self._cancelled = True
        if batch := self._batch:
            batch.end(_CancelledError())

    def lend(self, call: Call, shape: object, elapsed: float) -> None:
        """Run some of the sweep's steps on this call. Only calls of one `shape` fit the sweep's binaries: the first
        shape to recur often enough."""
        # A slow call is excused, but never twice in a row, or a kernel with slow pruning would never be tuned.
        self._excused = elapsed > _BUSY_SECONDS and not self._excused
        if self._excused:
            return
        if self._shape is None:
            self._shapes[shape] += 1
            if self._shapes[shape] >= _CALLS_BEFORE_START and self._shape is None:
                self._shape = shape
                if not start_thread("sweep", functools.partial(self._run, call.without_data())):
                    log.warn_once("no thread", f"{call.name} is not tuned in the background: no thread can start.")
                    self.outcome.set_exception(_CancelledError())
        elif shape == self._shape and not gil.a_search_is_awake() and self._lending.acquire(blocking=False):
            started = time.perf_counter()
            try:
                batch = self._batch
                if batch and not batch.done.done() and (not batch.on_device or self._is_drained(call)):
                    with gil.lending():
                        self._take_steps(call, batch, started - elapsed + _SLICE_SECONDS)
            finally:
                self.seconds += time.perf_counter() - started
                self._lending.release()

    def _is_drained(self, call: Call) -> bool:
        if call.device.target:
            marker = call.device.runtime.Event()
            marker.record()
            give_up = time.perf_counter() + _DRAIN_SECONDS
            while not marker.query():
                if time.perf_counter() > give_up and self._passed_over < _MAX_PASSED_OVER:
                    self._passed_over += 1
                    return False
        self._passed_over = 0
        return True

    def _take_steps(self, call: Call, batch: _Batch, until: float) -> None:
        trials = Trials(call, self.task.configs.values(), self._crash_log, verifying=bool(self.task.checked))
        self._anchor_in_call = 0.0
        with trials if batch.on_device else contextlib.nullcontext():
            try:
                for item in batch.items[len(batch.results) :]:
                    began = time.perf_counter()
                    batch.results.append(batch.step(trials, item))
                    ended = time.perf_counter()
                    if ended + (ended - began) > until:
                        break
            except (CannotTuneError, *OUT_OF_MEMORY):
                raise  # a later call takes the step again
            except BaseException as error:
                batch.end(TuningError(summarize(error)))
                if trials.broken or not isinstance(error, Exception):
                    self.outcome.exception(timeout=10)  # lets the sweep record which config was at fault
                    raise
        if len(batch.results) == len(batch.items):
            batch.end()


def _groups(candidates: list[Candidate]) -> list[list[Candidate]]:
    """Split the candidates into groups that each fit one step. A candidate with no timing yet goes alone."""
    groups: list[list[Candidate]] = []
    for candidate in candidates:
        if not groups or sum(member.time + 100 for member in (*groups[-1], candidate)) > _STEP_US:
            groups.append([])
        groups[-1].append(candidate)
    return groups
