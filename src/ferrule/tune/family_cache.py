"""An in-memory copy of the stored winners and verdicts for one kernel on one model of device."""

from collections.abc import Callable, Collection, Iterable

from ferrule import log
from ferrule.settings import current
from ferrule.store.current import current_store
from ferrule.store.records import FIRST_DECLARED, Family, FamilyResults, History, Problem, Timing, Winner
from ferrule.store.shipped import shipped_with
from ferrule.tune import crash_log
from ferrule.tune.check_names import check_name
from ferrule.tune.distances import Winners, differences, parsed_key
from ferrule.tune.eligibility import Eligibility


class FamilyCache:
    def __init__(
        self,
        family: Family,
        module: str = "",
        check: Callable[[], str] = lambda: check_name(None),
        relevant: Callable[[Problem], bool] = lambda problem: True,
    ) -> None:
        """`module` is the kernel's module, whose package may ship results. `check` and `relevant` go to Eligibility."""
        self.family, self.rule, self._winners = family, Eligibility(family.kernel, check, relevant), Winners()
        self.winners = self._winners.by_problem
        fresh = current().retune
        stored = FamilyResults() if fresh or current_store().is_new() else current_store().read_family(family)
        self.shipped = {} if fresh or current().disable_caches else shipped_with(module, family)
        for problem, history in self.shipped.items():
            # The store may have overruled a shipped verdict.
            overruled = problem in stored.winners and any(map(history.condemns, history.timings))
            self.learn(problem, (), history.winner)
            self.history(problem) if overruled else self.learn_history(problem, history)
        for problem, winner in stored.winners.items():
            self.learn(problem, (), winner)
        for problem, verdicts in stored.verdicts.items():
            self.history(problem) if any(each.lacked_a_vote for each in verdicts) else self.learn(problem, verdicts)
        self.auto_bucketed = {
            (name, str(bucket)) for known in self.winners for name, bucket in parsed_key(known)[1].items()
        }
        self._learn_from_ended_processes(blame=not fresh)
        for timing in self.rule.fatal.values():
            log.warn_once(
                (family.id, timing.config),
                f"{family.kernel}: skipping the config {timing.config}, because {timing.reason}. "
                "FERRULE_RETUNE=1 tries it again.",
            )

    def _learn_from_ended_processes(self, *, blame: bool) -> None:
        notes, problem = crash_log.collect(self.family), Problem.of_crashes(self.family)
        if not blame:
            current_store().clear_crashes(self.family)
        elif notes:
            current_store().record(problem, notes)
            self.learn(problem, notes)

    def learn(self, problem: Problem, timings: Iterable[Timing], winner: Winner | None = None) -> None:
        if winner:
            self._winners.add(problem, winner)
        self.rule.learn(problem, timings, winner)

    def learn_history(self, problem: Problem, history: History) -> None:
        """Learn the verdicts in a problem's history."""
        timings = history.timings.values()
        unvoted, timed = [each for each in timings if each.lacked_a_vote], sum(t.status == "timed" for t in timings)
        disputed = history.winner if history.winner and history.winner.is_disputed else None
        if len(unvoted) > 1 and timed <= (unvoted[0].reason.startswith("it leaves")):
            # An earlier release stored these without a majority, so they count as a dispute and not as rejections.
            timings = [each for each in timings if each not in unvoted]  # type: ignore[assignment]
            disputed = disputed or (None if history.winner else Winner(unvoted[0].config, FIRST_DECLARED, ""))
        self.rule.learn(problem, timings, disputed)

    def inherit(self, problem: Problem, *, record: bool) -> Winner | None:
        """Give a new automatic bucket the winner of a value within it that was tuned before bucketing began."""
        for known, winner in self.winners.copy().items():
            alike = (known.constants, known.subset) == (problem.constants, problem.subset)
            if alike and not differences(known, problem) and self.may_lend(winner.config):
                store, fresh = current_store(), current().retune
                seen = store.latest(problem).winner if record and fresh else None
                winner = (record and store.record(problem, [], winner, fresh=fresh, seen=seen)) or winner
                self.learn(problem, (), winner)
                return winner
        return None

    def history(self, problem: Problem) -> History:
        """Read the problem's history from the store, and learn any verdicts that other processes have added."""
        if current().retune:
            return History(None, {})
        stored = History(None, {}) if current_store().is_new() else current_store().history(problem)
        history = stored.over(self.shipped.get(problem))
        self.learn_history(problem, history)
        return history

    def nearest(self, problem: Problem) -> list[tuple[Problem, Winner]]:
        """For each config that has won, its nearest problem, sorted by distance."""
        return self._winners.nearest(problem)

    def may_lend(self, name: str) -> bool:
        """Whether a winner may run on other sizes than it was verified on."""
        return self.rule.trusts(name) and not self.rule.is_disputed()

    def may_serve(self, problem: Problem, winner: Winner, *, exact: bool) -> bool:
        """Whether a stored winner may run its problem's calls. `exact` says that they all have the same sizes."""
        return not self.rule.barred([winner.config], problem, exact=exact and bool(winner.checked))

    def seeds(self, problem: Problem, allowed: Collection[str]) -> list[str]:
        """The winners of nearby keys that are allowed and trusted, nearest first."""
        if self.rule.is_disputed():
            return []
        names = [winner.config for _, winner in self.nearest(problem) if winner.config in allowed]
        distrusted = self.rule.distrusted(names)
        return [name for name in names if name not in distrusted]

    def covering(self, problem: Problem, allowed: Collection[str], *, exact: bool = False) -> str | None:
        """The winner for this key, if need be under other constants or for a bucket around it."""
        own = self.winners.get(problem)
        if self.rule.is_disputed():  # whatever won, the first declared runs
            is_known = own or any(not differences(problem, known) for known, _ in self.nearest(problem)[:1])
            return next(iter(self.rule.ranked(allowed, problem)), None) if is_known else None
        if own and own.config in allowed and self.may_serve(problem, own, exact=exact):
            return own.config
        for known, winner in self.nearest(problem)[:1]:
            if not differences(problem, known) and winner.config in allowed and self.rule.trusts(winner.config):
                return winner.config
        return None

    def preferred(
        self, problem: Problem, allowed: Collection[str], *, exact: bool = False, borrow: bool = True
    ) -> list[str]:
        """The order in which a call that may not tune tries the configs. `borrow` admits other keys' winners."""
        own = None if self.rule.is_disputed() else self.winners.get(problem)
        first = [own.config] if own and own.config in allowed and self.may_serve(problem, own, exact=exact) else []
        seeds = self.seeds(problem, allowed) if borrow else []
        return list(dict.fromkeys([*first, *seeds, *self.rule.ranked(allowed, problem, own)]))
