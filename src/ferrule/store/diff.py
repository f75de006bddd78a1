"""Compares two streams of results, without holding either in memory."""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ferrule.store.ordering import place_of, sorted_on_disk
from ferrule.store.records import History, Problem, Timing, Winner
from ferrule.store.tuning_results import FAMILY_FIELDS, MAPPING_FIELDS, Result, family_named


@dataclass(frozen=True)
class Difference:
    problem: Problem
    old: History | None
    new: History | None

    @property
    def kind(self) -> str:
        if self.old is None or self.new is None:
            return "added" if self.new else "removed"
        return "winner" if self.old.winner != self.new.winner else "timings"

    @property
    def timings(self) -> int:
        """How many configs are on one side only, or have another outcome."""
        old, new = (side.timings if side else {} for side in (self.old, self.new))
        return sum(old.get(config) != new.get(config) for config in old.keys() | new.keys())


def _packed(problem: Problem, history: History) -> list[Any]:
    family = [getattr(problem.family, name) for name in FAMILY_FIELDS]
    identity = [getattr(problem, name) for name in (*MAPPING_FIELDS, "subset")]
    timings = [list(vars(timing).values()) for timing in history.timings.values()]
    return [family, identity, history.winner and vars(history.winner), timings]


def in_order(results: Iterable[Result]) -> Iterator[Result]:
    """Sort results by `place_of`. A file that was edited or merged may have any order."""
    for family, identity, winner, timings in sorted_on_disk((place_of(p), _packed(p, h)) for p, h in results):
        history = History(winner and Winner(**winner), {row[0]: Timing(*row) for row in timings})
        yield Problem(family_named(*family), *identity), history


def differences(old: Iterable[Result], new: Iterable[Result]) -> Iterator[Difference]:
    """Both are in the order of `place_of`."""

    def tagged(side: int, results: Iterable[Result]) -> Iterator[tuple[bytes, int, Problem, History]]:
        return ((place_of(problem), side, problem, history) for problem, history in results)

    for problem, group in itertools.groupby(heapq.merge(tagged(0, old), tagged(1, new)), key=lambda item: item[2]):
        sides = {side: history for _, side, _, history in group}
        if sides.get(0) != sides.get(1):
            yield Difference(problem, sides.get(0), sides.get(1))
