"""Random programs and models' functions, against eager. OPS_TESTS=all runs many more."""

import pytest
import torch

import ferrule
from benchmarks import fusion_cases
from tests.ops.selection import some

from . import programs

SIZES = [(3, 4, 6), (5, 7, 8)]


@pytest.mark.parametrize("seed", some(range(150), 6, "programs"))
def test_a_random_program(seed):
    function = programs.function_of(source := programs.source_for(seed, SIZES))
    fused = ferrule.fuse(function)
    # One pass over rows runs in the interpreter, and separate kernels through Halide too.
    with ferrule.settings(cpu_backend="auto" if seed % 2 else "interpreter"):
        for sizes in SIZES:
            fusion_cases.check(function, fused, programs.inputs_for(seed, sizes, torch.float32), source)


@pytest.mark.parametrize("function", some(fusion_cases.CASES, 3, "functions"))
def test_a_models_function(function):
    fusion_cases.check(function, ferrule.fuse(function), fusion_cases.inputs_of(function, 3, 128, torch.bfloat16))
