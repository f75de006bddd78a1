"""The store as a launch uses it: after any database error it returns empty results, and never raises."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ferrule import log
from ferrule.locks import Lock
from ferrule.store.lock_timeout import CALL_SECONDS, LockTimeout
from ferrule.store.passwords import explain
from ferrule.store.records import Family, FamilyResults, History, Problem, Timing, Winner
from ferrule.triton_api.disk_cache import is_writable

if TYPE_CHECKING:
    from ferrule.store.database import Database

FIRST_RETRY_SECONDS = 2
RETRY_SECONDS = 60
T = TypeVar("T")

# A child that is forked while another thread is inside SQLite inherits its locks held, and hangs on first use.
_in_sqlite = Lock()
os.register_at_fork(before=_in_sqlite.__enter__, after_in_parent=_in_sqlite.__exit__)


class Client:
    """Accesses one database. After a failure it backs off, so that calls do not each wait for a dead database."""

    def __init__(self, where: str | Path | None, consequence: str = "Results are kept in memory only.") -> None:
        self.where, self.failures = where, 0
        self.lock_timeout = LockTimeout(CALL_SECONDS)
        self._consequence = consequence
        self._lock = Lock()
        self._database: Database | None = None
        self._paused_until = {"read": 0.0, "write": 0.0}
        self._pause = {"read": 0.0, "write": 0.0}

    def _run(self, action: Callable[[], T]) -> T:
        with _in_sqlite:
            return action()

    def _opened(self, where: str | Path) -> "Database":
        if self._database is None or self._database.is_gone():
            from ferrule.store import database, engines  # importing SQLAlchemy takes 0.2 s

            engine = engines.create_engine(where, in_steps=True)
            self._database = self._run(lambda: database.Database(engine, self.lock_timeout))
        return self._database

    def attempt(self, access: str, action: Callable[["Database"], T], otherwise: T) -> T:
        with self._lock:
            started = time.monotonic()
            if self.where is None or started < max(self._paused_until["read"], self._paused_until[access]):
                return otherwise
            try:
                database = self._opened(self.where)
                started = time.monotonic()
                result = self._run(lambda: database.run(action))
            except Exception as error:
                self._note_failure(access if self._database else "read", error, time.monotonic() - started)
                return otherwise
            self._pause[access] = 0.0
            return result

    def _note_failure(self, access: str, error: Exception, lost: float) -> None:
        assert self.where is not None
        self.failures += 1
        pause = self._pause[access] = min(max(FIRST_RETRY_SECONDS, 2 * self._pause[access], 10 * lost), RETRY_SECONDS)
        self._paused_until["read" if isinstance(error, TimeoutError) else access] = time.monotonic() + pause
        # A read-only home also stops Triton's cache, and one warning covers both.
        read_only = isinstance(self.where, Path) and not is_writable(self.where.parent)
        log.warn_once(
            "read-only folder" if read_only else ("store", self.where),
            f"Cannot {access} the tuning database {explain(self.where, error)}. "
            f"{self._consequence} `ferrule doctor` says how to fix it.",
        )

    def leave_connections(self) -> None:
        """In a forked child: drop the pooled connections without closing them, since the parent still uses them."""
        if self._database and self._database.engine.name != "sqlite":  # SQLite keeps one only for an in-memory database
            self._database.engine.dispose(close=False)


class Store:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._lost_a_write = False

    def is_new(self) -> bool:
        """Whether the store is known to be empty, without opening it."""
        where = self.client.where
        try:
            if isinstance(where, Path):
                where.stat()
        except OSError as error:
            return isinstance(error, FileNotFoundError)  # opening the store reports any other error
        return where is None

    def has_stored_all(self) -> bool:
        """Whether everything that this process recorded has reached the database."""
        return not self._lost_a_write

    def open(self) -> None:
        self.client.attempt("read", lambda database: None, None)

    def read_family(self, family: Family) -> FamilyResults:
        return self.client.attempt("read", lambda database: database.read_family(family), FamilyResults())

    def devices(self, compiler: str) -> list[str]:
        """The GPU models that have winners from this compiler."""
        return self.client.attempt("read", lambda database: database.devices(compiler), [])

    def latest(self, problem: Problem) -> History:
        self.client.lock_timeout.begin(problem)
        return self.client.attempt("read", lambda database: database.history(problem), History(None, {}))

    def history(self, problem: Problem) -> History:
        """As `latest`, but a winner in the local copy is returned without asking the server."""
        return self.latest(problem)

    def record(
        self,
        problem: Problem,
        timings: Sequence[Timing],
        winner: Winner | None = None,
        *,
        fresh: bool = False,
        seen: Winner | None = None,
    ) -> Winner | None:
        """Returns the store's winner: another process's, if it finished the same search since `seen` was read."""
        done: list[Winner | None] = self.client.attempt(
            "write", lambda db: [db.record(problem, timings, winner, fresh=fresh, seen=seen)], []
        )
        self._lost_a_write |= not done
        return done[0] if done else winner

    def clear_crashes(self, family: Family) -> None:
        self.client.attempt("write", lambda database: database.clear_crashes(family), None)

    def claim(self, problem: Problem, holder: str, seconds: float, replaces: Callable[[str], bool]) -> bool:
        """Take the lease. False only while another process is known to hold it."""
        self.client.lock_timeout.begin(problem)
        return self.client.attempt("write", lambda database: database.claim(problem, holder, seconds, replaces), True)

    def renew(self, holders: Collection[str], seconds: float) -> None:
        self.client.attempt("write", lambda database: database.renew(holders, seconds), None)

    def release(self, problem: Problem, holder: str) -> None:
        self.client.attempt("write", lambda database: database.release(problem, holder), None)

    def leave_connections(self) -> None:
        self.client.leave_connections()
