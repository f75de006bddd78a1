"""Dequantizes FP4 weights to 16-bit floats in registers, two at a time.

Placing an e2m1 code's bits at the bottom of a float's exponent gives its value times a power of two, even for the
subnormal 0.5. The block scale absorbs most of that power, so one multiplication gives the weight without rounding.
"""

import triton
import triton.language as tl

from ferrule.codegen.elements import repeat_each
from ferrule.quant.codes import MXFP4_BLOCK, NVFP4_BLOCK, decode, decode_scale


@triton.constexpr_function
def residual_scale(block: int, ptx: int) -> float:
    """The factor by which unpacked weights are too small. An NVFP4 scale cannot absorb the whole power of two."""
    return 256.0 if block == NVFP4_BLOCK and ptx >= 80 else 1.0


@triton.constexpr_function
def _assembly(in_float16: bool, restores: bool) -> str:
    """PTX that turns four bytes and their scales into four pairs. Triton would convert each half of a pair alone."""
    kind = "f16x2" if in_float16 else "bf16x2"
    lines = [".reg .b32 low, high, sign, scale, zero, power;", "mov.b32 zero, 0x80008000; mov.b32 power, 0x7E807E80;"]
    lines += ["and.b32 low, $4, 0x0F0F0F0F; shr.u32 high, $4, 4; and.b32 high, high, 0x0F0F0F0F;"]
    for byte, pair in enumerate(("$0", "$1", "$2", "$3")):
        lines += [
            f"prmt.b32 {pair}, low, high, 0x8{byte + 4}8{byte}; cvt.rn.{kind}.f32 scale, ${byte + 5}, ${byte + 5};"
        ]
        if in_float16:
            lines += [f"and.b32 sign, {pair}, 0x00080008; shl.b32 {pair}, {pair}, 9;"]
            lines += [f"mad.lo.u32 {pair}, sign, 0x0E00, {pair};"]
        else:  # one multiplication copies the code to both the exponent and the sign bit
            lines += [f"mul.lo.u32 {pair}, {pair}, 0x1040; and.b32 {pair}, {pair}, 0x81C081C0;"]
        lines += [f"fma.rn.{kind} {pair}, {pair}, {factor}, zero;" for factor in ("power", "scale")[not restores :]]
    return f"{{ {' '.join(lines)} }}"


@triton.jit
def unpack(
    packed: tl.tensor, scale_bytes: tl.tensor, dtype: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """NVFP4 comes out in `dtype`, and MXFP4 in bf16, since its scales have more range than fp16.

    `PTX` is an NVIDIA GPU's compute capability, as in 90, or else 0.
    """
    MX: tl.constexpr = BLOCK == MXFP4_BLOCK
    HALF: tl.constexpr = tl.bfloat16 if MX else dtype
    scales = decode_scale(scale_bytes, BLOCK, PTX >= 89)
    if PTX >= 80:
        if not MX:  # an MXFP4 scale would overflow if it absorbed the power of two
            scales *= (2.0**14 if tl.float16 == HALF else 2.0**126) / residual_scale(BLOCK, PTX)
        operands = packed, repeat_each(scales, BLOCK // 2)
        ASSEMBLY: tl.constexpr = _assembly(tl.float16 == HALF, MX)
        pairs = tl.inline_asm_elementwise(
            ASSEMBLY, "=&r,=&r,=&r,=&r,r,r,r,r,r", operands, tl.uint32, is_pure=True, pack=4
        )
        return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)
    else:
        return (tl.interleave(decode(packed), decode(packed >> 4)) * repeat_each(scales, BLOCK)).to(HALF)
