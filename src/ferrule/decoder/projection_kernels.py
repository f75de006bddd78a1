"""Matmuls of a few rows with unquantized weights, which are bound by reading the weights.

`weights` is a tuple of [N, K] matrices, and SIZES has each one's N. Their results lie side by side. With an ACTIVATION
they are the gate and the up projection, and there is one result. They accumulate in fp32, and round once.
"""

import triton
import triton.language as tl

from ferrule.decoder.overlapping import prefetch, release_next, wait_for_previous
from ferrule.experts.gates import apply_gate
from ferrule.kernel.decorators import jit

VECTOR = tl.constexpr(8)  # the elements that a thread of `project_row` loads at once


@triton.jit
def _find_tile(
    tile: tl.tensor, weights: tl.tuple, biases: tl.tuple, SIZES: tl.constexpr, GATED: tl.constexpr,
    BN: tl.constexpr, USED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile's weight, its bias or 0, its rows of the weight, which of them exist, and its columns of the result.

    Only the first USED of the BN rows belong to the tile.
    """
    weight, size, start = weights[0], tl.full([], SIZES[0], tl.int32), 0
    bias = weight if biases is None else biases[0]
    if not GATED:
        for at in tl.static_range(1, len(weights)):
            if tile * USED >= size:
                tile, start = tile - tl.cdiv(size, USED), start + size
                weight, size = weights[at], tl.full([], SIZES[at], tl.int32)
                bias = weight if biases is None else biases[at]
    rows = tile * USED + tl.arange(0, BN)
    if USED < BN:
        size = tl.minimum(size, (tile + 1) * USED)
    added = 0.0 if biases is None else tl.load(bias + rows, rows < size, 0).to(tl.float32)
    return weight, added, tl.minimum(rows, size - 1), rows < size, start + rows


@triton.jit
def _load_rows(
    starts: tl.tensor, K: tl.constexpr, LANES: tl.constexpr, CHUNKS: tl.constexpr, POLICY: tl.constexpr
) -> tl.tuple:
    """Whole rows, as chunks of [rows, LANES * VECTOR]. In a chunk each thread has the same columns of every row."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        at = chunk * LANES * VECTOR + tl.arange(0, LANES * VECTOR)[None, :]
        if (chunk + 1) * LANES * VECTOR <= K:
            chunks += (tl.load(starts + at, eviction_policy=POLICY),)
        else:
            chunks += (tl.load(starts + at, at < K, 0.0, eviction_policy=POLICY),)
    return chunks


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    """As a shift, a pair of bfloat16 takes two instructions rather than three."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def _lane_sums(chunk: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Each thread's part of the dot products, so that it keeps one sum for each row."""
    products = _widened(chunk) * values
    return tl.sum(products.reshape(chunk.shape[0], chunk.shape[1] // VECTOR, VECTOR), 2)


@jit
def project_row(
    out: tl.tensor, x: tl.tensor, weights: tl.tuple, biases: tl.tuple, residual: tl.tensor, norm_weight: tl.tensor,
    eps: tl.tensor, SHIFT: tl.constexpr, SIZES: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    BN: tl.constexpr, LANES: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For one row. A program holds BN whole rows of a weight in registers before it waits.

    The norm's weight multiplies x, and its inverse root multiplies the accumulator.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    release_next(PDL)
    weight, bias, rows, exists, columns = _find_tile(tl.program_id(0), weights, biases, SIZES, GATED, BN, BN)
    starts = rows.to(tl.int64)[:, None] * K
    held = _load_rows(weight + starts, K, LANES, CHUNKS, "evict_first")
    if GATED:
        held_up = _load_rows(weights[1] + starts, K, LANES, CHUNKS, "evict_first")
        up_bias = 0.0 if biases is None else tl.load(biases[1] + rows).to(tl.float32)
    if norm_weight is not None:
        factors = _load_rows(norm_weight, K, LANES, CHUNKS, "")
    wait_for_previous(PDL)

    inputs = _load_rows(x, K, LANES, CHUNKS, "")
    if residual is not None:
        bias += tl.load(residual + columns, exists, 0).to(tl.float32)
    acc, up_acc, squares = 0.0, 0.0, 0.0
    for chunk in tl.static_range(CHUNKS):
        values = _widened(inputs[chunk])
        if norm_weight is not None:
            squares += _lane_sums(values, values)
            values *= _widened(factors[chunk]) + SHIFT if SHIFT != 0 else _widened(factors[chunk])
        acc += _lane_sums(held[chunk], values)
        if GATED:
            up_acc += _lane_sums(held_up[chunk], values)
    scale = 1.0 if norm_weight is None else tl.rsqrt(tl.sum(squares, 1) / K + eps)
    result = tl.sum(acc, 1) * scale + bias
    if GATED:
        result = apply_gate(result, tl.sum(up_acc, 1) * scale + up_bias, ACTIVATION)
    tl.store(out + columns, result, exists)


@jit(do_not_specialize=["M"])
def project_rows(
    out: tl.tensor, x: tl.tensor, weights: tl.tuple, biases: tl.tuple, residual: tl.tensor, M: tl.int32,
    N: tl.constexpr, SIZES: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, USED: tl.constexpr, BK: tl.constexpr, SPLITS: tl.constexpr,
    AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """On tensor cores, as the transposed matmul. The grid is tiles of M, tiles of N, and splits of K.

    Before it waits, a program brings its first AHEAD elements of each weight row into L2. With several splits,
    `out` is [SPLITS, M, N] in fp32, and there is neither a residual nor an activation.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    SPAN: tl.constexpr = (K + SPLITS * BK - 1) // (SPLITS * BK) * BK
    release_next(PDL)
    weight, bias, rows, exists, columns = _find_tile(tl.program_id(1), weights, biases, SIZES, GATED, BN, USED)
    first, along = tl.program_id(2) * SPAN, tl.arange(0, BK)
    starts = rows.to(tl.int64)[:, None] * K + first
    if AHEAD:
        halves = starts + tl.arange(0, 2)[None, :] * (AHEAD // 2)
        prefetch(weight + halves, AHEAD * x.dtype.element_ty.primitive_bitwidth // 16)
        if GATED:
            prefetch(weights[1] + halves, AHEAD * x.dtype.element_ty.primitive_bitwidth // 16)
    wait_for_previous(PDL)

    tokens = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    inputs, starts = x + tl.minimum(tokens, M - 1)[:, None] * K + first + along[None, :], starts + along[None, :]
    acc, up_acc = tl.zeros([BN, BM], tl.float32), tl.zeros([BN, BM], tl.float32)
    for step in range(0, tl.minimum(SPAN, K - first), BK):
        inside = tl.full([1, BK], True, tl.int1) if K % BK == 0 else (first + step + along < K)[None, :]
        values = tl.load(inputs + step, inside, 0.0).T
        if USED < BN:
            inside &= exists[:, None]
        tile = tl.load(weight + starts + step, inside, 0.0, eviction_policy="evict_first")
        acc = tl.dot(tile, values, acc, input_precision="ieee")
        if GATED:
            tile = tl.load(weights[1] + starts + step, inside, 0.0, eviction_policy="evict_first")
            up_acc = tl.dot(tile, values, up_acc, input_precision="ieee")

    if biases is not None:
        acc += tl.where(tl.program_id(2) == 0, bias[:, None], 0.0)
        if GATED:
            up_acc += tl.load(biases[1] + rows).to(tl.float32)[:, None]
    if GATED:
        acc = apply_gate(acc, up_acc, ACTIVATION)
    at, wanted = (
        (tl.program_id(2) * M + tokens[None, :]) * N + columns[:, None],
        (tokens < M)[None, :] & exists[:, None],
    )
    if residual is not None:
        acc += tl.load(residual + at, wanted, 0).to(tl.float32)
    tl.store(out + at, acc, wanted)
