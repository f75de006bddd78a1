"""Dequantizes repacked 4-bit weights in registers, where each thread's word is its fragment of one MMA operand.

repacked.py describes the layout. An MMA's thread 4r + q holds the rows r and r + 8 of a 16 x 16 tile, and of each the
columns 2q, 2q + 1, 2q + 8 and 2q + 9. So the reshaping here moves no data, and each instruction works on two weights.
"""

import triton
import triton.language as tl

from ferrule.quant.codes import MXFP4_BLOCK, NVFP4_BLOCK, decode, decode_scale


@triton.constexpr_function
def uses_ptx(format: str, dtype: tl.dtype, ptx: int) -> bool:
    """MXFP4's scales have more range than fp16, so beside fp16 its weights are computed in fp32."""
    return ptx >= 80 and (dtype == tl.bfloat16 or (dtype == tl.float16 and format != "mxfp4"))


@triton.constexpr_function
def residual_scale(format: str, dtype: tl.dtype, ptx: int) -> float:
    """The factor by which the weights come out too small, since an NVFP4 scale cannot absorb a whole power of two."""
    return 256.0 if format == "nvfp4" and uses_ptx(format, dtype, ptx) else 1.0


@triton.constexpr_function
def _scale_assembly(format: str, in_float16: bool) -> str:
    """Two pairs of scale bytes, each to a pair of 16-bit floats. A byte is shifted to the bottom of the exponent."""
    kind = "f16x2" if in_float16 else "bf16x2"
    # An NVFP4 scale then gets its own exponent bias, and all but 256 of that of the codes.
    powers = [] if format == "mxfp4" else [0x7400] if in_float16 else [0x7B80, 0x7A80]
    lines = [".reg .b32 zero, power; mov.b32 zero, 0x80008000;"]
    for pair, selector in (("$0", "0x4140"), ("$1", "0x4342")):
        lines += [f"prmt.b32 {pair}, $2, 0, {selector}; shl.b32 {pair}, {pair}, {4 if len(powers) == 2 else 7};"]
        lines += [f"mov.b32 power, {power * 0x10001}; fma.rn.{kind} {pair}, {pair}, power, zero;" for power in powers]
    return f"{{ {' '.join(lines)} }}"


@triton.constexpr_function
def code_offset(dtype: tl.dtype) -> float:
    """An int4 code becomes a float by taking the place of this number's units."""
    return 64.0 if dtype == tl.float16 else 128.0


@triton.constexpr_function
def code_factor(format: str, dtype: tl.dtype) -> float:
    """The factor by which a bare FP4 code is too small, since its bits are at the bottom of the exponent."""
    return 1.0 if format == "int4" else 2.0**14 if dtype == tl.float16 else 2.0**126


@triton.constexpr_function
def _code_assembly(format: str, in_float16: bool) -> str:
    """From the word $4 to four pairs of bare codes."""
    lines = [".reg .b32 word;"]
    for nibble in range(4):
        if format == "int4":
            shift = 4 * nibble - 4 * in_float16
            masks = "0x00F000F0, 0x54005400" if in_float16 else "0x000F000F, 0x43004300"
            lines += [f"{'shl.b32' if shift < 0 else 'shr.u32'} word, $4, {abs(shift)};"]
            lines += [f"lop3.b32 ${nibble}, word, {masks}, 0xEA;"]
        else:  # one multiplication copies a code's sign to the top, and its magnitude to the bottom of the exponent
            at = 4 * (nibble % 2)
            shift, mask = (8, 0x8E008E00) if in_float16 else (5, 0x81C081C0)
            lines += [f"shr.u32 word, $4, {8 * (nibble // 2)}; and.b32 word, word, {0x000F000F << at};"]
            lines += [f"mul.lo.u32 word, word, {(1 << 15 | 1 << shift) >> at}; and.b32 ${nibble}, word, {mask};"]
    return f"{{ {' '.join(lines)} }}"


@triton.constexpr_function
def _assembly(format: str, in_float16: bool) -> str:
    """From a word, a pair of scales and a pair of negated zeros to four pairs of weights."""
    kind, one = ("f16x2", 0x3C003C00) if in_float16 else ("bf16x2", 0x3F803F80)
    lines = [_code_assembly(format, in_float16), ".reg .b32 zero, one, power, scale, offset; .reg .b16 s<2>, z<2>;"]
    lines += [f"mov.b32 zero, 0x80008000; mov.b32 one, {one}; mov.b32 power, 0x7E807E80;"]
    lines += ["mov.b32 {s0, s1}, $5; mov.b32 {z0, z1}, $6;"]
    terms = {"int4": ["one, offset"], "mxfp4": ["power, zero"], "nvfp4": []}[format] + ["scale, zero"]
    for nibble in range(4):
        row = nibble // 2
        lines += [f"mov.b32 scale, {{s{row}, s{row}}}; mov.b32 offset, {{z{row}, z{row}}};"]
        lines += [f"fma.rn.{kind} ${nibble}, ${nibble}, {each};" for each in terms]
    return f"{{ {' '.join(lines)} }}"


@triton.jit
def halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """The low and the high half of each integer, as `dtype`."""
    BITS: tl.constexpr = dtype.primitive_bitwidth
    unsigned: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32
    return pairs.to(unsigned).to(dtype, bitcast=True), (pairs >> BITS).to(unsigned).to(dtype, bitcast=True)


@triton.jit
def _paired(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return low.to(tl.uint16, bitcast=True).to(tl.uint32) | high.to(tl.uint16, bitcast=True).to(tl.uint32) << 16


@triton.jit
def _unpaired(pairs: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    weights = ()  # type: tl.tuple
    for nibble in tl.static_range(4):
        weights += (tl.join(*halves(pairs[nibble], dtype)),)
    return weights


@triton.jit
def _in_ptx(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr,
    SCALE: tl.constexpr, IS_PURE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    IN_FLOAT16: tl.constexpr = dtype == tl.float16
    if FORMAT != "int4":
        scales = tl.inline_asm_elementwise(
            _scale_assembly(FORMAT, IN_FLOAT16), "=&r,=&r,r", [scales], tl.int32, True, 2
        )
    elif dtype != SCALE:
        low, high = halves(scales, SCALE)
        scales = _paired(low.to(tl.float32).to(dtype), high.to(tl.float32).to(dtype))
    offsets = tl.cast(0x00080008, tl.int32) if zeros is None else zeros.to(tl.int32) * 0x101 & 0x000F000F
    # The zeros become floats as the codes do, but negative: 0xD400D400 and 0xC300C300.
    offsets = offsets << 4 | -0x2BFF2C00 if IN_FLOAT16 else offsets | -0x3CFF3D00
    pairs = tl.inline_asm_elementwise(
        _assembly(FORMAT, IN_FLOAT16), "=&r,=&r,=&r,=&r,r,r,r", [words, scales, offsets], (tl.uint32,) * 4, IS_PURE, 1
    )
    return _unpaired(pairs, dtype)


@triton.jit
def scale_values(scales: tl.tensor, FORMAT: tl.constexpr, IN_HARDWARE: tl.constexpr) -> tl.tensor:
    if FORMAT == "int4":
        return scales.to(tl.float32)
    else:
        return decode_scale(scales, NVFP4_BLOCK if FORMAT == "nvfp4" else MXFP4_BLOCK, IN_HARDWARE)


@triton.jit
def _in_float32(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    weights, of_rows = (), halves(scales, SCALE)  # type: tl.tuple, tl.tuple
    for nibble in tl.static_range(4):
        pair, scale = (), scale_values(of_rows[nibble // 2], FORMAT, False)  # type: tl.tuple, tl.tensor
        for column in tl.static_range(2):
            code = words >> 4 * nibble + 16 * column & 15
            if FORMAT == "int4":
                zero = 8 if zeros is None else zeros >> nibble // 2 * 8 & 15
                value = (code - zero).to(tl.float32)
            else:
                value = decode(code >> 1 | code << 3)
            pair += ((value * scale).to(dtype),)
        weights += (tl.join(*pair),)
    return weights


@triton.jit
def dequantize(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr,
    SCALE: tl.constexpr, PTX: tl.constexpr, IS_PURE: tl.constexpr = True,
) -> tl.tensor:  # fmt: skip
    """Returns [16 * tiles, 64] weights.

    words          [tiles, 8, 4, groups, 4 // groups]: by r, by q, and by the four MMAs along K
    scales, zeros  broadcast to that, and have a last axis of 1. Each integer holds the values for the rows r and r + 8
    SCALE          the dtype of one scale
    PTX            an NVIDIA GPU's compute capability, as in 90, or else 0
    """
    if uses_ptx(FORMAT, dtype, PTX):
        pairs = _in_ptx(words, scales, zeros, dtype, FORMAT, SCALE, IS_PURE)
    else:
        pairs = _in_float32(words, scales, zeros, dtype, FORMAT, SCALE)
    return _as_matrices(pairs, 4).reshape(16 * words.shape[0], 64)


@triton.jit
def _as_matrices(pairs: tl.tuple, MMAS: tl.constexpr) -> tl.tensor:
    """From what each nibble of [tiles, 8, 4, MMAS] words gave, to [tiles, 16, 16 * MMAS]."""
    TILES: tl.constexpr = pairs[0].shape[0]
    fragments = tl.join(tl.join(pairs[0], pairs[1]), tl.join(pairs[2], pairs[3])).reshape(TILES, 8, 4, MMAS, 2, 2, 2)
    # The new axes are the column in a pair, the half of the columns and the half of the rows.
    return fragments.permute(0, 6, 1, 3, 5, 2, 4).reshape(TILES, 16, 16 * MMAS)


@triton.jit
def bare_codes(words: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """[tiles, 8, 4, MMAs] words as floats, without scales and zeros. See `code_offset` and `code_factor`."""
    ASSEMBLY: tl.constexpr = _code_assembly(FORMAT, dtype == tl.float16)
    pairs = tl.inline_asm_elementwise(ASSEMBLY, "=&r,=&r,=&r,=&r,r", [words], (tl.uint32,) * 4, True, 1)
    return _as_matrices(_unpaired(pairs, dtype), words.shape[3])


@triton.jit
def as_pairs(values: tl.tensor) -> tl.tensor:
    """A pointer to scales or zeros as one to integers, which each hold the values for the rows r and r + 8."""
    BITS: tl.constexpr = 2 * values.dtype.element_ty.primitive_bitwidth
    return values.to(tl.pointer_type(tl.int16 if BITS == 16 else tl.int32 if BITS == 32 else tl.int64))


@triton.jit
def _load_groups(values: tl.tensor, blocks: tl.tensor, mask: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """The scales or zeros of one block of each row tile. Every thread reads its own, so none passes shared memory."""
    pairs, within = as_pairs(values), tl.arange(0, 32 * GROUPS)[None, :]
    offsets = blocks * (8 * GROUPS) + within // (4 * GROUPS) * GROUPS + within % GROUPS
    if GROUPS == 1:  # with no contiguous axis, Triton might spread a warp over the tiles
        mask = None if mask is None else mask.broadcast_to(offsets.shape).ravel()
        offsets = offsets.ravel()
    if GROUPS == 1 and pairs.dtype.element_ty == tl.int16:  # Triton pipelines no load of under four bytes
        both = tl.load(pairs.to(tl.pointer_type(tl.int32)) + offsets // 2, mask, None if mask is None else 0)
        loaded = (both >> (offsets % 2 * 16).to(tl.int32)).to(tl.int16)
    else:
        loaded = tl.load(pairs + offsets, mask, None if mask is None else 0)
    return loaded.reshape(blocks.shape[0], 8, 4, GROUPS, 1)


@triton.jit
def load(
    weights: tl.tuple, tiles: tl.tensor, k: tl.tensor, DOT: tl.constexpr, K: tl.tensor, EVEN_K: tl.constexpr,
    dtype: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The 64 columns from `k + 64 * DOT` of each row tile, or zeros past K. Each `k` is a multiple of 128."""
    data, scales, zeros = weights
    GROUPS: tl.constexpr = max(64 // GROUP, 1)
    steps = (tiles.to(tl.int64) * tl.cdiv(K, 128) + k // 128)[:, None] + DOT // 2
    mask = None if EVEN_K else k[:, None] + DOT // 2 * 128 < K
    words = tl.load(data + (2 * steps + DOT % 2) * 128 + tl.arange(0, 128)[None, :], mask, None if EVEN_K else 0)
    blocks = steps if GROUP == 128 else 2 * steps + DOT % 2
    tile = dequantize(
        words.reshape(tiles.shape[0], 8, 4, GROUPS, 4 // GROUPS),
        _load_groups(scales, blocks, mask, GROUPS),
        None if zeros is None else _load_groups(zeros, blocks, mask, GROUPS),
        dtype, FORMAT, scales.dtype.element_ty, PTX,
    )  # fmt: skip
    if uses_ptx(FORMAT, dtype, PTX):  # hides the joins, for which Triton would give each thread other columns
        tile = tl.inline_asm_elementwise("mov.b16 $0, $1;", "=h,h", [tile], tile.dtype, False, 1)
    return tile
