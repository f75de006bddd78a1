"""The guided search: a Gaussian process over the configs' coordinates says what to compile next."""

import math
import statistics
from typing import Any

import numpy as np

from ferrule.errors import SettingError
from ferrule.triton_api import Config
from ferrule.tune.lattice import coordinates, spread
from ferrule.tune.search import Search

_INITIAL_CONFIGS = 8
_NOISE = 0.03
_OPTIMISM = 2.0
# A config must have a chance to be this much faster (in log time) for a compile to be worth it.
_WORTH_TRYING = 0.02
_MAX_MODELLED = 256


class _Model:
    """Predicts log time. Very slow configs are capped so that they do not distort the fit. Failed configs count as the
    median, because the fastest config often lies next to one that is too large."""

    def __init__(self, points: Any) -> None:
        self._scaled = points / np.maximum(points.max(axis=0, initial=0), 1)

    def _similarity(self, rows: Any, columns: Any) -> Any:
        a, b = self._scaled[rows], self._scaled[columns]
        squared = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1)[None, :] - 2 * a @ b.T
        return 0.7 * np.exp(-squared / 3.0) + 0.3 * np.exp(-squared / 0.5)

    def optimistic_gains(self, times: dict[int, float], pending: list[int], untried: list[int]) -> Any:
        """For each untried config, an optimistic estimate of its gain over the best. Pending configs reduce the
        uncertainty around them."""
        tried = sorted(times, key=times.__getitem__)[:_MAX_MODELLED]
        logs = np.log(np.maximum([times[row] for row in tried], 1e-3))
        failed = np.isinf(logs)
        logs = np.minimum(np.where(failed, statistics.median(logs[~failed]), logs) - logs[0], 1.5)
        mean, scale = logs.mean(), max(logs.std(), 0.1)
        known = tried + pending
        inverse = np.linalg.inv(self._similarity(known, known) + _NOISE * np.eye(len(known)))
        fit = np.linalg.solve(self._similarity(tried, tried) + _NOISE * np.eye(len(tried)), logs - mean)
        covariance = self._similarity(untried, known)
        expected = mean + covariance[:, : len(tried)] @ fit
        deviation = scale * np.sqrt(np.maximum(1 - ((covariance @ inverse) * covariance).sum(axis=1), 0))
        return _OPTIMISM * deviation - expected


def _beside_the_leader(points: Any, times: dict[int, float], rows: list[int]) -> list[int]:
    steps = np.abs(points[rows] - points[min(times, key=times.__getitem__)]).sum(axis=1)
    return [rows[index] for index in np.flatnonzero(steps == 1)]


def initial_design(configs: list[Config], seeds: list[Config], width: int) -> list[Config]:
    """The first configs to compile: the seeds, or else the centre of the space, and then a spread of others."""
    points = coordinates(configs)
    rows = {id(config): row for row, config in enumerate(configs)}
    middle = int(np.abs(points - points.max(axis=0, initial=0) / 2).sum(axis=1).argmin())
    first = [rows[id(config)] for config in seeds[:3]] or [middle]
    return [configs[row] for row in first + spread(points, first, max(_INITIAL_CONFIGS, width) - len(first))]


def guided(search: Search, *, budget: float | None = None) -> None:
    """Keep every worker busy with the most promising configs, until none is promising or the budget is spent."""
    if budget is not None and not (isinstance(budget, int | float) and budget > 0):
        raise SettingError(f"The guided policy's budget must be a number of seconds above 0, not {budget!r}.")
    spare = 0.0 if budget is None else search.time_left - budget
    configs, points = search.configs, coordinates(search.configs)
    rows = {id(config): row for row, config in enumerate(configs)}
    model = _Model(points)
    search.start(initial_design(configs, search.seeds, search.width))
    while True:
        times = {row: time for row, config in enumerate(configs) if (time := search.time(config)) is not None}
        pending = [rows[id(config)] for config in search.pending]
        untried = [row for row in range(len(configs)) if row not in times and row not in pending]
        has_winner = min(times.values(), default=math.inf) < math.inf
        if has_winner and search.time_left <= spare:
            return
        while untried and len(pending) < search.width and (has_winner or not pending):
            if has_winner:
                gains = model.optimistic_gains(times, pending, untried)
                chosen = [untried[int(gains.argmax())]]
                if gains.max() < _WORTH_TRYING and len(times) >= _INITIAL_CONFIGS:
                    # The model smooths over sharp minima, so the leader's neighbours are always tried.
                    chosen = _beside_the_leader(points, times, untried)
                    if not chosen:
                        break
            else:
                chosen = spread(points, list(times), search.width)
            pending += chosen
            untried = [row for row in untried if row not in chosen]
            search.start(configs[row] for row in chosen)
        if not pending:
            return
        # The slowest compiles are often of configs that the model no longer finds promising.
        informed = has_winner and len(times) >= max(_INITIAL_CONFIGS, search.width) and len(pending) < search.width
        dispensable = informed and not _beside_the_leader(points, times, pending)
        if dispensable and model.optimistic_gains(times, [], pending + untried).max() < _WORTH_TRYING:
            return
        search.collect(max(search.time_left - spare, 0) if has_winner else None)
