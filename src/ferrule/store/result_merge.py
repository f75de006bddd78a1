"""Merges results into a database, in one transaction."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import sqlalchemy as sql

from ferrule.store.catalog import IDENTITY, Catalog, batches, problem_in
from ferrule.store.database import LEAST_STAMP_STEP, problem_row, timing_row
from ferrule.store.records import History, Problem
from ferrule.store.tables import problems, timings
from ferrule.store.tuning_results import Result

_NOTHING = History(None, {})


@dataclass
class Outcome:
    added: int = 0
    changed: int = 0
    unchanged: int = 0
    timings: int = 0  # written
    conflicts: int = 0  # results whose winner the database disputed


def _disputes(ours: History, theirs: History) -> bool:
    """Whether the database has chosen another config than the file's winner, or has found fault with that one."""
    if theirs.winner is None:
        return False
    if ours.winner:
        return ours.winner.config != theirs.winner.config
    return ours.condemns(theirs.winner.config)


def _merged(ours: History, theirs: History, *, replace: bool) -> History:
    if replace:
        return theirs.over(ours)
    return ours.over(History(None, theirs.timings) if _disputes(ours, theirs) else theirs)


class _Merge:
    def __init__(self, catalog: Catalog, connection: sql.Connection, *, replace: bool) -> None:
        self._catalog, self._connection, self._replace = catalog, connection, replace
        self._last_stamp = 0.0
        self.outcome = Outcome()

    def _stamp(self, old: float) -> float:
        """A new, unique timestamp. Local copies detect changes by the set of timestamps that they have seen."""
        self._last_stamp = max(time.time(), math.nextafter(self._last_stamp, math.inf))
        return self._last_stamp if self._last_stamp > old else old + LEAST_STAMP_STEP

    def _lock(self, wanted: Sequence[Problem]) -> dict[str, bool]:
        """Lock the problems' rows. Returns the ids that have a row, each with whether the row is undamaged."""
        query = sql.select(*IDENTITY).where(problems.c.id.in_([problem.id for problem in wanted]))
        return {row.id: bool(problem_in(row)) for row in self._connection.execute(query.with_for_update())}

    def _reserve(self, wanted: Sequence[Problem]) -> dict[str, bool]:
        """As `_lock`, but missing problems get an empty row. No other process can write them until the commit."""
        present = self._lock(wanted)
        if missing := [problem for problem in wanted if problem.id not in present]:
            insert: sql.Insert = problems.insert()
            if self._connection.engine.name == "postgresql":  # a tuning process may have added it just now
                from sqlalchemy.dialects import postgresql

                insert = postgresql.insert(problems).on_conflict_do_nothing()
            self._connection.execute(insert, [problem_row(problem, None, 0.0) for problem in missing])
            self._lock(missing)
        return present

    def take(self, batch: Sequence[Result]) -> None:
        wanted, outcome = [problem for problem, _ in batch], self.outcome
        present = self._reserve(wanted)
        stored = dict(self._catalog.histories(wanted))
        heads, rows, replaced = [], [], []
        for problem, theirs in batch:
            ours = stored.get(problem, _NOTHING)
            merged = _merged(ours, theirs, replace=self._replace)
            outcome.conflicts += _disputes(ours, theirs)
            if merged == ours and present.get(problem.id):
                outcome.unchanged += 1
                continue
            outcome.added += problem.id not in present
            outcome.changed += problem.id in present
            stamp = self._stamp(ours.updated)
            head = problem_row(problem, merged.winner, stamp)
            heads.append({"old": head.pop("id"), **head})
            news = [timing_row(problem, t, stamp) for t in merged.timings.values() if t != ours.timings.get(t.config)]
            rows += news
            if ours.updated or problem.id in present:
                replaced += [{"owner": problem.id, "old": row["config_id"]} for row in news]
        if heads:
            self._connection.execute(problems.update().where(problems.c.id == sql.bindparam("old")), heads)
        if replaced:
            same = timings.c.problem == sql.bindparam("owner"), timings.c.config_id == sql.bindparam("old")
            self._connection.execute(timings.delete().where(*same), replaced)
        if rows:
            self._connection.execute(timings.insert(), rows)
        outcome.timings += len(rows)


def merge(catalog: Catalog, results: Iterable[Result], *, replace: bool) -> Outcome:
    """Where both have a winner or a config's timing, the database's stays, unless `replace`.

    If `results` raises, at whatever point, the database is left as it was.
    """
    with catalog.transaction() as connection:
        merging = _Merge(catalog, connection, replace=replace)
        for batch in batches(results):
            merging.take(batch)
    return merging.outcome
