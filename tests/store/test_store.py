"""Whatever is wrong with the database, the launch succeeds with at most one warning."""

import contextlib
import os
import shutil
import socket
import sqlite3
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import sqlalchemy

import ferrule
from ferrule.store import current, engines, store
from ferrule.store.passwords import explain
from tests.kernel.helpers import Bench, launch, tuned, winner


def trials(*sizes):
    """How many trials a new program would run."""
    kernel = tuned(bench := Bench())
    for n in sizes or (100,):
        launch(kernel, bench, n)
        assert winner(kernel) == 32
    return len(bench.timed)


def restart():
    current._open.clear()


def execute(file, script):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript(script)


@pytest.fixture
def file(cache_dir):
    """A database that holds one tuning."""
    assert trials() == 3
    restart()
    return cache_dir / "tuning.db"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(store, "FIRST_RETRY_SECONDS", 60)


def test_a_restart_runs_no_trials_and_a_warm_call_no_sql(file):
    launch(kernel := tuned(bench := Bench()), bench)
    statements = []
    engine = current.current_store().client._database.engine
    sqlalchemy.event.listen(engine, "before_cursor_execute", lambda *event: statements.append(event[2]))
    launch(kernel, bench)
    assert not bench.timed and not statements
    launch(kernel, bench, 50)
    assert statements


def test_the_cpus_winner_is_not_used_for_a_gpu(file, standin):
    kernel = tuned(bench := Bench())
    kernel[bench.grid](standin.tensor(100), 100)
    assert len(bench.timed) == 3
    with contextlib.closing(sqlite3.connect(file)) as connection:
        devices = sorted(device for (device,) in connection.execute("SELECT device FROM ferrule_problems"))
    assert devices == ["Stand-in GPU (sm_90, 132 SMs)", "cpu (interpreter)"]


@pytest.mark.parametrize(("lock", "expected"), [("IMMEDIATE", 6), ("EXCLUSIVE", 9)])
def test_locked(file, warnings_logged, lock, expected):
    with contextlib.closing(sqlite3.connect(file)) as holder:
        holder.execute(f"BEGIN {lock}")
        assert trials(50, 100, 70) == expected
    assert ["database is locked" in warning for warning in warnings_logged()] == [True]


@pytest.mark.parametrize("change", ["UPDATE ferrule_version SET version = 99", "DROP TABLE ferrule_timings"])
def test_a_newer_or_broken_database_of_either_kind(db_url, warnings_logged, change, tmp_path):
    trials()
    with engines.create_engine(db_url).begin() as connection:
        connection.execute(sqlalchemy.text(change))
    restart()
    with ferrule.settings(cache_dir=tmp_path / "another machine"):
        assert trials(100, 100) == 3
    assert ["ferrule doctor" in warning for warning in warnings_logged()] == [True]


def test_a_writer_that_keeps_losing_the_lock_to_others_goes_on_trying(file, warnings_logged, monkeypatch):
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.8)

    def others():
        for _ in range(400):
            os.utime(file)
            time.sleep(0.005)
        holder.close()

    holder = sqlite3.connect(file, check_same_thread=False)
    holder.execute("BEGIN EXCLUSIVE")
    threading.Thread(target=others).start()
    assert trials() == 0 and not warnings_logged()


def test_it_is_used_again_once_the_lock_has_gone(file, monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", 0)
    with contextlib.closing(sqlite3.connect(file)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert trials() == 3
    assert trials() == 0


DAMAGE = {
    "not a database": lambda file: file.write_bytes(b"nonsense" * 999),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:5000]),
    "overwritten": lambda file: file.write_bytes(file.read_bytes()[:8192].ljust(file.stat().st_size, b"\xff")),
    "a folder": lambda file: (file.unlink(), file.mkdir()),
    "beneath a file": lambda file: (shutil.rmtree(file.parent), file.parent.touch()),
    "a table is missing": lambda file: execute(file, "DROP TABLE ferrule_timings"),
    "newer": lambda file: execute(file, "UPDATE ferrule_version SET version = 99"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged(file, warnings_logged, damage):
    DAMAGE[damage](file)
    before = file.is_file() and file.read_bytes()
    assert trials(100, 50, 100) == 6
    (warning,) = warnings_logged()
    assert str(file) in warning and "ferrule doctor" in warning
    assert (file.is_file() and file.read_bytes()) == before


def test_read_only(file, warnings_logged):
    with ferrule.settings(db_url=f"sqlite:///file:{file}?mode=ro&uri=true"):
        assert trials(50, 100, 70) == 6
    assert ["readonly" in warning for warning in warnings_logged()] == [True]


@pytest.mark.parametrize("clear", [lambda file: shutil.rmtree(file.parent), lambda file: file.unlink()])
def test_a_cache_that_is_cleared_under_a_running_program_is_made_anew(cache_dir, warnings_logged, clear):
    trials()
    clear(cache_dir / "tuning.db")
    assert (trials(), trials()) == (3, 0) and not warnings_logged()


@pytest.mark.parametrize(
    "change",
    [
        "problems SET winner = '{\"BLOCK\":7}'",
        "problems SET winner = 'print(1)'",
        "problems SET winner = x'ff00'",
        "problems SET winner = CAST(x'ff' AS TEXT)",
        "problems SET key = '[', buckets = 'null'",
        "problems SET key = '{\"n\":[1]}', buckets = '{\"n\":{}}', dtypes = '{\"x\":[]}'",
        'problems SET key = \'{"n":1' + "0" * 400 + "}'",
        "problems SET search = NULL, checked = 5, updated = 'never'",
        "timings SET median_us = 'fast'",
        "timings SET median_us = NULL",
        "timings SET median_us = -1",
        "timings SET status = 'great'",
        "timings SET config = x'00'",
        "timings SET samples = 'many', reason = x'ff'",
    ],
)
@pytest.mark.parametrize("outdated", [False, True])
def test_bad_rows(file, warnings_logged, change, outdated):
    execute(file, f"UPDATE ferrule_{change};" + "UPDATE ferrule_problems SET search = 'old'" * outdated)
    trials(50, 100)
    assert len(warnings_logged()) <= 1


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///~/c/a.db",
        " sqlite:/// ~/c/a.db \r",
        "sqlite+pysqlite:///~/c/a.db ?timeout=1",
        "sqlite:///file:~/c/a.db?uri=true",
    ],
)
def test_the_path_in_a_url_is_read_as_a_folders_is(tmp_path, monkeypatch, warnings_logged, url):
    (home := tmp_path / "my #1 home").joinpath("c").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home / "c")
    with ferrule.settings(db_url=url):
        assert (trials(), trials()) == (3, 0)
    assert os.listdir() == ["a.db"] and not warnings_logged()


@pytest.mark.parametrize("name", ["with space", "a?b#c", "100%41", "é☃", "me:x@y", "'\""])
def test_odd_folders(tmp_path, warnings_logged, name):
    with ferrule.settings(cache_dir=tmp_path / name):
        assert (trials(), trials()) == (3, 0)
    assert (tmp_path / name / "tuning.db").stat().st_size and not warnings_logged()


def test_a_url_takes_the_place_of_the_cache_folder(tmp_path, cache_dir):
    for url in (f"sqlite:///{tmp_path}/new/shared.db", "sqlite://"):
        with ferrule.settings(db_url=url):
            assert (trials(), trials()) == (3, 0)
    assert (tmp_path / "new/shared.db").exists() and not (cache_dir / "tuning.db").exists()


def test_with_caches_off_nothing_is_read_or_written(file):
    before = file.read_bytes()
    with ferrule.settings(disable_caches=True):
        assert trials(100, 50) == 6
    assert file.read_bytes() == before


@pytest.fixture
def unreachable(monkeypatch):
    """A MySQL driver that finds only a closed local port, and then quotes everything that it was told."""
    attempts = []

    def connect(*args, **kwargs):
        attempts.append(kwargs)
        try:
            socket.create_connection(closed.getsockname())
        except OSError as error:
            raise OSError(f"{error} {kwargs}") from None

    driver = SimpleNamespace(
        connect=connect, paramstyle="format", Error=KeyError, __version__="1.1", __name__="pymysql"
    )
    monkeypatch.setitem(sys.modules, "pymysql", driver)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield attempts


@pytest.mark.parametrize(
    "url",
    [
        "mysql+pymysql://me:hunter2@127.0.0.1/db",
        "mysql+pymysql://me:hunter%402@127.0.0.1/db",
        "mysql+pymysql://me:pa@hunter2@127.0.0.1/db",
        "mysql+pymysql://me:pa hunter2@127.0.0.1/db",
        "mysql+pymysql://me@site:hunter2@127.0.0.1/db",
        "mysql+pymysql://me:hunter2/db",
        "mysql+pymysql://127.0.0.1/db?user=me&passwd=hunter2",
        "nosuch://me:hunter2@127.0.0.1/db",
        "nosuch:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2",
    ],
)
def test_unreachable_is_tried_once_and_shows_no_password(unreachable, warnings_logged, caplog, url):
    with ferrule.settings(db_url=url, log_level="debug") as settings:
        assert trials(100, 50) == 6
    (warning,) = warnings_logged()
    assert "***" in warning and "hunter" not in caplog.text + repr(settings)
    assert len(unreachable) <= 1


def test_the_warning_for_an_unreachable_database_says_where_and_why(unreachable, warnings_logged):
    with ferrule.settings(db_url="mysql+pymysql://me:hunter2@127.0.0.1:1/db"):
        trials()
    assert "mysql+pymysql://me:***@127.0.0.1:1/db: [Errno 111] Connection refused" in warnings_logged()[0]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql:///me:hunter2@host/db", ""),
        ("postgresql://corp/me:hunter2@host/db", ""),
        ("sqlite+pysqlcipher://:hunter2@/tuning.db", ""),
        ("postgresql://host/db?password=pa&hunter2&user=me", ""),
        ("postgresql://me:pa@hunter2,x@host/db", "failed to resolve host 'hunter2'"),
        ("postgresql://me:pa@hunter2\\x@host/db", "failed to resolve host 'hunter2\\\\x@host'"),
    ],
)
def test_a_password_in_a_mistyped_url_is_hidden(url, message):
    assert "hunter2" not in explain(url, OSError(message))
