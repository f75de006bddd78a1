"""Checks of what generated kernels do once for a whole vector, for the interpreter and the GPU."""

import math

import torch
from torch.testing import assert_close

from ferrule import ops


def awkward_rows(length, dtype, device):
    """Ties, NaNs, infinities, a constant and a large mean, at every lane of a vector."""
    generator = torch.Generator().manual_seed(length)
    x = torch.randint(-3, 4, (28, length), generator=generator).double()
    for lane in range(8):
        x[lane, [16 + lane, 23, 40]] = math.nan
        x[8 + lane, [24 + lane, 31]] = math.inf if lane % 2 else 9
        x[16 + lane, : 8 + lane] = -math.inf
    x[24], x[25], x[26], x[27, 3] = -math.inf, 0.1, x[26] + 200, 90
    return x.to(dtype).to(device)


def check_folds(length, dtype, device):
    x = awkward_rows(length, dtype, device)
    for name in ("argmax", "argmin"):
        assert torch.equal(getattr(ops, name)(x, 1).cpu(), getattr(torch, name)(x.cpu(), 1)), name
    for name in ("softmax", "log_softmax", "logsumexp", "var"):
        assert_close(getattr(ops, name)(x, 1), getattr(torch, name)(x.double(), 1).to(dtype), equal_nan=True, msg=name)
    assert ops.var(x, 1)[25] == 0
    assert ops.softmax(x.float(), 1)[27].min() > 0  # subnormal


def check_folds_down_columns(length, columns, device):
    x = awkward_rows(length, torch.bfloat16, device).repeat(columns // 28 + 1, 1)[-columns:].T.contiguous()
    for name in ("argmax", "argmin"):
        assert torch.equal(getattr(ops, name)(x, 0).cpu(), getattr(torch, name)(x.cpu(), 0)), name
    for name in ("logsumexp", "var"):
        expected = getattr(torch, name)(x.double(), 0).to(x.dtype)
        assert_close(getattr(ops, name)(x, 0), expected, equal_nan=True, msg=name)


def check_shared_operands(length, device):
    """Operands that a row, a vector or a tile of rows shares. An odd length ends runs inside tiles."""
    torch.manual_seed(length)
    x, scale = torch.randn(3, 4, length, device=device).bfloat16(), torch.randn(3, 4, 1, device=device)
    assert torch.equal(ops.mul(x, scale, out=torch.empty_like(x)), (x * scale).bfloat16())
    for input in (x.float(), x.float().mT.contiguous().mT):
        found, expected = [], []
        for library, results, dtype in ((ops, found, torch.float32), (torch.nn.functional, expected, torch.float64)):
            leaves = [each.to(dtype).detach().requires_grad_() for each in (input, scale[0, :, 0], scale[1, :, 0])]
            y = library.group_norm(leaves[0], 2, *leaves[1:])
            results += [y, *torch.autograd.grad(y, leaves, x.flip(2).to(dtype))]
        assert_close(found, [each.float() for each in expected], rtol=1e-4, atol=1e-4)
