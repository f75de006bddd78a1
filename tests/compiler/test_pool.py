import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.compiler import pool
from ferrule.hardware import host
from tests.kernel.helpers import Bench, add_one, configs, winner

HANGS, ABORTS, RAISES, ASSERTS = 64, 128, 256, 512


@triton.constexpr_function
def upset_the_compiler(block):
    from os import getpid, kill  # Triton refuses functions that are global
    from time import sleep

    if block == 64:
        sleep(600)
    if block == 128:
        kill(getpid(), signal.SIGKILL)
    if block == 256:
        raise ValueError("out of sorts")
    return block


def fragile(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 512, "not this size")
    tl.store(x + tl.arange(0, BLOCK), upset_the_compiler(BLOCK))


def tune(standin, *blocks):
    kernel = ferrule.autotune(configs(blocks), ["n"], do_bench=(bench := Bench(1000)))(ferrule.jit(fragile))
    kernel[bench.grid](standin.tensor(1024), 100)
    return kernel


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def all_end(pids):
    give_up = time.monotonic() + 60
    while any(map(is_running, pids)) and time.monotonic() < give_up:
        time.sleep(0.05)
    return not any(map(is_running, pids))


@pytest.mark.versions
def test_configs_that_break_the_compiler_are_skipped(standin, warnings_logged):
    assert winner(tune(standin, ABORTS, 16, RAISES, ASSERTS, 32)) == 32
    (warning,) = warnings_logged()
    assert "BLOCK=128" in warning and "the compiler process died of SIGKILL" in warning


@pytest.mark.versions
def test_when_none_is_left_the_error_lists_each_reason(standin):
    with pytest.raises(ferrule.FerruleError) as caught:
        tune(standin, ABORTS, RAISES, ASSERTS)
    head, *lines, _ = str(caught.value).splitlines()
    assert head == "fragile: none of its 3 configs can be used."
    reasons = ["died of SIGKILL", "out of sorts", "not this size"]
    assert [reason for reason, line in zip(reasons, lines, strict=True) if reason in line] == reasons


@pytest.mark.versions
def test_a_compile_that_hangs_ends_at_the_deadline(standin):
    """On a busy machine the other config may pass the deadline too."""
    reason = r"BLOCK=64.*deadline of 0.5 s \(compile_deadline\)"
    with ferrule.settings(compile_deadline=0.5), pytest.raises(ferrule.FerruleError, match=reason):
        tune(standin, HANGS, RAISES)
    assert winner(tune(standin, 16, 32)) == 32


def test_a_killed_server_is_replaced(only_workers_compile):
    def compile_block(block):
        return ferrule.compile_async(ferrule.jit(add_one), torch.float32, 3, block, target="sm_90")[0].result()

    compile_block(16)
    shared = pool.shared_pool()
    pids = [shared._server.pid, *(worker.pid for worker in list(shared._workers.values()) if worker.pid)]
    shared._server.kill()
    assert all_end(pids)
    assert compile_block(32).asm["cubin"]


def test_what_cannot_be_sent_is_compiled_here_with_one_warning(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "binaries"))

    class Unsendable:
        def __init__(self):
            self.lock, self.value = threading.Lock(), 3

    @ferrule.autotune(configs((16, 32)), [])
    @ferrule.jit
    def kernel(x, OPTIONS: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(x, BLOCK)

    assert all(future.result() for future in ferrule.compile_async(kernel, torch.int32, Unsendable(), target="sm_90"))
    (warning,) = warnings_logged()
    assert "kernel is compiled in this process" in warning and "lock" in warning


def test_a_kernel_compiles_even_if_no_worker_can_start(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "binaries"))
    monkeypatch.setattr(pool, "_pool", pool.Pool())
    monkeypatch.setattr("sys.executable", str(tmp_path / "no-python"))
    assert ferrule.compile_async(ferrule.jit(add_one), torch.float32, 3, 16, target="sm_90")[0].result()
    assert ["no worker could be started" in warning for warning in warnings_logged()] == [True]


def test_forking_ahead_keeps_the_reason_why_no_worker_can_start(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", str(tmp_path / "no-python"))
    monkeypatch.setattr(pool, "start_thread", lambda name, mind: True)
    workers = pool.Pool()
    workers.start(expected=2)
    workers._supervise()  # to its end, which comes once nothing is left to wait for
    kind, why = workers.submit(()).result()
    assert kind == "unfit" and "no-python" in why


def test_cores_memory_and_ranks_cap_the_workers(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 16)
    for gibibytes, ranks, wanted, expected in [
        (100, "", None, 16),
        (5, "", None, 5),
        (0, "", None, 1),
        (100, "8", None, 2),
        (8, "4", None, 2),
        (100, "", 3, 3),
        (2, "", 3, 2),
    ]:
        monkeypatch.setattr(host, "available_memory", lambda size=gibibytes << 30: size)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        with ferrule.settings(compile_workers=wanted):
            assert pool.worker_limit() == expected


@pytest.mark.parametrize(("gibibytes", "expected"), [(1, 1), (64, 3)])
def test_the_pool_runs_as_many_workers_as_the_limit(monkeypatch, only_workers_compile, gibibytes, expected):
    monkeypatch.setattr(host, "available_memory", lambda: gibibytes << 30)
    kernel = ferrule.autotune(configs(2**power for power in range(1, 7)), [])(ferrule.jit(add_one))
    with ferrule.settings(compile_workers=3):
        assert all(future.result() for future in ferrule.compile_async(kernel, torch.float32, 3, target="sm_90"))
    assert len(pool.shared_pool()._workers) == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 900, "memory.current": 500, "memory.stat": "inactive_file 100", "cpu.max": "150 100"}),
        (
            "0::/slurm/job/step",
            {"slurm/job/memory.max": 900, "slurm/job/memory.current": 400, "slurm/cpu.max": "2 1"}
            | {"slurm/job/step/memory.max": "max", "slurm/job/step/cpu.max": "max 100000"},
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {"memory/job/memory.limit_in_bytes": 900, "memory/job/memory.usage_in_bytes": 400}
            | {"cpu/job/cpu.cfs_quota_us": 200, "cpu/job/cpu.cfs_period_us": 100},
        ),
    ],
)
def test_a_containers_or_jobs_limits_are_obeyed(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "self/cgroup": membership, "meminfo": "MemAvailable: 1000 kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (host.available_memory(), host.usable_cores()) == (500, 2)


@pytest.mark.versions
def test_an_awkward_script_without_a_main_guard_compiles_in_workers_also_after_a_fork(run_python, tmp_path):
    done = run_python(
        """
        import os, resource, signal, socket, sys
        import torch, triton, triton.language as tl, ferrule

        print("started", flush=True)
        os.chdir(os.path.dirname(__file__))
        open("select.py", "w").write("raise SystemExit('shadowed')")
        socket.setdefaulttimeout(5)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2048)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        held = [os.dup(0) for _ in range(most - 200)]
        triton.compiler.ASTSource.make_ir = None  # this process cannot compile

        @ferrule.jit
        def kernel(x, N: tl.constexpr):
            tl.store(x, N)

        def build(n):
            ferrule.compile_async(kernel, torch.int32, n, target="sm_90")[0].result()
            print("built", n, flush=True)

        build(1)
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        build(2)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if os.fork() == 0:
            build(3)
            sys.exit()
        os.wait()
        build(4)
        """,
        TRITON_CACHE_DIR="relative",
        PYTHONWARNINGS="ignore:This process",  # Python 3.12 warns of any fork beside a thread
        TRITON_DEFAULT_FP_FUSION="1",  # Triton 3.9 warns while it is unset
    )
    assert done.stdout.split("\n") == ["started", "built 1", "built 2", "built 3", "built 4", ""] and not done.stderr


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_no_worker_outlives_its_parent(run_python, tmp_path, ending):
    done = run_python(
        f"""
        import os, signal, sys, time
        import torch, triton, triton.language as tl, ferrule

        NOTE = sys.argv[1]

        @triton.constexpr_function
        def hang():
            from os import getpid, getppid, symlink
            from time import sleep

            symlink("%d %d" % (getpid(), getppid()), NOTE)
            sleep(600)

        @ferrule.jit
        def kernel(x):
            hang()

        (future,) = ferrule.compile_async(kernel, torch.int32, target="sm_90")
        while not os.path.islink(NOTE) and not future.done():
            time.sleep(0.05)
        {ending}
        """,
        note := tmp_path / "pids",
        check=False,
        TRITON_DEFAULT_FP_FUSION="1",  # Triton 3.9 warns while it is unset
    )
    assert not done.stderr and all_end(os.readlink(note).split())
