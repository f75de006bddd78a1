"""Checks of the generated norms and activations under FlashInfer's names, on any device."""

import torch
from torch.nn import functional

from ferrule.compat import flashinfer


def noise(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def close(found, right):
    """To one rounding of the float64 result."""
    torch.testing.assert_close(found.double(), right, rtol=max(0.51 * torch.finfo(found.dtype).eps, 1e-5), atol=1e-5)


def norms(device, dtype, rows, width):
    def normed(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    weight = noise(width, dtype=dtype, device=device)
    for prefix, shift in (("", 0), ("gemma_", 1)):
        whole, full_weight = noise(rows, 3, width, dtype=dtype, device=device), weight.double() + shift
        before, heads = whole.double(), whole[:, :2]  # as the query heads of a fused projection
        close(getattr(flashinfer, f"{prefix}rmsnorm")(heads, weight, 0.1), normed(before[:, :2], full_weight))
        assert getattr(flashinfer, f"{prefix}rmsnorm")(heads, weight, 0.1, out=heads) is heads
        close(whole, torch.cat([normed(before[:, :2], full_weight), before[:, 2:]], 1))

        x, residual = noise(2, rows, width, dtype=dtype, device=device)
        total = x.double() + residual.double()
        assert getattr(flashinfer, f"{prefix}fused_add_rmsnorm")(x, residual, weight, 0.1) is None
        close(residual, total)
        close(x, normed(total, full_weight))


def activations(device, dtype, rows, width):
    x = 3 * noise(rows, 2 * width, dtype=dtype, device=device)
    gate, up = x.double().chunk(2, -1)
    gates = {"silu": gate * gate.sigmoid(), "gelu": functional.gelu(gate)}
    for name, activated in (gates | {"gelu_tanh": functional.gelu(gate, approximate="tanh")}).items():
        function, out = getattr(flashinfer, f"{name}_and_mul"), x.new_empty(rows, width)
        assert function(x, out) is out and torch.equal(function(x), out)
        close(out, activated * up)
