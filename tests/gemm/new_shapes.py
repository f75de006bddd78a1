"""Products of each form, as functions of a size. Each returns the arguments, and the result in float64."""

import torch

from ferrule import ops

from .cases import E4M3, gated, silu, wide

N = 64


def plain(bench, M, K=128):
    a, b = bench.random(M, K), bench.random(N, K).T
    return a, b, {}, lambda: wide(a) @ wide(b)


def batched(bench, size):
    a, b = bench.random(size % 4 + 5, size, 64), bench.random(size % 4 + 5, N, 64).mT
    return a, b, {}, lambda: wide(a) @ wide(b)


def broadcast(bench, size):
    a, b = bench.random(2, 1, size, 64), bench.random(3, 64, N)
    return a, b, {}, lambda: wide(a) @ wide(b)


def split_k(bench, M):
    a, b, _, product = plain(bench, M, 1024)
    bias = bench.random(N)
    return a, b, {"split_k": 2, "bias": bias}, lambda: product() + bias


def grouped(bench, M):
    """With three groups, all of SIZES have one token tile."""
    a, b = bench.random(M, 64), bench.random(3, N, 64).mT
    offsets = torch.tensor([3, 3, M], device=bench.device)
    return a, b, {"offsets": offsets}, lambda: torch.cat([wide(a[:3]) @ wide(b[0]), wide(a[3:]) @ wide(b[2])])


def fp8(bench, M):
    a, b = (torch.randint(-2, 3, (rows, 128), device=bench.device).to(E4M3) for rows in (M, N))
    scale = torch.rand(M, 1, device=bench.device)
    return a, b.T, {"scale_a": scale, "scale_b": 2.0}, lambda: wide(a) @ wide(b.T) * scale * 2


def fp4(bench, M):
    a, b = bench.random(M, 128), bench.weight(N, 128).T
    return a, b, {}, lambda: wide(a) @ wide(b)


def epilogue(bench, M):
    a, b, _, product = plain(bench, M)
    gate, keep, residual = bench.random(M, 1), bench.random(N) > 0, bench.random(M, N)
    options = {"epilogue": gated, "operands": (gate, keep, residual, M / 8, "relu")}
    return a, b, options, lambda: product().relu() * gate * keep * (M / 8) + residual + 0.25


def prologue(bench, M):
    a, b, _, _ = plain(bench, M - 16)  # few enough rows to be fused
    options = {"prologue": ops.clamp, "prologue_operands": (0.5,), "epilogue": silu}
    return a, b, options, lambda: torch.nn.functional.silu(wide(a).clamp(min=0.5) @ wide(b))


FORMS = [plain, batched, broadcast, split_k, grouped, fp8, fp4, epilogue, prologue]
# These share a row class and a tuner's bucket. The last of them finds everything planned.
SIZES = (25, 26, 27, 29)
