"""Random layers of experts, and their results in float64."""

import functools
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional as F

import ferrule
from ferrule.experts import token_tiles

_GATES = {
    "silu": lambda g, u: g * g.sigmoid() * u,
    "gelu": lambda g, u: g * torch.special.ndtr(g) * u,
    "gelu_tanh": lambda g, u: F.gelu(g, approximate="tanh") * u,
    "clamped_swiglu": lambda g, u: (u.clamp(-7, 7) + 1) * F.silu(1.702 * g.clamp(max=7)) / 1.702,
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Shape(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int


def random_layer(shape, dtype, device="cpu", *, transposed=False, biased=False, **options):
    """The arguments and keywords of `moe`. The first experts are the busiest, and gates pass gpt-oss's limit."""
    tokens, experts, top_k, hidden, intermediate = shape
    generator = torch.Generator(device).manual_seed(0)

    def normal(*sizes, scale=1.0):
        return torch.randn(sizes, generator=generator, device=device, dtype=dtype).mul_(scale)

    def matrices(rows, columns, scale):
        scale *= columns**-0.5
        return (
            normal(experts, columns, rows, scale=scale).mT
            if transposed
            else normal(experts, rows, columns, scale=scale)
        )

    ids = (normal(tokens, experts) - torch.linspace(0, 3, experts, device=device)).topk(top_k).indices
    weights = matrices(2 * intermediate, hidden, 4), matrices(hidden, intermediate, 1)
    if biased:
        options |= {"gate_up_bias": normal(experts, 2 * intermediate), "down_bias": normal(hidden, experts).T}
    return [normal(tokens, hidden), *weights, ids, normal(tokens, top_k).float()], options


def expected(x, gate_up, down, ids, weights, activation="silu", gate_up_bias=None, down_bias=None, interleaved=False):
    """Every expert runs on every token, and a dense matrix of weights sums them."""
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(down)):
        both = x.double() @ gate_up[expert].double().T + (0 if gate_up_bias is None else gate_up_bias[expert])
        halves = both.unflatten(1, (-1, 2)).unbind(2) if interleaved else both.unflatten(1, (2, -1)).unbind(1)
        result = _GATES[activation](*halves) @ down[expert].double().T + (0 if down_bias is None else down_bias[expert])
        total += torch.where(ids == expert, weights, 0).sum(1, keepdim=True) * result
    return total


def assert_close(found, wanted):
    """Each token's error is relative to the size of its own result."""
    error, size = (found - wanted).abs().amax(1), wanted.abs().amax(1)
    assert (error <= TOLERANCES[found.dtype] * size).all(), (error / size).max()


def with_tile(tile, arguments, options):
    """`moe` with this token tile, whatever the race would choose."""
    with mock.patch.object(token_tiles, "experts_layer", functools.partial(token_tiles.launch_with_tile, tile)):
        return ferrule.moe(*arguments, **options)
