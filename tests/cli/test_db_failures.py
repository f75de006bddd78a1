"""`command` lets any exception through, so each test here also shows that there is no traceback."""

import contextlib
import errno
import io
import itertools
import os
import sqlite3
import subprocess
import sys
import time

import pytest

import ferrule
from ferrule.store import catalog, engines, exchange, result_merge
from tests.cli.commands import as_json, command, refuse, succeed
from tests.store.results import exported, history, problem, store, stored
from tests.store.test_format import load

ONE = {problem(): history()}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "files").mkdir()
    (path := tmp_path / "files" / "results.json").write_text(exported(ONE))
    return path


@pytest.fixture
def readers(file):
    page = ["report", "-o", file.with_name("page.html")]
    return [["db", *rest] for rest in (["list"], ["show", "*"], ["export", file], ["diff", file])] + [page]


@pytest.fixture
def refusals(readers, file):
    """A function that gives each command's complaint."""
    every = [*readers, ["db", "import", file], ["db", "prune", "--older-than", 0]]
    return lambda: [refuse(*arguments, status=2 if "diff" in arguments else 1) for arguments in every]


def change(cache_dir, script):
    with contextlib.closing(sqlite3.connect(cache_dir / "tuning.db")) as connection:
        connection.executescript(script)


@pytest.mark.parametrize("url", [None, "sqlite:///{}/new/a.db", "sqlite:///file:{}/a.db?uri=true"])
def test_only_an_import_makes_a_database(readers, file, tmp_path, url):
    with ferrule.settings(db_url=url and url.format(tmp_path)):
        outcomes = [command(*arguments) for arguments in [*readers, ["db", "prune", "--older-than", 0]]]
        assert [done.status for done in outcomes] == [0, 1, 1, 1, 1, 0] and as_json("db", "list") == []
        assert all("There is no tuning database at" in done.err for done in outcomes)
        assert "Cannot read" in refuse("db", "import", tmp_path / "absent.json")
        assert "Is a directory" in refuse("db", "import", tmp_path)
        assert "is not a file of the format" in refuse("db", "import", __file__)
        assert set(tmp_path.rglob("*")) == {file, file.parent} and file.read_text() == exported(ONE)
        succeed("db", "import", file)
        assert stored() == ONE


@pytest.mark.services
def test_reading_makes_no_tables_on_a_server(postgres, readers):
    with ferrule.settings(db_url=(url := postgres.new_database())):
        for arguments in readers:
            assert "no tuning database at postgresql://tuner:***@" in command(*arguments).err
    assert not postgres.execute(url, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'")


def test_reading_does_not_upgrade_an_older_database(cache_dir, readers):
    cache_dir.mkdir()
    before = load(1, cache_dir / "tuning.db").read_bytes()
    assert [command(*arguments).status for arguments in readers] == [0] * len(readers)
    assert (cache_dir / "tuning.db").read_bytes() == before


@pytest.mark.parametrize("intact", [0, 8192])
def test_a_corrupt_database_is_named_and_left_alone(cache_dir, refusals, intact):
    store(ONE)
    data = (database := cache_dir / "tuning.db").read_bytes()
    database.write_bytes(damaged := data[:intact].ljust(len(data), b"\x55"))
    assert all(str(database) in message and "Move the file away" in message for message in refusals())
    assert database.read_bytes() == damaged


def test_a_newer_database(cache_dir, refusals):
    store(ONE)
    change(cache_dir, "UPDATE ferrule_version SET version = 99")
    assert all("version 99" in message and "Upgrade ferrule" in message for message in refusals())


def test_a_locked_database(db_url, refusals, monkeypatch):
    store(ONE)
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(catalog, "SERVER_LOCK_WAIT_SECONDS", 0.01)
    with engines.create_engine(db_url).connect() as holder:
        holder.exec_driver_sql("BEGIN EXCLUSIVE" if db_url.startswith("sqlite") else "LOCK ferrule_problems")
        assert all("Try again when the process that holds it" in message for message in refusals())


@pytest.mark.parametrize("lock", ["EXCLUSIVE", "IMMEDIATE"])
def test_a_busy_database_is_waited_for_while_others_get_through(cache_dir, file, monkeypatch, lock):
    store(ONE)
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.01)
    holder, looks = sqlite3.connect(cache_dir / "tuning.db"), itertools.count()

    def last_write(file):
        if sys.exc_info()[0]:  # the command has just lost the lock, and the holder gets through
            holder.rollback()
        return next(looks)

    monkeypatch.setattr(engines, "last_write", last_write)
    with contextlib.closing(holder):
        for arguments in (["list"], ["import", file], ["prune", "--older-than", 0]):
            holder.rollback()
            holder.execute(f"BEGIN {lock}")
            succeed("db", *arguments)


@pytest.mark.parametrize("url", ["sqlite://", "nosuch://me:hunter2@/db", "postgresql://me:hunter2@:port/db"])
def test_an_unusable_url(url, refusals):
    with ferrule.settings(db_url=url):
        assert all("FERRULE_DB_URL" in message and "hunter2" not in message for message in refusals())


@pytest.mark.services
def test_a_servers_password_is_never_shown_and_its_local_copy_does_not_stand_in(postgres, readers, refusals, file):
    store(ONE)
    with ferrule.settings(db_url=(url := postgres.new_database())):
        outcomes = [command(*each) for each in [["db", "import", file], *readers, ["db", "prune", "--stale-code"]]]
        assert all(done.status == 0 and postgres.password not in done.out + done.err for done in outcomes)
        assert all(postgres.password not in path.read_text() for path in file.parent.iterdir())
    with ferrule.settings(db_url=url.replace(postgres.password, "hunter2")):
        for message in refusals():
            assert "authentication failed" in message and "hunter2" not in message
    postgres.crash()
    with ferrule.settings(db_url=url):
        assert all("tuner:***@127.0.0.1" in message and postgres.password not in message for message in refusals())


def test_damaged_rows_are_counted_and_the_rest_can_be_imported(cache_dir, readers, file):
    store({problem(size): history() for size in range(6)})
    change(
        cache_dir,
        f"""
        UPDATE ferrule_problems SET "key" = '[' WHERE id = '{problem(0).id}';
        UPDATE ferrule_problems SET kernel = x'ff' WHERE id = '{problem(1).id}';
        UPDATE ferrule_problems SET winner = '7', updated = 'soon' WHERE id = '{problem(2).id}';
        UPDATE ferrule_timings SET median_us = 'fast' WHERE problem = '{problem(3).id}' AND median_us = 10;
        UPDATE ferrule_timings SET high_us = 1e999 WHERE problem = '{problem(4).id}' AND median_us = 20;
        """,
    )
    assert as_json("db", "export", file)["damaged"] == 5
    rest = {2: history(None), 3: history(64, {32: 20.0}), 4: history(64, {64: 10.0}), 5: history()}
    assert dict(exchange.read_file(str(file))) == {problem(size): result for size, result in rest.items()}
    assert all(done.status == 0 and "damaged rows" in done.err for done in (command(*each) for each in readers))
    file.write_text(exported(whole := {problem(size): history() for size in range(6)}))
    succeed("db", "import", file)
    assert stored() == whole


@pytest.mark.parametrize("writer", [["db", "export"], ["report", "-o"]], ids=["export", "report"])
def test_an_output_that_cannot_be_written(writer, file, cache_dir, monkeypatch):
    store({problem(7): history()})
    for path, words in [
        (file.parent, "Is a directory"),
        (f"{file}/", "Cannot write"),
        (file.parent / "absent" / "out", "No such file"),
        (cache_dir / "tuning.db", "is the tuning database itself"),
    ]:
        assert words in refuse(*writer, path)
    assert "no results for the kernel 'typo'" in refuse(*writer, file, "--kernel", "typo")
    for error, status, words in [
        (OSError(errno.ENOSPC, "Full"), 1, f"{file}: Full"),
        (KeyboardInterrupt, 130, "Interr"),
    ]:
        monkeypatch.setattr(os, "fsync", raising(error))
        assert words in refuse(*writer, file, status=status)
    assert list(file.parent.iterdir()) == [file] and file.read_text() == exported(ONE) and len(stored()) == 1


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def test_an_export_follows_a_link_and_keeps_the_permissions(file):
    store(results := {problem(7): history()})
    file.chmod(0o640)
    (link := file.with_name("link")).symlink_to(file)
    succeed("db", "export", link)
    assert link.is_symlink() and file.read_text() == exported(results) and file.stat().st_mode & 0o777 == 0o640
    assert "take up standard output" in refuse("db", "export", "-", "--json", status=2)


def test_an_interrupted_import_leaves_nothing(db_url, file, monkeypatch):
    monkeypatch.setattr(result_merge, "timing_row", raising(KeyboardInterrupt))
    assert refuse("db", "import", file, status=130) == "ferrule: Interrupted.\n" and stored() == {}


def test_a_closed_pipe_ends_the_command_quietly_and_torch_is_never_loaded(tmp_path):
    store({problem(size): history() for size in range(200)})
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    for arguments in (["db", "export", "-"], ["report", "-o", "-"]):
        line = [sys.executable, "-m", "ferrule", *arguments]
        with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout.read(10)
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_full_disk_behind_standard_output():
    store(ONE)
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "ferrule", "db", "list"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"ferrule: Cannot write the output: No space left on device.\n")


def test_a_filter_that_matches_nothing_is_not_called_agreement(file):
    store(ONE)
    assert "has results for the kernel 'typo'" in succeed("db", "diff", file, "--kernel", "typo")


def test_standard_input_is_named_and_may_be_closed(file, monkeypatch):
    for name in ("import", "diff"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
        assert "standard input" in succeed("db", name, "-")
    assert "only one" in refuse("db", "diff", "-", "-", status=2)
    monkeypatch.setattr(sys, "stdin", None)
    assert "it is closed" in refuse("db", "import", "-")


def test_an_age_of_zero_takes_what_a_fast_clock_wrote():
    store(ONE, updated=time.time() + 3600)
    assert as_json("db", "prune", "--older-than", 0)["results"] == 1
