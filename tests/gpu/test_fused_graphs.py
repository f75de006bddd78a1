"""How fused graphs run on a GPU: compiles in the pool, the disk cache, autograd's edges and matmuls."""

import re

import pytest
import torch
from torch.testing import assert_close

import ferrule
from benchmarks import fusion_patterns
from tests.fusion import test_like_eager
from tests.fusion.test_running import in_pieces
from tests.launch.helpers import python_calls

pytestmark = pytest.mark.gpu

PROGRAM = """
    import logging
    import torch
    import ferrule
    from benchmarks import fusion_cases
    from ferrule.launch.launcher import Launcher
    from ferrule.torch_api import aot

    logging.basicConfig()
    logging.getLogger("ferrule").setLevel("DEBUG")
    trace = aot.trace
    aot.trace = lambda *args: print("traced") or trace(*args)
    Launcher.check_frozen = lambda self, request: print("compiled here:", self.name)

    def block(x, residual, weight):
        y = fusion_cases.residual_and_norm(x, residual, weight)[0].view(1, -1, 4, 64).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True).sin()

    fusion_cases.check(block, ferrule.fuse(block), fusion_cases.inputs_of(
        fusion_cases.residual_and_norm, 96, 256, torch.bfloat16, "cuda"
    ))
"""


def test_workers_compile_every_kernel_and_a_second_process_traces_nothing(run_python, tmp_path):
    for expected in ("traced\n", ""):
        done = run_python(PROGRAM, TRITON_CACHE_DIR=str(tmp_path / "triton"))
        assert done.stdout == expected, done.stderr


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output_gives_no_gradient(used):
    inputs = [torch.rand(300, 64, device="cuda").div(10).requires_grad_() for _ in range(2)]
    found = [torch.autograd.grad(each(*inputs)[used].sum(), inputs) for each in (ferrule.fuse(in_pieces), in_pieces)]
    assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("use", test_like_eager.USES)
def test_autograd_has_eagers_edges(use):
    function = test_like_eager.chained
    assert_close(use(ferrule.fuse(function), "cuda"), use(function, "cuda"), rtol=1e-4, atol=1e-4)


def test_a_decided_matmul_runs_with_no_python():
    fused = ferrule.fuse(fusion_patterns.gated_linear)
    for rows in (3, 40):
        inputs = fusion_patterns.inputs_of([(2, rows, 64), (2, rows, 64), (48, 64), (2, rows, 48)], "cuda")
        for _ in range(3):
            with python_calls() as calls:
                fused(*inputs)
        assert not [each for each in calls if re.search("matmul_race|/backends/|/gemm/|/op/", str(each))]
