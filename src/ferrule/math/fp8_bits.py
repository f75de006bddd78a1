"""The 8-bit float formats as bit patterns, so that every target can read and write all four."""

import triton
import triton.language as tl


@triton.constexpr_function
def _property(name: str, wanted: str) -> int:
    """A property of an fp8 format. `largest` is the largest finite value's code; an overflow gives the next code."""
    formats = {
        "float8_e4m3fn": {"fraction": 3, "bias": 7, "largest": 0x7E, "nan": 0x7F, "saturates": True},
        "float8_e5m2": {"fraction": 2, "bias": 15, "largest": 0x7B, "nan": 0x7F, "saturates": False},
        "float8_e4m3fnuz": {"fraction": 3, "bias": 8, "largest": 0x7F, "nan": 0x80, "saturates": False},
        "float8_e5m2fnuz": {"fraction": 2, "bias": 16, "largest": 0x7F, "nan": 0x80, "saturates": False},
    }
    if name not in formats:
        raise ValueError(f"{name!r} is not an fp8 format. Use one of {', '.join(formats)}.")
    return formats[name][wanted]


@triton.jit
def fp8_to_float(bits: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The fp32 values of uint8 codes. FORMAT is the name of PyTorch's dtype, such as "float8_e4m3fn"."""
    FRACTION: tl.constexpr = _property(FORMAT, "fraction")
    BIAS: tl.constexpr = _property(FORMAT, "bias")
    tl.static_assert(bits.dtype.primitive_bitwidth == 8, "fp8_to_float takes 8-bit codes")
    code = bits.to(tl.uint8, bitcast=True).to(tl.uint32)
    if FORMAT == "float8_e5m2":  # the upper half of an fp16
        return (code << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        size = code & 0x7F
        normal = (size << (23 - FRACTION)) + ((127 - BIAS) << 23)
        subnormal = (size.to(tl.float32) * 2.0 ** (1 - BIAS - FRACTION)).to(tl.uint32, bitcast=True)
        value = tl.where(size < (1 << FRACTION), subnormal, normal) | ((code & 0x80) << 24)
        is_nan = code == 0x80 if _property(FORMAT, "nan") == 0x80 else size == 0x7F
        return tl.where(is_nan, 0x7FC00000, value).to(tl.float32, bitcast=True)


@triton.jit
def float_to_fp8(x: tl.tensor, FORMAT: tl.constexpr, SATURATE: tl.constexpr = None) -> tl.tensor:
    """The uint8 codes nearest to x, with ties to even.

    With SATURATE, overflows and infinities give the largest finite value; without, NaN, or infinity in e5m2. By default
    only e4m3fn saturates, as in PyTorch 2.13. In PyTorch 2.11 no format does.
    """
    FRACTION: tl.constexpr = _property(FORMAT, "fraction")
    NAN: tl.constexpr = _property(FORMAT, "nan")
    FIRST_NORMAL: tl.constexpr = 128 - _property(FORMAT, "bias")  # as an fp32 exponent field
    CLAMPS: tl.constexpr = _property(FORMAT, "saturates") if SATURATE is None else SATURATE
    bits = tl.cast(x, tl.float32).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    # Codes count upwards through the values, so a fraction that rounds up carries into the exponent by itself.
    exponent = tl.minimum(size >> 23, FIRST_NORMAL)
    scaled = size - ((exponent - 1) << 23)
    dropped = tl.minimum(23 - FRACTION + FIRST_NORMAL - exponent, 25)
    scaled = tl.minimum(scaled, 1 << 30)  # far past every format's range, and leaves room to round
    code = (scaled + ((1 << (dropped - 1)) - 1) + ((scaled >> dropped) & 1)) >> dropped
    code = tl.minimum(code, _property(FORMAT, "largest") + (0 if CLAMPS else 1))
    code = tl.where(size > 0x7F800000, NAN, code)
    sign = (bits >> 24) & 0x80
    if NAN == 0x80:  # These formats spend negative zero on NaN.
        sign = tl.where(code == 0, 0, sign)
    return (code | sign).to(tl.uint8)
