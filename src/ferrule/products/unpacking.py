"""FP4 weights to 16-bit floats in registers, two at a time.

A code's bits, placed at the bottom of a float's exponent, give its value times a power of two, also for the subnormal
0.5. One multiplication by the block's scale, which carries most of that power, gives a weight without rounding.
"""

import triton
import triton.language as tl

from ferrule.quant.codes import MXFP4_BLOCK, decode, decode_scale

# An NVFP4 weight comes out this many times too small, because its scale could not carry more.
SHORTFALL = tl.constexpr(256.0)


@triton.constexpr_function
def _assembly(in_float16: bool, restores: bool) -> str:
    """From four bytes and their scales to four pairs. Triton's own code would handle each half of a pair apart."""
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
        else:  # one product has the code at both the exponent's and the sign's place
            lines += [f"mul.lo.u32 {pair}, {pair}, 0x1040; and.b32 {pair}, {pair}, 0x81C081C0;"]
        lines += [f"fma.rn.{kind} {pair}, {pair}, {factor}, zero;" for factor in ("power", "scale")[not restores :]]
    return f"{{ {' '.join(lines)} }}"


@triton.jit
def _repeated(scales: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    spread = tl.expand_dims(scales, -1).broadcast_to(scales.shape + [TIMES])
    return spread.reshape(scales.shape[:-1] + [scales.shape[-1] * TIMES])


@triton.jit
def unpack(
    packed: tl.tensor, scale_bytes: tl.tensor, dtype: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """`PTX` is an NVIDIA GPU's compute capability, as in 90, or else 0."""
    MX: tl.constexpr = BLOCK == MXFP4_BLOCK
    scales = decode_scale(scale_bytes, BLOCK, PTX >= 89)
    if PTX >= 80:
        # MXFP4's scales have no room for the power, and more range than fp16.
        HALF: tl.constexpr = tl.float16 if dtype == tl.float16 and not MX else tl.bfloat16
        if not MX:
            scales *= (2.0**14 if tl.float16 == HALF else 2.0**126) / SHORTFALL
        operands = packed, _repeated(scales, BLOCK // 2)
        ASSEMBLY: tl.constexpr = _assembly(tl.float16 == HALF, MX)
        pairs = tl.inline_asm_elementwise(
            ASSEMBLY, "=&r,=&r,=&r,=&r,r,r,r,r,r", operands, tl.uint32, is_pure=True, pack=4
        )
        return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True).to(dtype)
    else:
        values = tl.interleave(decode(packed), decode(packed >> 4))
        return (values * _repeated(scales if MX else scales * (1 / SHORTFALL), BLOCK)).to(dtype)
