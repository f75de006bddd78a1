"""The variable is set as `torch.compile` sets it, to Triton's own assembler under torch's path and another version."""

import pytest
import triton

from tests.standin import real_driver_exists

pytestmark = [pytest.mark.versions, pytest.mark.skipif(real_driver_exists(), reason="needs the stand-in driver")]

ASSEMBLER = """#!/bin/sh
if [ "$1" = --version ]; then "{real}" --version | sed 's/^Built on/Rebuilt on/'; exit; fi
echo "$@" >> "$0.log"
exec "{real}" "$@"
"""
PROGRAM = """
import os, sys
import torch, triton, ferrule
from tests.kernel.helpers import Bench, tuned
from tests.standin import activate

standin = activate()
standin.capabilities[0] = 8, 0  # from Triton 3.9, later ones have an assembler of their own
triton.compiler.ASTSource.make_ir = None  # this process cannot compile
if sys.argv[2] == "late":
    triton.compiler.make_backend(triton.runtime.driver.active.get_current_target()).hash()  # as any first launch does
os.environ["TRITON_PTXAS_PATH"] = sys.argv[1]
kernel = tuned(bench := Bench())
with ferrule.settings(mode="frozen", on_miss="raise"):
    try:
        kernel[bench.grid](standin.tensor(100), 100)
    except ferrule.errors.FrozenError as error:
        print(error)
kernel[bench.grid](standin.tensor(100), 100)
"""


@pytest.mark.parametrize("when", ["first", "late"])
def test_workers_use_the_assembler_that_their_parent_names_binaries_after(run_python, tmp_path, when):
    path = tmp_path / "torch/bin/ptxas"
    path.parent.mkdir(parents=True)
    path.write_text(ASSEMBLER.format(real=triton.knobs.nvidia.ptxas.path))
    path.chmod(0o755)
    done = run_python(PROGRAM, path, when, TRITON_CACHE_DIR=str(tmp_path / "binaries"), TRITON_DEFAULT_FP_FUSION="1")
    assert "has no stored winner" in done.stdout and not done.stderr
    assert path.with_suffix(".log").exists() == (when == "first")
    assert (f"only what was tuned and compiled with TRITON_PTXAS_PATH={path}." in done.stdout) == (when == "first")
