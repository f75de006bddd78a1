"""Gradients that every device must get right, against PyTorch's in float64. Each case takes a `Bench`."""

import torch
import torch.nn.functional as F
import triton

import ferrule
from ferrule import ops

from .cases import BF16, E4M3, FP16, FP32, wide


@triton.jit
def _gate_backward(grad, x, gate):
    return grad * gate, grad * x


@ferrule.pointwise(backward=_gate_backward)
@triton.jit
def gate(x, gate):
    return x * gate


def grouped(a, b, offsets, bias=None, activation=lambda z: z):
    ends = offsets.tolist()
    rows = [0] * len(ends) if bias is None else bias.expand(len(ends), -1)
    pieces = [a[start:end] @ w + row for start, end, w, row in zip([0, *ends], ends, b, rows, strict=False)]
    return F.pad(activation(torch.cat(pieces)), (0, 0, 0, len(a) - ends[-1]))


def check(bench, ours, theirs, *tensors, precision=None):
    """The error of each gradient is held to a few roundings of its typical size."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    exact = [x.detach().double().requires_grad_() for x in tensors]
    found, expected = ours(*leaves), theirs(*exact)
    with torch.no_grad():
        torch.testing.assert_close(found, ours(*leaves))
    grad = torch.randn_like(found)
    results = zip(
        (found, *torch.autograd.grad(found, leaves, grad)),
        (expected, *torch.autograd.grad(expected, exact, grad.double())),
        strict=True,
    )
    for result, reference in results:
        eps = max(torch.finfo(precision or tensors[0].dtype).eps, torch.finfo(result.dtype).eps, 1e-5)
        typical = reference.square().mean().sqrt().item() if reference.numel() else 0
        torch.testing.assert_close(result.double(), reference, rtol=2 * eps, atol=4 * eps * typical)


def _matmul(bench, **fixed):
    return lambda a, b, bias=None, **options: ferrule.matmul(a, b, bias=bias, backend=bench.backend, **fixed, **options)


def a_linear_layer(bench):
    M, N, K = bench.size((9, 24, 40), (300, 264, 200))
    for dtype in (BF16, FP16, FP32):
        x, weight, bias = (bench.random(*shape, dtype=dtype) for shape in ((2, M, K), (N, K), (N,)))
        check(bench, lambda x, w, bias: _matmul(bench)(x, w.T, bias), F.linear, x, weight, bias)


def batches_and_vectors(bench):
    shapes = [((2, 1, 5, 16), (3, 16, 8)), ((5, 16), (1, 16, 8)), ((16,), (2, 16, 8)), ((2, 5, 16), (16,))]
    for a, b in [*shapes, ((16,), (16,)), ((0, 16), (16, 8)), ((2, 5, 0), (0, 8))]:
        check(bench, _matmul(bench), torch.matmul, bench.random(*a, dtype=FP32), bench.random(*b, dtype=FP32))


def scales(bench):
    def ours(a, b, scale_a, scale_b):
        return _matmul(bench)(a, b, scale_a=scale_a, scale_b=scale_b)

    def theirs(a, b, scale_a, scale_b):
        return (a * scale_a) @ (b * scale_b)

    for dtype, of_a, of_b in ((BF16, (2, 5, 1), (1, 8)), (FP32, (), (2, 1, 8))):
        a, b = bench.random(2, 5, 32, dtype=dtype), bench.random(32, 8, dtype=dtype)
        check(bench, ours, theirs, a, b, bench.random(*of_a, dtype=FP32), bench.random(*of_b, dtype=FP32))
    # Neither scaled factor fits fp16.
    a, b = bench.random(5, 32, dtype=FP16), bench.random(32, 8, dtype=FP16)
    check(bench, lambda a, b: ours(a, b, 1e-9, 1e9), torch.matmul, a, b)


def through_quantized_weights(bench):
    x, bias, fp4, fp8 = bench.random(3, 77), bench.random(24), bench.weight(24, 77).T, bench.random(77, 24, dtype=E4M3)
    check(bench, lambda x, bias: _matmul(bench)(x, fp4, bias), lambda x, bias: x @ wide(fp4) + bias, x, bias)
    a, scale = bench.random(3, 77, dtype=E4M3), bench.random(3, 1, dtype=FP32)
    ours = _matmul(bench, scale_b=0.5)
    check(bench, lambda s: ours(a, fp8, scale_a=s), lambda s: wide(a) * s @ wide(fp8) * 0.5, scale, precision=BF16)


def groups(bench):
    N, K = bench.size((24, 40), (136, 200))
    for counts, spare, along_k in (([0, 19, 0, 1], 3, True), (bench.size([70, 5], [700, 131]), 0, False)):
        offsets = torch.tensor(counts, device=bench.device).cumsum(0)
        a, bias = bench.random(sum(counts) + spare, K), bench.random(len(counts), N)
        b = bench.random(len(counts), N, K).mT if along_k else bench.random(len(counts), K, N)
        a[len(a) - spare :] = torch.nan  # rows of no group must not reach a weight's gradient
        check(bench, _matmul(bench, offsets=offsets), lambda a, b, bias: grouped(a, b, offsets, bias), a, b, bias)  # noqa: B023
    offsets = torch.tensor([2, 5], device=bench.device)
    ours = _matmul(bench, offsets=offsets, epilogue=ops.sigmoid)
    check(
        bench,
        lambda a, b, bias, scale: ours(a, b, bias, scale_b=scale),
        lambda a, b, bias, scale: grouped(a, b * scale, offsets, bias, torch.sigmoid),
        *(bench.random(*shape, dtype=FP32) for shape in ((7, 16), (2, 16, 8), (8,), (2, 1, 8))),
    )


def epilogues(bench):
    a, b, bias, other = (bench.random(*shape) for shape in ((5, 32), (32, 8), (8,), (5, 1)))
    gelu = _matmul(bench, epilogue=ops.gelu, operands=("tanh",))
    check(bench, gelu, lambda a, b, bias: F.gelu(a @ b + bias, approximate="tanh"), a, b / 4, bias)
    for epilogue, operands, theirs in ((gate, (), torch.mul), (ops.add, (3,), lambda z, x: z + 3 * x)):
        ours = _matmul(bench, epilogue=epilogue)
        check(bench, lambda a, b, x: ours(a, b, operands=(x, *operands)), lambda a, b, x: theirs(a @ b, x), a, b, other)  # noqa: B023


def prologues(bench):
    x, b, weight = (bench.random(*shape, dtype=FP32) for shape in ((3, 32), (32, 8), (32,)))
    ours = _matmul(bench, prologue=ops.rms_norm)
    check(
        bench,
        lambda x, b, weight: ours(x, b, prologue_operands=(weight, 1e-6)),
        lambda x, b, weight: F.rms_norm(x, (32,), weight, 1e-6) @ b,
        *(x, b, weight),
    )


ALL = [a_linear_layer, batches_and_vectors, scales, through_quantized_weights, groups, epilogues, prologues]
