"""What is known about a kernel on one kind of device, read once and kept: winners for other keys, and suspects."""

import functools
import json
import math
from collections.abc import Collection, Iterable
from typing import Any

from ferrule import log
from ferrule.settings import current
from ferrule.store.current import current_store
from ferrule.store.records import SUSPECT, Family, History, Knowledge, Problem, Timing, Winner
from ferrule.store.shipped import shipped_with
from ferrule.tune import incidents
from ferrule.tune.buckets import LOG, is_finite_number

# In doublings of a size.
FAR = 64.0


@functools.lru_cache(maxsize=16384)
def _facts(problem: Problem) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    dtypes = {f"the dtype of {name}": dtype for name, dtype in json.loads(problem.dtypes).items()}
    key = {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(problem.key).items()}
    return key, dtypes, json.loads(problem.buckets)


def is_log(bucket: object) -> bool:
    return str(bucket).partition(" ")[0] == LOG.name


def gap(a: Any, b: Any) -> float:
    if is_finite_number(a) and is_finite_number(b):
        return abs(math.asinh(a) - math.asinh(b)) / math.log(2)
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return sum(0.0 if x == y else gap(x, y) for x, y in zip(a, b, strict=True))
    return FAR


def differences(wanted: Problem, known: Problem) -> dict[str, tuple[Any, Any]]:
    """Where the key and dtypes of `wanted` fall outside what `known` was tuned for."""
    (key, dtypes, _), (known_key, known_dtypes, known_buckets) = _facts(wanted), _facts(known)
    ours, theirs = key | dtypes, known_key | known_dtypes
    return {
        name: (ours.get(name), theirs.get(name))
        for name in ours | theirs
        if theirs.get(name) != (LOG.apply(ours.get(name)) if is_log(known_buckets.get(name)) else ours.get(name))
    }


class Neighbours:
    def __init__(self, family: Family, module: str = "") -> None:
        """`module` is the kernel's, whose package may ship results."""
        self.family = family
        fresh = current().retune
        stored = Knowledge() if fresh or current_store().is_new() else current_store().recall(family)
        self.shipped = {} if fresh or current().disable_caches else shipped_with(module, family)
        self.winners = {problem: known.winner for problem, known in self.shipped.items() if known.winner}
        self.winners |= stored.winners
        timings = [timing for history in self.shipped.values() for timing in history.timings.values()]
        self.suspects = {t.config: t for status in SUSPECT for t in timings if t.status == status}
        self.suspects = {**self.suspects, **stored.suspects, **self.fatal}
        self.restless = {(name, str(bucket)) for known in self.winners for name, bucket in _facts(known)[2].items()}
        self._incidents = Problem.of_incidents(family)
        self._interrupted: set[str] = set()
        self._learn_from_ended_processes(stored.incidents, blame=not fresh)
        for timing in self.fatal.values():
            log.warn_once(
                (family.id, timing.config),
                f"{family.kernel}: skipping the config {timing.config}, because {timing.reason}. "
                "FERRULE_RETUNE=1 tries it again.",
            )

    def _learn_from_ended_processes(self, filed: dict[str, Timing], *, blame: bool) -> None:
        notes = incidents.collect(self.family)
        if not blame:
            current_store().pardon(self.family)
            return
        earlier = {config for config, timing in filed.items() if timing.status == "interrupted"}
        # The ranks of one job are killed together, which counts once.
        news = {timing.config: timing for timing in sorted(notes, key=lambda timing: timing.status == "fatal")}
        for config, timing in news.items():
            if timing.status == "interrupted" and config in earlier:
                news[config] = Timing(config, "fatal", reason="two runs in a row were killed during its trial")
        if news:
            current_store().record(self._incidents, list(news.values()))
        self.suspects.update({config: timing for config, timing in news.items() if timing.status == "fatal"})
        self._interrupted = (earlier | set(news)) - set(self.fatal)

    def acquit(self, timings: Iterable[Timing]) -> None:
        """A config that has since come through a trial was not why a process was killed."""
        if cleared := [t for t in timings if t.status == "timed" and t.config in self._interrupted]:
            self._interrupted -= {timing.config for timing in cleared}
            current_store().record(self._incidents, cleared)

    def inherit(self, problem: Problem, *, record: bool) -> Winner | None:
        """A new bucket takes the winner of a value within it that was tuned before there were buckets."""
        for known, winner in self.winners.copy().items():
            if (known.constants, known.subset) == (problem.constants, problem.subset) and not differences(
                known, problem
            ):
                store, fresh = current_store(), current().retune
                seen = store.latest(problem).winner if record and fresh else None
                self.winners[problem] = (record and store.record(problem, [], winner, fresh=fresh, seen=seen)) or winner
                return self.winners[problem]
        return None

    def history(self, problem: Problem) -> History:
        if current().retune:
            return History(None, {})
        stored = History(None, {}) if current_store().is_new() else current_store().history(problem)
        return stored.over(self.shipped.get(problem))

    @property
    def fatal(self) -> dict[str, Timing]:
        return {config: timing for config, timing in self.suspects.items() if timing.status == "fatal"}

    def nearest(self, problem: Problem) -> list[tuple[Problem, Winner]]:
        def distance(known: Problem) -> tuple[float, bool, str]:
            gaps = sum(gap(*pair) for pair in differences(problem, known).values())
            return gaps, (known.constants, known.subset) != (problem.constants, problem.subset), known.key

        return sorted(self.winners.copy().items(), key=lambda item: distance(item[0]))

    def seeds(self, problem: Problem, allowed: Collection[str]) -> list[str]:
        """Neighbours' winners among these configs, nearest first."""
        names = dict.fromkeys(winner.config for _, winner in self.nearest(problem))
        return [name for name in names if name in allowed and name not in self.suspects]

    def least_suspect(self, allowed: Iterable[str]) -> list[str]:
        """In order, but with those that were wrong for some key last, and without the fatal."""
        fatal = self.fatal
        return sorted((name for name in allowed if name not in fatal), key=self.suspects.__contains__)

    def covering(self, problem: Problem, allowed: Collection[str]) -> str | None:
        """The winner for this key under other constants, or for a bucket around it."""
        for known, winner in self.nearest(problem)[:1]:
            if not differences(problem, known) and winner.config in allowed and winner.config not in self.fatal:
                return winner.config
        return None
