"""The kernels of a layer of experts: grouping, a grouped GEMM that runs twice, and the weighted sum.

A pair is one token with one of its experts, numbered `token * TOP_K + choice`. `order` lists the pairs expert by
expert, and `offsets` has where each expert's pairs end, as in any grouped GEMM. The first GEMM gathers the tokens and
writes its rows in that order. The second scatters its rows back to the pairs.

With PDL, each kernel releases the next only after its own wait. So before it waits, a kernel may read anything but the
output of the one just before it.
"""

import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ferrule.experts.gates import apply_gate
from ferrule.gemm.epilogues import store
from ferrule.gemm.mainloop import pointer_mainloop, repacked_mainloop
from ferrule.gemm.tile_scheduler import find_group, swizzle_tile
from ferrule.kernel.decorators import jit


@jit(do_not_specialize=["pairs"])
def group_pairs(
    order: tl.tensor, offsets: tl.tensor, ids: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A stable counting sort, with one program for each expert. It needs neither atomics nor zeroed memory."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        found = tl.load(ids + first + lane, first + lane < pairs, -1)
        earlier += ((found >= 0) & (found < expert)).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, pairs, BLOCK):
        mine = tl.load(ids + first + lane, first + lane < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32)) - 1, first + lane, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(offsets + expert, end)


@jit(do_not_specialize=["pairs", "experts"])
def multiply_experts(
    out: tl.tensor,
    a: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    scales: tl.tensor,  # these three are a QuantizedWeight's
    zeros: tl.tensor,
    row_scales: tl.tensor,
    a_scales: tl.tensor,  # for FP8: one for each row, or GroupScales if A_GROUPS
    pairs: tl.tensor,
    experts: tl.tensor,
    N: tl.tensor,  # the columns of `out`; with a gate, the weights have twice as many rows
    K: tl.tensor,
    a_strides: tl.tuple,
    weight_strides: tl.tuple,
    bias_strides: tl.tuple,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUP_SLOTS: tl.constexpr,
    K_MULTIPLE: tl.constexpr,
    PRECISION: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    DIVIDES: tl.constexpr,
    A_GROUPS: tl.constexpr,
    WIDENS: tl.constexpr,  # FP8 weights come as bytes
    PTX: tl.constexpr,
    PDL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SLICES: tl.constexpr = 1,
) -> None:
    """The first GEMM has an ACTIVATION. Without `order`, each pair is a tile of its own."""
    GATED: tl.constexpr = ACTIVATION is not None
    WIDTH: tl.constexpr = BN // 2 if GATED else BN
    if PDL and GATED:
        gdc_wait()
        gdc_launch_dependents()
    tiles_n = tl.cdiv(N, WIDTH)
    tile_m, tile_n = swizzle_tile(tl.program_id(0), tl.num_programs(0) // tiles_n, tiles_n)
    if order is None:
        expert, start, end = tl.load(ids + tile_m), tile_m, tile_m + 1
    else:
        expert, start, end = find_group(offsets, experts, pairs, tile_m, BM, GROUP_SLOTS)
    has_work = (start < end) & (expert >= 0) & (expert < experts)
    rows = start + tl.arange(0, BM)[:, None]
    pair = rows if order is None else tl.load(order + rows, has_work & (rows < end), 0)
    if PDL and not GATED:
        gdc_wait()
        gdc_launch_dependents()
    if not has_work:
        return

    # A gated tile has WIDTH gate rows of the weights and their up rows: in turns, or else as two halves.
    within = tl.arange(0, BN)
    column = tile_n * WIDTH + (within // 2 if GATED and INTERLEAVED else within % WIDTH)
    line = (tile_n * BN + within if INTERLEAVED or not GATED else column + within // WIDTH * N).to(tl.int64)
    exists = line < 2 * N if GATED and INTERLEAVED else column < N
    a_row, lines = (pair // TOP_K if GATED else rows).to(tl.int64), tl.cast(2 * N if GATED else N, tl.int64)
    a_lines, zero = (a + a_row * a_strides[0], rows < end, a_strides[1], K), tl.zeros((), tl.int32)
    if FORMAT is not None and FORMAT != "bytes":
        first = tl.arange(0, BN // 16) * 16  # of each row tile, as `line` numbers them
        first = tile_n * BN + first if INTERLEAVED or not GATED else tile_n * WIDTH + first % WIDTH + first // WIDTH * N
        row_tiles = expert * tl.cdiv(lines, 16) + tl.minimum(first, lines - 1) // 16
        quantized = weights, scales, zeros
        acc = repacked_mainloop(a_lines, quantized, row_tiles, zero, K, BK, SLICES, K_MULTIPLE, FORMAT, GROUP, PTX)
    else:
        b_rows, by_block = weights + expert.to(tl.int64) * weight_strides[0] + line[:, None] * weight_strides[1], None
        if scales is not None:
            of_b = scales + (expert * tl.cdiv(lines, BLOCK_ROWS) + line[:, None] // BLOCK_ROWS) * tl.cdiv(K, GROUP)
            by_block = of_b, (a_scales + a_row, tl.cdiv(pairs // TOP_K if GATED else pairs, 4) * 4) if A_GROUPS else ()
        IS_FP8: tl.constexpr = a.dtype.element_ty.is_fp8()
        acc = pointer_mainloop(
            a_lines, (b_rows, exists[:, None], weight_strides[2], K), zero, K, BK, PRECISION,
            SWAP=(BM < 64 and BN >= 64) or (FORMAT is not None and not IS_FP8), K_MULTIPLE=K_MULTIPLE, PROMOTES=IS_FP8,
            B_FP8="float8_e4m3fn" if WIDENS else None, block_scales=by_block,
        )  # fmt: skip
    if a_scales is not None and not A_GROUPS:
        acc *= tl.load(a_scales + a_row, rows < end, 0.0)
    if row_scales is not None:
        factors = tl.load(row_scales + expert * lines + line, exists, 1.0)[None, :]
        acc *= tl.div_rn(1.0, factors) if DIVIDES else factors
    if bias is not None:
        biases = tl.load(bias + expert.to(tl.int64) * bias_strides[0] + line * bias_strides[1], exists)
        acc += biases.to(tl.float32)[None, :]
    if GATED:
        gate, up = (acc.reshape(BM, WIDTH, 2) if INTERLEAVED else acc.reshape(BM, 2, WIDTH).permute(0, 2, 1)).split()
        acc = apply_gate(gate, up, ACTIVATION)
    out_rows = tl.where(rows < end, rows if GATED else pair, pairs)
    store(out, (N, 1), ((), 0, out_rows, tile_n * WIDTH + tl.arange(0, WIDTH)[None, :], pairs, N), acc)


multiply_experts._ferrule_outputs = frozenset({"out"})  # the write analysis would suspect the inline assembly


@jit(do_not_specialize=["experts"], debug=True)  # Without `debug`, Triton drops assertions.
def combine_experts(
    out: tl.tensor,
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sums each token's weighted results in fp32, in the order of its choices."""
    tiles = tl.cdiv(N, BLOCK)
    token, columns = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    shares, known = (), True  # type: tl.tuple, tl.tensor
    for choice in tl.static_range(TOP_K):
        expert = tl.load(ids + token * TOP_K + choice)
        is_used = (expert >= 0) & (expert < experts)
        shares += ((is_used, tl.load(weights + token * TOP_K + choice, is_used, 0.0).to(tl.float32)),)
        known &= (expert >= -1) & (expert <= experts)
    tl.device_assert(known, "moe: an expert id is out of range")
    if PDL:
        gdc_wait()
    acc = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        is_used, weight = shares[choice]
        acc += weight * tl.load(results + (token * TOP_K + choice) * N + columns, is_used & (columns < N), 0.0)
    tl.store(out + token * N + columns, acc, columns < N)
