"""The GEMM mainloops. Each iterates over K and returns a [BM, BN] fp32 accumulator.

With SWAP they compute the transpose. That makes b the MMA's left operand, which has 64 rows and may come from
registers. Each loop runs at least once: a path that skips it makes ptxas serialize the wgmmas.
"""

import triton
import triton.language as tl

from ferrule.gemm import fragments
from ferrule.gemm.prologues import add_squares, apply_prologue, divide_by_rms
from ferrule.gemm.unpacking import residual_scale, unpack
from ferrule.math import fp8_to_float
from ferrule.quant.codes import scale_column_offset

# Ada's and Hopper's tensor cores accumulate FP8 with 13 fraction bits, so the accumulator is promoted to fp32 after
# this many products, as in cuBLAS. `max_num_imprecise_acc` alone does nothing on Ada, and serializes Hopper's wgmmas.
PROMOTION_INTERVAL = tl.constexpr(128)


@triton.jit
def _mma(
    acc: tl.tensor, x: tl.tensor, w: tl.tensor, SWAP: tl.constexpr, PRECISION: tl.constexpr, PROMOTES: tl.constexpr
) -> tl.tensor:
    """Returns acc + x @ w.T, or with SWAP acc + w @ x.T."""
    left, right = (w, x) if SWAP else (x, w)
    if PROMOTES:  # without the option, Triton would fold this addition back into the dot
        return acc + tl.dot(left, right.trans(), max_num_imprecise_acc=left.shape[-1])
    else:
        return tl.dot(left, right.trans(), acc, input_precision=PRECISION)


@triton.jit
def _split_into_bfloat16(x: tl.tensor) -> tl.tuple:
    """Two bf16 tiles whose sum is exactly the fp16 tile: the upper 8 bits of each significand, and the lower 3."""
    high = (x.to(tl.uint16, bitcast=True) & 0xFFF8).to(tl.float16, bitcast=True)
    low = tl.where(x == high, 0.0, x - high)  # inf - inf is NaN
    return high.to(tl.float32).to(tl.bfloat16), low.to(tl.float32).to(tl.bfloat16)


@triton.jit
def _k_offsets(COUNT: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """K offsets for one mainloop iteration, shaped [1, COUNT] or [SLICES, 1, COUNT]."""
    if SLICES == 1:
        return tl.arange(0, COUNT)[None, :]
    else:
        return tl.arange(0, SLICES)[:, None, None] * COUNT + tl.arange(0, COUNT)[None, None, :]


@triton.jit
def _load(
    pointers: tl.tensor,
    mask: tl.tensor,
    k_offsets: tl.tensor,
    k_remaining: tl.tensor,
    EVEN_K: tl.constexpr,
    FP8: tl.constexpr = None,
) -> tl.tensor:
    x = tl.load(pointers, mask if EVEN_K else mask & (k_offsets < k_remaining), 0.0)
    return x if FP8 is None else fp8_to_float(x, FP8).to(tl.float16)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Asks L2 for the line at each pointer. Unlike a load, that is safe while another kernel may write there."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _reduce_slices(acc: tl.tensor) -> tl.tensor:
    """Sums the warps' accumulators. `split` needs one exchange between threads, where `tl.sum` needs several."""
    if acc.shape[0] == 1:
        return acc.reshape(acc.shape[1:])
    else:
        even, odd = acc.reshape(acc.shape[0] // 2, 2, acc.shape[1], acc.shape[2]).permute(0, 2, 3, 1).split()
        return _reduce_slices(even + odd)


@triton.jit
def _finished(acc: tl.tensor, FACTOR: tl.constexpr, SWAP: tl.constexpr) -> tl.tensor:
    if len(acc.shape) == 3:
        acc = _reduce_slices(acc)
    if FACTOR != 1:
        acc *= FACTOR
    return acc.trans() if SWAP else acc


@triton.jit
def _block_scales(
    pointers: tl.tuple, k: tl.tensor, a_mask: tl.tensor, b_mask: tl.tensor, K: tl.tensor, SWAP: tl.constexpr
) -> tl.tensor:
    """The factors for the partial sums that start at `k`, oriented as the accumulator is."""
    of_b, of_a = pointers
    block = (k // PROMOTION_INTERVAL).to(tl.int64)
    scales = tl.load(of_b + block, b_mask & (k < K), 0.0)
    if len(of_a) > 0:
        scales *= tl.load(of_a[0] + block * of_a[1], a_mask & (k < K), 0.0).trans()
    return scales if SWAP else scales.trans()


@triton.jit
def pointer_mainloop(
    a_lines: tl.tuple,
    b_lines: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
    SLICES: tl.constexpr = 1,
    SWAP: tl.constexpr = False,
    K_MULTIPLE: tl.constexpr = 1,
    PROMOTES: tl.constexpr = False,
    A_FP8: tl.constexpr = None,
    B_FP8: tl.constexpr = None,
    scale_rows: tl.tensor = None,
    scale_width: tl.tensor = 0,
    FP4_BLOCK: tl.constexpr = 0,
    SCALE_TILE: tl.constexpr = 0,
    PTX: tl.constexpr = 0,
    prologue: tl.tuple = None,
    PROLOGUE_FORMS: tl.constexpr = None,
    PROLOGUE: tl.constexpr = None,
    NORM: tl.constexpr = False,
    block_scales: tl.tuple = None,
) -> tl.tensor:
    """`a_lines` and `b_lines` are each (row pointers, row mask, stride along K, length along K).

    `block_scales` is for a b of bytes with a scale for every 128 columns. It is (pointers to the scales of b's rows,
    a's part), where that part is empty or (pointers to the scales of a's rows, their stride along K).

    With SLICES (sliced-K), each warp accumulates one slice of every K tile, and reads only that slice of a from shared
    memory.
    """
    a, a_mask, a_stride, a_length = a_lines
    b, b_mask, b_stride, b_length = b_lines
    BM: tl.constexpr = a.shape[0]
    BN: tl.constexpr = b.shape[0]
    PACKING: tl.constexpr = 2 if FP4_BLOCK else 1
    # The K of one dot.
    DOT_K: tl.constexpr = min(BK, PROMOTION_INTERVAL) if PROMOTES or block_scales is not None else BK
    DOTS: tl.constexpr = BK // DOT_K
    STEP: tl.constexpr = SLICES * DOT_K
    EVEN_K: tl.constexpr = K_MULTIPLE % (DOTS * STEP) == 0
    a_k, b_k = _k_offsets(DOT_K, SLICES), _k_offsets(DOT_K // PACKING, SLICES)
    a += (start + a_k).to(tl.int64) * a_stride
    b += (start // PACKING + b_k).to(tl.int64) * b_stride
    if FP4_BLOCK:
        scale_k = _k_offsets(DOT_K // FP4_BLOCK, SLICES)
        scales = scale_rows + start // FP4_BLOCK * SCALE_TILE + scale_column_offset(scale_k, SCALE_TILE)
        if SCALE_TILE > 1:
            scale_width = scale_width // 4 * 4  # a no-op that tells the compiler the divisibility
    acc = tl.zeros((SLICES, BN, BM) if SLICES > 1 else (BN, BM) if SWAP else (BM, BN), tl.float32)
    if NORM:
        squares = tl.zeros((SLICES, BM, DOT_K) if SLICES > 1 else (BM, DOT_K), tl.float32)
    for iteration in range(tl.maximum(tl.cdiv(length, DOTS * STEP), 1)):
        if block_scales is not None:  # together, since these loads are not pipelined
            factors = ()  # type: tl.tuple
            for dot in tl.static_range(DOTS):
                k = start + (iteration * DOTS + dot) * STEP
                factors += (_block_scales(block_scales, k, a_mask, b_mask, a_length, SWAP),)
        for dot in tl.static_range(DOTS):
            step = start // STEP + iteration * DOTS + dot
            loaded = _load(a, a_mask, a_k, a_length - step * STEP, EVEN_K, A_FP8)
            x = loaded
            if NORM:
                squares = add_squares(squares, loaded)
            if PROLOGUE is not None:
                x = apply_prologue(loaded, step * STEP + a_k, prologue, PROLOGUE_FORMS, PROLOGUE)
            w = _load(b, b_mask, b_k, b_length - step * (STEP // PACKING), EVEN_K, B_FP8)
            if FP4_BLOCK:
                scale_bytes = _load(scales, b_mask, scale_k, scale_width - step * (STEP // FP4_BLOCK), EVEN_K)
                if SCALE_TILE > 1 and K_MULTIPLE % (4 * FP4_BLOCK) != 0:
                    # Padding scales may be NaN, and 0 * NaN is NaN.
                    scale_bytes = tl.where(scale_k * FP4_BLOCK < a_length - step * STEP, scale_bytes, 0)
                w = unpack(w, scale_bytes, loaded.dtype, FP4_BLOCK, PTX)
                scales += STEP // FP4_BLOCK * SCALE_TILE
                if w.dtype != x.dtype:  # MXFP4 needs bf16's range, and fp16 activations have more bits than bf16
                    x, low = _split_into_bfloat16(x)
                    acc = _mma(acc, low, w, SWAP, PRECISION, PROMOTES)
            elif not x.dtype.is_fp8():
                w = w.to(x.dtype)  # FP8 and int8 widen exactly
            if block_scales is None:
                acc = _mma(acc, x, w, SWAP, PRECISION, PROMOTES)
            else:
                acc += _mma(tl.zeros_like(acc), x, w, SWAP, PRECISION, False) * factors[dot]
            a += tl.cast(a_stride, tl.int64) * STEP
            b += tl.cast(b_stride, tl.int64) * (STEP // PACKING)
    acc = _finished(acc, residual_scale(FP4_BLOCK, PTX), SWAP)
    return divide_by_rms(acc, squares, prologue) if NORM else acc


@triton.jit
def repacked_mainloop(
    a_lines: tl.tuple,
    weights: tl.tuple,
    row_tiles: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    BK: tl.constexpr,
    SLICES: tl.constexpr,
    K_MULTIPLE: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    PTX: tl.constexpr,
    prologue: tl.tuple = None,
    PROLOGUE_FORMS: tl.constexpr = None,
    PROLOGUE: tl.constexpr = None,
    NORM: tl.constexpr = False,
) -> tl.tensor:
    """As `pointer_mainloop`, for repacked `weights`: (data, scales, zeros or None). `row_tiles` must all exist."""
    a, a_mask, a_stride, K = a_lines
    BM: tl.constexpr = a.shape[0]
    TILES: tl.constexpr = row_tiles.shape[0]
    EVEN_K: tl.constexpr = K_MULTIPLE % (SLICES * BK) == 0
    # A warp takes one slice of every row tile, or without slices some of the row tiles.
    tiles = row_tiles[:, None].broadcast_to(TILES, SLICES).reshape(TILES * SLICES)
    slice_starts = tl.arange(0, TILES * SLICES) % SLICES * BK
    a_k = _k_offsets(64, SLICES)
    if SLICES > 1:
        a_k += tl.arange(0, SLICES)[:, None, None] * (BK - 64)
    acc = tl.zeros((SLICES, 16 * TILES, BM) if SLICES > 1 else (16 * TILES, BM), tl.float32)
    if NORM:
        squares = tl.zeros((SLICES, BM, 64) if SLICES > 1 else (BM, 64), tl.float32)
    a += (start + a_k).to(tl.int64) * a_stride
    for iteration in range(tl.maximum(tl.cdiv(length, SLICES * BK), 1)):
        first = start + iteration * (SLICES * BK)
        for dot in tl.static_range(BK // 64):
            k = first + 64 * dot
            loaded = _load(a + tl.cast(a_stride, tl.int64) * (64 * dot), a_mask, a_k, K - k, EVEN_K)
            x = loaded
            if NORM:
                squares = add_squares(squares, loaded)
            if PROLOGUE is not None:
                x = apply_prologue(loaded, k + a_k, prologue, PROLOGUE_FORMS, PROLOGUE)
            w = fragments.load(weights, tiles, first + slice_starts, dot, K, EVEN_K, x.dtype, FORMAT, GROUP, PTX)
            if SLICES > 1:
                w = w.reshape(TILES, SLICES, 16, 64).permute(1, 0, 2, 3).reshape(SLICES, 16 * TILES, 64)
            acc = _mma(acc, x, w, True, "ieee", False)
        a += tl.cast(a_stride, tl.int64) * (SLICES * BK)
    acc = _finished(acc, fragments.residual_scale(FORMAT, a.dtype.element_ty, PTX), True)
    return divide_by_rms(acc, squares, prologue) if NORM else acc


@triton.jit
def load_tile(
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
def tma_mainloop(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    origins: tl.tuple,
    start: tl.tensor,
    steps: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SWAP: tl.constexpr,
    A_ALONG_K: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    prologue: tl.tuple,
    PROLOGUE_FORMS: tl.constexpr,
    PROLOGUE: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    a_plane, start_m, b_plane, start_n = origins
    acc = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
    DOT_K: tl.constexpr = min(BK, PROMOTION_INTERVAL) if a.dtype.is_fp8() else BK  # the K of one dot
    if NORM:
        squares = tl.zeros((BM, DOT_K), tl.float32)
    for step in range(steps):
        xs, ws = (), ()  # type: tl.tuple, tl.tuple
        for dot in tl.static_range(BK // DOT_K):  # loads issued before the first dot share a barrier
            k = start + step * BK + dot * DOT_K
            xs += (load_tile(a, a_plane, start_m, k, BM, DOT_K, A_ALONG_K),)
            ws += (load_tile(b, b_plane, start_n, k, BN, DOT_K, B_ALONG_K),)
        for dot in tl.static_range(BK // DOT_K):
            x = xs[dot]
            if NORM:
                squares = add_squares(squares, x)
            if PROLOGUE is not None:
                columns = start + step * BK + dot * DOT_K + _k_offsets(DOT_K, 1)
                x = apply_prologue(xs[dot], columns, prologue, PROLOGUE_FORMS, PROLOGUE)
            acc = _mma(acc, x, ws[dot], SWAP, None, a.dtype.is_fp8())
    acc = acc.trans() if SWAP else acc
    return divide_by_rms(acc, squares, prologue) if NORM else acc
