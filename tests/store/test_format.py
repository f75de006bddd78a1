"""Databases written by earlier releases must go on opening. A sample is never edited."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from ferrule.store import tables
from ferrule.store.database import Database
from ferrule.store.records import Family, History, Problem, Timing, Winner

SAMPLES = Path(__file__).parent / "samples"
FAMILY = Family(
    "matmul", "c0de" * 8, "NVIDIA H100 80GB HBM3 (sm_90, 132 SMs)", "triton 3.6.0 0123456789abcdef", "events"
)
PROBLEM = Problem(FAMILY, '{"M":1024,"N":512}', '{"M":"log"}', '{"a":"torch.float16"}', '{"EVEN":true}')
WINNER = Winner('{"BLOCK":64,"num_warps":4}', "5ea2c4" * 5, "peers")
TIMINGS = [
    Timing(WINNER.config, "timed", 10.5, 10.25, 11.0, 24),
    Timing('{"BLOCK":32,"num_warps":4}', "rejected", 9.0, 8.5, 9.5, 8, "'c' differs from its peers"),
    Timing('{"BLOCK":512,"num_warps":4}', "failed", reason="out of shared memory"),
    Timing('{"BLOCK":256,"num_warps":4}', "aborted", reason="the compiler process died"),
    Timing('{"BLOCK":128,"num_warps":4}', "interrupted", reason="killed"),
    Timing('{"BLOCK":16,"num_warps":4}', "fatal", reason="illegal memory access"),
]


def load(version, file):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript((SAMPLES / f"version_{version}.sql").read_text())
    return file


def layout(file):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        names = sorted(connection.execute("SELECT type, name FROM sqlite_master"))
        return [(name, connection.execute(f"PRAGMA {kind}_info({name})").fetchall()) for kind, name in names]


@pytest.mark.parametrize("version", range(1, tables.VERSION + 1))
def test_a_sample_opens_whole(tmp_path, version):
    database = Database(load(version, tmp_path / "sample.db"))
    history = database.history(PROBLEM)
    assert history.winner == WINNER and history.timings == {timing.config: timing for timing in TIMINGS}
    assert database.read_family(FAMILY).winners == {PROBLEM: WINNER}
    assert set().union(*database.read_family(FAMILY).verdicts.values()) == {TIMINGS[1], TIMINGS[-1]}
    assert database.examine() == 1


def test_the_tables_have_not_changed_without_a_new_version(tmp_path):
    Database(tmp_path / "new.db")
    assert layout(tmp_path / "new.db") == layout(load(tables.VERSION, tmp_path / "sample.db"))


def test_an_older_database_gains_the_current_tables(tmp_path):
    Database(older := load(1, tmp_path / "older.db"))
    assert layout(older) == layout(load(tables.VERSION, tmp_path / "sample.db"))


def test_an_older_database_that_is_read_only_opens_as_it_is(tmp_path):
    before = (older := load(1, tmp_path / "older.db")).read_bytes()
    assert Database(f"sqlite:///file:{older}?mode=ro&uri=true").read_family(FAMILY).winners == {PROBLEM: WINNER}
    assert older.read_bytes() == before


@pytest.mark.services
@pytest.mark.parametrize("version", range(1, tables.VERSION + 1))
def test_a_sample_opens_whole_on_postgresql(postgres, version):
    script = (SAMPLES / f"version_{version}.sql").read_text().replace("DOUBLE", "DOUBLE PRECISION")
    postgres.execute(url := postgres.new_database(), script)
    assert Database(url).history(PROBLEM) == History(WINNER, {timing.config: timing for timing in TIMINGS})
    assert postgres.execute(url, "SELECT version FROM ferrule_version") == [(tables.VERSION,)]
    assert Database(url).examine() == 1
