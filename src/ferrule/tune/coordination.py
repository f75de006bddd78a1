"""Of the processes that share a store, one tunes a problem while the others wait for its winner."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from ferrule import log
from ferrule.locks import Lock
from ferrule.settings import current
from ferrule.store.current import current_store
from ferrule.store.leases import Lease
from ferrule.store.records import History, Problem, Timing, Winner

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5
# Two sweeps at once would spoil each other's timings.
_timing = Lock()


def _cannot_wait(timing: Timing, old: Winner) -> bool:
    return timing.status == "fatal" or (timing.config == old.config and timing.status != "timed")


class TuningLease:
    """A context manager that waits for one of three things: the problem's lease, another process's winner that passes
    `accepts` (which becomes `theirs`), or the end of `lease_wait`.

    While entering, hold no lock that a tuning needs: the lease's holder may be another thread.
    """

    def __init__(
        self,
        problem: Problem,
        accepts: Callable[[Winner], object],
        sleep: Callable[[float], None] | None = time.sleep,
        *,
        background: bool = False,
    ) -> None:
        """With a `sleep` of None, entering does not wait."""
        self._problem, self._accepts, self._sleep = problem, accepts, sleep
        self._store, self._fresh = current_store(), current().retune
        self._claim = Lease(self._store, problem, background=background)
        self._outdated: History | None = None
        self._withheld: dict[str, Timing] = {}
        self.history = History(None, {})  # the stored results that a tuning resumes from
        self.theirs: Winner | None = None

    def __enter__(self) -> "TuningLease":
        if self._fresh:  # a retune accepts only a winner that is stored from now on
            self._outdated = self._store.latest(self._problem)
        try:
            self._wait()
        except BaseException:
            self._claim.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._claim.release()

    def _look(self) -> bool:
        history = self._store.latest(self._problem)
        is_news = self._outdated is None or history.updated != self._outdated.updated
        if history.winner and is_news and self._accepts(history.winner):
            self.theirs = history.winner
        if self.theirs or not self._fresh:
            self.history = history
        return self.theirs is not None

    def _wait(self) -> None:
        seconds, pause = current().lease_wait, _FIRST_PAUSE_SECONDS
        give_up = time.monotonic() + seconds
        while not self._claim.claim() and self._sleep:
            if time.monotonic() >= give_up:
                log.warn_once(
                    ("lease", self._problem.family.id),
                    f"{self._problem.family.kernel}: another process has been tuning {self._problem.key} for over "
                    f"{seconds:g} s (lease_wait), so this one tunes it too. The first to finish decides.",
                )
                break
            self._sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            if self._look():
                return
        self._look()

    def record(self, timings: Sequence[Timing], winner: Winner | None = None) -> Winner | None:
        """Store results. Returns the store's winner, which is another process's if that one finished first."""
        seen = (self._outdated or self.history).winner
        if self._fresh:
            self._withheld |= {timing.config: timing for timing in timings}
            timings = list(self._withheld.values())
            # A retune keeps the old winner until it has a new one: others still need it, and this sweep may never end.
            if seen and not winner and not any(_cannot_wait(timing, seen) for timing in timings):
                return seen
        fresh, self._fresh = self._fresh, False
        return self._store.record(self._problem, timings, winner, fresh=fresh, seen=seen)


@contextlib.contextmanager
def exclusive_lease(problem: Problem, accepts: Callable[[Winner], object]) -> Iterator[TuningLease]:
    """The problem's lease and the process-wide timing lock, for a call that blocks while it tunes."""
    # A nested tuning does not wait for its lease: the holder may be a thread that is waiting for the timing lock.
    with TuningLease(problem, accepts, None if _timing.is_mine() else time.sleep) as lease, _timing:
        yield lease
