"""The loops along K. Each returns a [BM, BN] tile in fp32.

With SWAP they sum the transpose, so that b is the matrix unit's operand of 64 rows, and the one that may come from
registers. Each runs at least once: a path around the loop makes ptxas wait for every wgmma by itself.
"""

import triton
import triton.language as tl

from ferrule.math import fp8_to_float
from ferrule.products.unpacking import SHORTFALL, unpack
from ferrule.quant.codes import NVFP4_BLOCK, scale_column_offset


@triton.jit
def _add_product(
    total: tl.tensor, x: tl.tensor, w: tl.tensor, SWAP: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """K is the last axis of both."""
    left, right = (w, x) if SWAP else (x, w)
    # Hopper sums fp8 products in fewer bits than fp32 has, so each step's sum is added outside the matrix unit.
    IMPRECISE: tl.constexpr = left.shape[-1] if left.dtype.is_fp8() else None
    return tl.dot(left, right.trans(), total, input_precision=PRECISION, max_num_imprecise_acc=IMPRECISE)


@triton.jit
def _places(COUNT: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """Those of one step along K, as [1, COUNT] or [SLICES, 1, COUNT]."""
    if SLICES == 1:
        return tl.arange(0, COUNT)[None, :]
    else:
        return tl.arange(0, SLICES)[:, None, None] * COUNT + tl.arange(0, COUNT)[None, None, :]


@triton.jit
def _load(
    pointers: tl.tensor,
    inside: tl.tensor,
    at: tl.tensor,
    left: tl.tensor,
    WHOLE: tl.constexpr,
    FP8: tl.constexpr = None,
) -> tl.tensor:
    x = tl.load(pointers, inside if WHOLE else inside & (at < left), 0.0)
    return x if FP8 is None else fp8_to_float(x, FP8).to(tl.float16)


@triton.jit
def _sum_of_slices(total: tl.tensor) -> tl.tensor:
    """Splitting brings the slices into one thread by a single exchange, where `tl.sum` would make several."""
    if total.shape[0] == 1:
        return total.reshape(total.shape[1:])
    else:
        even, odd = total.reshape(total.shape[0] // 2, 2, total.shape[1], total.shape[2]).permute(0, 2, 3, 1).split()
        return _sum_of_slices(even + odd)


@triton.jit
def sum_by_pointers(
    a_lines: tl.tuple,
    b_lines: tl.tuple,
    scale_rows: tl.tensor,
    scale_width: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    BK: tl.constexpr,
    SLICES: tl.constexpr,
    SWAP: tl.constexpr,
    K_MULTIPLE: tl.constexpr,
    PRECISION: tl.constexpr,
    A_FP8: tl.constexpr,
    B_FP8: tl.constexpr,
    FP4_BLOCK: tl.constexpr,
    SCALE_TILE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Lines run along K: a column of pointers to their starts, its mask, their stride and their length.

    With SLICES each warp sums its own part of every step, and so reads only that part of a from shared memory.
    """
    a, a_inside, a_stride, a_length = a_lines
    b, b_inside, b_stride, b_length = b_lines
    BM: tl.constexpr = a.shape[0]
    BN: tl.constexpr = b.shape[0]
    PACKING: tl.constexpr = 2 if FP4_BLOCK else 1
    STEP: tl.constexpr = SLICES * BK
    WHOLE: tl.constexpr = K_MULTIPLE % STEP == 0
    a_at, b_at = _places(BK, SLICES), _places(BK // PACKING, SLICES)
    a += (start + a_at).to(tl.int64) * a_stride
    b += (start // PACKING + b_at).to(tl.int64) * b_stride
    if FP4_BLOCK:
        scale_at = _places(BK // FP4_BLOCK, SLICES)
        scales = scale_rows + start // FP4_BLOCK * SCALE_TILE + scale_column_offset(scale_at, SCALE_TILE)
        if SCALE_TILE > 1:
            scale_width = scale_width // 4 * 4  # as it is, but now the compiler knows
    total = tl.zeros((SLICES, BN, BM) if SLICES > 1 else (BN, BM) if SWAP else (BM, BN), tl.float32)
    for turn in range(tl.maximum(tl.cdiv(length, STEP), 1)):
        step = start // STEP + turn
        x = _load(a, a_inside, a_at, a_length - step * STEP, WHOLE, A_FP8)
        w = _load(b, b_inside, b_at, b_length - step * (STEP // PACKING), WHOLE, B_FP8)
        if FP4_BLOCK:
            scale_bytes = _load(scales, b_inside, scale_at, scale_width - step * (STEP // FP4_BLOCK), WHOLE)
            if SCALE_TILE > 1 and K_MULTIPLE % (4 * FP4_BLOCK) != 0:  # Padding may be NaN, which a zero cannot cancel.
                scale_bytes = tl.where(scale_at * FP4_BLOCK < a_length - step * STEP, scale_bytes, 0)
            w = unpack(w, scale_bytes, x.dtype, FP4_BLOCK, PTX)
            scales += STEP // FP4_BLOCK * SCALE_TILE
        total = _add_product(total, x, w, SWAP, PRECISION)
        a += tl.cast(a_stride, tl.int64) * STEP
        b += tl.cast(b_stride, tl.int64) * (STEP // PACKING)
    if SLICES > 1:
        total = _sum_of_slices(total)
    if FP4_BLOCK == NVFP4_BLOCK:
        total *= SHORTFALL
    return total.trans() if SWAP else total


@triton.jit
def _block(
    matrices: tl.tensor_descriptor,
    plane: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    BK: tl.constexpr,
    ALONG_K: tl.constexpr,
) -> tl.tensor:
    if ALONG_K:
        return matrices.load([plane, first, k]).reshape(ROWS, BK)
    else:
        return matrices.load([plane, k, first]).reshape(BK, ROWS).trans()


@triton.jit
def sum_by_descriptors(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    corners: tl.tuple,
    start: tl.tensor,
    steps: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SWAP: tl.constexpr,
    A_ALONG_K: tl.constexpr,
    B_ALONG_K: tl.constexpr,
) -> tl.tensor:
    a_plane, top, b_plane, left = corners
    total = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
    for step in range(steps):
        x = _block(a, a_plane, top, start + step * BK, BM, BK, A_ALONG_K)
        w = _block(b, b_plane, left, start + step * BK, BN, BK, B_ALONG_K)
        total = _add_product(total, x, w, SWAP, None)
    return total.trans() if SWAP else total
