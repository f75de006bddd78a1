"""Inputs for sorting, and a check against numpy. The tests for the CPU and for the GPU share them."""

import math

import numpy as np
import torch

from ferrule import ops

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x):
    return x.view(_BITS[x.itemsize])


def awkward(shape, dtype, seed=0):
    """Any bits at all, with the dtype's extremes, both zeros and both NaNs repeated among a third of them."""
    generator, count = torch.Generator().manual_seed(seed), math.prod(shape)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    x = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    floats = [-0.0, math.inf, -math.inf, math.nan, -math.nan] * dtype.is_floating_point
    edges = torch.tensor([limits.min, limits.max, 0, 1, *floats], dtype=dtype)
    picks = torch.randint(3 * len(edges), (count,), generator=generator)
    return torch.where(picks < len(edges), edges[picks % len(edges)], x).view(shape)


def stable_order(x, dim, descending):
    """numpy puts NaN last. A stable descending order is the reverse of the reversed row's ascending one."""
    array = (x.double() if x.is_floating_point() else x).cpu().numpy()
    if not descending:
        return torch.from_numpy(np.argsort(array, dim, kind="stable"))
    return x.shape[dim] - 1 - torch.from_numpy(np.argsort(np.flip(array, dim), dim, kind="stable")).flip(dim)


def check(x, k=None, dim=-1, descending=True):
    """`topk`, or with no k `sort`. The values must have the input's very bits."""
    values, indices = ops.sort(x, dim, descending) if k is None else ops.topk(x, k, dim, descending)
    expected = stable_order(x, dim, descending).narrow(dim, 0, x.shape[dim] if k is None else k).to(x.device)
    call = x.dtype, x.shape, x.stride(), k, dim, descending
    assert torch.equal(indices, expected), call
    assert values.dtype == x.dtype and torch.equal(bits(values), bits(x).gather(dim, expected)), call


def adverse_rows(length, dtype):
    """All the best elements lie together: at either end, in the middle, or everywhere."""
    ramp = torch.linspace(-100, 100, length)
    return torch.stack([ramp, -ramp, -ramp.abs(), ramp * 0, ramp * math.nan, ramp.sign() * math.inf]).to(dtype)


def strided_views(x):
    """Of a tensor with three axes."""
    return [x, x.permute(2, 0, 1), x[:, 1:, ::2], x[:1].expand(2, -1, -1), x[:, :1]]
