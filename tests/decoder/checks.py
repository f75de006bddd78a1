"""Checks that run in the interpreter and on a GPU."""

import torch
from torch.nn import functional as F

import ferrule
from ferrule.decoder.model_passes import Decoder
from ferrule.decoder.parts import Dense, Norm
from ferrule.decoder.projections import Projector
from tests.decoder import tiny


def check_product(device, dtype, rows, depth, sizes, gate):
    """With a bias, a norm for one row and a residual for one layer, against float64."""
    torch.manual_seed(0)

    def noise(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    x = noise(rows, depth, scale=3)
    linears, multiply = [Dense(noise(n, depth, scale=depth**-0.5), noise(n)) for n in sizes], Projector(x, False)
    norm = Norm(noise(depth), 1e-6, 1.0) if rows == 1 else None
    residual = noise(rows, sizes[0]) if len(sizes) == 1 else None
    found = torch.cat(multiply(x, linears, norm=norm, activation=gate, residual=residual), 1)
    wide = F.rms_norm(x.double(), (depth,), norm.weight.double() + 1, norm.eps) if norm else x.double()
    parts = [F.linear(wide, weight.double(), bias.double()) for weight, bias in linears]
    expected = F.silu(parts[0]) * parts[1] if gate else torch.cat(parts, 1) + (0 if residual is None else residual)
    torch.testing.assert_close(found.double(), expected, atol=1e-3, rtol=torch.finfo(dtype).eps)
    if len(sizes) == 1 and rows > 1:
        torch.testing.assert_close(multiply.in_splits(x, linears[0]).sum(0).double(), parts[0], atol=1e-3, rtol=1e-4)


def check_batch_invariance(model, lengths):
    sequences = tiny.prompts(model, lengths)
    with ferrule.settings(batch_invariant=True):
        together = tiny.decoded_logits(Decoder(model), sequences, 2)
        for at in (0, 2, len(lengths) - 1):
            assert torch.equal(tiny.decoded_logits(Decoder(model), [sequences[at]], 2)[:, 0], together[:, at])
