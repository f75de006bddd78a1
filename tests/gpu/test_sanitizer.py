"""NVIDIA's compute-sanitizer over the generated, attention and matmul kernels."""

import linecache
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ferrule

SANITIZER = shutil.which("compute-sanitizer")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")]


GROUPS, TOOLS = ["generated", "attention", "products"], ["memcheck", "racecheck"]
# Racecheck does not follow two handovers in Hopper's attention, though barriers order both in the PTX: Triton's own, of
# each warp's role, and that of MLA's factors, where one thread arrives at an mbarrier for its group after a `bar.sync`.
UNFOLLOWED = ("def attend_on_hopper(", "handover.factors.load(")


def sanitized(tool, group):
    options = ["--tool", tool, "--error-exitcode=9", "--target-processes=application-only", "--print-limit=100"]
    # Several may run at once.
    options += [f"--port={30000 + 200 * [*GROUPS, 'overrun'].index(group) + 100 * TOOLS.index(tool)}"]
    options += ["--report-api-errors=no", "--show-backtrace=no"]
    options += [f"--kernel-name-exclude=kns={part}" for part in ("_Z", "xmma", "nvjet")]  # torch's and cuBLAS's kernels
    # Inside torch's pools an overrun would land in a neighbour.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [SANITIZER, *options, sys.executable, "-m", "tests.gpu.programs.awkward", group]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True, timeout=300
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("group", GROUPS)
def test_no_access_is_out_of_bounds(group):
    status, output = sanitized("memcheck", group)
    assert status == 0 and "ERROR SUMMARY: 0 errors" in output, output


@pytest.mark.parametrize("group", GROUPS)
def test_no_race_is_found(group):
    _, output = sanitized("racecheck", group)
    folder = Path(ferrule.__file__).parent / "attention/hopper"
    # Either access may be named first.
    reports = [re.findall(r"Read access at attend_on_hopper\S+ in (\S+):(\d+)", each) for each in output.split("Race ")]
    known = [
        reads
        for reads in reports
        if reads
        and all(any(text in linecache.getline(str(folder / f), int(line)) for text in UNFOLLOWED) for f, line in reads)
    ]
    assert f"{group} ran" in output and f"RACECHECK SUMMARY: {len(known)} hazard" in output, output


def test_an_overrun_is_found():
    status, output = sanitized("memcheck", "overrun")
    assert status and "Invalid __global__ write of size 2" in output, output
