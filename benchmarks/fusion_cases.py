"""Functions from real models, in plain PyTorch, and their inputs for a number of rows and a width."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F


def _normalized(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def residual_and_norm(x, residual, weight):
    total = x + residual
    return _normalized(total, weight), total


def gate(a, b):
    return F.silu(a) * b


def norm_and_rope(q, weight, cos, sin):
    q = _normalized(q, weight)
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat([-second, first], -1) * sin


def modulated_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def capped_cross_entropy(logits, labels):
    return F.cross_entropy(30 * torch.tanh(logits.float() / 30), labels)


def norm_and_quantize(x, weight):
    groups = _normalized(x, weight).unflatten(-1, (-1, 128)).float()
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (groups / scales).to(torch.float8_e4m3fn).flatten(-2), scales


def geglu_of_halves(x, bias):
    value, gate = (x + bias).chunk(2, -1)
    return value * F.gelu(gate, approximate="tanh")


def masked_softmax(scores, bias):
    return (scores * 0.125 + bias).masked_fill(bias < -1, float("-inf")).softmax(-1)


def post_norm(x, residual, bias, weight, shift):
    return F.layer_norm(x + bias + residual, x.shape[-1:], weight, shift)


def sandwich_norms(x, residual, after, before):
    total = residual + _normalized(x, 1 + after)
    return _normalized(total, 1 + before), total


def gated_norm(x, gate, weight):
    return _normalized(x * F.silu(gate), weight)


def mixed_experts(outputs, scores):
    return (outputs * scores.softmax(-1).unsqueeze(-1)).sum(1)


class Fixed(tuple):
    """The shape of an input that needs no gradient."""


class Labels(NamedTuple):
    rows: int
    classes: int


class Case(NamedTuple):
    shapes: Callable[[int, int], list[tuple]]
    rows: int
    width: int


CASES = {
    residual_and_norm: Case(lambda n, d: [(n, d), (n, d), (d,)], 16384, 4096),
    gate: Case(lambda n, d: [(n, d), (n, d)], 8192, 14336),
    norm_and_rope: Case(lambda n, d: [(n, 32, d), (d,), Fixed((n, 1, d)), Fixed((n, 1, d))], 16384, 128),
    modulated_norm: Case(lambda n, d: [(4, n, d), (4, 1, d), (4, 1, d)], 4096, 3072),
    capped_cross_entropy: Case(lambda n, d: [(n, d), Labels(n, d)], 4096, 128256),
    norm_and_quantize: Case(lambda n, d: [Fixed((n, d)), Fixed((d,))], 16384, 7168),
    geglu_of_halves: Case(lambda n, d: [(n, d), (d,)], 16384, 10240),
    masked_softmax: Case(lambda n, d: [(12, n, d), Fixed((n, d))], 4096, 2048),
    post_norm: Case(lambda n, d: [(n, d), (n, d), (d,), (d,), (d,)], 65536, 1024),
    sandwich_norms: Case(lambda n, d: [(n, d), (n, d), (d,), (d,)], 16384, 2560),
    gated_norm: Case(lambda n, d: [(n, d), (n, d), (d,)], 16384, 5120),
    mixed_experts: Case(lambda n, d: [(n, 8, d), (n, 8)], 8192, 2048),
}
# The backward of these needs only the sum, and both inputs get the same gradient.
ADDING_THEIR_FIRST_TWO = (residual_and_norm, post_norm)


def inputs_of(function, rows, width, dtype=torch.float32, device="cpu"):
    def make(shape):
        if isinstance(shape, Labels):
            return torch.randint(shape.classes, (shape.rows,), device=device)
        return torch.randn(shape, device=device).to(dtype).requires_grad_(not isinstance(shape, Fixed))

    torch.manual_seed(rows)
    return [make(shape) for shape in CASES[function].shapes(rows, width)]


def outputs_of(function, inputs):
    return list(found) if isinstance(found := function(*inputs), tuple) else [found]


def gradients_for(outputs):
    """Fixed values that every float type holds exactly, for the outputs that require grad."""

    def gradient(x):
        steps = (torch.arange(x.numel(), device=x.device) % 1009).view_as(x)
        return (steps * math.e).cos().bfloat16().to(x.dtype)

    return [gradient(each) for each in outputs if each.requires_grad]


def values_and_gradients(function, inputs, gradients=None):
    outputs = outputs_of(function, inputs)
    tracked, leaves = ([each for each in tensors if each.requires_grad] for tensors in (outputs, inputs))
    if not tracked:
        return outputs
    given = gradients or gradients_for(outputs)
    return [*outputs, *torch.autograd.grad(tracked, leaves, given, allow_unused=True, materialize_grads=True)]


def check(function, fused, inputs, note=""):
    """Values and gradients are as near to eager's in float64 as rounding allows."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    exact, eager = values_and_gradients(function, wide), values_and_gradients(function, inputs)
    for at, (ours, theirs, wanted) in enumerate(zip(values_and_gradients(fused, inputs), eager, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), note
        error, allowed = ((each.double() - wanted.double()).norm().item() for each in (ours, theirs))
        floor = 1e-5 * (wanted.double().norm().item() + wanted.numel() ** 0.5)
        assert error <= 2 * allowed + floor, f"result {at} is off by {error}, and eager's by {allowed}\n{note}"
