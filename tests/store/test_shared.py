"""A store on a real PostgreSQL server, read through each machine's own copy."""

import contextlib
import os
import signal
import sqlite3
import threading
import time

import pytest
import sqlalchemy

import ferrule
from ferrule.store import current, engines, server, store
from ferrule.store.catalog import opened
from ferrule.store.database import Database
from ferrule.store.records import Problem, Timing
from ferrule.store.result_merge import merge
from tests.store import results as made
from tests.store.results import stored
from tests.tune.rig import Rig, blocks, smallest

from .test_format import PROBLEM

pytestmark = pytest.mark.services


@pytest.fixture(autouse=True)
def url(postgres):
    with ferrule.settings(db_url=postgres.new_database()) as settings:
        yield settings.db_url


@pytest.fixture
def machine(tmp_path):
    """A context manager: a new process on the machine of this name."""

    @contextlib.contextmanager
    def start(name):
        current._open.clear()
        with ferrule.settings(cache_dir=tmp_path / name):
            yield

    return start


def run(*sizes, **options):
    """The blocks that a new program launches, and how many configs it times."""
    rig = Rig(**options)
    return [rig.run(n) for n in sizes], len(rig.take())


def test_one_query_fetches_a_kernels_entries(machine):
    with machine("a"):
        run(*range(1, 13))
    for _ in range(2):  # into an empty copy, and into a full one
        with machine("b"):
            current.current_store().open()
            statements, engine = [], current.current_store().client._database.engine
            sqlalchemy.event.listen(engine, "before_cursor_execute", lambda *event, to=statements: to.append(event[2]))
            assert run(*range(1, 13), cost=smallest) == ([64] * 12, 0)
            assert len(statements) == 1


def timings_read(plan):
    rows = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return rows * (plan.get("Relation Name") == "ferrule_timings") + sum(map(timings_read, plan.get("Plans", ())))


def test_a_batch_reads_only_its_own_timings_before_the_server_has_statistics(url):
    results = {made.problem(size): made.history(outcomes=dict.fromkeys(range(64, 84), 10.0)) for size in range(500)}
    wanted = list(results)[:64]
    with opened(url, create=True) as catalog:
        merge(catalog, results.items(), replace=False)
        connection, statements = catalog.connection, []
        sqlalchemy.event.listen(connection, "before_cursor_execute", lambda *event: statements.append(event[2:4]))
        assert list(catalog.histories(wanted)) == [(problem, results[problem]) for problem in wanted]
        [(query, parameters)] = statements
        [explained] = connection.exec_driver_sql(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", parameters).scalar()
    assert timings_read(explained["Plan"]) == 64 * 20


def test_an_outage_costs_nothing_that_is_known(machine, postgres, warnings_logged):
    with machine("a"):
        run(40, 41)
    with machine("b"):
        run(40)
    postgres.crash()
    with machine("b"):
        assert run(40, 41, cost=smallest) == ([64, 64], 0)
        assert run(41, configs=blocks(16, 32, 64, 128)) == ([128], 1)  # the timings were copied too
    [warning] = warnings_logged()
    assert "local copy" in warning and ":***@127.0.0.1" in warning and postgres.password not in warning


def test_what_was_tuned_in_an_outage_reaches_the_server_and_all_agree_again(machine, postgres):
    postgres.crash()
    with machine("a"):
        assert run(40, 41) == ([64, 64], 6)
    with machine("b"):
        assert run(40, 42, cost=smallest) == ([16, 16], 6)
    postgres.start()
    for name in "abc":
        with machine(name):
            assert run(40, 41) == ([64, 64], 0)
    with machine("a"):
        assert run(42) == ([16], 0)


def test_a_running_process_catches_up_when_the_server_is_back(machine, postgres, monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", 0)
    with machine("a"):
        (rig := Rig()).run(39)
        postgres.crash()
        rig.run(40)
        assert not current.current_store().has_stored_all()
        postgres.start()
        rig.run(41)
    with machine("b"):
        assert run(39, 40, 41) == ([64] * 3, 0)


def test_a_retune_in_an_outage_reaches_the_server_if_the_process_sees_it_back(machine, postgres, monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", 0)
    with machine("a"), ferrule.settings(retune=True):
        run(40)
        postgres.crash()
        run(40, cost=smallest)
        postgres.start()
        assert current.current_store().has_stored_all()
    with machine("b"):
        assert run(40) == ([16], 0)


def test_a_retune_and_an_added_config_reach_other_machines(machine):
    for name in "ab":
        with machine(name):
            run(40)
    with machine("a"), ferrule.settings(retune=True):
        assert run(40, cost=smallest) == ([16], 3)
    with machine("b"):
        assert run(40) == ([16], 0)
        assert run(40, cost=smallest, configs=blocks(8, 16, 32, 64)) == ([8], 1)
    with machine("a"):
        assert run(40, configs=blocks(8, 16, 32, 64)) == ([8], 0)


@pytest.mark.parametrize("by_import", [False, True])
def test_a_copy_from_a_fast_clock_does_not_undo_a_later_result(machine, postgres, url, by_import):
    with machine("a"):
        run(40)
    postgres.execute(url, "UPDATE ferrule_problems SET updated = updated + 3600")
    with machine("a"):
        run(40)
    more = blocks(16, 32, 64, 128)
    if by_import:
        with machine("b"), ferrule.settings(db_url=None):
            run(40, configs=more)
            results = stored()
        with opened(url) as catalog:
            merge(catalog, results.items(), replace=True)
    else:
        with machine("b"):
            run(40, configs=more)
    with machine("a"), ferrule.settings(mode="frozen"):
        assert run(40, configs=more) == ([128], 0)


def test_a_winner_from_an_outage_outlives_an_unfinished_sweep_on_the_server(machine, url):
    with machine("a"), ferrule.settings(db_url=None):
        run(40)
        [problem] = stored()
    Database(url).record(problem, [Timing("{}", "fatal")], None, fresh=False, seen=None)
    for name in "ab":
        with machine(name):
            assert run(40, cost=smallest) == ([64], 0)


def test_a_config_that_ended_a_process_in_an_outage_stays_fatal(machine, url):
    incidents = Problem.of_crashes(PROBLEM.family)
    Database(url).record(incidents, [Timing('{"A":1}', "interrupted")], None, fresh=False, seen=None)
    with machine("a"), ferrule.settings(db_url=None):
        current.current_store().record(incidents, [Timing('{"A":2}', "fatal")])
    for name in "ab":
        with machine(name):
            assert [
                t.config for each in current.current_store().read_family(PROBLEM.family).verdicts.values() for t in each
            ] == ['{"A":2}']


def test_a_key_beyond_the_latest_is_not_written_back(machine, url, monkeypatch):
    with machine("a"):
        run(40)
    with machine("b"):
        run(40, 41, configs=blocks(16, 32, 64, 128))
    monkeypatch.setattr("ferrule.store.database.MAX_NEIGHBOURS", 1)
    before = stored()
    with machine("a"):
        run(41, configs=blocks(16, 32, 64, 128))
    assert stored() == before


def test_a_frozen_server_finds_a_key_that_was_tuned_after_it_started(machine, postgres, url):
    with machine("a"):
        run(40, 99)
    [(family,)] = postgres.execute(url, "SELECT DISTINCT family FROM ferrule_problems")
    move = "UPDATE ferrule_problems SET family = '{}' WHERE key LIKE '%99%'"
    with machine("b"), ferrule.settings(mode="frozen", on_miss="raise"):
        postgres.execute(url, move.format("hidden"))
        (rig := Rig()).run(40)
        postgres.execute(url, move.format(family))
        assert rig.run(99) == 64


def test_a_machine_that_cannot_keep_a_copy_still_uses_the_server(machine, tmp_path, warnings_logged):
    with machine("a"):
        run(40)
    (tmp_path / "file").touch()
    with machine("file/cache"):
        assert run(40, 41, cost=smallest) == ([64, 16], 3)
    with machine("a"):
        assert run(41) == ([16], 0)
    assert len(warnings_logged()) == 1


def test_a_copy_that_cannot_be_written_still_answers_in_an_outage(machine, postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.01)
    with machine("a"):
        run(40)
    postgres.crash()
    with machine("a"), contextlib.closing(sqlite3.connect(tmp_path / "a" / "tuning.db")) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert run(41, 40, cost=smallest) == ([16, 64], 3)


def test_a_role_that_may_only_read(machine, postgres, url, warnings_logged):
    with machine("a"):
        run(40)
    role = f"reader_{url.rpartition('/')[2]}"
    postgres.execute(url, f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.password}' IN ROLE pg_read_all_data")
    with machine("b"), ferrule.settings(db_url=url.replace("tuner", role)):
        assert run(40, 41, cost=smallest) == ([64, 16], 3)
        assert run(40, 41) == ([64, 16], 0)
    assert ["permission denied" in warning for warning in warnings_logged()] == [True]


def test_a_server_that_stops_answering_is_waited_for_once(machine, postgres, url, monkeypatch, warnings_logged):
    monkeypatch.setattr(store, "FIRST_RETRY_SECONDS", 60)
    monkeypatch.setattr(server, "IDLE_SECONDS", 60)
    with machine("a"):
        (rig := Rig()).run(40)
        name = url.rpartition("/")[2]
        [(backend,)] = postgres.execute(postgres.url(), f"SELECT pid FROM pg_stat_activity WHERE datname = '{name}'")
        monkeypatch.setattr(server, "ANSWER_SECONDS", 0.2)
        os.kill(backend, signal.SIGSTOP)
        try:
            threads = threading.active_count()
            assert [rig.run(n) for n in range(1, 6)] == [64] * 5
            assert threading.active_count() <= threads + 1
        finally:
            os.kill(backend, signal.SIGCONT)
    assert ["no answer within 0.2 s" in warning for warning in warnings_logged()] == [True]


def test_an_idle_process_holds_no_connection(postgres, url, monkeypatch):
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.05)
    query = f"SELECT pid FROM pg_stat_activity WHERE datname = '{url.rpartition('/')[2]}'"
    run(40)
    give_up = time.monotonic() + 30
    while postgres.execute(postgres.url(), query):
        assert time.monotonic() < give_up
    assert run(40, 41) == ([64, 64], 3)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg"])
def test_every_spelling_of_the_url(url, scheme):
    assert Database(url.replace("postgresql", scheme)).examine() == 0


@pytest.mark.parametrize("change", [("c0rrect", "wr0ng"), ("store_", "missing_"), ("c0rrect-", "c0rrect%40")])
def test_a_refusal_shows_no_password(url, change, warnings_logged):
    with ferrule.settings(db_url=url.replace(*change)):
        assert run(40) == ([64], 3)
    [warning] = warnings_logged()
    assert "h0rse" not in warning and "***" in warning


def test_any_reason_can_be_stored(url):
    Database(url).record(PROBLEM, [Timing("{}", "failed", reason="a\0b\udc80")], None, fresh=False, seen=None)
    assert Database(url).history(PROBLEM).timings["{}"].reason == "a b?"
