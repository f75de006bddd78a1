"""How far apart two tuning keys are, and an index that finds the nearest stored ones."""

import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.store.records import Problem, Winner, to_json
from ferrule.tune.buckets import LOG, is_finite_number

# The distance between values that cannot be compared, in doublings of a size.
FAR = 64.0
# Up to this many keys, Python compares them faster than NumPy.
_FEW = 4


@functools.lru_cache(maxsize=16384)
def parsed_key(problem: Problem) -> tuple[dict[str, Any], dict[str, str]]:
    """The key's values and the dtypes by name, and the names of the buckets."""
    dtypes = {f"the dtype of {name}": dtype for name, dtype in json.loads(problem.dtypes).items()}
    key = {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(problem.key).items()}
    return key | dtypes, json.loads(problem.buckets)


def is_log(bucket: object) -> bool:
    return str(bucket).partition(" ")[0] == LOG.name


def gap(a: Any, b: Any) -> float:
    if is_finite_number(a) and is_finite_number(b):
        return abs(math.asinh(a) - math.asinh(b)) / math.log(2)
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return sum(0.0 if x == y else gap(x, y) for x, y in zip(a, b, strict=True))
    return FAR


def differences(wanted: Problem, known: Problem) -> dict[str, tuple[Any, Any]]:
    """The key values and dtypes in which `wanted` falls outside `known`, as pairs by name."""
    (ours, _), (theirs, buckets) = parsed_key(wanted), parsed_key(known)
    return {
        name: (ours.get(name), theirs.get(name))
        for name in ours | theirs
        if theirs.get(name) != (LOG.apply(ours.get(name)) if is_log(buckets.get(name)) else ours.get(name))
    }


def distance(wanted: Problem, known: Problem) -> tuple[float, bool, str]:
    """A sort key. Ties go to the problem with the same constants, and then by the key's text."""
    gaps = sum(gap(*pair) for pair in differences(wanted, known).values())
    return gaps, (known.constants, known.subset) != (wanted.constants, wanted.subset), known.key


def _parts(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _columns(problem: Problem) -> Iterator[tuple[str, int, Any]]:
    """Each number in the key, with its argument's name and its index in that argument."""
    for name, value in sorted(parsed_key(problem)[0].items()):
        yield from ((name, at, part) for at, part in enumerate(_parts(value)) if is_finite_number(part))


class _Group:
    """Problems that differ only in the numbers of their keys, so that one array holds them all."""

    def __init__(self) -> None:
        self.rows: dict[Problem, tuple[Winner, list[float]]] = {}

    @functools.cached_property
    def _arrays(self) -> tuple[list[Problem], Any, Any]:
        rows = self.rows.copy()
        codes = np.unique([winner.config for winner, _ in rows.values()], return_inverse=True)[1]
        return list(rows), codes, np.array([numbers for _, numbers in rows.values()]).reshape(len(rows), -1)

    def add(self, problem: Problem, winner: Winner) -> None:
        self.rows[problem] = winner, [math.asinh(number) for _, _, number in _columns(problem)]
        vars(self).pop("_arrays", None)

    def shortlist(self, wanted: Problem) -> list[Problem]:
        """For each config, the problems that it won and that may be the nearest."""
        if len(self.rows) <= _FEW:
            return list(self.rows)
        problems, codes, numbers = self._arrays
        (ours, _), (theirs, buckets) = parsed_key(wanted), parsed_key(problems[0])
        gaps, inside = dict[str, Any](), dict[str, Any]()
        for column, (name, at, _) in enumerate(_columns(problems[0])):
            own = _parts(ours.get(name))
            if len(own) == len(_parts(theirs[name])) and is_finite_number(own[at]):
                gaps[name] = gaps.get(name, 0.0) + np.abs(numbers[:, column] - math.asinh(own[at]))
                if is_log(buckets.get(name)):
                    inside[name] = inside.get(name, True) & (numbers[:, column] == math.asinh(LOG.apply(own[at])))
        total = sum((np.where(inside.get(name, False), 0.0, each) for name, each in gaps.items()), np.zeros(len(codes)))
        least = np.full(codes.max() + 1, np.inf)
        np.minimum.at(least, codes, total)
        return [problems[row] for row in np.flatnonzero(total <= least[codes] + 1e-9)]


class Winners:
    """A kernel's winners by problem, with a vectorized nearest-neighbour search."""

    def __init__(self) -> None:
        self.by_problem: dict[Problem, Winner] = {}
        self._unindexed: list[Problem] = []
        self._groups: dict[object, _Group] = {}

    def add(self, problem: Problem, winner: Winner) -> None:
        if self.by_problem.get(problem) != winner:
            self.by_problem[problem] = winner
            self._unindexed.append(problem)

    def nearest(self, wanted: Problem) -> list[tuple[Problem, Winner]]:
        """For each config that has won, its nearest problem, sorted by distance."""
        pending, self._unindexed = self._unindexed, []
        for problem in pending:
            values = sorted(parsed_key(problem)[0].items())
            outline = [[name, [0 if is_finite_number(p) else p for p in _parts(value)]] for name, value in values]
            kind = to_json(outline), tuple(isinstance(value, tuple) for _, value in values), problem.buckets
            self._groups.setdefault(kind, _Group()).add(problem, self.by_problem[problem])
        found = [problem for group in list(self._groups.values()) for problem in group.shortlist(wanted)]
        nearest: dict[str, tuple[Problem, Winner]] = {}
        for problem in sorted(found, key=functools.partial(distance, wanted)):
            nearest.setdefault(self.by_problem[problem].config, (problem, self.by_problem[problem]))
        return list(nearest.values())
