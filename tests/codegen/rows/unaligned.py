"""Checks of rows that start at every alignment, for any device. Each tensor ends where its last row does."""

import random

import torch
import torch.nn.functional as F

import ferrule
from benchmarks import fusion_cases
from ferrule import ops

from .operators import check_reductions, check_scans, close, normed, running_total
from .persistent import check_norm_backwards, statistics


def spaced(rows, length, gap, dtype, device, offset=0):
    """Rows among NaNs, and the memory that holds both."""
    memory = torch.full((offset + rows * (length + gap) - gap,), torch.nan, dtype=dtype, device=device)
    return memory.as_strided((rows, length), (length + gap, 1), offset), memory


def check_rows(device, rows, length, dtype, gap=0, offset=0):
    torch.manual_seed(length)
    (x, _), (out, memory) = (spaced(rows, length, gap, dtype, device, offset) for _ in range(2))
    wide = x.normal_().double()
    for fill, expected in (
        (lambda: normed(x, 0.1, dim=1, out0=out), wide * (wide.square().mean(1, keepdim=True) + 0.1).rsqrt()),
        (lambda: running_total(x, 1, out=out), wide.cumsum(1)),
        (lambda: running_total(x, 1, True, out=out), wide.flip(1).cumsum(1).flip(1)),
    ):
        memory.fill_(torch.nan)
        fill()
        close(out.contiguous(), expected, dtype)
        assert memory.isnan().sum() == memory.numel() - out.numel()
    close(running_total(x, 1, out=x).contiguous(), wide.cumsum(1), dtype)


def check_operators(device, rows, length, dtype):
    torch.manual_seed(length)
    x = torch.randn(rows, length, device=device).to(dtype)
    check_reductions(x, (1,))
    check_scans(x, 1, reverse=length % 4 == 1)
    close(ops.softmax(x, 1), x.double().softmax(1), dtype)
    assert torch.equal(ops.cummax(x.float(), 1).indices, x.float().cummax(1).indices)


def check_huge_rows(device, rows, length, dtype):
    """Constant rows have no variance, however large. Rows around a huge mean keep theirs."""
    largest = torch.finfo(dtype).max
    levels = torch.tensor([-largest, largest, largest / 3, 1e27, 0.1, 2e19], dtype=dtype, device=device)
    x = levels.repeat(rows // 6)[:, None].repeat(1, length)
    x[5::6] *= 1 + torch.rand(length, device=device) / 16
    variance, mean = (each.view(-1, 6) for each in ops.var_mean(x, 1))
    assert not variance[:, :5].any() and (mean[:, :5] == levels[:5]).all()
    torch.testing.assert_close(variance[:, 5], x[5::6].double().var(1).to(dtype), rtol=1e-2, atol=0)


def check_persistent(device, rows, length, dtype):
    check_norm_backwards(device, rows, length, dtype)
    x, _ = spaced(rows, length, 2, dtype, device)
    temperature = 1 + torch.rand(rows, 1, device=device)
    shares, means, totals = statistics([torch.float32] * 3, 1, x.normal_(), temperature, None)
    scaled = x.double() / temperature
    close(shares, expected := scaled.softmax(1))
    close(means, (expected * scaled).sum(1, keepdim=True))
    close(totals, expected.sum(0))


def check_columns(device, length, columns, dtype):
    """The matrix's last row decides each maximum. NaNs follow it in memory."""
    torch.manual_seed(length)
    memory = torch.full((length + 8, columns), torch.nan, dtype=dtype, device=device)
    x = memory[:length].normal_()
    x[-1, ::2] = 9
    check_reductions(x, (0,))
    assert torch.equal(ops.argmax(x, 0), x.argmax(0)) and torch.equal(ops.amin(x, 0), x.amin(0))
    close(ops.mean(x, 0), x.double().mean(0), dtype)
    close(ops.var(x, 0), x.double().var(0), dtype)


def check_group_norm(device, shape, groups, dtype):
    torch.manual_seed(shape[-1])
    x, weight, bias = (torch.randn(each, device=device).to(dtype) for each in (shape, shape[1], shape[1]))
    close(
        ops.group_norm(x, groups, weight, bias), F.group_norm(x.double(), groups, weight.double(), bias.double()), dtype
    )
    repeated = x[0, 0].flatten().expand(shape[1], -1)
    assert ops.argmax(repeated) == repeated.argmax()


def _masked_softmax(scores, mask):
    return (scores * 0.5 + mask).softmax(-1)


def _added_and_normalized(x, residual, weight):
    return F.layer_norm(x + residual, weight.shape, weight, weight)


def _scaled_by_batch(x, scale):
    return F.silu(x) * scale


def _embedded(ids, table, x):
    return F.embedding(ids, table) * x


FUSED = {
    "masked softmax": (_masked_softmax, lambda rows, length: [(2, rows, length), (2, 1, length)]),
    "norm": (_added_and_normalized, lambda rows, length: [(2 * rows, length)] * 2 + [(length,)]),
    "sums by batch": (_scaled_by_batch, lambda rows, length: [(2, rows, length), (2, 1, length)]),
    "look-up": (_embedded, lambda rows, length: [(5, length), (2 * rows, length)]),
}


def check_fused(device, name, rows, length):
    torch.manual_seed(length)
    function, shapes = FUSED[name]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes(rows, length)]
    ids = [torch.randint(5, (2 * rows,), device=device)] * (name == "look-up")
    fusion_cases.check(function, ferrule.fuse(function), ids + inputs)


def check_pad_backward(device, mode, shape, amounts):
    x = torch.zeros(shape, device=device, requires_grad=True)
    grad = torch.randint_like(F.pad(x, amounts, mode), -9, 9)
    for _ in range(3):  # planned, recorded, and then repeated
        assert torch.equal(*(torch.autograd.grad(f(x, amounts, mode), x, grad)[0] for f in (ops.pad, F.pad)))


def check_pad(device, seed, leading):
    """Any mode and itemsize, from a view at any alignment. Negative amounts crop."""
    chance, mode = random.Random(seed), ("constant", "reflect", "replicate", "circular")[seed % 4]
    dtype = chance.choice([torch.bfloat16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.bool])
    width, rank = chance.randint(150, 1200) // dtype.itemsize + 12, chance.randint(1, 2)
    generator, skipped = torch.Generator().manual_seed(seed), chance.randint(0, 5)
    x = torch.randint(-100, 100, (leading, 4, width + skipped), generator=generator).to(device)
    x = (x > 0 if dtype == torch.bool else x.to(dtype))[..., skipped:]
    amounts = [chance.choice([-5, 0, 1, 3, 8, 11]) for _ in range(2)] + [chance.randint(0, 2), 1] * (rank - 1)
    value = chance.choice([None, 1]) if mode == "constant" else None
    assert torch.equal(ops.pad(x, amounts, mode, value), F.pad(x.double(), amounts, mode, value).to(dtype))
