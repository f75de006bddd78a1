"""Statistical checks of the random operators. With the fixed seeds, each bound fails a right generator once in 10^4."""

import math

import torch

from ferrule import ops

_SIGMAS = 4


def check_mean(sample, mean, variance):
    assert abs(sample.double().mean().item() - mean) < _SIGMAS * math.sqrt(variance / sample.numel())


def check_cdf(sample, cdf, rounding=0.0):
    """Kolmogorov and Smirnov's test. `rounding` is the most probability that one value of the dtype can hold."""
    found = cdf(sample.flatten().double().sort().values)
    expected = (torch.arange(len(found), device=found.device) + 0.5) / len(found)
    assert (found - expected).abs().max().item() < 2.3 / math.sqrt(len(found)) + rounding


def check_independence(first, second):
    """Of two calls, and of elements that share a counter or have neighbouring ones."""
    a, b = ((x.double() - x.double().mean()) / x.double().std() for x in (first.flatten(), second.flatten()))
    for product in (a * b, *(a[:-lag] * a[lag:] for lag in (1, 2, 3, 4, 1024))):
        check_mean(product, 0, 1)
    squares = (a * a - 1) / (a * a).std()
    if a.unique().numel() > 2:  # two normals share a radius
        check_mean(squares[0::2] * squares[1::2], 0, 1)


def check_all(count, dtype, device):
    torch.manual_seed(0)
    ones, eps = torch.ones(count, dtype=dtype, device=device), torch.finfo(dtype).eps

    uniform = ops.rand_like(ones)
    assert uniform.min() >= 0 and uniform.max() < 1
    check_cdf(uniform, lambda x: x, eps / 2)
    for bound in (2**-10, 0.25, 1 - 2**-8):  # every dtype holds these
        check_mean(uniform < bound, bound, bound * (1 - bound))
    check_independence(uniform, ops.rand_like(ones))

    normal = ops.randn_like(ones)
    check_cdf(normal, torch.special.ndtr, eps / 4)
    check_mean(normal, 0, 1)
    check_mean(normal.double() ** 2, 1, 2)
    check_independence(normal, ops.randn_like(ones))

    for p in (0.001, 0.1, 0.9):
        check_mean(ops.dropout(ones, p) == 0, p, p * (1 - p))
    check_independence(ops.dropout(ones), ops.dropout(ones))
