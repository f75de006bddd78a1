"""Reads a whole database, for the commands.

Every read is short and ends before its rows are yielded, so a slow reader never blocks a tuning process's writes. Each
result is read in one query. Rows that no ferrule could have written are counted and skipped.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import sqlalchemy as sql

from ferrule.errors import FerruleError
from ferrule.store import engines
from ferrule.store.database import TIMING_COLUMNS
from ferrule.store.ordering import place_of, sorted_on_disk
from ferrule.store.passwords import explain, without_password
from ferrule.store.records import Family, History, Problem, Timing, Winner
from ferrule.store.row_decoding import figure_in, stamp_in, timing_in, winner_in
from ferrule.store.tables import problems, timings
from ferrule.store.tuning_results import (
    CRASHES,
    FAMILY_FIELDS,
    MAPPING_FIELDS,
    Result,
    ResultFilter,
    family_named,
    is_text,
    mapping_fault,
)

SERVER_LOCK_WAIT_SECONDS = 10
_UNCOMMITTED_KIB = 256 << 10
_PAGE = 1000
_BATCH = 64

_FAMILY = [problems.c[name] for name in FAMILY_FIELDS]
IDENTITY = [problems.c.id, *_FAMILY, *(problems.c[name] for name in (*MAPPING_FIELDS, "subset"))]
_OUTCOME = [problems.c.winner, problems.c.search, problems.c.checked, problems.c.updated]
_T = TypeVar("_T")


class StoreError(FerruleError, RuntimeError):
    """A command cannot use the database."""


@dataclass(frozen=True)
class Overview:
    """A result without its timings."""

    problem: Problem
    winner: Winner | None
    updated: float
    median_us: float | None
    configs: int


@dataclass(frozen=True)
class Tally:
    """The counts of one family's results."""

    family: Family
    results: int
    keys: int  # the results, without the crash record
    winners: int
    updated: float


def batches(items: Iterable[_T], size: int = _BATCH) -> Iterator[list[_T]]:
    rest = iter(items)
    while batch := list(itertools.islice(rest, size)):
        yield batch


def problem_in(row: Sequence[Any]) -> Problem | None:
    """The problem in a row of the IDENTITY columns, or None if the row is damaged."""
    if not all(map(is_text, row)) or any(map(mapping_fault, row[6:10])):
        return None
    problem = Problem(family_named(*row[1:6]), *row[6:])
    return problem if problem.id == row[0] else None


def _narrowing(selection: ResultFilter) -> sql.ColumnElement[bool]:
    """A coarse SQL filter that avoids fetching most rows. `ResultFilter.admits` does the exact test."""
    starts = [re.split(r"[^A-Za-z0-9_]", pattern)[0] for pattern in selection.kernels]
    if not starts or not all(starts):
        return sql.true()
    return sql.or_(*(problems.c.kernel.startswith(start, autoescape=True) for start in starts))


class Catalog:
    def __init__(self, name: str, file: str | None, connection: sql.Connection | None) -> None:
        """`name` holds no password. Without a connection there is no database yet, which reads as an empty one."""
        self.name, self.file, self.connection = name, file, connection
        self.damaged = 0
        self._writing = False

    def read(self, query: sql.Executable) -> Sequence[Any]:
        if (connection := self.connection) is None:
            return []
        rows = engines.retry_while_locked(connection.engine, lambda: connection.execute(query).all())
        if not self._writing:
            connection.rollback()
        return rows

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sql.Connection]:
        connection = self.connection
        assert connection is not None
        self._writing = True
        try:
            with connection.begin():
                if connection.engine.name == "sqlite":  # its driver would take the lock only at the first write
                    # Readers are shut out from the first changed page that no longer fits in memory.
                    connection.exec_driver_sql(f"PRAGMA cache_spill = -{_UNCOMMITTED_KIB}")
                    engines.retry_while_locked(connection.engine, lambda: connection.exec_driver_sql("BEGIN IMMEDIATE"))
                yield connection
        finally:
            self._writing = False

    def _scan(self, selection: ResultFilter) -> Iterator[tuple[bytes, list[Any]]]:
        query = sql.select(*IDENTITY).where(_narrowing(selection)).order_by(problems.c.id).limit(_PAGE)
        if start := selection.id_prefix:
            # SQLite's LIKE cannot use the index, and a range on a server would depend on its collation.
            by_bytes = self.connection is not None and self.connection.engine.name == "sqlite"
            query = query.where(
                problems.c.id.between(start, start + "g") if by_bytes else problems.c.id.startswith(start)
            )
        rows = self.read(query)
        while rows:
            for row in rows:
                if (problem := problem_in(row)) is None:
                    self.damaged += 1
                elif selection.admits(problem.family):
                    yield place_of(problem), list(row)
            after = problems.c.id > sql.literal(rows[-1].id)
            rows = self.read(query.where(after)) if len(rows) == _PAGE else []

    def problems(self, selection: ResultFilter) -> Iterator[Problem]:
        """The matching problems, in the order of `place_of`."""
        for row in sorted_on_disk(self._scan(selection)):
            yield Problem(family_named(*row[1:6]), *row[6:])

    def _winner(self, config: Any, search: Any, checked: Any) -> Winner | None:
        winner = winner_in(config, search, checked)
        self.damaged += bool(config) and not winner
        return winner

    def _timing(self, row: Sequence[Any]) -> Timing | None:
        timing = timing_in(row)
        self.damaged += not timing
        return timing

    def histories(self, wanted: Iterable[Problem]) -> Iterator[Result]:
        """The results for these problems, except for any that have been deleted meanwhile."""
        query = sql.select(problems.c.id, *_OUTCOME, *TIMING_COLUMNS)
        query = query.outerjoin_from(problems, timings, problems.c.id == timings.c.problem)
        for batch in batches(wanted):
            found: dict[str, History] = {}
            for row in self.read(query.where(problems.c.id.in_([problem.id for problem in batch]))):
                if (history := found.get(row[0])) is None:
                    history = found[row[0]] = History(self._winner(*row[1:4]), {}, stamp_in(row[4]))
                if row[5] is not None and (timing := self._timing(row[5:])):
                    history.timings[timing.config] = timing
            yield from ((problem, found[problem.id]) for problem in batch if problem.id in found)

    def results(self, selection: ResultFilter) -> Iterator[Result]:
        return self.histories(self.problems(selection))

    def overviews(self, selection: ResultFilter) -> Iterator[Overview]:
        own = timings.c.problem == problems.c.id
        won = sql.select(timings.c.median_us).where(own, timings.c.config == problems.c.winner)
        median = won.where(timings.c.status == "timed").limit(1).scalar_subquery()
        query = sql.select(problems.c.id, *_OUTCOME, median, sql.select(sql.func.count()).where(own).scalar_subquery())
        for batch in batches(self.problems(selection), 256):
            rows = {row[0]: row for row in self.read(query.where(problems.c.id.in_([problem.id for problem in batch])))}
            for problem in batch:
                if row := rows.get(problem.id):
                    yield Overview(problem, self._winner(*row[1:4]), stamp_in(row[4]), figure_in(row[5]), row[6])

    def tallies(self, selection: ResultFilter) -> list[Tally]:
        keys = sql.func.count(sql.case((problems.c.subset != CRASHES, 1)))
        figures = sql.func.count(), keys, sql.func.count(problems.c.winner), sql.func.max(problems.c.updated)
        rows = self.read(sql.select(*_FAMILY, *figures).where(_narrowing(selection)).group_by(*_FAMILY))
        found = (
            Tally(Family(*row[:5]), row[5], row[6], row[7], stamp_in(row[8]))
            for row in rows
            if all(map(is_text, row[:5]))
        )
        return [tally for tally in found if selection.admits(tally.family)]


def _file_behind(url: sql.URL) -> str | None:
    if url.get_backend_name() == "sqlite" and url.query.get("uri") and url.database:
        return os.path.abspath(unquote(urlsplit(url.database).path))
    return engines.file_of(url)


def _is_missing(file: str) -> bool:
    """False for a file that exists or may exist but cannot be accessed."""
    try:
        os.stat(file)
    except FileNotFoundError:
        return True
    return False


def _connect(where: str | Path, stack: contextlib.ExitStack, *, create: bool) -> Catalog:
    url = engines.url_of(where)
    name, file = without_password(where, where), _file_behind(url)
    if url.get_backend_name() == "sqlite" and not file:
        raise ValueError("it is in memory, so it holds nothing and would keep nothing")
    if file and not create and _is_missing(file):
        return Catalog(name, file, None)
    engine = engines.create_engine(where)
    stack.callback(engine.dispose)
    if create:
        engines.retry_while_locked(engine, lambda: engines.prepare(engine))
    connection = stack.enter_context(engine.connect())
    if engine.name == "postgresql":
        connection.exec_driver_sql(f"SET lock_timeout = {round(SERVER_LOCK_WAIT_SECONDS * 1000)}")
        # Every join here is by key. Until it has statistics, the server mistakes a batch for a large query, and would
        # scan all timings for each batch, or JIT-compile the query.
        for feature in ("enable_hashjoin", "enable_mergejoin", "jit"):
            connection.exec_driver_sql(f"SET {feature} = off")
    exists = engines.retry_while_locked(engine, lambda: engines.version_of(connection))
    connection.commit()
    return Catalog(name, file, connection if exists else None)


def _refusal(where: str | Path, error: Exception) -> StoreError:
    reason = str(getattr(error, "orig", None) or error)
    if isinstance(error, engines.NewerSchemaError):
        advice = "Upgrade ferrule."
    elif re.search("is locked|lock timeout|deadlock", reason):
        advice = "Try again when the process that holds it has finished."
    elif re.search("malformed|not a database", reason):
        advice = "Move the file away, and it is made anew."
    else:
        advice = "Check FERRULE_DB_URL and FERRULE_CACHE_DIR, or run `ferrule doctor`."
    return StoreError(f"Cannot use the tuning database {explain(where, error).rstrip('.')}. {advice}")


@contextlib.contextmanager
def opened(where: str | Path, *, create: bool = False) -> Iterator[Catalog]:
    """Open the database. Only `create` creates or upgrades it. Any failure is a StoreError, without the password."""
    try:
        with contextlib.ExitStack() as stack:
            try:
                catalog = _connect(where, stack, create=create)
            except Exception as error:  # drivers raise all kinds for a URL that they dislike
                raise _refusal(where, error) from None
            yield catalog
    except (sql.exc.SQLAlchemyError, UnicodeError) as error:
        raise _refusal(where, error) from None
