"""NVIDIA's compute-sanitizer over the generated, attention and matmul kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SANITIZER = shutil.which("compute-sanitizer")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")]


def sanitized(tool, group):
    options = ["--tool", tool, "--error-exitcode=9", "--target-processes=application-only", "--print-limit=8"]
    options += ["--report-api-errors=no", "--show-backtrace=no"]
    options += [f"--kernel-name-exclude=kns={part}" for part in ("_Z", "xmma", "nvjet")]  # torch's and cuBLAS's kernels
    # Inside torch's pools an overrun would land in a neighbour.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [SANITIZER, *options, sys.executable, "-m", "tests.gpu.programs.awkward", group]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True, timeout=600
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("group", ["generated", "attention", "products"])
def test_nothing_is_found(tool, group):
    status, output = sanitized(tool, group)
    assert status == 0 and "SUMMARY: 0 " in output, output


def test_an_overrun_is_found():
    status, output = sanitized("memcheck", "overrun")
    assert status and "Invalid __global__ write of size 2" in output, output
