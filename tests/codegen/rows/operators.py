"""Reductions and scans that between them use every feature, each beside PyTorch's answer."""

import math
import random

import torch
import triton
import triton.language as tl

import ferrule
from ferrule import math as fm

from ..layouts import random_tensor


@triton.jit
def add(a, b):
    return a + b


total = ferrule.reduction(add, identity=0, promotion_methods=[(0, "INT_TO_LONG")], name="total")
running_total = ferrule.scan(add, identity=0, promotion_methods=[(0, "INT_TO_LONG")], name="running_total")


@triton.jit
def product(x, y):
    return x * y


dot = ferrule.reduction(add, identity=0, map=product, name="dot")


@triton.jit
def with_index(x, index):
    return x, index


@ferrule.reduction(
    identity=(-math.inf, math.inf), map=with_index, promotion_methods=[(0, "DEFAULT"), (0, "ALWAYS_LONG")]
)
@triton.jit
def peak(a, i, b, j):
    first = (a > b) | ((a == b) & (i < j))
    return tl.where(first, a, b), tl.where(first, i, j)


@triton.jit
def one_sample(x):
    return x, 0, 1


@triton.jit
def spread_and_centre(mean, squares, weight, count, correction=1):
    return squares / (count - correction), mean


@ferrule.reduction(identity=(0, 0, 0), map=one_sample, finalize=spread_and_centre)
@triton.jit
def moments(mean_a, squares_a, weight_a, mean_b, squares_b, weight_b):
    weight, step = (weight_a + weight_b).to(mean_a.dtype), mean_b - mean_a
    share = tl.where(weight == 0, 0, weight_b / weight)
    return mean_a + step * share, squares_a + squares_b + step * step * weight_a * share, weight


@triton.jit
def square(x):
    return x * x


@triton.jit
def inverse_root(squares, count, eps=1e-5):
    return fm.rsqrt(squares / count + eps)


@triton.jit
def rescaled(factor, x, weight=None):
    y = x * factor
    if weight is not None:
        y = y * weight
    return y


normed = ferrule.reduction(
    add,
    identity=0,
    map=square,
    finalize=inverse_root,
    then=rescaled,
    promotion_methods=[(0, "DEFAULT"), (0, "COMPUTE_TYPE")],
    name="normed",
)


@triton.jit
def second(a, b):
    return b


@ferrule.scan(identity=(1, 0), finalize=second)
@triton.jit
def recurrence(a, b, later_a, later_b):
    """h = a * h + b, which does not commute. Wrapping integers make it exact."""
    return a * later_a, b * later_a + later_b


def satisfies_recurrence(h, a, b, dim, reverse):
    """Each value follows from the one before it, so by induction all are right."""
    h, a, b = (each.flip(dim) if reverse else each for each in (h, a, b))
    before = h.roll(1, dim)
    before.narrow(dim, 0, 1).zero_()
    return torch.equal(h, a * before + b)


def close(actual, expected, dtype=None):
    """`expected` was computed in float64."""
    assert actual.dtype == (dtype or actual.dtype) and actual.is_contiguous()
    tolerance = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3}.get(actual.dtype, 2e-2)
    scale = max(expected.abs().nan_to_num(0, 0, 0).max().item(), 1) if expected.numel() else 1
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def check_reductions(x, dims, keepdim=False):
    """`x` holds floats, with at least two in a row."""
    wide, whole = x.double(), (x * 3).to(torch.int32)
    close(total(x, dims, keepdim), wide.sum(dims, keepdim), x.dtype)
    assert torch.equal(total(whole, dim=dims, keepdim=keepdim), whole.sum(dims, keepdim))
    for found, expected in zip(
        moments(x, dim=dims, keepdim=keepdim), torch.var_mean(wide, dims, keepdim=keepdim), strict=True
    ):
        close(found, expected, x.dtype)

    rows = whole.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
    for found, expected in zip(peak(whole, dims), rows.max(-1), strict=True):
        assert torch.equal(found, expected)

    weight = torch.randn([size if axis in dims else 1 for axis, size in enumerate(x.shape)]).to(x)
    factor = (wide.square().mean(dims, keepdim=True) + 0.5).rsqrt()
    y, kept = normed(x, 0.5, weight, dims, keepdim=True)
    close(y, wide * factor * weight, x.dtype)
    close(normed(x, 0.5, dim=dims)[0], wide * factor, x.dtype)
    close(kept, factor, torch.promote_types(x.dtype, torch.float32))


def check_scans(x, dim, reverse):
    flip = (lambda each: each.flip(dim)) if reverse else (lambda each: each)
    close(running_total(x, dim, reverse), flip(flip(x.double()).cumsum(dim)), x.dtype)
    b = (x * 100).to(torch.int64 if x.dtype == torch.float64 else torch.int32)
    a = b | 1  # odd, so that no product wraps to zero and hides what came before
    assert satisfies_recurrence(recurrence(a, b, dim, reverse), a, b, dim, reverse)


def check_random_layout(seed, device, most_elements, sizes=(2, 3, 4, 8, 17, 40)):
    chance = random.Random(seed)
    shape = [chance.choice(sizes) for _ in range(chance.randint(1, 4))]
    while math.prod(shape) > most_elements:
        shape[chance.randrange(len(shape))] = 2
    x = random_tensor(chance, shape, chance.choice([torch.bfloat16, torch.float32, torch.float64]), device)
    dims = tuple(sorted(chance.sample(range(len(shape)), chance.randint(1, len(shape)))))
    check_reductions(x, dims, keepdim=chance.random() < 0.5)
    check_scans(x, dims[-1], reverse=chance.random() < 0.5)


def check_invariance(device, length, batch):
    """One row alone and unaligned, among others, and as a column among others."""
    x = torch.randn(batch, length, device=device)
    alone = torch.cat([x[1, :1], x[1]])[None, 1:]
    calls = [
        lambda rows: total(rows, 1),
        lambda rows: moments(rows, dim=1)[0],
        lambda rows: normed(rows, dim=1)[0],
        lambda rows: running_total(rows, 1),
    ]
    with ferrule.settings(batch_invariant=True):
        for call in calls:
            expected = call(alone)[0]
            assert torch.equal(call(x)[1], expected)
            assert torch.equal(call(x.t().contiguous().t())[1], expected)
        check_reductions(x, (1,))
        check_scans(x, 1, reverse=False)
