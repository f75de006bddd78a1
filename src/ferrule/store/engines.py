"""Connects to a database, and brings its tables up to date."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import sqlalchemy as sql

from ferrule.settings import expand_home
from ferrule.store import tables
from ferrule.store.folder import last_write
from ferrule.store.lock_timeout import LockTimeout

LOCK_WAIT_SECONDS = 2
# SQLite does not report how long it waited, so a wait with a budget is made in steps of this length.
WAIT_STEP_SECONDS = 0.25
_QUEUE_SECONDS = 30
_CONNECT_SECONDS = 5
_SCHEMA_LOCK = int.from_bytes(b"ferrule")
_T = TypeVar("_T")


class NewerSchemaError(Exception):
    pass


def url_of(where: str | Path) -> sql.URL:
    """The URL for a setting's value. The path in an SQLite URL is expanded as the setting `cache_dir` is."""
    if not isinstance(where, str):
        return sql.URL.create("sqlite", database=str(where))
    url = sql.make_url(where)
    if url.get_backend_name() != "sqlite" or not url.database:
        return url
    path = url.database.strip()
    if url.query.get("uri") and path.startswith("file:"):
        first, slash, rest = path.removeprefix("file:").lstrip().partition("/")
        return url.set(database=f"file:{quote(expand_home(first)) if first[:1] == '~' else first}{slash}{rest}")
    return url.set(database=expand_home(path))


def file_of(url: sql.URL) -> str | None:
    plain = url.get_backend_name() == "sqlite" and url.database != ":memory:" and not url.query.get("uri")
    return os.path.abspath(url.database) if plain and url.database else None


def _server_engine(url: sql.URL) -> sql.Engine:
    if url.drivername in ("postgres", "postgresql"):  # SQLAlchemy 2.0 would look for psycopg2
        url = url.set(drivername="postgresql+psycopg")
    timed = url.get_backend_name() in ("postgresql", "mysql") and "connect_timeout" not in url.query
    arguments = {"connect_timeout": _CONNECT_SECONDS} if timed else {}
    try:
        return sql.create_engine(url, pool_pre_ping=True, connect_args=arguments)
    except ImportError as error:
        if url.drivername != "postgresql+psycopg":
            raise
        raise ImportError("psycopg cannot be imported: install ferrule with its `postgres` extra") from error


def create_engine(where: str | Path, *, in_steps: bool = False) -> sql.Engine:
    """Imports the driver, but does not connect."""
    url = url_of(where)
    if url.get_backend_name() != "sqlite":
        return _server_engine(url)
    arguments = {
        "timeout": min(LOCK_WAIT_SECONDS, WAIT_STEP_SECONDS) if in_steps else LOCK_WAIT_SECONDS,
        "check_same_thread": False,
    }
    if url.database in (None, "", ":memory:"):
        return sql.create_engine(url, connect_args=arguments, poolclass=sql.StaticPool)
    if file := file_of(url):
        os.makedirs(os.path.dirname(file), exist_ok=True)
    # No connection stays open: SQLite forbids carrying one across a fork.
    return sql.create_engine(url, connect_args=arguments, poolclass=sql.NullPool)


def retry_while_locked(engine: sql.Engine, action: Callable[[], _T], lock_timeout: LockTimeout | None = None) -> _T:
    """SQLite has no queue for its lock, so a writer can starve. This retries while other writers make progress."""
    file, lock_timeout = file_of(engine.url), lock_timeout or LockTimeout(_QUEUE_SECONDS)
    written, since = last_write(file), time.monotonic()
    while True:
        started = time.monotonic()
        try:
            return action()
        except sql.exc.OperationalError as error:
            if "locked" not in str(error.orig):
                raise
            time.sleep(0.001)  # SQLite refuses at once where waiting could deadlock
            now = time.monotonic()
            if (latest := last_write(file)) != written:
                written, since = latest, now
            if not lock_timeout.spend(now - started) or now - since >= LOCK_WAIT_SECONDS:
                raise


def version_of(connection: sql.Connection) -> int:
    """0 for a database without ferrule's tables."""
    if not sql.inspect(connection).has_table(tables.versions.name):
        return 0
    found: int = connection.scalar(sql.select(sql.func.max(tables.versions.c.version))) or 0
    if found > tables.VERSION:
        raise NewerSchemaError(f"its format is version {found}, and this ferrule reads up to {tables.VERSION}")
    return found


def _upgrade(engine: sql.Engine) -> None:
    """Upgrade the tables under a lock. Each version so far only adds tables and indexes."""
    with engine.begin() as connection:
        if engine.name == "postgresql":
            connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
        elif engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        if version_of(connection) < tables.VERSION:
            tables.metadata.create_all(connection)
            for table in tables.metadata.sorted_tables:
                for index in table.indexes:
                    index.create(connection, checkfirst=True)
            connection.execute(tables.versions.delete())
            connection.execute(tables.versions.insert().values(version=tables.VERSION))


def prepare(engine: sql.Engine) -> None:
    with engine.connect() as connection:
        found = version_of(connection)
    if found < tables.VERSION:
        try:
            _upgrade(engine)
        except sql.exc.DBAPIError:
            # An older format can be read as it is, and on other databases another process may have been first.
            with engine.connect() as connection:
                if not version_of(connection):
                    raise
