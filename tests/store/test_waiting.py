"""A cold call beside other writers."""

import contextlib
import os
import sqlite3
import threading
import time

import pytest

import ferrule
from ferrule.store import engines, store
from ferrule.store.catalog import opened
from ferrule.store.current import location
from ferrule.store.database import Database
from ferrule.store.records import History, Timing
from ferrule.store.result_merge import merge
from tests.store.results import config, problem, stored
from tests.store.test_store import restart, trials


def test_a_call_gives_up_on_a_writer_that_never_ends(cache_dir, monkeypatch, warnings_logged):
    trials()
    restart()
    monkeypatch.setattr(store, "CALL_SECONDS", 0.5)
    file, stop = cache_dir / "tuning.db", threading.Event()

    def keep_writing():
        while not stop.wait(0.01):
            os.utime(file)

    with contextlib.closing(sqlite3.connect(file)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        (writer := threading.Thread(target=keep_writing)).start()
        started = time.monotonic()
        try:
            assert trials() == 3 and time.monotonic() - started < 10
        finally:
            stop.set()
            writer.join()
    assert ["database is locked" in warning for warning in warnings_logged()] == [True]


def test_the_accesses_of_one_call_share_its_budget(cache_dir, monkeypatch):
    """Each access finds the lock taken once, for less than the budget."""
    trials()
    monkeypatch.setattr(store, "CALL_SECONDS", 0.25)
    monkeypatch.setattr(engines, "WAIT_STEP_SECONDS", 0.05)
    history = Database.history

    with contextlib.closing(sqlite3.connect(cache_dir / "tuning.db")) as holder:

        def contended(database, wanted):
            holder.rollback() if holder.in_transaction else holder.execute("BEGIN EXCLUSIVE")
            return history(database, wanted)

        monkeypatch.setattr(Database, "history", contended)
        for sizes, failures in [(range(8), 0), ([1] * 8, 1)]:
            kept = store.Store(store.Client(location()))
            for size in sizes:
                kept.latest(problem(size))
            assert kept.client.failures == failures


def test_stored_winners_are_served_during_an_import(warnings_logged):
    trials()
    restart()

    def results():
        for size in range(128):  # 8 MB, where SQLite's own cache is 2
            yield problem(size), History(None, {config(1): Timing(config(1), "failed", reason="x" * 65536)})
        assert trials() == 0

    with opened(location()) as catalog:
        assert merge(catalog, results(), replace=False).added == 128
    assert not warnings_logged()


@pytest.mark.services
def test_a_row_that_an_import_holds_on_a_server_is_not_waited_for(postgres, monkeypatch):
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.1)
    with ferrule.settings(db_url=(url := postgres.new_database())):
        trials()
        [held] = stored()
        with engines.create_engine(url).connect() as importer:
            importer.exec_driver_sql("SELECT * FROM ferrule_problems FOR UPDATE")
            with pytest.raises(Exception, match="lock timeout"):
                Database(url).record(held, [], None, fresh=True, seen=None)
