"""Opens the configured database for the commands, and reports when it has nothing to show."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from ferrule.cli.output import note
from ferrule.errors import FerruleError
from ferrule.store.atomic import replacing
from ferrule.store.catalog import Catalog, opened
from ferrule.store.current import location
from ferrule.store.labels import counted
from ferrule.store.records import Family, Problem, Winner
from ferrule.store.tuning_results import FAMILY_FIELDS, MAPPING_FIELDS, ResultFilter


@contextlib.contextmanager
def reading() -> Iterator[Catalog]:
    with opened(location()) as catalog:
        yield catalog
    if catalog.damaged:
        note(f"Left out {counted(catalog.damaged, 'damaged row')} of {catalog.name}.")


def nothing_in(catalog: Catalog, selection: ResultFilter, consequence: str = "") -> FerruleError:
    if catalog.connection is None:
        return FerruleError(f"There is no tuning database at {catalog.name} yet. {consequence}".rstrip())
    return FerruleError(f"{catalog.name} has no results{selection}. {consequence}".rstrip())


def check_output(path: str, catalog: Catalog) -> None:
    with contextlib.suppress(OSError):
        if catalog.file and os.path.samefile(path, catalog.file):
            raise FerruleError(f"{path} is the tuning database itself. Name another file.")


def writing(path: str) -> contextlib.AbstractContextManager[TextIO]:
    if path != "-":
        return replacing(path)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    return contextlib.nullcontext(sys.stdout)


def family_json(family: Family) -> dict[str, Any]:
    return {name: getattr(family, name) for name in FAMILY_FIELDS}


def problem_json(problem: Problem) -> dict[str, Any]:
    mappings = {name: json.loads(getattr(problem, name)) for name in MAPPING_FIELDS}
    return {"id": problem.id, **family_json(problem.family), **mappings, "subset": problem.subset}


def winner_json(winner: Winner | None, median_us: float | None) -> dict[str, Any] | None:
    return {**vars(winner), "config": json.loads(winner.config), "median_us": median_us} if winner else None
