"""A function that `torch.compile` must take whole, on any device."""

import torch

import ferrule

from .cases import gated, silu


def check_compiled(bench, backend):
    weight, other, bias = bench.weight(32, 128), bench.random(32, 16), bench.random(32)
    gain = bench.random(128)
    activate, mix = ferrule.pointwise(silu), ferrule.pointwise(gated)

    def layer(x, gate):
        scaled = {"prologue": ferrule.ops.mul, "prologue_operands": (gain,)}
        hidden = ferrule.matmul(x, weight.T, bias=bias, epilogue=activate, **scaled)
        out = torch.empty_like(gate)
        ferrule.matmul(hidden * 2, other, epilogue=mix, operands=(gate, gate > 0, gate, 0.5, "relu"), out=out)
        return out + 1

    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 5):
        x, gate = bench.random(rows, 128), bench.random(rows, 16)
        assert torch.equal(compiled(x, gate), layer(x, gate))

    def with_a_bare_function(x):
        return ferrule.matmul(x + 1, weight.T, epilogue=silu) + 1

    assert torch.equal(torch.compile(with_a_bare_function, backend=backend)(x), with_a_bare_function(x))
