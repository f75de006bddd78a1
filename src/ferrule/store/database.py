"""The SQL that tuning needs. Everything here may raise; `ferrule.store.store` keeps those errors from a launch."""

import dataclasses
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql

from ferrule.store import engines, tables
from ferrule.store.lock_timeout import LockTimeout
from ferrule.store.records import SUSPECT, Family, FamilyResults, History, Problem, Timing, Winner
from ferrule.store.row_decoding import stamp_in, timing_in, winner_in
from ferrule.store.tables import leases, problems, timings
from ferrule.store.tuning_results import is_text, mapping_fault
from ferrule.triton_api.code import digest_of

MAX_NEIGHBOURS = 4096
# Local copies order writes by their timestamps, so a writer whose clock is behind still adds this much.
LEAST_STAMP_STEP = 1e-3
_LONGEST_LEASE_SECONDS = 86400
TIMING_COLUMNS = [timings.c[field.name] for field in dataclasses.fields(Timing)]
_WINNER_COLUMNS = [problems.c.winner, problems.c.search, problems.c.checked]
_KEY_COLUMNS = [problems.c[field.name] for field in dataclasses.fields(Problem)[1:]]
_T = TypeVar("_T")


def _problem(family: Family, *columns: Any) -> Problem | None:
    *mappings, subset = columns
    return Problem(family, *columns) if is_text(subset) and not any(map(mapping_fault, mappings)) else None


def _sound_timings(rows: Iterable[Sequence[Any]]) -> dict[str, Timing]:
    return {timing.config: timing for timing in map(timing_in, rows) if timing}


def _outcome(winner: Winner | None) -> dict[str, Any]:
    values = dataclasses.astuple(winner) if winner else (None, None, None)
    return {column.name: value for column, value in zip(_WINNER_COLUMNS, values, strict=True)}


def problem_row(problem: Problem, winner: Winner | None, updated: float) -> dict[str, Any]:
    identity = {column.name: getattr(problem, column.name) for column in _KEY_COLUMNS}
    family = dataclasses.asdict(problem.family)
    return {"id": problem.id, "family": problem.family.id, **family, **identity, **_outcome(winner), "updated": updated}


def timing_row(problem: Problem, timing: Timing, updated: float) -> dict[str, Any]:
    # A compiler's message can hold anything, and PostgreSQL takes neither NUL nor broken UTF-8.
    reason = str(timing.reason).replace("\0", " ").encode(errors="replace").decode()
    row = {**vars(timing), "reason": reason, "updated": updated}
    return {**row, "problem": problem.id, "config_id": digest_of(timing.config)}


def _next_stamp(now: float) -> sql.ColumnElement[float]:
    return sql.case((problems.c.updated >= now, problems.c.updated + LEAST_STAMP_STEP), else_=now)


def lease_clock(engine: sql.Engine) -> sql.ColumnElement[float]:
    """The current time in SQL: the server's clock if there is a server, since clients' clocks differ."""
    if engine.name == "postgresql":
        return sql.cast(sql.extract("epoch", sql.func.clock_timestamp()), sql.Double)
    return sql.literal(time.time(), sql.Double)


def is_live(engine: sql.Engine) -> sql.ColumnElement[bool]:
    """Whether a lease is unexpired. An expiry too far ahead comes from damage or a wrong clock, and does not count."""
    now = lease_clock(engine)
    return sql.and_(leases.c.expires > now, leases.c.expires < now + _LONGEST_LEASE_SECONDS)


class Database:
    def __init__(self, where: str | Path | sql.Engine, lock_timeout: LockTimeout | None = None) -> None:
        self._lock_timeout = lock_timeout
        self.engine = where if isinstance(where, sql.Engine) else engines.create_engine(where)
        self._file = engines.file_of(self.engine.url)
        self.run(lambda _: engines.prepare(self.engine))

    def run(self, action: Callable[["Database"], _T]) -> _T:
        """Run an action, and repeat it while SQLite is locked. It must be safe to repeat."""
        return engines.retry_while_locked(self.engine, lambda: action(self), self._lock_timeout)

    def is_gone(self) -> bool:
        """Whether the file has been deleted since, as clearing the cache folder does."""
        return self._file is not None and not os.path.exists(self._file)

    def _read(self, query: sql.Executable) -> Sequence[Any]:
        with self.engine.connect() as connection:
            return connection.execute(query).all()

    def _write(self, action: Callable[[sql.Connection], _T]) -> _T:
        def transaction() -> _T:
            with self.engine.begin() as connection:
                if self.engine.name == "postgresql":  # an import holds its rows until it ends
                    connection.exec_driver_sql(f"SET LOCAL lock_timeout = {round(engines.LOCK_WAIT_SECONDS * 1000)}")
                return action(connection)

        try:
            return transaction()
        except sql.exc.IntegrityError:  # another process added the same row meanwhile
            return transaction()

    def history(self, problem: Problem) -> History:
        query = sql.select(*_WINNER_COLUMNS, problems.c.updated, *TIMING_COLUMNS).where(problems.c.id == problem.id)
        rows = self._read(query.outerjoin_from(problems, timings, problems.c.id == timings.c.problem))
        if not rows:
            return History(None, {})
        return History(winner_in(*rows[0][:3]), _sound_timings(row[4:] for row in rows), stamp_in(rows[0][3]))

    def histories(self, family: Family, known: Collection[float] | None = None) -> dict[Problem, History]:
        """A family's most recent problems, in one query. Timings are read only if `known` is given, and only for
        problems whose `updated` is not in it."""
        columns = [problems.c.id, *_KEY_COLUMNS, *_WINNER_COLUMNS, problems.c.updated]
        crashes_first = sql.case((problems.c.id == Problem.of_crashes(family).id, 0), else_=1)
        latest = sql.select(*columns).where(problems.c.family == family.id)
        query = latest.order_by(crashes_first, problems.c.updated.desc()).limit(MAX_NEIGHBOURS)
        if known is not None:
            heads = query.subquery()
            is_news = sql.and_(heads.c.id == timings.c.problem, heads.c.updated.not_in(list(known)))
            query = sql.select(heads, *TIMING_COLUMNS).outerjoin_from(heads, timings, is_news)
        groups: dict[str, list[Any]] = {}
        for row in self._read(query):
            groups.setdefault(row.id, []).append(row)
        found = {}
        for rows in groups.values():
            _, *identity, winner, search, checked, updated = rows[0][: len(columns)]
            if problem := _problem(family, *identity):
                measured = {} if known is None else _sound_timings(row[len(columns) :] for row in rows)
                found[problem] = History(winner_in(winner, search, checked), measured, stamp_in(updated))
        return found

    def read_family(self, family: Family) -> FamilyResults:
        rows = self._read(
            sql.select(*_KEY_COLUMNS, *TIMING_COLUMNS)
            .join_from(problems, timings, problems.c.id == timings.c.problem)
            .where(problems.c.family == family.id, tables.IS_SUSPECT)
        )
        verdicts: dict[Problem, list[Timing]] = {}
        for row in rows:
            problem, timing = _problem(family, *row[: len(_KEY_COLUMNS)]), timing_in(row[len(_KEY_COLUMNS) :])
            if problem and timing:
                verdicts.setdefault(problem, []).append(timing)
        histories = self.histories(family).items()
        return FamilyResults({problem: history.winner for problem, history in histories if history.winner}, verdicts)

    def devices(self, compiler: str) -> list[str]:
        query = sql.select(problems.c.device).distinct().where(problems.c.compiler == compiler)
        return sorted(name for (name,) in self._read(query.where(problems.c.winner.is_not(None))) if is_text(name))

    def record(
        self, problem: Problem, measured: Sequence[Timing], winner: Winner | None, *, fresh: bool, seen: Winner | None
    ) -> Winner | None:
        """Add or replace timings, and the winner if one is given. `fresh` first drops the problem's old rows.

        Returns the store's winner. That is another process's, if it has stored one from the same search since `seen`
        was read, and that winner has not been found wrong.
        """

        def is_condemned(connection: sql.Connection, config: str) -> bool:
            own = timings.c.problem == problem.id, timings.c.config_id == digest_of(config)
            statuses = [timing.status for timing in measured if timing.config == config]
            return any(s in SUSPECT for s in statuses or connection.scalars(sql.select(timings.c.status).where(*own)))

        def write(connection: sql.Connection) -> Winner | None:
            now, row = time.time(), problems.c.id == problem.id
            # Writing first locks the row until the commit.
            if not connection.execute(problems.update().where(row).values(updated=_next_stamp(now))).rowcount:
                connection.execute(problems.insert().values(problem_row(problem, None, now)))
            standing = winner_in(*connection.execute(sql.select(*_WINNER_COLUMNS).where(row)).one())
            rival = standing if winner and standing and standing != seen and standing.rivals(winner) else None
            kept, old = measured, timings.delete().where(timings.c.problem == problem.id)
            if rival and not is_condemned(connection, rival.config):
                kept = [timing for timing in measured if timing.status in SUSPECT]
            elif winner or fresh:
                connection.execute(problems.update().where(row).values(_outcome(standing := winner)))
                if fresh:
                    connection.execute(old)
            if rows := [timing_row(problem, timing, now) for timing in kept]:
                replaced = [{"old": row["config_id"]} for row in rows]
                connection.execute(old.where(timings.c.config_id == sql.bindparam("old")), replaced)
                connection.execute(timings.insert(), rows)
            return standing

        return self._write(write)

    def overwrite(self, histories: Mapping[Problem, History]) -> None:
        """Replace these problems' rows with another database's histories."""

        def write(connection: sql.Connection) -> None:
            ids = [{"old": problem.id} for problem in histories]
            connection.execute(problems.delete().where(problems.c.id == sql.bindparam("old")), ids)
            connection.execute(timings.delete().where(timings.c.problem == sql.bindparam("old")), ids)
            connection.execute(problems.insert(), [problem_row(p, h.winner, h.updated) for p, h in histories.items()])
            if rows := [timing_row(p, t, h.updated) for p, h in histories.items() for t in h.timings.values()]:
                connection.execute(timings.insert(), rows)

        if histories:
            self._write(write)

    def clear_crashes(self, family: Family) -> None:
        """Forget which configs ended a process."""
        blamed = timings.c.status.in_(("fatal", "interrupted"))
        in_family = problems.c.family == family.id
        has_blame = sql.exists().where(blamed, timings.c.problem == problems.c.id)
        owners = sql.select(problems.c.id).where(in_family)
        with self.engine.begin() as connection:
            connection.execute(problems.update().where(in_family, has_blame).values(updated=_next_stamp(time.time())))
            connection.execute(timings.delete().where(blamed, timings.c.problem.in_(owners)))

    def claim(self, problem: Problem, holder: str, seconds: float, replaces: Callable[[str], bool]) -> bool:
        """Take the problem's lease if it is free or expired, or if `replaces` accepts its present holder."""
        row = leases.c.problem == problem.id
        found = self._read(sql.select(leases.c.holder, is_live(self.engine)).where(row))
        if found and found[0][1] and found[0].holder != holder and not replaces(found[0].holder):
            return False
        lease = {"holder": holder, "expires": lease_clock(self.engine) + seconds}
        if found:
            change: sql.Executable = leases.update().where(row, leases.c.holder == found[0].holder).values(lease)
        else:
            change = leases.insert().values(problem=problem.id, **lease)
        try:
            with self.engine.begin() as connection:
                return connection.execute(change).rowcount != 0
        except sql.exc.IntegrityError:
            return False

    def renew(self, holders: Collection[str], seconds: float) -> None:
        with self.engine.begin() as connection:
            connection.execute(
                leases.update().where(leases.c.holder.in_(holders)).values(expires=lease_clock(self.engine) + seconds)
            )

    def release(self, problem: Problem, holder: str) -> None:
        with self.engine.begin() as connection:
            connection.execute(leases.delete().where(leases.c.problem == problem.id, leases.c.holder == holder))

    def examine(self) -> int:
        """Prove that the database can be read and written, and count its winners."""
        with self.engine.connect() as connection:
            if self.engine.name == "sqlite" and (state := connection.scalar(sql.text("PRAGMA quick_check"))) != "ok":
                raise ValueError(f"it is corrupt: {state}")
            connection.execute(tables.versions.update().values(version=tables.versions.c.version))
            connection.rollback()
            for table in tables.metadata.sorted_tables:
                connection.execute(sql.select(table).limit(1)).all()
            return connection.scalar(sql.select(sql.func.count(problems.c.winner))) or 0
