"""The GEMM prologue: applies the caller's function to each tile of a, between its load and the MMA.

An RMS norm is split in two. The prologue multiplies by the weight while the mainloop sums each row's squares, and the
accumulator is divided by the row's RMS afterwards. So a is read once, and the first MMA does not wait for the norm.

`prologue` is (operands, their strides, batch sizes, batch index, row indices [BM, 1], row bound, K).
"""

import triton
import triton.language as tl

from ferrule.gemm.epilogues import read_extras


@triton.jit
def rms_weighted(x: tl.tensor, weight: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """The prologue that stands for `ops.rms_norm`. `divide_by_rms` reads its `eps`."""
    return x * weight


@triton.jit
def apply_prologue(
    x: tl.tensor, k: tl.tensor, prologue: tl.tuple, FORMS: tl.constexpr, PROLOGUE: tl.constexpr
) -> tl.tensor:
    """`k` has the tile's indices along K. Past K the result is 0, whatever the function makes of the padding."""
    operands, strides, sizes, batch, rows, end, K = prologue
    values = read_extras(operands, strides, (sizes, batch, rows, k, end, K), FORMS)
    widened = ()  # type: tl.tuple
    for index in tl.static_range(len(values)):
        widened = widened + (tl.cast(values[index], tl.float32),)
    return tl.broadcast_to(tl.where(k < K, PROLOGUE(x.to(tl.float32), *widened), 0.0), x.shape).to(x.dtype)


@triton.jit
def add_squares(squares: tl.tensor, x: tl.tensor) -> tl.tensor:
    return squares + x.to(tl.float32) * x.to(tl.float32)


@triton.jit
def divide_by_rms(acc: tl.tensor, squares: tl.tensor, prologue: tl.tuple) -> tl.tensor:
    """`acc` is [BM, BN]. `squares` has the shape of a's tile, [BM, BK] or [SLICES, BM, BK]."""
    eps, K = prologue[0][1], prologue[6]
    total = tl.sum(squares, -1)
    if len(total.shape) > 1:
        total = tl.sum(total, 0)
    return acc * tl.rsqrt(total / tl.maximum(K, 1) + eps)[:, None]
