"""What app.cpp and lazy.cpp call: a tuned matmul on descriptors, a softmax, and a generated operator."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule


def shape_blocks(arguments):
    arguments["a"].block_shape = [arguments["BM"], arguments["BK"]]
    arguments["b"].block_shape = [arguments["BK"], arguments["BN"]]


TILES = [{"BM": 64, "BN": 64, "BK": 64}, {"BM": 128, "BN": 128, "BK": 64}]


@ferrule.autotune([ferrule.Config(tile, pre_hook=shape_blocks) for tile in TILES], key=["M", "N", "K"], strategy="log")
@ferrule.jit
def multiply(a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    top, left = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        total = tl.dot(a.load([top, k]), b.load([k, left]), total)
    rows, columns = top + tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
    tl.store(out + rows.to(tl.int64) * N + columns, total, (rows < M) & (columns < N))


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    assert b.shape[0] == K, "a and b differ in K"
    out = torch.empty((M, N), dtype=torch.float32, device=a.device)
    descriptors = (TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b))
    multiply[lambda meta: (ferrule.cdiv(M, meta["BM"]), ferrule.cdiv(N, meta["BN"]))](*descriptors, out, M, N, K)
    return out


@ferrule.jit
def normalize(x, out, stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + columns, columns < width, -float("inf"))
    weights = tl.exp(values - tl.max(values))
    tl.store(out + row * width + columns, weights / tl.sum(weights), columns < width)


def softmax(x):
    assert x.stride(1) == 1, "the rows must be contiguous"
    out = x.new_empty(x.shape)
    block = max(ferrule.next_power_of_2(x.shape[1]), 256)
    normalize[(x.shape[0],)](x, out, x.stride(0), x.shape[1], BLOCK=block)
    return out


@ferrule.pointwise
@triton.jit
def shifted_silu(x, bias, scale):
    y = x * scale + bias
    return y * tl.sigmoid(y)


def example(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


exports = [
    ferrule.Example(matmul, example(512, 256, dtype=torch.float16), example(256, 256, dtype=torch.float16)),
    ferrule.Example(shifted_silu, example(512, 256), example(256), 0.125),
    ferrule.Example(softmax, example(512, 256)),
]
