"""Workloads and the profiler on a real GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import ferrule
from ferrule.launch import activity
from ferrule.workloads.profiler import Profiler
from tests.workloads.conftest import file, recording  # noqa: F401
from tests.workloads.test_offline import record_armed, statuses, tune

pytestmark = pytest.mark.gpu
PROGRAMS = Path(__file__).with_name("programs")


def command(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "ferrule", *map(str, arguments)],
        env={name: value for name, value in {**os.environ, **variables}.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=400,
    )
    print(done.stdout, done.stderr, sep="")
    assert done.returncode == 0
    return done.stdout


def test_a_warmed_frozen_fla_compiles_times_and_loads_nothing(file, tmp_path, cache_dir):  # noqa: F811
    pytest.importorskip("fla")
    saved = tmp_path / "saved.pt"
    command("run", "--record", file, PROGRAMS / "fla_delta_rule.py", saved, FERRULE_MODE="frozen")
    expected = torch.load(saved)["tensors"]
    assert "0 already stored, 0 failed" in command("tune", file)
    assert "rejected" not in command("db", "export", "-")
    server = {"TRITON_CACHE_DIR": str(tmp_path / "binaries"), "FERRULE_MODE": "frozen"}
    command("warm", file, **server)
    strict = {"FERRULE_ON_MISS": "raise", "FERRULE_ON_COMPILE": "raise"}
    seen = json.loads(command("run", PROGRAMS / "fla_serving.py", saved, file, **server, **strict).splitlines()[-1])
    assert seen.pop("binaries") >= 9 and not any(seen.values()), seen
    for name, tensor in torch.load(saved)["tensors"].items():
        assert (tensor - expected[name]).float().norm() < 0.05 * expected[name].float().norm(), name


def test_tune_survives_a_config_that_overruns_and_one_that_never_ends(recording, file, cache_dir, run_python):  # noqa: F811
    troubles = "none", "overruns", "hangs", "none"
    record_armed(recording, file, *troubles, device="cuda")
    code, output = tune(file)  # a shorter deadline might not cover torch's loading of its own kernels
    assert code == 0 and "illegal memory access" in output and "ran for over 10 s" in output
    assert statuses(cache_dir) == {8: "timed", 16: "fatal", 32: "fatal", 64: "timed"}
    server = f"""
        import torch
        from tests.workloads.kernels import cover, troubled

        x, out = torch.rand(200, device="cuda"), torch.zeros(200, device="cuda")
        troubled(*{troubles})[cover](x, out, 200, torch.ones(1, dtype=torch.int32, device="cuda"))
        assert torch.equal(out, x)
    """
    run_python(server, FERRULE_MODE="frozen", FERRULE_ON_MISS="raise")


def test_a_warmed_server_that_uses_torch_compile_finds_its_winners_and_its_workers_binaries(file, tmp_path):  # noqa: F811
    program, clean = PROGRAMS / "beside_torch_compile.py", {"TRITON_PTXAS_PATH": None}
    command("run", "--record", file, program, "record", FERRULE_MODE="frozen", **clean)
    assert "1 tuned" in command("tune", file, **clean)
    command("run", "--warm", file, program, "serve", TRITON_CACHE_DIR=str(tmp_path / "binaries"), **clean)


def test_the_profiler_sees_a_copy_near_the_peak_and_leaves_the_host_out(monkeypatch):
    @ferrule.pointwise
    @triton.jit
    def large(a):
        return a + 1

    @ferrule.pointwise
    @triton.jit
    def small(a):
        return a + 1

    monkeypatch.setattr(activity, "profiler", Profiler())
    x = torch.zeros(1 << 28, device="cuda")
    for _ in range(10):
        large(x), small(x[:16])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = small(x[:16])
    graph.replay()
    rows = {row.kernel: row for row in activity.profiler.rows()}
    assert (rows["small_flat"].calls, rows["small_flat"].captured, captured.sum().item()) == (10, 1, 16)
    assert 0.3 < rows["large_flat"].share_of_bandwidth < 1
    assert rows["small_flat"].mean_us < rows["large_flat"].mean_us / 20
