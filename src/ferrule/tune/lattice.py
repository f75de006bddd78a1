"""Configs as points: each parameter that varies is an axis, and its values in order are the steps along it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.triton_api import Config
from ferrule.triton_api.code import describe
from ferrule.tune.buckets import is_finite_number


def _rank(value: Any) -> tuple[int, Any]:
    return (0, value) if is_finite_number(value) else (1, describe(value))


def coordinates(configs: Sequence[Config]) -> Any:
    """An integer array with a row for each config."""
    values = [config.all_kwargs() for config in configs]
    columns = []
    for name in dict.fromkeys(name for row in values for name in row):
        ranks = [_rank(row.get(name)) for row in values]
        steps = {rank: step for step, rank in enumerate(sorted(set(ranks)))}
        if len(steps) > 1:
            columns.append([steps[rank] for rank in ranks])
    return np.array(columns, dtype=np.int64).reshape(len(columns), len(configs)).T


def spread(points: Any, chosen: Sequence[int], count: int) -> list[int]:
    """Up to `count` more rows by farthest-point sampling, starting from the `chosen` rows."""
    scaled = points / np.maximum(points.max(axis=0, initial=0), 1)
    nearest = np.full(len(points), np.inf)
    picked = list(chosen)
    for step in range(min(len(chosen) + count, len(points))):
        if step == len(picked):
            picked.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, np.abs(scaled - scaled[picked[step]]).sum(axis=1))
        nearest[picked] = -1
    return picked[len(chosen) :]


def bulkiest_first(configs: Sequence[Config]) -> list[Config]:
    """The compile order. Larger blocks compile more slowly, so they start first and do not delay the end."""

    def bulk(config: Config) -> int:
        return math.prod(value for value in config.kwargs.values() if type(value) is int and value > 0)

    return sorted(configs, key=bulk, reverse=True)
