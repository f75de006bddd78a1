"""The report's section for one family: its keys in order of shape, and how the winner changes among them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.report import key_details
from ferrule.report.key_details import Detail, Fault, cells, name_of, shortened, values_of, varying
from ferrule.report.plots import Plot, plot
from ferrule.store.labels import dtypes_label, figure, shape_label
from ferrule.store.records import Family, History, Problem
from ferrule.store.tuning_results import Result, is_crash_record, winning_time

MAX_RIVALS = 8  # the page has a colour for each
_WORTH_A_PLOT = 8  # fewer keys are easier to read from the table
_SLOWDOWNS = (1.03, 1.1, 1.3, 2.0)


@dataclass(frozen=True)
class Badge:
    name: str
    style: str
    config: str


@dataclass(frozen=True)
class Key:
    id: str
    label: str
    badge: Badge | None
    checked: str
    time: str
    values: list[tuple[str, bool]]  # the winner's values, each with whether it differs from the row above
    rivals: list[tuple[str, str]]  # how other keys' winners do here, and a CSS class
    detail: Detail


@dataclass(frozen=True)
class Section:
    family: Family
    updated: float
    shared: list[tuple[str, str]]  # the fields that all its keys have in common
    parameters: list[str]
    rivals: list[Badge]
    winners: int
    plot: Plot | None
    ends: tuple[str, str]  # the plot's first and last keys
    keys: list[Key]
    crashes: list[Fault]
    left_out: int

    @property
    def faults(self) -> int:
        counts = (count for key in self.keys for status, count in key.detail.counts.items() if status != "timed")
        return sum(counts) + sum(len(fault.configs) for fault in self.crashes)


def _labels(problems: Sequence[Problem]) -> list[str]:
    """A label for each problem: its shape, and any other fields that differ among the problems."""
    constants = varying(problem.constants for problem in problems)
    mixed = len({problem.dtypes for problem in problems}) > 1

    def label(problem: Problem) -> str:
        own = values_of(problem.constants)
        extras = [f"{name}={own[name]}" for name in constants if name in own]
        parts = shape_label(problem), mixed and dtypes_label(problem), *extras, problem.subset and "(subset)"
        return shortened(" ".join(part for part in parts if part)) or "(no key)"

    return list(map(label, problems))


def _common(texts: Sequence[str]) -> str:
    different = varying(texts)
    pairs = (f"{name}={value}" for name, value in values_of(texts[0]).items() if name not in different)
    return ", ".join(pair for pair in pairs if pair != "num_ctas=1")


def _shared(problems: Sequence[Problem], winners: Sequence[str]) -> list[tuple[str, str]]:
    texts = {
        "Dtypes": [problem.dtypes for problem in problems],
        "Constants": [problem.constants for problem in problems],
        "Buckets": [problem.buckets for problem in problems],
        "Every winner": winners,
    }
    facts = ((title, _common(group).replace("=torch.", "=")) for title, group in texts.items() if group)
    return [(title, shortened(fact)) for title, fact in facts if fact]


def _letters(index: int) -> str:
    return (_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _badges(winners: Sequence[str]) -> tuple[dict[str, Badge], list[str]]:
    """A letter for each winner, in order of appearance. The commonest get a colour, and are compared on all keys."""
    frequent = {config for config, _ in Counter(winners).most_common(MAX_RIVALS)}
    rivals = [config for config in dict.fromkeys(winners) if config in frequent]
    styles = {config: f"w{index}" for index, config in enumerate(rivals)}
    distinct = enumerate(dict.fromkeys(winners))
    return {c: Badge(_letters(index), styles.get(c, "rare"), name_of(c)) for index, c in distinct}, rivals


def _rival(history: History, config: str) -> tuple[str, str]:
    timing, best = history.timings.get(config), winning_time(history)
    if history.winner and history.winner.config == config:
        return "wins", "wins"
    if timing and timing.status != "timed":
        return timing.status, "bad"
    if timing is None or timing.median_us is None or not best:
        return "-", "faint"
    return key_details.ratio(timing.median_us, best), f"s{sum(timing.median_us > best * step for step in _SLOWDOWNS)}"


def section(results: Sequence[Result], left_out: int) -> Section:
    """`results` are of one family, in order."""
    tuned = [(problem, history) for problem, history in results if not is_crash_record(problem)]
    problems = [problem for problem, _ in tuned]
    winners = [history.winner.config for _, history in tuned if history.winner]
    badges, rivals = _badges(winners)
    rivals = rivals if len(rivals) > 1 else []
    parameters = varying(winners)
    rows, points, plotted = [], [], []
    above: list[str] = []
    for (problem, history), label in zip(tuned, _labels(problems), strict=True):
        winner, time = history.winner, winning_time(history)
        values = cells(winner.config if winner else "{}", parameters)
        changes = [(new, bool(winner and above) and new != old) for new, old in itertools.zip_longest(values, above)]
        badge = badges[winner.config] if winner else None
        above = values if winner else above
        checked = winner.checked.partition(" ")[0] if winner else ""
        compared = [_rival(history, config) for config in rivals]
        rows.append(
            Key(problem.id, label, badge, checked, figure(time), changes, compared, key_details.detail(history))
        )
        if winner and badge and time is not None:
            subject = f"{label}\n{badge.name}: {badge.config}"
            points.append(key_details.point(history.timings[winner.config], badge.style, subject))
            plotted.append(label)
    ended = [
        timing for problem, history in results if is_crash_record(problem) for timing in key_details.untimed(history)
    ]
    return Section(
        family=results[0][0].family,
        updated=max(history.updated for _, history in results),
        shared=_shared(problems, winners),
        parameters=parameters,
        rivals=[badges[config] for config in rivals],
        winners=len(badges),
        plot=plot(points) if len(points) >= _WORTH_A_PLOT else None,
        ends=(plotted[0], plotted[-1]) if plotted else ("", ""),
        keys=rows,
        crashes=key_details.faults_of(ended[: key_details.MAX_CONFIGS]),
        left_out=left_out,
    )
