"""`ferrule tune`, with real trial processes. They run the kernels in the interpreter, or on the stand-in driver."""

import contextlib
import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import triton
import triton.language as tl
from typer.testing import CliRunner

import ferrule
from ferrule import cli
from ferrule.workloads import offline_sweep, tensor_specs

from .kernels import blocks, cover, doubler, gatherer, troubled

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the trials would run on the GPU")


def tune(file, *options):
    result = CliRunner().invoke(cli.app, ["tune", str(file), *options], catch_exceptions=False)
    return result.exit_code, result.output


def query(cache_dir, text):
    with contextlib.closing(sqlite3.connect(cache_dir / "tuning.db", timeout=30)) as connection:
        return connection.execute(text).fetchall()


def statuses(cache_dir, kernel="copy"):
    """By block."""
    join = "ferrule_timings t JOIN ferrule_problems p ON p.id = t.problem"
    rows = query(cache_dir, f"SELECT config, status FROM {join} WHERE kernel = '{kernel}'")
    return {json.loads(config)["BLOCK"]: status for config, status in rows}


def record_armed(recording, file, *troubles, sizes=(200,), device="cpu"):
    """Recorded unarmed, and then armed in the file."""
    with recording(), ferrule.settings(mode="frozen"):
        for n in sizes:
            x, armed = torch.ones(2, n, device=device), torch.zeros(1, dtype=torch.int32, device=device)
            troubled(*troubles)[cover](x[0].clone(), x[1].clone(), n, armed)
    file.write_text(file.read_text().replace('"contents":"AAAAAA=="', '"contents":"AQAAAA=="'))


def wait_for(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.02)
    return found


def test_what_it_stores_is_what_the_program_looks_for(recording, file, cache_dir):
    def zero(arguments):
        arguments["out"].zero_()

    def fitting(configs, arguments, **_):
        return configs[arguments["n"] % 2 :: 2]

    def program():
        rows = torch.arange(1, 11)
        gatherer(policy=("descent", {"radius": 2}))[cover](torch.rand(10), rows, torch.zeros(10), 10)
        checked = doubler(blocks(16, 32, pre_hook=zero), reference=lambda arguments: 2 * arguments["x"])
        timed = doubler(do_bench=lambda run, quantiles: (run(), 5.0)[1])
        pruned = doubler(blocks(8, 16, 32, 64), strategy="log", prune_configs_by={"early_config_prune": fitting})
        for kernel, n in [(checked, 64), (checked, 100), (timed, 7), (pruned, 40), (pruned, 41)]:
            kernel[cover](torch.ones(n), torch.zeros(n), n)

    with recording(), ferrule.settings(mode="frozen"):
        program()
    code, output = tune(file)
    assert code == 0 and "6 tuned, 0 already stored, 0 failed" in output
    checks = {checked.split()[0] for (checked,) in query(cache_dir, "SELECT checked FROM ferrule_problems")}
    assert checks == {"peers", "reference"}
    assert query(cache_dir, "SELECT count(*) FROM ferrule_timings WHERE median_us = 5000") == [(3,)]
    kept = "SELECT id, winner FROM ferrule_problems ORDER BY id", "SELECT * FROM ferrule_timings ORDER BY 1, 2"
    before = [query(cache_dir, text) for text in kept]
    program()  # which checks each winner on its own data, and times nothing
    assert [query(cache_dir, text) for text in kept] == before
    assert not query(cache_dir, "SELECT * FROM ferrule_problems WHERE checked LIKE '%made-up%'")


@ferrule.jit
def largest(x, out, n, BLOCK: tl.constexpr):
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        best = tl.maximum(best, tl.load(x + at, at < n, other=0.0))  # wrong for negative rows, unless BLOCK divides n
    tl.store(out, tl.max(best))


def test_a_winner_from_made_up_data_is_checked_on_its_first_real_call(recording, file):
    def program():
        kernel, out = ferrule.autotune(blocks(2, 4, 128), ["n"])(largest), torch.empty(1)
        kernel[(1,)](-1 - torch.arange(96.0), out, 96)
        return out.item()

    with recording(), ferrule.settings(mode="frozen"):
        program()
    code, output = tune(file)
    assert code == 0 and "BLOCK=128" in output
    assert program() == -1
    with ferrule.settings(mode="frozen", on_miss="raise"):
        assert program() == -1


def test_configs_that_crash_hang_overrun_or_are_wrong_are_recorded(recording, file, cache_dir):
    record_armed(
        recording, file, "none", "crashes", "hangs", "overruns", "leaves a tail", "none", "none", sizes=(200, 201)
    )
    with ferrule.settings(trial_deadline=5):
        code, output = tune(file)
    assert code == 0 and "2 tuned" in output
    assert statuses(cache_dir) | {128: None} == {
        8: "timed",
        16: "fatal",
        32: "fatal",
        64: "failed",
        128: None,
        256: "timed",
        512: "timed",
    }
    assert output.count("died of SIGABRT") == output.count("ran for over 5 s (trial_deadline)") == 1
    assert not query(cache_dir, """SELECT * FROM ferrule_problems WHERE winner LIKE '%"TROUBLE":3%'""")


def test_no_config_is_condemned_when_none_runs_on_the_made_up_data(recording, file, cache_dir, monkeypatch):
    monkeypatch.setattr(offline_sweep, "_MAX_BLAMED_BEFORE_A_RUN", 1)
    record_armed(recording, file, "crashes", "none")
    held = torch.zeros(1)
    with recording(), ferrule.settings(mode="frozen"):
        doubler(post_hook=lambda arguments, exception: held.zero_())[cover](held, held, 1)
        doubler(post_hook=lambda arguments, exception: 1 / 0)[cover](torch.ones(2), torch.ones(2), 2)
    code, output = tune(file)
    assert code == 1 and "0 tuned, 0 already stored, 3 failed" in output and statuses(cache_dir) == {8: "aborted"}
    assert "each ended a process" in output and "holds a tensor. Run the program" in output and "ZeroDivision" in output


def evenly(run, quantiles):
    """Under which the first config wins, unless it is rejected."""
    run()
    return 1.0


def test_made_up_data_and_recorded_heuristics_count_against_no_good_config(recording, file, cache_dir, monkeypatch):
    @ferrule.autotune(blocks(64, 32, 16, 8), [], do_bench=evenly)
    @ferrule.jit
    def split(x, out, n, BLOCK: tl.constexpr):
        part = tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))
        if BLOCK == 64:
            tl.store(out, part)
        else:
            tl.atomic_add(out, part)

    @ferrule.autotune(blocks(8, 16, 64), [])
    @ferrule.heuristics({"BLOCK": lambda a: min(a["BLOCK"], 32), "num_warps": lambda a: a["BLOCK"] // 8})
    @ferrule.jit
    def capped(out, n, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)

    @ferrule.autotune(blocks(16, 8, 4, 2), [], do_bench=evenly)
    @ferrule.jit
    def scatter(x, rows, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        at = 15 - at if BLOCK == 16 else at
        tl.store(out + tl.load(rows + at), tl.load(x + at))

    monkeypatch.setattr(tensor_specs, "MAX_CONTENT_BYTES", 64)
    with recording(), ferrule.settings(mode="frozen"):
        split[cover](torch.rand(64), torch.zeros(1), 64)
        capped[cover](torch.zeros(64), 64)
        scatter[cover](torch.rand(16), torch.arange(16), torch.zeros(16), 16)
        stacked = ferrule.autotune([triton.Config({"n": n}, None, None, None) for n in (1, 2)], [])
        stacked(gatherer())[cover](torch.rand(2), torch.arange(1, 3), torch.zeros(2))
    code, output = tune(file)
    assert code == 1 and "3 tuned, 0 already stored, 2 failed" in output
    assert {*statuses(cache_dir, "split").values(), *statuses(cache_dir, "capped").values()} == {"timed"}
    assert statuses(cache_dir, "scatter")[16] == "aborted" and "were not recorded. Run the program" in output
    assert "beneath its tuner lies another" in output


def needs_real_data(arguments):
    if arguments["x"][0] < 1:
        os.abort()


def test_timings_of_real_data_do_not_vouch_for_made_up_data(recording, file, cache_dir):
    x, out = torch.ones(64), torch.zeros(64)
    doubler(blocks(16, 32, pre_hook=needs_real_data))[cover](x, out, 64)
    before = query(cache_dir, "SELECT winner, search FROM ferrule_problems")
    with recording(), ferrule.settings(mode="frozen"):
        doubler(blocks(16, 32, 64, pre_hook=needs_real_data))[cover](x, out, 64)
    code, output = tune(file)
    assert code == 1 and "cannot run on made-up data" in output and "never run again" not in output
    assert statuses(cache_dir, "double") == {16: "timed", 32: "timed", 64: "aborted"}
    assert query(cache_dir, "SELECT winner, search FROM ferrule_problems") == before


SLOW = """
import pathlib, time, torch
from tests.workloads.kernels import blocks, cover, doubler

def bench(run, quantiles):
    run()
    with open({log!r}, "a") as log:
        print(__import__("os").getpid(), file=log)
    while len(open({log!r}).readlines()) > {free} and not pathlib.Path({log!r} + ".go").exists():
        time.sleep(0.01)
    return 1.0

kernel = doubler(blocks(16, 32, 64), do_bench=bench)
for n in range(1, {keys} + 1):
    kernel[cover](torch.ones(n), torch.ones(n), n)
"""


class Gated:
    """A workload of three configs a key, whose trials wait after the first few until they are let go."""

    def __init__(self, recording, folder, monkeypatch, keys, free):
        monkeypatch.setenv("FERRULE_TRIAL_DEADLINE", "600")  # a trial waits while other processes start
        self._log = folder / "trials.log"
        self._log.touch()
        (source := folder / "slow.py").write_text(SLOW.format(log=str(self._log), keys=keys, free=free))
        with recording(), ferrule.settings(mode="frozen"):
            exec(compile(source.read_text(), str(source), "exec"), {"__name__": "__main__"})

    def trials(self):
        """The process of each."""
        return list(map(int, self._log.read_text().split()))

    def let_go(self):
        self._log.with_suffix(".log.go").touch()


def is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.usefixtures("ctrl_c")
def test_progress_on_a_terminal_and_resuming_after_ctrl_c(recording, file, tmp_path, cache_dir, monkeypatch):
    workload = Gated(recording, tmp_path, monkeypatch, keys=2, free=5)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "ferrule", "tune", file]
    process = subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm", "COLUMNS": "200"})
    os.close(terminal)
    shown = b""
    while not (b"2/3" in shown.rpartition(b"tuned:")[2] and b"tuned:" in shown and len(workload.trials()) == 6):
        shown += os.read(screen, 1 << 16)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):
        while True:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert process.wait() == 130 and b"to resume" in shown and b"Traceback" not in shown
    assert not is_running(workload.trials()[0]) and not query(cache_dir, "SELECT * FROM ferrule_leases")
    workload.let_go()
    code, output = tune(file)
    assert (code, len(workload.trials())) == (0, 7) and "1 tuned, 1 already stored" in output


ON_THE_STAND_IN = """
import sys
if "ferrule.workloads.trial_process" in sys.orig_argv:
    from tests.workloads.on_the_standin import standin
    from tests.standin import driver

    standin.names = ["Stand-in A", "Stand-in B"]
    faulted = []

    def synchronize(self):
        faulted.extend(launch for launch in standin.take() if (launch.device, launch.grid[0]) == (1, 2))
        if faulted:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    driver.Event.synchronize = synchronize
"""


def customize(folder, monkeypatch, pytestconfig, source):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(textwrap.dedent(source))
    paths = [str(folder / "site"), str(pytestconfig.rootpath)]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *paths])))
    for path in paths:
        monkeypatch.syspath_prepend(path)


@pytest.mark.versions
def test_every_local_gpu_is_used_and_a_device_fault_is_survived(
    standin, recording, file, tmp_path, monkeypatch, pytestconfig
):
    customize(tmp_path, monkeypatch, pytestconfig, ON_THE_STAND_IN)
    standin.names = ["Stand-in A", "Stand-in B"]
    with recording(), ferrule.settings(mode="frozen"):
        doubler()[cover](x := standin.tensor(64), x, 64)
    code, output = tune(file)
    assert code == 0 and "2 tuned" in output and output.count("never run again: BLOCK=32") == 1
    with ferrule.settings(mode="frozen", on_miss="raise", on_compile="raise"):
        for device in (0, 1):
            doubler()[cover](x := standin.tensor(64, device=device), x, 64)
    assert standin.take()[-1].grid[0] != 2


def test_a_store_that_would_not_keep_the_results_is_refused(recording, file, tmp_path):
    with recording():
        pass
    assert tune(file) == (0, "0 tuned, 0 already stored, 0 failed\n")
    (tmp_path / "other.db").write_text("no database " * 99)
    for change in ({"disable_caches": True}, {"db_url": f"sqlite:///{tmp_path}/other.db"}):
        with ferrule.settings(**change):
            code, output = tune(file)
        assert code == 1 and ("DISABLE_CACHES" in output or "other.db: file is not a database" in output)


def test_a_process_that_cannot_start_is_an_error(recording, file, tmp_path, monkeypatch, pytestconfig):
    record_armed(recording, file, "none", "none")
    customize(tmp_path, monkeypatch, pytestconfig, "import os; os._exit(3)")
    code, output = tune(file)
    assert code == 1 and "did not start: the process died with status 3" in output
