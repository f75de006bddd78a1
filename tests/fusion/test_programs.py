"""Random programs and models' functions, against eager. OPS_TESTS=all runs many more."""

import pytest
import torch

import ferrule
from benchmarks import fusion_cases
from ferrule.fusion import scalars
from tests.ops.selection import some

from . import programs, scenarios

SIZES = [(3, 4, 6), (5, 7, 8)]


@pytest.mark.parametrize("seed", some(range(300), 6, "programs"))
def test_a_random_program(seed, monkeypatch):
    """One pass over rows runs in the interpreter, and separate kernels through Halide too."""
    monkeypatch.setattr(scalars, "is_gpu", lambda device: seed % 3 == 2)
    with ferrule.settings(cpu_backend="interpreter" if seed % 3 else "auto"):
        programs.check(seed, SIZES)


@pytest.mark.parametrize("function", some(fusion_cases.CASES, 3, "functions"))
def test_a_models_function(function):
    with scenarios.as_on_a_gpu():
        fusion_cases.check(function, ferrule.fuse(function), fusion_cases.inputs_of(function, 3, 256, torch.bfloat16))
