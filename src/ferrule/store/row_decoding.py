"""Decodes and validates database rows, for launches and commands alike. SQLite lets any column hold any type."""

import math
from collections.abc import Sequence
from typing import Any

from ferrule.store.records import STATUSES, Timing, Winner
from ferrule.store.tuning_results import MAX_SAMPLES, is_text, mapping_fault

_YEAR_9999 = 253_370_764_800.0


def figure_in(value: Any) -> float | None:
    return value if type(value) is float and 0 <= value < math.inf else None


def stamp_in(value: Any) -> float:
    return min(figure_in(value) or 0.0, _YEAR_9999)


def winner_in(config: Any, search: Any, checked: Any) -> Winner | None:
    is_sound = config and not mapping_fault(config) and is_text(search) and is_text(checked)
    return Winner(config, search, checked) if is_sound else None


def timing_in(row: Sequence[Any]) -> Timing | None:
    """The timing in a row of its columns, or None if the row is damaged."""
    config, status, median, low, high, samples, reason = row
    median, low, high = figure_in(median), figure_in(low), figure_in(high)
    measured = status != "timed" or None not in (median, low, high)
    counted = type(samples) is int and 0 <= samples <= MAX_SAMPLES
    if measured and counted and status in STATUSES and is_text(reason) and not mapping_fault(config):
        return Timing(config, status, median, low, high, samples, reason)
    return None
