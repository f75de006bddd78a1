import contextlib
import importlib.metadata
import re
import sqlite3
import sys
import textwrap

import pytest
from typer.testing import CliRunner

import ferrule
from ferrule import cli
from ferrule.cli.doctor import _CHECKS
from ferrule.cli.families import back_ends
from ferrule.compiler import pool
from ferrule.store import database, engines
from ferrule.triton_api.disk_cache import prepare_disk_cache
from tests.kernel.helpers import Bench, launch, tuned


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    """Lets go of the private folder that holds the last run's probe."""
    prepare_disk_cache()


def doctor():
    """The failed checks' names, and the whole report."""
    result = CliRunner().invoke(cli.app, ["doctor"], catch_exceptions=False)
    failed = re.findall(r"^FAIL +(C compiler|\w+)", result.output, re.MULTILINE)
    assert result.exit_code == bool(failed)
    return failed, result.output


@pytest.mark.versions
def test_a_healthy_machine(standin):
    launch(tuned(bench := Bench()), bench)
    failed, report = doctor()
    assert not failed
    for finding in ("cuda:0: Stand-in GPU", "a worker compiled a kernel for sm_90", "format 2, 1 winner\n"):
        assert finding in report


def families(lines):
    """Each family's back end and reasons, on one line."""
    found = []
    for line in lines:
        if line.startswith(" "):
            found[-1][1] += f"; {line.strip()}"
        else:
            found.append(re.split(r" {2,}", line))
    return dict(found)


def test_the_back_ends_of_this_machine(standin):
    report = textwrap.dedent(doctor()[1].partition("for typical calls on cuda:0 (Stand-in GPU, sm_90)\n")[2])
    assert families(report.splitlines()) == {
        "attention, decode": "triton; not hopper: it fits, but is no faster for such a call",
        **dict.fromkeys(("attention, prefill", "attention, MLA", "matmul, 16 bits", "matmul, FP8"), "hopper"),
        **dict.fromkeys(("attention, append", "attention, merge", "attention, RoPE"), "triton"),
        "matmul, FP4 weights": "portable; not hopper: it has no FP4 weights",
        **dict.fromkeys(("quantizing", "generated, GPU"), "triton"),
        "generated, CPU": "interpreter; as the setting cpu_backend asks",
    }


@pytest.mark.parametrize(
    ("target", "family", "verdict"),
    [
        ("sm_107", "attention, prefill", "triton; not hopper: it is for sm_90, not sm_107$"),
        ("sm_130", "matmul, FP8", "portable; not hopper: it is for sm_90, not sm_130$"),
        ("gfx1250", "attention, MLA", "triton; not hopper"),
        ("gfx1250", "matmul, FP8", "portable; not hopper: .*; widened to fp16"),
        ("sm_80", "quantizing", "triton; FP8 is converted in software"),
        ("sm_75", "attention, MLA", r"torch; .*not triton: its smallest tile needs \d+ bytes of shared memory"),
        ("sm_75", "matmul, 16 bits", r"none; .*not portable: it is for sm_80\+"),
        ("cpu", "attention, RoPE", "torch$"),
    ],
)
def test_the_back_ends_of_other_devices(target, family, verdict):
    assert re.match(verdict, families(back_ends(ferrule.device(target)))[family])


@pytest.mark.parametrize("family", ["matmul, FP8", "quantizing"])
def test_the_cpu_takes_pytorch_unless_the_interpreter_is_forced(family):
    assert families(back_ends(ferrule.device("cpu")))[family].endswith("as the setting cpu_backend asks")
    with ferrule.settings(cpu_backend="auto"):
        assert families(back_ends(ferrule.device("cpu")))[family] == "torch"


def test_why_generated_operators_are_interpreted(monkeypatch):
    monkeypatch.setattr("ferrule.codegen.cpu.machine_code._halide_version", lambda: "")
    with ferrule.settings(cpu_backend="auto"):
        verdict = families(back_ends(ferrule.device("cpu")))["generated, CPU"]
    assert verdict.startswith("interpreter; not halide: Halide cannot be imported")


def test_having_no_gpu_is_only_a_note(monkeypatch):
    monkeypatch.setattr("ferrule.triton_api.driver.active", lambda: None)
    failed, report = doctor()
    assert not failed and "no GPU found" in report and "nvidia-smi" in report


def test_a_misspelt_variable_and_a_missing_extra_are_notes(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    checks = ["settings", "CPU", "models"]
    monkeypatch.setattr("ferrule.cli.doctor._CHECKS", [row for row in _CHECKS if row[0] in checks])
    monkeypatch.setattr(importlib.metadata, "version", absent)
    monkeypatch.setenv("FERRULE_CACHEDIR", "/data")
    failed, report = doctor()
    assert not failed and re.findall(r"^note +(\w+)", report, re.MULTILINE) == checks
    assert "ignored: FERRULE_CACHEDIR" in report and "ferrule[cpu]" in report and "ferrule[models]" in report


def broken(*_):
    raise RuntimeError("it is broken")


@pytest.mark.parametrize(
    ("target", "value", "checks", "words"),
    [
        ("torch.__version__", "2.9.1", ["versions"], "pip install 'torch>=2.11'"),
        ("ferrule.triton_api.VERSION", "3.10.0", ["versions"], "triton 3.10.0"),
        ("ferrule.triton_api.driver.active", broken, ["driver", "compiler"], "nvidia-smi"),
        ("ferrule.launch.tensors.accessors", lambda _: None, ["extension"], "Install ferrule again"),
    ],
)
def test_a_broken_part_is_named_with_its_remedy(monkeypatch, target, value, checks, words):
    monkeypatch.setattr(target, value)
    failed, report = doctor()
    assert failed == checks and words in report


@pytest.mark.parametrize(("variable", "check"), [("CC", "C compiler"), ("TRITON_CACHE_DIR", "binaries")])
def test_a_variable_that_points_nowhere(monkeypatch, tmp_path, variable, check):
    (tmp_path / "file").touch()
    monkeypatch.setenv(variable, str(tmp_path / "file/beneath"))
    failed, report = doctor()
    assert failed == [check] and "file/beneath" in report and variable in report


def test_workers_that_cannot_start(monkeypatch):
    monkeypatch.setattr(pool, "_pool", pool.Pool())
    monkeypatch.setattr("sys.executable", "/bin/false")
    failed, report = doctor()
    assert failed == ["compiler"] and "the worker process did not start" in report


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("BEGIN IMMEDIATE", "database is locked"),
        ("UPDATE ferrule_version SET version = 9", "its format is version 9"),
        ("DROP TABLE ferrule_timings", "no such table"),
        ("PRAGMA writable_schema = 1; UPDATE sqlite_master SET rootpage = 99 WHERE type = 'index'", "malformed"),
    ],
)
def test_a_faulty_store(cache_dir, monkeypatch, statement, words):
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.05)
    database.Database(file := cache_dir / "tuning.db")
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as connection:
        for part in statement.split(";"):
            connection.execute(part)
        failed, report = doctor()
    assert failed == ["store"] and words in report and str(file) in report


def test_a_missing_database_driver_shows_no_password(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with ferrule.settings(db_url="postgresql+psycopg://me:hunter2@127.0.0.1:1/db"):
        failed, report = doctor()
    assert failed == ["store"] and "install that database driver" in report and "hunter2" not in report


def test_a_missing_extension_hides_no_other_check(run_python):
    source = """
        import sys
        sys.modules["ferrule.launch._native"] = None
        from ferrule.cli import main
        main()
    """
    done = run_python(source, "doctor", check=False)
    assert (
        done.returncode == 1 and re.findall(r"FAIL +(\w+)", done.stdout) == ["extension"] and "winners" in done.stdout
    )


def test_a_bad_setting(run_python):
    done = run_python("from ferrule.cli import main; main()", "doctor", check=False, FERRULE_VERIFY="maybe")
    assert done.returncode == 1 and "FERRULE_VERIFY must be true or false, not 'maybe'" in done.stdout
