"""Kernels of Triton's own, so that calling one shows what Triton's launcher passes. host.cpp calls the exports."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule


@triton.jit
def scalars(
    out, flag, narrow, wide, huge, real, pair, nothing,
    i8: tl.int8, i16: tl.int16, i32: tl.int32, i64: tl.int64, u1: tl.int1,
    u8: tl.uint8, u16: tl.uint16, u32: tl.uint32, u64: tl.uint64,
    f16: tl.float16, bf16: tl.bfloat16, f32: tl.float32, f64: tl.float64,
):  # fmt: skip
    tl.store(out, real)


@triton.jit
def scratching(x, rows, columns):
    inside = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [16, 32])
    inside.store([tl.program_id(0) * 16, 0], inside.load([tl.program_id(0) * 16, 0]) * 2)


@triton.jit
def described(source, n, target):
    target.store([tl.program_id(0) * 32], tl.sum(source.load([0, tl.program_id(0) * 32]), 0).to(tl.float32))


@triton.jit
def scale(x, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) * factor, at < n)


def clustered(x, n):
    scale[(triton.cdiv(n, 256), 2)](x, n, 0.125, 256, num_ctas=2, launch_pdl=True, launch_cooperative_grid=True)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


SCALARS = (True, 5, 2**40 + 1, 2**63 + 3, 0.125, (7, 2.5), None, 1, 2, 3, 5, True, 1, 2, 3, 5, 1.0, 1.0, 1.0, 1.0)
exports = [
    ferrule.Example(scalars, meta(1), *SCALARS),
    ferrule.Example(scratching, meta(64, 32), 64, 32, grid=lambda given: (triton.cdiv(given["rows"], 16),)),
    ferrule.Example(
        described,
        TensorDescriptor.from_tensor(meta(16, 64, dtype=torch.float16), [16, 32], "nan"),
        3,
        TensorDescriptor.from_tensor(meta(64), [32]),
        grid=lambda given: (triton.cdiv(given["target"].shape[0], 32),),
    ),
    ferrule.Example(clustered, meta(1024), 1024),
]
