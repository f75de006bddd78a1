"""One tuning from start to end: search, race, verify, record."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule import log
from ferrule.errors import TuningError
from ferrule.launch import activity
from ferrule.settings import current
from ferrule.store.records import History, Timing
from ferrule.triton_api import Config, OutOfResources
from ferrule.tune import final_race
from ferrule.tune.bench import Bench
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate, label
from ferrule.tune.check_names import reference_of
from ferrule.tune.contest import Contest, Record, Task
from ferrule.tune.eligibility import still_counts
from ferrule.tune.outputs import Reference
from ferrule.tune.policies import Policy
from ferrule.tune.search import Search
from ferrule.tune.verification import FIRST_PANEL, Verifier, panel_for

# A commit waits for the disk, so timings that come faster than this are written together.
_SAVE_SECONDS = 0.25
# A commit also holds the GIL for milliseconds, which would delay a server's calls.
_BACKGROUND_SAVE_SECONDS = 4.0
_MAX_LISTED = 40
# Untried configs are added until the voting panel has this size.
_SMALLEST_PANEL = 4


class NoConfigError(TuningError):
    pass


class NoConfigFitsError(NoConfigError, OutOfResources):
    """Also Triton's OutOfResources, which programs catch to fall back on another kernel."""

    def __init__(self, message: str, first: OutOfResources) -> None:
        TuningError.__init__(self, message)
        self.required, self.limit, self.name = first.required, first.limit, first.name

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type, tuple[str, OutOfResources]]:
        return type(self), (str(self), OutOfResources(self.required, self.limit, self.name))


def none_left(kernel: str, candidates: Sequence[Candidate]) -> TuningError:
    lines = [f"  {label(c.config)}: {c.timing.reason if c.timing else 'not tried'}" for c in candidates[:_MAX_LISTED]]
    if len(candidates) > _MAX_LISTED:
        lines.append(f"  and {len(candidates) - _MAX_LISTED} more")
    advice = "Fix the kernel or add a config that works. FERRULE_RETUNE=1 tries stored failures again."
    message = "\n".join([f"{kernel}: none of its {len(candidates)} configs can be used.", *lines, advice])
    errors = [candidate.error for candidate in candidates if candidate.error]
    too_large = errors and all(isinstance(error, OutOfResources) for error in errors)
    error = NoConfigFitsError(message, errors[0]) if too_large else NoConfigError(message)
    error.__cause__ = errors[0] if errors else None
    return error


@dataclass(frozen=True)
class SweepTask(Task):
    policy: Policy
    reference: Reference | None
    seeds: list[Config]


class Sweep(Contest):
    task: SweepTask

    def __init__(self, task: SweepTask, call: Call, stored: History, record: Record) -> None:
        super().__init__(task, stored, record)
        self._call, self._own_timing = call, task.problem.family.timer == "do_bench"
        self._to_retry: list[Candidate] = []  # an earlier sweep lost these to a transient error
        self._to_reverify: list[Candidate] = []  # rejected for this key by another verification method
        for candidate in self.candidates:
            self._resume(candidate, task.fatal.get(candidate.text) or self._history.timings.get(candidate.text))
        self._old_winner = self._winner_to_retime()

    def _resume(self, candidate: Candidate, known: Timing | None) -> None:
        task, stored = self.task, self._history.winner
        if known is None or not still_counts(known, task.checked):
            self._to_retry += [candidate] * (known is not None)
        elif known.status == "rejected" and stored and stored.checked and task.checked not in ("", stored.checked):
            candidate.withheld = True
            self._to_reverify.append(candidate)
        # A failure may have been due to the arguments, so the config is tried again unless that sweep found a winner.
        elif known.status != "aborted" and (stored or known.status != "failed"):
            candidate.timing, candidate.settled = known, stored is not None

    @property
    def _is_recheck(self) -> bool:
        """Whether the stored winner came from this very search, and only has to be verified."""
        stored = self._history.winner
        usable = stored and any(c.text == stored.config and not c.withheld for c in self.candidates)
        return bool(stored and usable and stored.search == self.task.search and not self._to_retry)

    def _winner_to_retime(self) -> Candidate | None:
        """The stored winner, if it must be timed again. A bucket's stored timings may be for another size, and so
        cannot be compared with those of new configs."""
        stored, bucketed = self._history.winner, self.task.problem.buckets != "{}"
        if not stored or not bucketed or self._is_recheck or all(c.timing or c.withheld for c in self.candidates):
            return None
        old_winner = next((c for c in self.candidates if c.text == stored.config and c.time < math.inf), None)
        if old_winner:
            old_winner.timing, old_winner.settled = None, False
        return old_winner

    def run(self, bench: Bench) -> Candidate:
        task, call = self.task, self._call
        search = Search(call, self.candidates, task.seeds, bench, self._report, own_timing=self._own_timing)
        try:
            self._report([])
            if task.in_order or self._disputed:
                chosen = None
            elif self._is_recheck and (stored := self._history.winner):
                chosen = task.configs[stored.config]
            else:
                search.measure(c.config for c in (*filter(None, [self._old_winner]), *self._to_retry))
                chosen = task.policy.run(search)
            search._abandon()
            if chosen is not None:
                search.measure([chosen])
            search._settle_spills()
            winner = self._decide(search, bench, search._find(chosen) if chosen is not None else None)
            bench.use(lambda trials: trials.finish(winner))
            self._declare(winner)
            return winner
        finally:
            search._abandon()
            search._update_twins()
            self._save()
            activity.listener.progressed(call.fn, len(self.candidates), len(self.candidates))

    def _decide(self, search: Search, bench: Bench, preferred: Candidate | None) -> Candidate:
        task, stored = self.task, self._history.winner
        verifier = Verifier(bench, search._load, task.reference, reference_of(task.checked))
        while True:
            leader = self._leader(search, bench, preferred)
            if not task.checked or (stored and (stored.config, stored.checked) == (leader.text, task.checked)):
                return leader
            if not search._load(leader):
                continue
            panel = [] if task.reference else panel_for(leader, self._voters(leader))
            search._prepare(panel[:FIRST_PANEL])
            verdict = verifier.judge(leader, panel)
            self._reject(verdict.faults)
            if leader in verdict.faults or leader.error is not None:
                continue
            if self._disputed or not verdict.disputed:
                return leader
            log.logger.info("%s: configs disagree about %r, with no majority.", self._call.name, verdict.disputed)
            self._disputed = True
            if self._first_declared(search) is leader:
                return leader

    def _voters(self, leader: Candidate) -> list[Candidate]:
        """The configs that vote on the leader's results: all that have run, the first declared, and untried ones if the
        policy tried too few."""
        others = [c for c in self.candidates if c is not leader and c is not leader.twin and not c.twin]
        usable = [c for c in others if c.timing is None or c.timing.status == "timed"]
        tried = {c for c in usable if c.timing or c.withheld or c is self.candidates[0]}
        untried = [c for c in usable if c not in tried][: max(_SMALLEST_PANEL - len(tried), 0)]
        return [c for c in usable if c in tried or c in untried]

    def _reject(self, faults: dict[Candidate, str]) -> None:
        stored = self._history.winner
        for candidate, fault in faults.items():
            (candidate.twin or candidate).drop("rejected", fault)
            log.logger.warning("%s: rejected the config %s: %s.", self._call.name, label(candidate.config), fault)
            if stored and candidate.text == stored.config:  # the old winner was wrong, so its rivals get another chance
                for rival in (each for each in self._to_reverify if each not in faults):
                    rival.withheld = False
        if faults:
            self._save()

    def _first_declared(self, search: Search) -> Candidate | None:
        for candidate in self.candidates:
            if not candidate.withheld:
                search._time_anyway(candidate)
                if candidate.time < math.inf:
                    return candidate
        return None

    def _leader(self, search: Search, bench: Bench, preferred: Candidate | None) -> Candidate:
        """The config to verify next."""
        while True:
            search._update_twins()
            if (self._disputed or self.task.in_order) and (first := self._first_declared(search)):
                return first
            if preferred and preferred.time < math.inf:
                return preferred
            if reopened := [c.config for c in self._to_reverify if not c.withheld and c.timing is None]:
                search.measure(reopened)
            running = [c for c in self.candidates if c.time < math.inf and not (c.twin and not c.twin.withheld)]
            if self._old_winner:
                running = [c for c in running if not c.settled] or running
            if running:
                return self._fastest(running, search, bench)
            untried = [
                c for c in self.candidates if c.timing is None and not c.withheld
            ] or search._reopen_predicted_spills()
            if untried:
                search.measure(c.config for c in untried[: search.width])
                search._settle_spills()
            elif not self._admit_withheld():
                raise none_left(self._call.name, self.candidates)

    def _admit_withheld(self) -> bool:
        """The last resort: let withheld configs win. Not for a bucket, since a check of one size does not cover it."""
        withheld = [c for c in self.candidates if c.withheld] if self.task.problem.buckets == "{}" else []
        for candidate in withheld:
            candidate.withheld = False
        return bool(withheld)

    def _fastest(self, running: list[Candidate], search: Search, bench: Bench) -> Candidate:
        if not self._own_timing:
            entrants = [c for c in final_race.contenders(running) if not c.settled and search._load(c)]
            settled = [c for c in running if c.settled]
            if entrants:
                running = [final_race.race(bench, entrants), *settled]
        return min(running, key=lambda candidate: candidate.time)

    def _report(self, dealt_with: Sequence[Candidate]) -> None:
        for candidate in dealt_with:
            if (timing := candidate.timing) and timing.status != "timed":
                # A crash, a hang or a full disk deserves a warning. A config that is too large is routine.
                level = log.logger.warning if timing.status == "aborted" or candidate.transient else log.logger.info
                level("%s: skipped the config %s: %s", self._call.name, label(candidate.config), timing.reason)
        done = sum(candidate.timing is not None for candidate in self.candidates)
        activity.listener.progressed(self._call.fn, min(done, len(self.candidates) - 1), len(self.candidates))
        slow_trials = self.task.problem.family.timer != "events"
        interval = _BACKGROUND_SAVE_SECONDS if current().mode == "background" else _SAVE_SECONDS
        if dealt_with and (slow_trials or time.monotonic() - self._saved_at > interval):
            self._save()

    def _comparable(self, timing: Timing) -> Timing:
        """Scale a timing to the size of the bucket's stored timings, so that any two stored timings can be compared."""
        old_winner, stored = self._old_winner, self._history.timings
        if not old_winner or not 0 < old_winner.time < math.inf or timing == stored.get(timing.config):
            return timing
        scale = (stored[old_winner.text].median_us or old_winner.time) / old_winner.time
        median, low, high = (us and us * scale for us in (timing.median_us, timing.low_us, timing.high_us))
        return replace(timing, median_us=median, low_us=low, high_us=high)
