"""Selects the keys that fit on the page, and renders it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jinja2

from ferrule.report import key_details, plots, sections
from ferrule.report.sections import Section
from ferrule.store import labels
from ferrule.store.catalog import Catalog, Tally
from ferrule.store.records import Family, Problem
from ferrule.store.tuning_results import ResultFilter, is_crash_record

MAX_KEYS = 600


@dataclass(frozen=True)
class Page:
    sections: list[Section]
    selection: ResultFilter
    left_out: int

    @property
    def keys(self) -> int:
        return sum(len(section.keys) for section in self.sections)

    @property
    def kernels(self) -> int:
        return len({section.family.kernel for section in self.sections})


def _shares(tallies: Sequence[Tally]) -> dict[Family, int]:
    """Equal shares of the page, so that one kernel with many keys does not crowd out the rest."""
    latest = sorted(tallies, key=lambda tally: (-tally.updated, tally.family.id))[:MAX_KEYS]
    shares, room = {}, MAX_KEYS
    for served, tally in enumerate(sorted(latest, key=lambda tally: tally.keys)):
        shares[tally.family] = min(tally.keys, room // (len(latest) - served))
        room -= shares[tally.family]
    return shares


def _spread(problems: Iterator[Problem], count: int, share: int) -> Iterator[Problem]:
    """`share` of `count` keys, evenly from the smallest shape to the largest."""
    chosen = {round(step * (count - 1) / max(share - 1, 1)) for step in range(share)}
    places = itertools.count()
    return (problem for problem in problems if is_crash_record(problem) or next(places) in chosen)


def gather(catalog: Catalog, selection: ResultFilter) -> Page:
    tallies = catalog.tallies(selection)
    counts, shares = {tally.family: tally.keys for tally in tallies}, _shares(tallies)
    found = []
    for family, problems in itertools.groupby(catalog.problems(selection), lambda problem: problem.family):
        if family in shares and (results := list(catalog.histories(_spread(problems, counts[family], shares[family])))):
            found.append(sections.section(results, counts[family] - shares[family]))
    return Page(found, selection, sum(counts.values()) - sum(shares.values()))


def render(page: Page) -> Iterator[str]:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ferrule.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"counted": labels.counted, "day": labels.day, "shortened": key_details.shortened}
    limits = {"MAX_KEYS": MAX_KEYS, "MAX_CONFIGS": key_details.MAX_CONFIGS, "MAX_RIVALS": sections.MAX_RIVALS}
    template = environment.get_template("page.html.jinja")
    return template.generate(page=page, HEIGHT=plots.HEIGHT, SHORT_ID=labels.SHORT_ID, **limits)
