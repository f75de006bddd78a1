"""`ferrule db export`, `import` and `diff`."""

import contextlib
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ferrule.cli.db_access import check_output, nothing_in, problem_json, reading, winner_json, writing
from ferrule.cli.output import note, print_array, print_json, say
from ferrule.errors import FerruleError
from ferrule.store import exchange, shipped
from ferrule.store.catalog import opened
from ferrule.store.current import location
from ferrule.store.diff import Difference, differences, in_order
from ferrule.store.labels import SHORT_ID, config_label, counted, family_label, figure, key_label
from ferrule.store.records import History
from ferrule.store.result_merge import Outcome, merge
from ferrule.store.tuning_results import Result, ResultFilter, winning_time, without_losers


def _name(file: str) -> str:
    return "standard input" if file == "-" else file


def _read(file: str, selection: ResultFilter) -> Iterator[Result]:
    if file == "-" and sys.stdin is None:
        raise FerruleError("Cannot read standard input: it is closed.")
    results = exchange.read(_name(file), sys.stdin.buffer) if file == "-" else exchange.read_file(file)
    return (result for result in results if selection.admits(result[0].family))


def export(file: str, selection: ResultFilter, *, winners_only: bool, as_json: bool) -> None:
    with reading() as catalog:
        check_output(file, catalog)
        rest = without_losers(catalog.results(selection)) if winners_only else catalog.results(selection)
        # A mistyped name must not empty the file that a library ships.
        if (first := next(rest, None)) is None:
            raise nothing_in(catalog, selection, "Nothing was written.")
        with writing(file) as output:
            results, timings = exchange.write(output, itertools.chain([first], rest))
    if as_json:
        print_json({"file": file, "results": results, "timings": timings, "damaged": catalog.damaged})
    elif file != "-":
        say(f"Wrote {counted(results, 'result')} with {counted(timings, 'timing')} to {file}.")
    if os.path.basename(file) == shipped.FILE_NAME and os.path.getsize(file) > shipped.MAX_BYTES:
        note(f"{file} is over the {shipped.MAX_BYTES >> 20} MiB that a library can ship. Try --winners-only.")


def import_results(file: str, selection: ResultFilter, *, replace: bool, as_json: bool) -> None:
    rest, outcome, name = _read(file, selection), Outcome(), _name(file)
    try:
        # Reading first means that the wrong file neither makes nor locks a database.
        if first := next(rest, None):
            with opened(location(), create=True) as catalog:
                outcome = merge(catalog, itertools.chain([first], rest), replace=replace)
    except FerruleError as error:
        raise FerruleError(f"{error} Nothing was imported.") from None
    if as_json:
        print_json({"file": file, **vars(outcome)})
    elif not first:
        say(f"{name} has no results{selection}.")
    else:
        say(
            f"Imported {name} into {catalog.name}: {counted(outcome.added, 'result')} added, {outcome.changed:,} "
            f"changed, {outcome.unchanged:,} unchanged; {counted(outcome.timings, 'timing')} written."
        )
        if outcome.conflicts:
            whose = "The file's were taken." if replace else "The database's were kept; --replace takes the file's."
            say(f"They disagree on the winners of {counted(outcome.conflicts, 'result')}. {whose}")


def _difference_json(difference: Difference) -> dict[str, Any]:
    sides = {"old": difference.old, "new": difference.new}
    winners = {name: side and winner_json(side.winner, winning_time(side)) for name, side in sides.items()}
    return {"change": difference.kind, **problem_json(difference.problem), **winners, "timings": difference.timings}


def _choice(history: History) -> str:
    if history.winner is None:
        return "no winner"
    time = winning_time(history)
    return config_label(history.winner.config) + ("" if time is None else f" ({figure(time)} us)")


def _difference_line(difference: Difference) -> str:
    old, new = difference.old, difference.new
    what = " -> ".join(dict.fromkeys(_choice(side) for side in (old, new) if side))
    if old and new and difference.kind == "timings":
        what += f", same winner, {counted(difference.timings, 'timing')} changed"
    elif old and new and old.winner and new.winner and old.winner.config == new.winner.config:
        what += ", same config from another search or check"
    mark = {"added": "+", "removed": "-"}.get(difference.kind, "~")
    return f"{mark} {difference.problem.id[:SHORT_ID]}  {key_label(difference.problem)}: {what}"


def _print_differences(found: Iterable[Difference], old: str, new: str, otherwise: str) -> int:
    kinds: Counter[str] = Counter()
    for family, group in itertools.groupby(found, lambda difference: difference.problem.family):
        say(family_label(family))
        for difference in group:
            say(_difference_line(difference))
            kinds[difference.kind] += 1
        say()
    counts = (
        f"{kinds['removed']:,} only in {old} (-), {kinds['added']:,} only in {new} (+), "
        f"{kinds['winner']:,} with another winner and {kinds['timings']:,} with other timings (~)."
    )
    say(counts if kinds else otherwise)
    return kinds.total()


def diff(file: str, other: str | None, selection: ResultFilter, *, winners_only: bool, as_json: bool) -> bool:
    """True if they differ."""
    trim = without_losers if winners_only else iter
    with contextlib.ExitStack() as stack:
        if other is None:
            catalog = stack.enter_context(reading())
            if catalog.connection is None:
                note(str(nothing_in(catalog, selection)))
            names, old = ("the database", _name(file)), trim(catalog.results(selection))
        else:
            names, old = (_name(file), _name(other)), in_order(trim(_read(file, selection)))
        first = list(itertools.islice(old, 1))
        new = in_order(trim(_read(file if other is None else other, selection)))
        found = differences(itertools.chain(first, old), new)
        if as_json:
            return bool(print_array(map(_difference_json, found)))
        # A mistyped name must not pass for agreement.
        same = f"{' and '.join(names)} agree." if first else f"Neither {' nor '.join(names)} has results{selection}."
        return bool(_print_differences(found, *names, same))
