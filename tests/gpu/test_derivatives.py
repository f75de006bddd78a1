"""A seeded share of the library's backward formulas, against PyTorch's CUDA kernels."""

import pytest
import torch

from ferrule import ops
from ferrule.ops.table import TABLE
from tests.ops import samples
from tests.ops.gradient_cases import CALLS, check_edges
from tests.ops.harness import Trial
from tests.ops.selection import some

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", some(CALLS, 12, "gpu edges"))
def test_at_the_edges(name):
    check_edges(name, "cuda")


@pytest.mark.parametrize("name", ["pow", "digamma", "i1e", "gelu_backward", "glu", "prod", "cumprod", "cummax", "topk"])
def test_a_sample(name):
    trial = Trial(TABLE[name], "cuda")
    for call in some(filter(samples.is_telling, samples.calls(trial.entry, torch.float64, "cuda")), 1, name):
        trial.gradients(call)
    trial.report()
    assert trial.compared


def test_cross_entropy_of_new_shapes():
    for rows in (32, 48, 64, 80):
        x, target = torch.randn(rows, 200, device="cuda", requires_grad=True), torch.arange(rows, device="cuda")
        losses = [f(x, target) for f in (ops.cross_entropy, torch.nn.functional.cross_entropy)]
        torch.testing.assert_close(*([each, *torch.autograd.grad(each, x)] for each in losses))


def test_flips_of_new_shapes():
    for rows in (32, 48, 64, 81):
        x = torch.randn(rows, 200, device="cuda")
        for dims in ([0], [0, 1]):
            assert torch.equal(ops.flip(x, dims), x.flip(dims))
