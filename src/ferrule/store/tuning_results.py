"""Validates, ranks and filters results. A result is a problem with its history."""

import fnmatch
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ferrule.store.records import STATUSES, SUSPECT, Family, History, Problem, Timing

Result = tuple[Problem, History]

FAMILY_FIELDS = ("kernel", "code", "device", "compiler", "timer")
MAPPING_FIELDS = ("key", "buckets", "dtypes", "constants")
CRASHES = Problem.of_crashes(Family("", "", "", "", "")).subset
MAX_NESTING = 64
MAX_SAMPLES = 2**31 - 1

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # PostgreSQL takes neither

# Hashing a family is slow, and each instance does it once.
family_named = functools.lru_cache(maxsize=1024)(Family)


def is_text(value: Any) -> bool:
    return type(value) is str and not _UNSTORABLE.search(value)


def _value_fault(value: Any, depth: int) -> str | None:
    if isinstance(value, dict | list):
        if depth > MAX_NESTING:
            return f"is nested deeper than the limit of {MAX_NESTING} levels"
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, (_value_fault(item, depth + 1) for item in items)), None)
    try:
        usable = not isinstance(value, int | float) or math.isfinite(value)
    except OverflowError:
        usable = False
    return None if usable else "holds a number that is not finite as a float"


@functools.lru_cache(maxsize=4096)
def mapping_fault(text: Any) -> str | None:
    """Why this is not the JSON text of a key or a config, or None if it is."""
    try:
        value = json.loads(text) if is_text(text) else None
    except (ValueError, RecursionError):
        value = None
    return _value_fault(value, 1) if isinstance(value, dict) else "must be an object"


def is_crash_record(problem: Problem) -> bool:
    return problem.subset == CRASHES


def winning_time(history: History) -> float | None:
    timing = history.timings.get(history.winner.config) if history.winner else None
    return timing.median_us if timing and timing.status == "timed" else None


def ranked(history: History) -> list[Timing]:
    """The timings, fastest first, followed by the configs without a usable time."""

    def place(timing: Timing) -> tuple[int, float, bool, str]:
        lost = not history.winner or timing.config != history.winner.config
        return STATUSES.index(timing.status), timing.median_us or 0.0, lost, timing.config

    return sorted(history.timings.values(), key=place)


def without_losers(results: Iterable[Result]) -> Iterator[Result]:
    """The results trimmed to the minimum that avoids tuning: winners, rejections and crashes."""
    for problem, history in results:
        winner = history.winner.config if history.winner else None
        kept = {config: t for config, t in history.timings.items() if config == winner or t.status in SUSPECT}
        if winner or kept:
            yield problem, replace(history, timings=kept)


@dataclass(frozen=True)
class ResultFilter:
    kernels: Sequence[str] = ()  # names or shell patterns
    device: str = ""  # a substring of the device's name, case-insensitive
    id_prefix: str = ""

    def admits(self, family: Family) -> bool:
        named = any(family.kernel == name or fnmatch.fnmatchcase(family.kernel, name) for name in self.kernels)
        return (named or not self.kernels) and self.device.casefold() in family.device.casefold()

    def __str__(self) -> str:
        """The filter as a phrase to append to a sentence about results."""
        kernels = f" for the kernel {' or '.join(map(repr, self.kernels))}" if self.kernels else ""
        return kernels + (f" on a device with {self.device!r} in its name" if self.device else "")
