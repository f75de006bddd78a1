"""No value in any column, and no shipped file, fails a launch or gives a traceback."""

import contextlib
import json
import random
import shutil
import sqlite3
import time
import tracemalloc

import pytest

import ferrule
from ferrule.store import current, shipped, tables
from ferrule.workloads.workload import Workload
from tests.cli.commands import command
from tests.kernel.helpers import Bench, launch, tuned
from tests.store.results import exported, history, problem, stored

TEXTS = ["", "x", "[]", "7", "null", '{"n":NaN}', '{"n":[[1],{"a":[]}]}', '{"n":"\\ud800"}', '{"n":-1e308}', "{}"]
VALUES = [
    *("CAST({column} AS BLOB)", "x'ff00'", "CAST(x'ff' AS TEXT)", "NULL", "0", "-1", "1.5", "1e999", "-1e999", "1e300"),
    *("9223372036854775807", "{column} || char(0)", "'{{\"n\":' || printf('%.*c', 5000, '[')"),
    *(f"'{text}'".replace("{", "{{").replace("}", "}}") for text in TEXTS),
]
COLUMNS = [(table.name, column.name) for table in tables.metadata.sorted_tables for column in table.columns]
SHARE = 1  # seeded values for each column, beside a BLOB


def program(*modes):
    for mode, blocks in zip(modes, [(16, 32), (16, 32, 64)], strict=True):
        current._open.clear()
        with ferrule.settings(mode=mode, lease_wait=30):
            kernel = tuned(bench := Bench(), blocks)
            for n in (20, 21):
                launch(kernel, bench, n)


@pytest.mark.parametrize(("table", "column"), COLUMNS)
def test_any_value_in_any_column(cache_dir, tmp_path, table, column):
    launch(tuned(bench := Bench(), (16, 32)), bench, 20)
    file, whole, results = cache_dir / "tuning.db", tmp_path / "whole.db", tmp_path / "results.json"
    results.write_text(exported(stored()))
    with contextlib.closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE ferrule_timings SET status = 'fatal' WHERE config LIKE '%16%'")
        connection.execute("INSERT INTO ferrule_leases SELECT id, 'elsewhere', 0 FROM ferrule_problems")
    shutil.copy(file, whole)
    commands = [["list"], ["list", "--json"], ["show", "*"], ["show", "*", "--json"], ["export", "-"]]
    commands += [["diff", results], ["import", results], ["prune", "--stale-code", "--older-than", 0]]
    rng = random.Random(table + column)
    for value in [VALUES[0], *rng.sample(VALUES[1:], SHARE)]:
        shutil.copy(whole, file)
        with contextlib.closing(sqlite3.connect(file)) as connection, contextlib.suppress(sqlite3.IntegrityError):
            connection.executescript(f'UPDATE {table} SET "{column}" = ' + value.format(column=f'"{column}"'))
        damaged, started = file.read_bytes(), time.monotonic()
        program("frozen", "tune")
        assert time.monotonic() - started < 20  # a damaged lease is not waited for
        for arguments in rng.sample(commands, 2):
            file.write_bytes(damaged)
            assert command("db", *arguments).status in (0, 1, 2)


@pytest.mark.parametrize("field", ["key", "buckets", "dtypes", "constants", "subset", "winner", "timings"])
def test_any_value_in_a_shipped_file(tmp_path, monkeypatch, field):
    launch(tuned(bench := Bench(), (16, 32)), bench, 20)
    whole = json.loads(exported(stored()))
    monkeypatch.setattr(shipped, "_folders", lambda module: [str(tmp_path)])
    for number, text in enumerate(random.Random(field).sample(TEXTS, 3)):
        value = json.loads(text) if text[:1] in ("[", "{", "7", "n") else text
        inner = {
            "winner": {"config": value, "search": text, "checked": text},
            "timings": [{"config": value, "status": "fatal", "reason": text}],
        }
        changed = {**whole["results"][0], field: inner.get(field, value)}
        (tmp_path / shipped.FILE_NAME).write_text(json.dumps({**whole, "results": [changed]}))
        monkeypatch.setattr(shipped, "_files", {})
        with ferrule.settings(cache_dir=tmp_path / str(number)):
            program("frozen", "tune")


def test_a_small_file_is_read_in_little_memory(tmp_path):
    (workload := tmp_path / "workload").write_text('{"format": "ferrule workload", "version": 1}\n')
    (results := tmp_path / shipped.FILE_NAME).write_text(exported({problem(): history()}))
    tracemalloc.start()
    try:
        assert not Workload.read(workload).variants and shipped._parse(str(results))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
