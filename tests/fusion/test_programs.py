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


def test_rope_is_one_kernel_each_way_and_its_result_may_be_written():
    def rope(q, cos, sin):
        q, half = q.transpose(1, 2), q.shape[-1] // 2
        return q * cos + torch.cat([-q[..., half:], q[..., :half]], -1) * sin

    fused, inputs = ferrule.fuse(rope), [torch.randn(2, 5, 3, 8, requires_grad=True), *torch.randn(2, 5, 8)]
    fusion_cases.check(rope, fused, inputs)
    explanation = fused.explain(*inputs)
    for steps in (explanation.forward, explanation.backward):
        assert [step.operators if step.reason else step.kind for step in steps] == [("arange",), "generated"]
    assert fused(*inputs).mul_(2).stride() == rope(*inputs).stride()
