"""Checks of the reductions, scans and norms that hold on any device."""

import math

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from ferrule import ops
from ferrule.ops import reductions, scans, softmaxes
from ferrule.ops.groups import find
from ferrule.ops.table import TABLE
from tests.routing.scenarios import both

from .samples import Call

NAMES = [name for name in TABLE if TABLE[name].group in {each.group.title for each in (reductions, scans, softmaxes)}]
FORWARDS = [name for name in NAMES if "backward" not in name]
ORDERS = [0, 1, 2, math.inf, -math.inf, 3.5, -2]
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def close(actual, expected):
    """`expected` was computed in float64. Sums cancel, so the error may grow with the typical result."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        ours, theirs = ours.detach(), theirs.detach().to(ours.device)
        if not theirs.is_floating_point():
            assert_close(ours, theirs)
            continue
        tolerance, typical = _TOLERANCES[ours.dtype], theirs.nan_to_num(0, 0, 0).abs().mean().item()
        assert_close(ours.double(), theirs, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def along_rows(name, x, dim=1):
    """The calls of an operator on a matrix."""
    if name in ("layer_norm", "rms_norm"):
        return [Call((x.movedim(dim, -1), (x.shape[dim],)), {"eps": 0.5})]
    return [Call((x, order, dim), {}) for order in ORDERS] if name == "vector_norm" else [Call((x, dim), {})]


def awkward_rows(length):
    """Ties everywhere, and in most rows infinities or NaNs. The products of the rest stay near 1."""
    torch.manual_seed(0)
    x = torch.ones(9, length)
    x[:, torch.randperm(length)[:8]] = torch.tensor([2, 2, 0.5, 0.5, -1, -1, 1, 1])
    early, middle, late = length // 5, length // 2, length - 2
    x[1, [middle, late]] = math.nan
    x[2, [middle, late]] = math.inf
    x[3, [early, middle, late]] = torch.tensor([math.inf, math.nan, -math.inf])
    x[4], x[5], x[6, :middle], x[7, early:] = -math.inf, math.inf, -math.inf, 0
    x[8, 0] = math.nan
    return x


def check_awkward_rows(name, length, device, dim=1):
    x = awkward_rows(length).movedim(1, dim).contiguous()
    if name == "var_mean":  # A running mean of infinities depends on the order.
        x = x.nan_to_num(math.nan, 3, -3)
    for call in along_rows(name, x, dim):
        ours = call.map(lambda each: each.to(device))(TABLE[name].function)
        close(ours, call.map(torch.Tensor.double)(find(TABLE[name].mirrors)))


def _with_gradients(function, tensors, grad):
    leaves = [each.detach().requires_grad_() for each in tensors]
    output = function(*leaves)
    return output, torch.autograd.grad(output, leaves, grad.to(output.dtype))


def check_gradients(name, shape, dtype, device, parameters=0):
    """Along the last dimension, with that many of a weight and a bias."""
    torch.manual_seed(0)
    x, grad, *rest = (torch.randn(each, device=device).to(dtype) for each in [shape, shape, *[shape[-1:]] * parameters])

    def applied(function):
        if "norm" in name:
            return lambda x, *rest: function(x, shape[-1:], *rest, eps=1e-5)
        return lambda x: function(x, -1)

    ours = _with_gradients(applied(getattr(ops, name)), [x, *rest], grad)
    close(ours, _with_gradients(applied(getattr(F, name)), [each.double() for each in (x, *rest)], grad))


def check_routing(device):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).double().to(device).requires_grad_() for shape in ((2, 3, 8), (8,), (8,)))

    def program():
        y = F.rms_norm(F.layer_norm(x, (8,), weight, bias), (8,), weight) + F.layer_norm(x, (3, 8))
        z = y.softmax(-1).cumsum(1) + y.log_softmax(1) + y.cummax(2).values + y.clone().cumprod_(0)
        parts = z.mean(), z.sum((0, 2)), z.max(1).values, z.amin(0), z.logsumexp(2), z.std(), z.norm(dim=1)
        loss = sum(each.square().mean() for each in (*parts, *torch.var_mean(z, 1)))
        counts = z.argmax(), (z > 0).any(1), (z > 0).all(), (z > 0).sum(), z.count_nonzero(1)
        return parts, counts, torch.autograd.grad(loss, (x, weight, bias))

    summary = both(program, device, NAMES)
    unused = {"prod", "amax", "min", "argmin", "var", "cummin", "logcumsumexp"}
    if device == "cpu":  # where PyTorch composes rms_norm of other operators
        unused |= {"rms_norm", "_fused_rms_norm_backward"}
    assert {name for name, counts in summary.items() if counts.routed} >= set(NAMES) - unused, str(summary)
    assert not any(counts.fell_back for counts in summary.values()), str(summary)


def check_compiled(device, backend, dynamic=False):
    def block(x, weight):
        y = ops.rms_norm(ops.layer_norm(x, x.shape[-1:], weight, weight), x.shape[-1:], weight)
        z = ops.cumsum(ops.softmax(y, -1), 0) + ops.log_softmax(y, 0) + ops.cummax(y, 1).values
        values, indices = ops.max(z, 1)
        variance, mean = ops.var_mean(z, 1)
        return values + variance * mean + ops.sum(z, [1]) + ops.vector_norm(z, 3, 1) + ops.mean(z), indices

    torch.manual_seed(0)
    torch._dynamo.reset()
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 8), (8,)))
    results = torch.compile(block, fullgraph=True, backend=backend, dynamic=dynamic)(x, weight), block(x, weight)
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert_close(*(torch.autograd.grad(each[0].sum(), (x, weight)) for each in results), rtol=1e-4, atol=1e-4)
