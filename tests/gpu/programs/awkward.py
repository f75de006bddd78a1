"""One group of ferrule's kernels, at sizes that fill no block. Each tensor is a whole allocation of its own."""

import sys

import torch
import triton.language as tl

import ferrule
from ferrule import ops, quant
from tests.attention.cases import BRAIN, E4M3, Case, check
from tests.gemm.cases import silu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def new(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).to(DEVICE)


def generated():
    for a, b in [(new(1031), new(1031)), (new(37, 131), new(131)), (new(3, 67, 131), new(3, 131, 67).mT)]:
        ops.add(a, b)
    ops.where(new(33, 7) > 0, new(34, 8)[1:, 1:], 0.5)
    for x, dim in [(new(37, 1031), 1), (new(1031, 37), 0), (new(3, 70_001), 1)]:
        for operator in (ops.sum, ops.argmax, ops.softmax, ops.cumsum):
            operator(x, dim)
    for x in (new(21_401, 49), new(1819, 577), new(3, 350_001)):  # large, so that the rows are shifted
        ops.softmax(x, 1), ops.cumsum(x, 1), ops.pad(x, (3, 2))
    ops.rms_norm(new(1819, 577).requires_grad_(), [577], new(577).requires_grad_()).backward(new(1819, 577))
    tensors = [new(size) for size in (1, 4099, 0, 70_001)]
    ops._foreach_add(tensors, tensors)
    ops._foreach_norm(tensors)


def attention():
    paged = Case("paged", ((131, 200), (0, 3), (5, 2), (1, 0)), (6, 2), (128, 128), page=5, dtype=BRAIN, mask="causal")
    decode = paged.but(kind="decode", lengths=((1, 1031), (1, 0), (1, 1)), dims=(72, 72), mask="none")
    latent = Case("mla", ((1, 331), (1, 0), (1, 14)), (16, 1), (512, 64), 16, dtype=BRAIN)
    for case in (decode, decode.but(kv_dtype=E4M3), paged.but(kind="ragged", dims=(80, 80), mask="packed")):
        check(case, "triton", DEVICE)
    for case in (paged, latent):
        for backend in ("triton", "auto"):
            check(case, backend, DEVICE)


def products():
    for M, N, K in [(1, 37, 2056), (67, 131, 77), (261, 264, 136)]:
        ferrule.matmul(new(M, K), new(N, K).T, bias=new(N), epilogue=silu)
    ferrule.matmul(new(3, 5, 40), new(3, 40, 24))
    experts = new(3, 40, 56).requires_grad_()
    ferrule.matmul(new(77, 40), experts, offsets=torch.tensor([5, 5, 70], device=DEVICE)).sum().backward()
    for K in (77, 136):
        ferrule.matmul(new(3, K), new(37, K).T, prologue=ops.rms_norm, prologue_operands=(new(K), 1e-6))
        ferrule.matmul(new(3, K), new(37, K).T, prologue=ops.mul, prologue_operands=(new(3, K),))
    (a, scale_a), (b, scale_b) = quant.fp8_quantize(new(37, 144)), quant.fp8_quantize(new(24, 144))
    ferrule.matmul(a, b.T, scale_a=scale_a, scale_b=scale_b)
    scale = quant.fp4_global_scale(weight := new(131, 272))
    for M in (3, 67):
        ferrule.matmul(new(M, 272), quant.FP4Tensor(*quant.fp4_quantize(weight, scale), scale).T)


@ferrule.jit
def _one_too_many(x, n):
    tl.store(x + n, 1.0)


def overrun():
    """What the sanitizer must find."""
    _one_too_many[(1,)](new(1031), 1031)


with ferrule.settings(mode="deterministic"):
    globals()[sys.argv[1]]()
if DEVICE == "cuda":
    torch.cuda.synchronize()
print(sys.argv[1], "ran")
