"""One race of back ends from start to end: compare their results, time the majority, and record the outcome."""

from collections.abc import Sequence
from typing import Any, cast

from ferrule import log
from ferrule.backends.trials import Trials, name_of
from ferrule.backends.verification import MajorityVote, differentiable
from ferrule.store.records import SUSPECT
from ferrule.tune import final_race
from ferrule.tune.bench import BlockingBench
from ferrule.tune.candidates import Candidate
from ferrule.tune.contest import Contest
from ferrule.tune.scratch import CannotTuneError


class Race(Contest):
    def run(self, trials: Trials, vote: MajorityVote, *, with_gradients: bool) -> Candidate:
        entrants = sorted((c for c in self.candidates if c.text not in self.task.fatal), key=lambda c: c.withheld)
        try:
            passed = self._verify(trials, vote, differentiable(trials, entrants) if with_gradients else entrants)
        finally:  # a rejection or a device fault is stored at once, since the race may never end
            if any(each.timing and each.timing.status in SUSPECT for each in entrants):
                self._save()
        failures = [(name_of(each), each.timing.reason) for each in entrants if each.timing]
        if not passed:
            reason = failures[0][1] if failures else "each back end has ended a process"
            raise CannotTuneError(f"every trial failed: {reason}")
        for failure in failures:
            log.logger.warning("%s: the back end %r is out of the race: %s", self.task.problem.family.kernel, *failure)
        trusted = [each for each in passed if not each.withheld]
        winner = _fastest(trials, trusted) if trusted and not (self._disputed or self.task.in_order) else passed[0]
        # A distrusted back end has passed for these sizes only, so it is not stored as the bucket's winner.
        if not winner.withheld and (self.is_complete or self._disputed):
            self._declare(winner)
        self._save()
        return winner

    def _verify(self, trials: Trials, vote: MajorityVote, entrants: Sequence[Candidate]) -> list[Candidate]:
        if not self.task.checked:
            return [each for each in entrants if trials.run(each) is not None]
        passed = vote.majority(entrants)
        self._disputed |= vote.disputed
        return passed


def _fastest(trials: Trials, entrants: list[Candidate]) -> Candidate:
    bench = BlockingBench(cast(Any, trials))
    for entrant, figures in zip(entrants, bench.sample(entrants, 1, careful=False), strict=True):
        entrant.measured(*figures)
    return final_race.race(bench, entrants)
