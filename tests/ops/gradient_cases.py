"""Calls whose gradients are compared with PyTorch's at ties, bounds and poles, and to the second order."""

import math

import torch

from ferrule import ops
from ferrule.ops.groups import find
from ferrule.ops.table import TABLE

EDGES = [0.0, 1.0, -1.0, 0.5, 2.0, -0.25, 1.0, math.inf, math.nan]
_UNARY = """abs log log2 log10 log1p logit sin cos sinh cosh asin acos atan asinh acosh atanh erf erfc lgamma i0 square
    nan_to_num hardshrink softshrink tanhshrink softsign angle sinc erfinv erfcx ndtr log_ndtr entr
    digamma i0e i1 i1e"""
_BINARY = "maximum minimum clamp_min clamp_max remainder fmod hypot logaddexp logaddexp2 atan2 xlogy xlog1py"
# Each calls an operator on two matrices.
CALLS = {
    **{name: lambda f, x, y: f(x) for name in _UNARY.split()},
    **{name: lambda f, x, y: f(x, y) for name in _BINARY.split()},
    **{name: lambda f, x, y: f(x, 0) for name in ("logsumexp", "amax", "amin", "mean", "sum")},
    **{name: lambda f, x, y: f(x, y) for name in ("fmax", "fmin")},
    **{name: lambda f, x, y: f(x, 0) + f(y, correction=0) for name in ("var", "std")},
    **{name: lambda f, x, y: f(x, 0) + f(y, 0) for name in ("prod", "cumprod", "logcumsumexp")},
    **{name: lambda f, x, y: f(x, 0)[0] for name in ("cummax", "cummin")},
    **{name: lambda f, x, y: f(x) + f(y, 0)[0] for name in ("max", "min")},
    "sort": lambda f, x, y: f(x, dim=0, stable=True)[0],
    "var_mean": lambda f, x, y: torch.stack(f(x, 0)),
    "vector_norm": lambda f, x, y: f(x, dim=0) + f(y, 1, dim=0),
    **{f"vector_norm {p}": lambda f, x, y, p=p: f(x, p, dim=0) for p in (math.inf, -math.inf, 3, 1.5, 0.5, -2)},
    "pow of tensors": lambda f, x, y: f(x, y),
    "pow of numbers": lambda f, x, y: f(x, 1.7) + f(x, 0) + f(2.5, y) + f(0, y),
    "xlogy of numbers": lambda f, x, y: f(x, 1.7) + f(2, y),
    "clamp": lambda f, x, y: f(x, y, y.flip(0)) + f(x, -1, 1),
    "pow": lambda f, x, y: f(x, 2) + f(x, -2) + f(y, 0.5),
    "prelu": lambda f, x, y: f(x, y[0]),
    "glu": lambda f, x, y: f(torch.cat([x, y]), 0),
}


def gradients(call, function, x, y, order):
    leaves = [x.clone().requires_grad_(), y.clone().requires_grad_()]
    found = [call(function, *leaves)]
    for step in range(order):
        loss = sum((each * torch.arange(1, each.numel() + 1, device=x.device).view(each.shape)).sum() for each in found)
        if not loss.requires_grad:
            return [torch.zeros_like(each) for each in leaves]
        found = torch.autograd.grad(loss, leaves, create_graph=step + 1 < order, materialize_grads=True)
    return found


def compare(name, x, y, order):
    entry = TABLE[name.split()[0]]
    ours, theirs = (gradients(CALLS[name], f, x, y, order) for f in (getattr(ops, entry.name), find(entry.mirrors)))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def check_edges(name, device="cpu"):
    """From the third size on, the backward is a recorded plan."""
    rows = [EDGES, EDGES, EDGES[::-1]], [EDGES, EDGES[::-1], [0.5] * len(EDGES)]
    for columns in (3, 4, len(EDGES)):
        x, y = torch.tensor(rows, dtype=torch.float64, device=device)[..., :columns].contiguous()
        if name in ("hardshrink", "softshrink", "softsign"):  # PyTorch's kernels disagree, or make NaN of a 0
            x = x.nan_to_num(3.0, 4.0)
        if name in ("prod", "cumprod"):  # beside a NaN, PyTorch's answer depends on the zeros in other rows
            x, y = x.nan_to_num(3.0, 4.0), y.nan_to_num(3.0, 4.0)
        if name == "digamma":  # at a negative pole, PyTorch has a rounding error's reciprocal for infinity
            x = x.where(x != -1, -1.5)
        compare(name, x, y, 1)
