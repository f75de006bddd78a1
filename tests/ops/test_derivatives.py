"""The library's own backward formulas give PyTorch's gradients at ties, bounds and poles, and to the second order."""

import math

import pytest
import torch

from ferrule import ops
from ferrule.ops.groups import find
from ferrule.ops.table import TABLE

from .selection import some

EDGES = [0.0, 1.0, -1.0, 0.5, 2.0, -0.25, 1.0, math.inf, math.nan]
_UNARY = """abs log log2 log10 log1p logit sin cos sinh cosh asin acos atan asinh acosh atanh erf erfc lgamma i0 square
    nan_to_num hardshrink softshrink tanhshrink softsign"""
_BINARY = "maximum minimum clamp_min clamp_max remainder fmod hypot logaddexp"
# Each calls an operator on two matrices.
CALLS = {
    **{name: lambda f, x, y: f(x) for name in _UNARY.split()},
    **{name: lambda f, x, y: f(x, y) for name in _BINARY.split()},
    **{name: lambda f, x, y: f(x, 0) for name in ("logsumexp", "amax", "amin", "mean", "sum")},
    **{name: lambda f, x, y: f(x, y) for name in ("fmax", "fmin")},
    **{name: lambda f, x, y: f(x, 0) + f(y, correction=0) for name in ("var", "std")},
    "vector_norm": lambda f, x, y: f(x, dim=0) + f(y, 1, dim=0),
    "clamp": lambda f, x, y: f(x, y, y.flip(0)) + f(x, -1, 1),
    "pow": lambda f, x, y: f(x, 2) + f(x, -2) + f(y, 0.5),
    "prelu": lambda f, x, y: f(x, y[0]),
    "glu": lambda f, x, y: f(torch.cat([x, y]), 0),
}


def gradients(call, function, x, y, order):
    leaves = [x.clone().requires_grad_(), y.clone().requires_grad_()]
    found = [call(function, *leaves)]
    for step in range(order):
        loss = sum((each * torch.arange(1, each.numel() + 1).view(each.shape)).sum() for each in found)
        if not loss.requires_grad:
            return [torch.zeros_like(each) for each in leaves]
        found = torch.autograd.grad(loss, leaves, create_graph=step + 1 < order, materialize_grads=True)
    return found


@pytest.mark.parametrize("name", some(CALLS, 16, "edges"))
def test_at_the_edges(name):
    """From the third size on, the backward is a recorded plan."""
    for columns in (3, 4, len(EDGES)):
        x = torch.tensor([EDGES, EDGES, EDGES[::-1]], dtype=torch.float64)[:, :columns].contiguous()
        y = torch.tensor([EDGES, EDGES[::-1], [0.5] * len(EDGES)], dtype=torch.float64)[:, :columns].contiguous()
        if name in ("hardshrink", "softshrink", "softsign"):  # PyTorch's kernels disagree, or make NaN of a 0
            x = x.nan_to_num(3.0, 4.0)
        ours, theirs = (gradients(CALLS[name], f, x, y, 1) for f in (getattr(ops, name), find(TABLE[name].mirrors)))
        torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("name", some(CALLS, 8, "second order"))
def test_to_the_second_order(name):
    x, y = torch.rand(2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + (name == "acosh")
    ours, theirs = (gradients(CALLS[name], f, x, y, 2) for f in (getattr(ops, name), find(TABLE[name].mirrors)))
    torch.testing.assert_close(ours, theirs)
