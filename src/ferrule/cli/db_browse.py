"""`ferrule db list` and `ferrule db show`."""

import itertools
import json
import re
from typing import Any

from ferrule.cli.db_access import nothing_in, problem_json, reading, winner_json
from ferrule.cli.output import note, print_array, print_rows, say
from ferrule.store.catalog import Overview
from ferrule.store.labels import SHORT_ID, config_label, day, family_label, figure, key_label, moment, pairs_label
from ferrule.store.records import History, Problem, Timing
from ferrule.store.tuning_results import MAPPING_FIELDS, ResultFilter, ranked, winning_time


def _overview_json(item: Overview) -> dict[str, Any]:
    outcome = {"winner": winner_json(item.winner, item.median_us), "configs": item.configs}
    return {**problem_json(item.problem), **outcome, "updated": moment(item.updated)}


def _overview_row(item: Overview) -> tuple[str, ...]:
    winner = config_label(item.winner.config) if item.winner else "-"
    figures = figure(item.median_us), str(item.configs), day(item.updated)
    return item.problem.id[:SHORT_ID], key_label(item.problem), winner, *figures


def list_results(selection: ResultFilter, *, as_json: bool) -> None:
    with reading() as catalog:
        overviews, count = catalog.overviews(selection), 0
        if as_json:
            count = print_array(map(_overview_json, overviews))
        else:
            for count, (family, group) in enumerate(itertools.groupby(overviews, lambda item: item.problem.family), 1):
                if count > 1:
                    say()
                say(family_label(family))
                titles = "id", "key", "winner", "us", "configs", "updated"
                print_rows(titles, map(_overview_row, group), numbers=("us", "configs"))
        if not count:
            note(str(nothing_in(catalog, selection)))


def _result_json(problem: Problem, history: History) -> dict[str, Any]:
    timings = [{**vars(timing), "config": json.loads(timing.config)} for timing in ranked(history)]
    winner = winner_json(history.winner, winning_time(history))
    return {**problem_json(problem), "winner": winner, "timings": timings, "updated": moment(history.updated)}


def _print_result(problem: Problem, history: History) -> None:
    winner, best = history.winner, winning_time(history)

    def row(timing: Timing) -> tuple[str, ...]:
        timed = timing.status == "timed"
        status = "winner" if timed and winner and winner.config == timing.config else timing.status
        ratio = f"{timing.median_us / best:.2f}x" if timed and best and timing.median_us is not None else "-"
        figures = map(figure, (timing.median_us, timing.low_us, timing.high_us))
        return config_label(timing.config), status, ratio, *figures, str(timing.samples), timing.reason

    facts = {"id": problem.id, "code": problem.family.code}
    facts |= {name: pairs_label(json.loads(getattr(problem, name))) for name in MAPPING_FIELDS}
    facts |= {"subset": problem.subset, "winner": config_label(winner.config) if winner else "none"}
    facts |= {"checked": (winner.checked or "no") if winner else "", "updated": moment(history.updated)}
    say(family_label(problem.family))
    for name, fact in facts.items():
        if fact:
            say(f"  {name:<10} {fact}")
    if history.timings:
        say()
        numbers = "ratio", "median us", "low", "high", "samples"
        print_rows(("config", "status", *numbers, "reason"), map(row, ranked(history)), numbers)


def show(what: str, device: str, *, as_json: bool) -> None:
    by_name = ResultFilter([what], device)
    # Some kernel names are also hexadecimal, so the word is tried as a name if no id begins with it.
    by_id = [ResultFilter((), device, what)] if re.fullmatch("[0-9a-f]{6,32}", what) else []
    with reading() as catalog:
        for selection in (*by_id, by_name):
            rest = catalog.results(selection)
            if first := next(rest, None):
                break
        else:
            raise nothing_in(catalog, by_name, "`ferrule db list` gives the ids and names that there are.")
        results = itertools.chain([first], rest)
        if as_json:
            print_array(itertools.starmap(_result_json, results))
            return
        for index, result in enumerate(results):
            if index:
                say()
            _print_result(*result)
