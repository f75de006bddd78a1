"""The bookkeeping that a sweep of configs and a race of back ends share: candidates, the outcome, and saving both."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferrule.store.records import FIRST_DECLARED, SUSPECT, History, Problem, Timing, Winner
from ferrule.triton_api import Config
from ferrule.triton_api.code import digest_of
from ferrule.tune.candidates import Candidate
from ferrule.tune.check_names import is_vote
from ferrule.tune.family_cache import FamilyCache

# Stores new timings and perhaps a winner. Returns the store's winner, which may be another process's.
Record = Callable[[Sequence[Timing], Winner | None], Winner | None]


@dataclass(frozen=True)
class Task:
    problem: Problem
    configs: dict[str, Config]
    search: str  # identifies the candidates and the policy
    checked: str  # identifies the verification; empty if that is off
    order: str  # identifies the order in which the candidates are declared
    fatal: dict[str, Timing]  # candidates that ended a process, and are not run
    withheld: set[str]  # candidates that vote on results, but win only if no other can
    in_order: bool  # another key is disputed, so the first declared candidate that passes verification wins
    known: FamilyCache | None  # is told of each verdict at once


def _new_winner(name: str, search: str, checked: str, order: str, *, disputed: bool, in_order: bool) -> Winner:
    """A winner by declaration order is stored with that order, so that reordering the candidates invalidates it."""
    if disputed:
        return Winner(name, FIRST_DECLARED + digest_of(search, checked, order), "")
    return Winner(name, digest_of(search, order) if in_order else search, checked)


def is_up_to_date(winner: Winner, search: str, checked: str, order: str = "", *, in_order: bool = False) -> bool:
    wanted = _new_winner(winner.config, search, checked, order, disputed=winner.is_disputed, in_order=in_order)
    return winner.search == wanted.search and wanted.checked in ("", winner.checked)


class Contest:
    def __init__(self, task: Task, stored: History, record: Record) -> None:
        history = stored.over(task.known.shipped.get(task.problem) if task.known else None)
        self.task, self._history, self._record = task, history, record
        self.candidates = [Candidate(each, text, withheld=text in task.withheld) for text, each in task.configs.items()]
        self.outcome: Winner | None = None  # the winner of this contest, as it is stored
        self._standing: Winner | None = None  # the store's winner, which may be another process's
        self._saved, self._saved_at = dict(stored.timings), time.monotonic()
        # A bucket stays disputed, since the disagreement may not show at this call's size.
        in_bucket = task.problem.buckets != "{}" and is_vote(task.checked)
        self._disputed = bool(in_bucket and history.winner and history.winner.is_disputed)

    @property
    def is_complete(self) -> bool:
        """False if a candidate was lost to a transient error, so that a later call has to try again."""
        return not any(candidate.transient for candidate in self.candidates)

    def overtaken_by(self, own: Candidate) -> Winner | None:
        """The winner of a process that finished first, unless that candidate failed in this contest."""
        theirs = self._standing
        tried = next((c for c in self.candidates if theirs and c.text == theirs.config), None)
        faulty = tried and (tried.withheld or tried.timing) and tried.time == math.inf
        return None if tried is own or faulty or self._disputed or self.task.in_order else theirs

    def _declare(self, winner: Candidate) -> None:
        task = self.task
        names = task.search if self.is_complete else "", task.checked, task.order  # an empty search is resumed later
        self.outcome = _new_winner(winner.text, *names, disputed=self._disputed, in_order=task.in_order)

    def _comparable(self, timing: Timing) -> Timing:
        """The timing as it is stored."""
        return timing

    def _save(self) -> None:
        """Store the new timings and any outcome. Of a candidate that only voted, only a fault is stored."""
        task, winner = self.task, self.outcome
        lasting = [c.timing for c in self.candidates if c.timing and not c.transient and c.text not in task.fatal]
        voters = {c.text for c in self.candidates if c.withheld}
        timings = [self._comparable(t) for t in lasting if t.config not in voters or t.status in SUSPECT]
        changed = [timing for timing in timings if timing != self._saved.get(timing.config)]
        if changed or winner:
            if task.known:
                task.known.learn(task.problem, changed, winner if self._disputed else None)
            self._standing = self._record(changed, winner)
            self._saved.update({timing.config: timing for timing in changed})
        self._saved_at = time.monotonic()
