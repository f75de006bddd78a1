"""The report's details for one key: its fastest configs, a plot, and its faults."""

import functools
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.report.plots import Plot, Point, plot
from ferrule.store.labels import config_label, figure, value_label
from ferrule.store.records import STATUSES, History, Timing
from ferrule.store.tuning_results import ranked, winning_time

MAX_CONFIGS = 256  # the limit for timed configs, and separately for the others
MAX_TEXT = 500
_LEADERS = 5


@dataclass(frozen=True)
class Leader:
    values: list[str]
    won: bool
    ratio: str
    figures: list[str]


@dataclass(frozen=True)
class Fault:
    status: str
    reason: str
    configs: list[str]


@dataclass(frozen=True)
class Detail:
    counts: dict[str, int]  # by status
    plot: Plot | None
    parameters: list[str]
    leaders: list[Leader]
    listing: str  # every timed config, as text: a table of them for each key would be a million elements
    faults: list[Fault]
    left_out: int


def shortened(text: str) -> str:
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "…"


@functools.lru_cache(maxsize=4096)
def values_of(text: str) -> dict[str, str]:
    values: dict[str, Any] = json.loads(text)
    return {shortened(name): shortened(value_label(value)) for name, value in values.items()}


@functools.lru_cache(maxsize=4096)
def name_of(config: str) -> str:
    return shortened(config_label(config))


def varying(texts: Iterable[str]) -> list[str]:
    """The names whose values tell these mappings apart."""
    mappings = list(map(values_of, dict.fromkeys(texts)))
    names = sorted({name for values in mappings for name in values})
    return [name for name in names if len({values.get(name) for values in mappings}) > 1]


def cells(text: str, names: Iterable[str]) -> list[str]:
    return [values_of(text).get(name, "-") for name in names]


def ratio(time: float | None, best: float | None) -> str:
    if time is None or not best:
        return "-"
    return (
        f"{time / best:.2f}\N{MULTIPLICATION SIGN}"
        if time < 100 * best
        else f"{time / best:.3g}\N{MULTIPLICATION SIGN}"
    )


def point(timing: Timing, style: str, subject: str) -> Point:
    median = timing.median_us or 0.0
    low, high = (median if value is None else value for value in (timing.low_us, timing.high_us))
    return Point(median, low, high, style, f"{subject}\n{figure(median)} µs ({figure(low)} to {figure(high)})")


def _plot(timings: Collection[Timing], winner: str | None) -> Plot | None:
    """A rejected config is drawn where its time would have put it."""

    def drawn(timing: Timing) -> Point:
        if timing.status != "timed":
            return point(timing, "wrong", f"{name_of(timing.config)}, {timing.status}")
        return point(timing, "won" if timing.config == winner else "lost", name_of(timing.config))

    measured = [timing for timing in timings if timing.median_us is not None]
    return plot([drawn(timing) for timing in sorted(measured, key=lambda timing: timing.median_us or 0.0)])


def _listing(titles: Sequence[str], rows: Sequence[Leader]) -> str:
    lines = [titles, *([row.ratio, *row.figures, *row.values] for row in rows)]
    layout = "  ".join(f"{{:>{min(max(map(len, column)), 40)}}}" for column in zip(*lines, strict=True))
    return "\n".join(layout.format(*line) for line in lines)


def faults_of(timings: Iterable[Timing]) -> list[Fault]:
    """Group the configs by status and reason, in the order given."""
    groups: dict[tuple[str, str], list[str]] = {}
    for timing in timings:
        groups.setdefault((timing.status, shortened(timing.reason)), []).append(name_of(timing.config))
    return [Fault(status, reason, configs) for (status, reason), configs in groups.items()]


def untimed(history: History) -> list[Timing]:
    gravest_first = sorted(ranked(history), key=lambda timing: -STATUSES.index(timing.status))
    return [timing for timing in gravest_first if timing.status != "timed"]


def detail(history: History) -> Detail:
    winner = history.winner.config if history.winner else None
    every = ranked(history)
    timed = [timing for timing in every if timing.status == "timed"]
    # A policy may choose a config that is not among the fastest.
    shown = [timing for rank, timing in enumerate(timed) if rank < MAX_CONFIGS or timing.config == winner]
    others = untimed(history)[:MAX_CONFIGS]
    best = winning_time(history) or (timed[0].median_us if timed else None)
    parameters = varying(timing.config for timing in shown)
    rows = [
        Leader(
            cells(timing.config, parameters),
            timing.config == winner,
            ratio(timing.median_us, best),
            [*map(figure, (timing.median_us, timing.low_us, timing.high_us)), str(timing.samples)],
        )
        for timing in shown
    ]
    leaders = [row for rank, row in enumerate(rows) if rank < _LEADERS or row.won]
    titles = ["ratio", "median µs", "low", "high", "samples", *parameters]
    counts = {status: sum(timing.status == status for timing in every) for status in STATUSES}
    return Detail(
        {status: count for status, count in counts.items() if count},
        _plot([*shown, *others], winner),
        parameters,
        leaders,
        _listing(titles, rows) if len(rows) > len(leaders) else "",
        faults_of(others),
        len(every) - len(shown) - len(others),
    )
