"""One row times repacked 4-bit weights, in Gluon. A program fetches its weights before it waits
for the kernel ahead, which is safe because only PyTorch's copies ever write them.

Dequantizing would take as long as reading the weights, so the tensor cores multiply the bare codes. With one row, the
MMA's eight columns are free to keep eight groups apart: column n gets only the inputs of group n. The scales and zeros
are then applied to the sums, in fp32.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ferrule.gemm import fragments
from ferrule.gemm.epilogues import apply_epilogue, read_extras, store
from ferrule.gemm.mainloop import prefetch

# The columns that a warp takes at a time, and how many such chunks it holds in registers.
CHUNK, HELD = gl.constexpr(512), gl.constexpr(2)


@gluon.constexpr_function
def _sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _along(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    first, second = [each for each in range(3) if each != axis]
    return gl.SliceLayout(first, gl.SliceLayout(second, layout))


@gluon.jit
def _indices(SECOND: gl.constexpr, THIRD: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """For a tensor of [warps, SECOND, THIRD]."""
    return (
        gl.arange(0, gl.num_warps(), _along(0, layout))[:, None][:, :, None],
        gl.arange(0, SECOND, _along(1, layout))[None, :][:, :, None],
        gl.arange(0, THIRD, _along(2, layout))[None, :][:, None, :],
    )


@gluon.jit
def _load(pointers: gl.tensor, k: gl.tensor, K: gl.constexpr, ONCE: gl.constexpr = False) -> gl.tensor:
    POLICY: gl.constexpr = "evict_first" if ONCE else ""
    if K % (gl.num_warps() * CHUNK) == 0:
        return gl.load(pointers, eviction_policy=POLICY)
    else:
        return gl.load(pointers, k < K, 0, eviction_policy=POLICY)


@gluon.jit
def _load_words(data: gl.tensor, start: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr) -> gl.tuple:
    """Each warp's 64 columns from `start`, as the words of each DEPTH of them."""
    WARPS: gl.constexpr = gl.num_warps()
    warp, r, within = _indices(8, 16, gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0]))
    k = start + warp * CHUNK
    words = _load(data + 2 * k + 16 * r + within, k, K, True).reshape(WARPS, 8, 4, 4)
    if DEPTH == 64:
        return (words,)
    elif DEPTH == 32:
        return words.reshape(WARPS, 8, 4, 2, 2).permute(0, 1, 2, 4, 3).split()
    else:
        even, odd = words.reshape(WARPS, 8, 4, 1, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        return first, second, third, fourth


@gluon.jit
def _load_groups(
    values: gl.tensor, start: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr, GROUP: gl.constexpr
) -> gl.tensor:
    """The scales or zeros for the 8 columns of the sums from `start`: [warps, 8, 8], for the rows r and r + 8."""
    GROUPS: gl.constexpr = max(64 // GROUP, 1)
    warp, r, n = _indices(8, 8, gl.BlockedLayout([1, 1, 2], [1, 8, 4], [gl.num_warps(), 1, 1], [2, 1, 0]))
    first, group = start + warp * CHUNK, n // (GROUP // DEPTH)
    offsets = first // GROUP * 8 + group // GROUPS * (8 * GROUPS) + r * GROUPS + group % GROUPS
    return _load(fragments.as_pairs(values) + offsets, first + n // (64 // DEPTH) * 64, K)


@gluon.jit
def _by_rows(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """From `_load_groups` to the layout of the sums."""
    WARPS: gl.constexpr = gl.num_warps()
    rows = gl.join(*fragments.halves(pairs, dtype)).permute(0, 3, 1, 2).reshape(WARPS, 16, 8)
    return gl.convert_layout(rows, _sums_layout(WARPS), True)


@gluon.jit
def _load_inputs(
    a: gl.tensor, factors: gl.tensor, start: gl.constexpr, K: gl.constexpr, DEPTH: gl.constexpr
) -> gl.tuple:
    """The inputs and any factors as the MMA's right operand, [warps, DEPTH, 8]. Column n has the nth DEPTH of them."""
    warp, within, n = _indices(DEPTH, 8, gl.DotOperandLayout(1, _sums_layout(gl.num_warps()), 2))
    k = start + warp * CHUNK + n * DEPTH + within
    return (_load(a + k, k, K),) if factors is None else (_load(a + k, k, K), _load(factors + k, k, K))


@gluon.jit
def _only(x: gl.tensor, column: gl.constexpr) -> gl.tensor:
    """With zeros in the other columns. A multiplication of the bits spares the pipe that the codes' masks keep busy."""
    layout: gl.constexpr = x.type.layout
    _, _, n = _indices(x.shape[1], 8, layout)
    kept = (n == column).to(gl.int32)
    return gl.inline_asm_elementwise("mul.lo.u32 $0, $1, $2;", "=r,r,r,r", [x, kept], x.dtype, True, 2)


@gluon.jit
def _scaled_sums(
    held: gl.tuple, x: gl.tensor, totals: gl.tensor, FORMAT: gl.constexpr, SCALE: gl.constexpr
) -> gl.tensor:
    """`held` is (the words of 8 groups, their scales, and for some int4 their zeros). `totals` sums x's columns."""
    WARPS: gl.constexpr = gl.num_warps()
    sums = gl.zeros([WARPS, 16, 8], gl.float32, _sums_layout(WARPS))
    for group in gl.static_range(8):
        codes = fragments.bare_codes(held[0][group], x.dtype, FORMAT)
        sums = mma_v2(
            gl.convert_layout(codes, gl.DotOperandLayout(0, _sums_layout(WARPS), 2), True), _only(x, group), sums
        )
    if FORMAT == "int4":
        zeros = _by_rows(held[2], gl.uint8).to(gl.float32) if len(held) > 2 else 8.0
        sums -= (zeros + fragments.code_offset(x.dtype)) * totals
    return sums * fragments.scale_values(_by_rows(held[1], SCALE), FORMAT, True)


@gluon.constexpr_function
def _start(run: int, runs: int, warps: int) -> int:
    """The first column of the first warp's run of 8 groups."""
    return int(run // runs * warps * CHUNK + run % runs * (CHUNK // runs))


@gluon.jit
def _hold(
    data: gl.tensor, scales: gl.tensor, zeros: gl.tensor, tiles: gl.tuple, start: gl.constexpr, K: gl.constexpr,
    DEPTH: gl.constexpr, GROUP: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each row tile's run of 8 groups, as `_scaled_sums` takes it."""
    runs = ()  # type: gl.tuple
    for index in gl.static_range(len(tiles)):
        words, first = (), tiles[index] * (16 * K // GROUP)  # type: gl.tuple, gl.tensor
        for unit in gl.static_range(DEPTH // 8):
            words += _load_words(data + tiles[index] * (2 * K), start + 64 * unit, K, DEPTH)
        run = words, _load_groups(scales + first, start, K, DEPTH, GROUP)  # type: gl.tuple
        if zeros is not None:
            run += (_load_groups(zeros + first, start, K, DEPTH, GROUP),)
        runs += (run,)
    return runs


@gluon.jit
def multiply_row(
    a: tl.tensor, data: tl.tensor, scales: tl.tensor, zeros: tl.tensor, out: tl.tensor, N: tl.int32,
    out_strides: tl.tuple, norm_weight: tl.tensor, eps: tl.tensor, extras: tl.tuple, extra_strides: tl.tuple,
    constants: tl.tuple, ROLES: tl.constexpr, FORMS: tl.constexpr, EPILOGUE: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, K: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """A program has TILES row tiles, and its warps split K. `eps` asks for an RMS norm."""
    WARPS: gl.constexpr = gl.num_warps()
    DEPTH: gl.constexpr = min(GROUP, 64)
    RUNS: gl.constexpr = CHUNK // (8 * DEPTH)  # of 8 groups, in a chunk
    COUNT: gl.constexpr = (K + WARPS * CHUNK - 1) // (WARPS * CHUNK) * RUNS
    PADDED: gl.constexpr = (K + 127) // 128 * 128
    WIDTH: gl.constexpr = 16 * PADDED // GROUP  # of a row tile's scales
    SCALE_BYTES: gl.constexpr = scales.dtype.element_ty.primitive_bitwidth // 8
    dtype: gl.constexpr = a.dtype.element_ty
    # FP4 codes come out as tiny bf16 numbers, whose products would underflow.
    LIFT: gl.constexpr = 2.0**60 if FORMAT != "int4" and dtype == gl.bfloat16 else 1.0
    AHEAD: gl.constexpr = min(HELD * RUNS, COUNT)
    threads = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    tiles, held = (), ()  # type: gl.tuple, gl.tuple
    for index in gl.static_range(TILES):
        tiles += (gl.minimum(gl.program_id(0) * TILES + index, (N - 1) // 16).to(gl.int64),)
    for at in gl.static_range(AHEAD):
        held += (_hold(data, scales, zeros, tiles, _start(at, RUNS, WARPS), PADDED, DEPTH, GROUP),)
    # What registers do not hold waits in L2. A thread asks for a line of 32 words, or of the smaller tensors.
    for index in gl.static_range(TILES if AHEAD < COUNT else 0):
        for first in gl.static_range(2 * HELD * WARPS * CHUNK, 2 * PADDED, 1024 * WARPS):
            prefetch(data + tiles[index] * (2 * PADDED) + gl.minimum(first + 32 * threads, 2 * PADDED - 1))
        prefetch(scales + tiles[index] * WIDTH + gl.minimum(128 // SCALE_BYTES * threads, WIDTH - 1))
    if norm_weight is not None:  # the kernel ahead may still write it
        prefetch(norm_weight + gl.minimum(64 * threads, K - 1))
    gdc_wait()
    gdc_launch_dependents()

    blank = gl.zeros([WARPS, 16, 8], gl.float32, _sums_layout(WARPS))
    inputs, squares, accs = (), 0.0, (blank,) * TILES  # type: gl.tuple, gl.tensor, gl.tuple
    for at in gl.static_range(AHEAD):
        inputs += (_load_inputs(a, norm_weight, _start(at, RUNS, WARPS), K, DEPTH),)
    for at in gl.static_range(COUNT):
        if at + AHEAD < COUNT:
            held += (_hold(data, scales, zeros, tiles, _start(at + AHEAD, RUNS, WARPS), PADDED, DEPTH, GROUP),)
            inputs += (_load_inputs(a, norm_weight, _start(at + AHEAD, RUNS, WARPS), K, DEPTH),)
        x = inputs[at][0]
        if eps is not None:
            squares += x.to(gl.float32) * x.to(gl.float32)
        if norm_weight is not None:
            x *= inputs[at][1]
        if LIFT != 1:
            x *= LIFT
        totals, updated = blank, ()  # type: gl.tensor, gl.tuple
        if FORMAT == "int4":
            totals = mma_v2(
                gl.full([WARPS, 16, DEPTH], 1, dtype, gl.DotOperandLayout(0, _sums_layout(WARPS), 2)), x, blank
            )
        for index in gl.static_range(TILES):
            updated += (accs[index] + _scaled_sums(held[at][index], x, totals, FORMAT, scales.dtype.element_ty),)
        accs = updated

    factor = fragments.code_factor(FORMAT, dtype) / LIFT
    if eps is not None:
        factor *= gl.rsqrt(gl.sum(gl.sum(gl.sum(squares, 1), 1), 0) / K + eps)
    layout: gl.constexpr = gl.SliceLayout(2, _sums_layout(WARPS))
    for index in gl.static_range(TILES):
        acc = gl.sum(gl.sum(accs[index], 2), 0)[None, :] * factor
        columns = (gl.program_id(0) * TILES + index) * 16 + gl.arange(0, 16, gl.SliceLayout(0, layout))[None, :]
        coords = (), 0, gl.zeros([1, 1], gl.int32, layout), columns, 1, N
        acc = apply_epilogue(acc, read_extras(extras, extra_strides, coords, FORMS), constants, ROLES, EPILOGUE)
        store(out, out_strides, coords, acc)
