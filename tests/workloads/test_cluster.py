"""`ferrule tune --ray` on a real, local Ray. Its GPUs exist only in name, so the interpreter runs the trials."""

import importlib.util
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from .test_offline import Gated, customize, is_running, query, tune, wait_for

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the trials would run on the GPU")

TWO_MODELS = """
import os, sys
if "ferrule.workloads.trial_process" in sys.orig_argv:
    from ferrule.hardware.runtime import CPU

    object.__setattr__(CPU, "model", "model " + "AAB"[int(os.environ["CUDA_VISIBLE_DEVICES"])])
"""
HEAD = """
import ray, sys
cluster = ray.init("local", num_cpus=0, num_gpus=3, include_dashboard=False, object_store_memory=80 << 20,
                   _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1])
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cluster(lacking, tmp_path, monkeypatch, pytestconfig):
    if not importlib.util.find_spec("ray"):
        lacking("Ray, from the `ray` extra")
    customize(tmp_path, monkeypatch, pytestconfig, TWO_MODELS)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every address on the loopback
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))  # or Ray would leave one in the home folder
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Its sockets need a short path.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen([sys.executable, "-c", HEAD, folder], **pipes) as head,
    ):
        monkeypatch.setenv("RAY_ADDRESS", head.stdout.readline().strip())
        yield


@pytest.mark.services
def test_each_model_gets_every_key_and_a_lost_worker_loses_nothing(
    cluster, recording, file, tmp_path, cache_dir, monkeypatch
):
    workload = Gated(recording, tmp_path, monkeypatch, keys=3, free=0)
    command = [sys.executable, "-m", "ferrule", "tune", "--ray", file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            wait_for(lambda: len(set(workload.trials())) == 3 or process.poll() is not None)
            assert process.poll() is None, process.stdout.read()
            victim = workload.trials()[0]
            actor = int(Path(f"/proc/{victim}/stat").read_text().rpartition(")")[2].split()[1])
            os.kill(actor, signal.SIGKILL)
            wait_for(lambda: not is_running(victim))
        finally:
            workload.let_go()
        output = process.communicate(timeout=240)[0]
    assert process.returncode == 0 and "lost a worker" in output and "6 tuned, 0 already stored, 0 failed" in output
    winners = query(cache_dir, "SELECT device, count(winner) FROM ferrule_problems GROUP BY device")
    assert winners == [("model A", 3), ("model B", 3)]
    assert query(cache_dir, "SELECT DISTINCT status FROM ferrule_timings") == [("timed",)]
    assert len(workload.trials()) == 2 * 3 * 3 + 1
    wait_for(lambda: not any(map(is_running, workload.trials())))


def test_without_ray_it_says_what_to_install(recording, file, monkeypatch):
    with recording():
        monkeypatch.setitem(sys.modules, "ray", None)
    assert tune(file, "--ray") == (1, "ferrule: --ray needs Ray. Install ferrule with its `ray` extra.\n")
