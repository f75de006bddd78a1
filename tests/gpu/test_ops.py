"""The table of operators against PyTorch's CUDA kernels. Compiling takes most of the time: run it with `-n 16`."""

import pytest
import torch
from torch.testing import assert_close

from ferrule import ops
from ferrule.ops.table import TABLE
from tests.ops import rows, samples
from tests.ops.harness import ELEMENTWISE, Trial

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", TABLE)
def test_every_dtype(name):
    """Elementwise, each layout and dtype is a kernel, so two dtypes get every sample, and others one of each kind."""
    trial = Trial(TABLE[name], "cuda")
    dtypes = samples.dtypes(trial.entry, "cuda")
    for dtype in dtypes:
        calls = samples.calls(trial.entry, dtype, "cuda")
        whole = dtype == dtypes[0] or (dtype == torch.bfloat16 and trial.entry.group in ELEMENTWISE)
        whole |= name in rows.NAMES  # for small tensors, one of their kernels serves every layout
        for call in calls if whole else samples.one_of_each_kind(calls)[:4]:
            trial.forms(call)
        trial.edges(calls, dtype)
    for overload in trial.entry.overloads:
        trial.overload(overload, dtypes[0])
    trial.errors()
    trial.report()
    assert trial.compared or trial.entry.group not in ELEMENTWISE


@pytest.mark.parametrize("source", samples.DTYPES, ids=str)
def test_casts(source):
    x = (torch.rand(5000, device="cuda") * 120).to(source)
    for target in samples.DTYPES:
        assert torch.equal(ops._to_copy(x, dtype=target, device="cuda"), x.to(target)), target


@pytest.mark.parametrize("name", ["silu", "gelu", "sigmoid", "tanh", "mish", "rsqrt", "exp", "softplus"])
def test_every_bfloat16_value(name):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    trial = Trial(TABLE[name], "cuda")
    trial.compare(name, samples.Call((x[x.abs() < 1e30],), {}), trial.entry.function, trial.eager)
    trial.report()


def test_a_0_dim_tensor_on_the_cpu():
    x, scalar = torch.randn(33, device="cuda"), torch.tensor(2.5, dtype=torch.float64)
    assert_close(ops.add(x, scalar), x + scalar)
    assert_close(ops.div(scalar, x), scalar / x)
    assert_close(ops.masked_fill(x, x > 0, scalar), x.masked_fill(x > 0, scalar))
    assert_close(ops.fill_(x.clone(), scalar), torch.full_like(x, 2.5))


def test_every_row_past_2_to_the_31_elements():
    x = torch.empty(4194305, 512, device="cuda", dtype=torch.float16)
    row = torch.arange(512, device="cuda", dtype=torch.float16)
    ops.add_(ops.fill_(x, 1), row)
    assert torch.equal(x.amin(0), row + 1) and torch.equal(x.amax(0), row + 1)


def test_gradients_under_inductor():
    def block(silu, mul, power, x, y):
        return mul(silu(x), power(y, 2)) + 1

    x, y = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((16, 64), (64,)))
    ours = torch.compile(lambda x, y: block(ops.silu, ops.mul, ops.pow, x, y), fullgraph=True)(x, y)
    theirs = block(torch.nn.functional.silu, torch.mul, torch.pow, x, y)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(each.sum(), (x, y)) for each in (ours, theirs)), rtol=1e-4, atol=1e-4)
