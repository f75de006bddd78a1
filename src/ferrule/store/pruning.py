"""Decides which families can go, and deletes them.

The database knows when a result was written, but not when it was last used, and different kernels can share a name.
So later code under the same name is only a suspicion: it takes a workload or an age limit to make it a verdict.
"""

import re
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import sqlalchemy as sql

from ferrule.store.catalog import Catalog, Tally, batches
from ferrule.store.database import is_live
from ferrule.store.engines import retry_while_locked
from ferrule.store.labels import SHORT_ID
from ferrule.store.ordering import place_of
from ferrule.store.records import Problem
from ferrule.store.tables import leases, problems, timings

_DAY = 86400


@dataclass(frozen=True)
class Rules:
    stale_code: bool = False
    in_use: Collection[tuple[str, str]] = ()  # kernels' names and code digests
    triton_before: str | None = None
    older_than_days: float | None = None


@dataclass(frozen=True)
class Verdict:
    tally: Tally
    delete: bool  # False: the family is only suspected, and kept
    reason: str


def _release(text: str) -> tuple[int, ...] | None:
    """A Triton version as numbers: 3.10 follows 3.9, 3.8 equals 3.8.0, and a suffix such as +git1a2b is ignored."""
    found = re.match(r"triton ([0-9]{1,9}(?:\.[0-9]{1,9})*)", text)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", found[1]).split("."))) if found else None


class _Judge:
    def __init__(self, tallies: Sequence[Tally], rules: Rules) -> None:
        self._rules, self._now = rules, time.time()
        self._limit = None if rules.older_than_days is None else self._now - rules.older_than_days * _DAY
        self._names_in_use = {name for name, _ in rules.in_use}
        # By name and device, since one kind of machine may still run an earlier release.
        self._written: dict[tuple[str, str, str], float] = {}
        self._latest: dict[tuple[str, str], Tally] = {}
        self._latest_in_use: dict[tuple[str, str], Tally] = {}
        for tally in sorted(tallies, key=lambda tally: tally.updated):
            kernel, code, device = tally.family.kernel, tally.family.code, tally.family.device
            self._written[kernel, device, code] = tally.updated
            if tally.winners:
                self._latest[kernel, device] = tally
                if (kernel, code) in rules.in_use:
                    self._latest_in_use[kernel, device] = tally

    def _is_old(self, written: float) -> bool:
        return self._limit is None or min(written, self._now) <= self._limit  # a writer's clock may be ahead

    def _by_compiler(self, tally: Tally) -> Verdict | None:
        before = self._rules.triton_before
        found, first_kept = _release(tally.family.compiler), _release(f"triton {before}")
        if found and first_kept and found < first_kept and self._is_old(tally.updated):
            return Verdict(tally, True, f"Triton is older than {before}")
        return None

    def _by_code(self, tally: Tally) -> Verdict | None:
        kernel, code, device = tally.family.kernel, tally.family.code, tally.family.device
        if (kernel, code) in self._rules.in_use:
            return None
        written, named = self._written[kernel, device, code], kernel in self._names_in_use
        latest, in_use = self._latest.get((kernel, device)), self._latest_in_use.get((kernel, device))
        successor = next((other for other in (in_use, latest) if other and other.updated > written), None)
        if not successor and not named:
            return None
        reason = f"code {successor.family.code[:SHORT_ID]} came later" if successor else "the workloads have other code"
        if self._limit is not None:
            old = self._is_old(written)
            return Verdict(tally, old, reason if old else f"{reason}, but this was written within the age limit")
        if successor and successor is in_use:
            return Verdict(tally, True, f"{reason}, and a workload uses that")
        doubt = "this may be newer than they are" if named else "that may be another kernel of the same name"
        return Verdict(tally, False, f"{reason}, but {doubt}")

    def verdict(self, tally: Tally) -> Verdict | None:
        rules = self._rules
        if rules.stale_code or rules.triton_before:
            return self._by_compiler(tally) or (self._by_code(tally) if rules.stale_code else None)
        if self._limit is not None and self._is_old(tally.updated):
            return Verdict(tally, True, f"nothing was written for {rules.older_than_days:g} days")
        return None


def judge(tallies: Sequence[Tally], rules: Rules) -> list[Verdict]:
    """A family that gives no cause for suspicion gets no verdict."""
    in_order = sorted(tallies, key=lambda tally: place_of(Problem.of_crashes(tally.family)))
    return list(filter(None, map(_Judge(tallies, rules).verdict, in_order)))


@dataclass
class Removed:
    results: int = 0
    timings: int = 0
    leases: int = 0


def _ids_to_delete(connection: sql.Connection, selected: Sequence[Tally], *, lock: bool) -> Iterator[list[str]]:
    """Batches of problem ids to delete. A problem that was written since the verdict is in use, and is spared."""
    for batch in batches(selected):
        judged = {tally.family.id: tally.updated for tally in batch}
        query = sql.select(problems.c.id, problems.c.family, problems.c.updated).where(problems.c.family.in_(judged))
        rows = connection.execute(query.with_for_update() if lock else query).all()
        unchanged = (id for id, family, updated in rows if type(updated) is not float or updated <= judged[family])
        yield from batches(unchanged, 512)


def _delete(connection: sql.Connection, selected: Sequence[Tally], *, dry_run: bool) -> Removed:
    def remove(table: sql.Table, condition: sql.ColumnElement[bool]) -> int:
        if dry_run:
            return connection.scalar(sql.select(sql.func.count()).select_from(table).where(condition)) or 0
        return connection.execute(table.delete().where(condition)).rowcount

    removed = Removed()
    for ids in _ids_to_delete(connection, selected, lock=not dry_run):
        removed.results += remove(problems, problems.c.id.in_(ids))
        removed.timings += remove(timings, timings.c.problem.in_(ids))
    if sql.inspect(connection).has_table(leases.name):  # version 1 has none
        removed.leases = remove(leases, ~is_live(connection.engine))
    return removed


def carry_out(catalog: Catalog, verdicts: Sequence[Verdict], *, dry_run: bool) -> Removed:
    """Delete in one transaction. A dry run only counts."""
    selected = [verdict.tally for verdict in verdicts if verdict.delete]
    if (connection := catalog.connection) is None:
        return Removed()
    if dry_run:
        return retry_while_locked(connection.engine, lambda: _delete(connection, selected, dry_run=True))
    with catalog.transaction():
        return _delete(connection, selected, dry_run=False)
