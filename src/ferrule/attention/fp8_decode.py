"""Decoding from an FP8 cache, where widening the keys and values would take longer than reading them.

A GPU widens two FP8 numbers to float16 in one instruction, but to bfloat16 in several slow ones. So the MMAs run in
float16, and powers of two bring bfloat16's range into it. The values' MMA needs them transposed, which shared memory
does only for 16-bit words. So they are read in pairs of dims, and the even and the odd dims have an accumulator each.
"""

import triton
import triton.language as tl

PROBS_SCALE = tl.constexpr(2.0**14)  # so that small probabilities do not underflow in float16


@triton.jit
def scaled_to_float16(q: tl.tensor) -> tl.tuple:
    """Brings each row's largest element just under 2^15, and gives the factors that undo it.

    That is exact for elements down to 2^-31 of the largest.
    """
    largest = tl.max(tl.abs(q.to(tl.float32)), 1)
    exponents = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23 & 255, 15)
    up, down = ((268 - exponents) << 23).to(tl.float32, bitcast=True), ((exponents - 14) << 23)
    return (q.to(tl.float32) * up[:, None]).to(tl.float16), down.to(tl.float32, bitcast=True)


@triton.constexpr_function
def _assembly(is_e5m2: bool) -> str:
    """From a register with the pairs of two keys, to one with their even dims and one with their odd dims."""
    if is_e5m2:  # the upper byte of a float16
        return "prmt.b32 $0, $2, 0, 0x2404; prmt.b32 $1, $2, 0, 0x3414;"
    return (
        "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted; "
        "cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
    )


@triton.jit
def read_pairs(starts: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """The even and the odd dims of SIZE elements from each pointer, as float16."""
    FP8: tl.constexpr = starts.dtype.element_ty
    pairs = tl.load(starts.to(tl.pointer_type(tl.int16))[:, None] + tl.arange(0, SIZE // 2)[None, :], live[:, None], 0)
    if PTX:
        ASSEMBLY: tl.constexpr = _assembly(tl.float8e5 == FP8)
        return tl.inline_asm_elementwise(ASSEMBLY, "=&r,=&r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2)
    else:
        even, odd = pairs.to(tl.int8).to(FP8, bitcast=True), (pairs >> 8).to(tl.int8).to(FP8, bitcast=True)
        return even.to(tl.float16), odd.to(tl.float16)
