"""The one rule for which configs may run. Every path that picks a config or a back end asks it.

- A config that was rejected for a key never runs on that key.
- A config that was rejected for any key is *distrusted*: it runs only on the very sizes on which it passed a check, or
  when no trusted config can.
- Once configs have disagreed with no majority, the kernel is *disputed*: the order of declaration chooses, not timing.
- A config that ended a process runs only when nothing else is left.
"""

import re
from collections.abc import Callable, Iterable

from ferrule import log
from ferrule.store.records import Problem, Timing, Winner
from ferrule.triton_api.guards import Guard, watch
from ferrule.tune.check_names import is_vote, reference_of
from ferrule.tune.distances import differences, is_log, parsed_key

UNSTEADY = "changes from run to run"


def still_counts(timing: Timing, check: str) -> bool:
    """False for a transient error, and for a rejection by a reference function that has since changed."""
    judge = re.search(r"reference \w{12}$", timing.reason) if timing.status == "rejected" else None
    return not timing.is_transient and not (judge and reference_of(check) not in ("", judge[0]))


def _overlap(first: Problem, second: Problem) -> bool:
    """Whether one call could have both keys."""
    ours, theirs = parsed_key(first)[1], parsed_key(second)[1]
    # A bucket other than `log` is stored only by name, so it might contain any value.
    unknown = {name for name, bucket in ours.items() ^ theirs.items() if not is_log(bucket)}
    return any(differences(*pair).keys() <= unknown for pair in ((first, second), (second, first)))


class Eligibility:
    """The verdicts on one kernel's configs. Threads read the tables without a lock, so they are replaced, never
    mutated.

    `check` gives the name of the current verification method. `relevant` says whether a problem's verdicts apply to the
    kernel as it is declared now.
    """

    def __init__(self, kernel: str, check: Callable[[], str], relevant: Callable[[Problem], bool]) -> None:
        self._kernel, self._check, self._relevant = kernel, check, relevant
        self._rejections: dict[tuple[Problem, str], Timing] = {}
        self._disputes: frozenset[Problem] = frozenset()
        self.fatal: dict[str, Timing] = {}
        self._state = {"revision": object()}
        self.listeners: dict[object, Callable[[], None]] = {}  # called after each change

    def guard(self) -> Guard:
        """Holds until a verdict is added or lifted."""
        return watch(self._state, "revision")

    def learn(self, problem: Problem, timings: Iterable[Timing], winner: Winner | None = None) -> None:
        rejections, disputes, fatal = self._rejections, self._disputes, self.fatal
        for timing in timings:
            name = timing.config
            if timing.status == "fatal" and not timing.is_transient:
                fatal = {**fatal, name: timing}
            elif timing.status == "rejected" and self._relevant(problem):
                rejections = {**rejections, (problem, name): timing}
            elif timing.status == "timed" and (problem, name) in rejections:
                rejections = {key: each for key, each in rejections.items() if key != (problem, name)}
        if winner and self._relevant(problem):
            disputes = disputes | {problem} if winner.is_disputed else disputes - {problem}
        if (rejections, disputes, fatal) != (self._rejections, self._disputes, self.fatal):
            self._rejections, self._disputes, self.fatal = rejections, disputes, fatal
            self._state["revision"] = object()
            for listener in list(self.listeners.values()):
                listener()

    @property
    def has_verdicts(self) -> bool:
        return bool(self._rejections or self._disputes)

    def named(self) -> list[str]:
        """The configs that have a verdict. Pruning may have created some, which the kernel does not declare."""
        return [*(name for _, name in self._rejections), *self.fatal]

    def _standing(self) -> list[tuple[Problem, Timing]]:
        check = self._check() if self._rejections else ""
        return [(problem, each) for (problem, _), each in self._rejections.items() if still_counts(each, check)]

    def is_disputed(self, apart_from: Problem | None = None) -> bool:
        """Whether some key had no majority. That counts only while results are verified by a vote."""
        return any(problem != apart_from for problem in self._disputes) and is_vote(self._check())

    def rejected(self, problem: Problem) -> dict[str, Timing]:
        """The rejections for this key under any constants, for a bucket around it, and for a value within it."""
        return {each.config: each for other, each in self._standing() if _overlap(problem, other)}

    def distrusted(self, names: Iterable[str]) -> set[str]:
        """The configs among `names` that were rejected for any key, or that ended a process."""
        return {*self.fatal, *(each.config for _, each in self._standing())}.intersection(names)

    def trusts(self, name: str) -> bool:
        return not self.distrusted([name])

    def barred(self, names: Iterable[str], problem: Problem, *, exact: bool) -> set[str]:
        """The configs that must not win this problem while another can.

        `exact` says that the problem fixes the sizes, so that one check covers all its calls. Even then a
        nondeterministic config is barred, since it may pass a check by luck.
        """
        distrusted = self.distrusted(names)
        if not exact or not distrusted:
            return distrusted
        unsteady = {each.config for _, each in self._standing() if UNSTEADY in each.reason}
        return distrusted & {*self.fatal, *unsteady, *self.rejected(problem)}

    def ranked(self, names: Iterable[str], problem: Problem | None, own: Winner | None = None) -> list[str]:
        """The configs that may run unchecked: trusted ones in declaration order, and then the last resorts.

        `own` is the problem's winner. `problem` is None for a call whose key is not known.
        """
        names = list(names)
        if not (distrusted := self.distrusted(names)):
            return names
        passed = own.config if own and own.checked and problem and problem.buckets == "{}" else None
        rejected = self.rejected(problem) if problem and len(names) > 1 else {}
        eligible = (
            name
            for name in names
            if name not in rejected or (name == passed and (problem, name) not in self._rejections)
        )
        return sorted(eligible, key=lambda name: name in distrusted and 1 + (name != passed) + 2 * (name in self.fatal))

    def announce_dispute(self, shown: str, advice: str) -> None:
        if self.is_disputed():
            log.warn_once(
                ("disagree", self._kernel),
                f"{self._kernel}: results have differed with no majority to say which is right, so the first declared, "
                f"{shown}, is used. {advice}",
            )
