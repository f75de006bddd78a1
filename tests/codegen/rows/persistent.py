"""Persistent reductions, and checks of them against PyTorch in float64 for any device."""

import random

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ferrule import ops
from ferrule.codegen.elements import repeat_each
from ferrule.codegen.rows.persistent import PersistentReduction
from ferrule.codegen.rows.within_blocks import group_max, group_sum, row_max, row_sum

from .operators import close

GROUP = tl.constexpr(32)


@triton.jit
def norm_then_quantize(mask, length, x, residual, weight, eps):
    total = x + residual
    y = total * tl.rsqrt(row_sum(total * total, mask) / length + eps) * weight
    scale = group_max(tl.abs(y), GROUP) / 448
    return total, y / repeat_each(scale, GROUP), scale, group_sum(y, GROUP)


@triton.jit
def softmax_statistics(mask, length, x, temperature, unused):
    """Three reductions, of which each needs the one before."""
    x = x / temperature
    exponentials = tl.exp(x - row_max(x, mask))
    shares = exponentials / row_sum(exponentials, mask)
    return shares, row_sum(shares * x, mask), shares


quantize = PersistentReduction("tests:quantize", norm_then_quantize, ("elements", "elements", 32, 32))
statistics = PersistentReduction("tests:statistics", softmax_statistics, ("elements", "rows", "columns"))


def check_groups(device, rows, length):
    torch.manual_seed(0)
    x, residual, weight = (torch.randn(size, device=device).bfloat16() for size in [(rows, length)] * 2 + [length])
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.float32
    total, codes, scales, sums = quantize(dtypes, 1, x, residual, weight, 1e-6)
    y = F.rms_norm(x.double() + residual, (length,), weight.double(), 1e-6).view(rows, -1, 32)
    assert torch.equal(total, x + residual)
    close(scales, y.abs().amax(2) / 448)
    close(sums, y.sum(2))
    torch.testing.assert_close(codes.double().view_as(y) * scales[..., None], y, rtol=2**-4 + 1e-5, atol=1e-4)


def check_mixed_order(device, seed, sizes):
    """A random layout, with one axis along the rows or two."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    rank = chance.randint(1, 2)
    shape = [*chance.choices(sizes, k=chance.randint(0, 2)), *[3] * (rank - 1), chance.choice(sizes)]
    order = chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.5 else range(len(shape))
    x = torch.empty_permuted(shape, list(order), device=device).normal_()
    temperature = 1 + torch.rand(*shape[:-rank], *[1] * rank, device=device)
    shares, means, totals = statistics([torch.float32] * 3, rank, x, temperature, None)
    scaled = (x.double() / temperature).flatten(-rank)
    expected = scaled.softmax(-1)
    close(shares, expected.view(shape))
    close(means, (expected * scaled).sum(-1).view_as(temperature))
    close(totals, expected.reshape(-1, *shape[-rank:]).sum(0))


def check_norm_backwards(device, rows, length, dtype):
    for name, count in (("rms_norm", 1), ("layer_norm", 2)):
        torch.manual_seed(0)
        grad, *leaves = (torch.randn(size, device=device).to(dtype) for size in [(rows, length)] * 2 + [length] * count)
        gradients = []
        for module, wide in ((ops, dtype), (F, torch.float64)):
            x, *parameters = inputs = [each.to(wide).requires_grad_() for each in leaves]
            y = getattr(module, name)(x, (length,), *parameters, eps=1e-5)
            gradients.append(torch.autograd.grad(y, inputs, grad.to(wide)))
        for found, expected in zip(*gradients, strict=True):
            close(found, expected, dtype)
