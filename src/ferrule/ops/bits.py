"""Logic, bits and divisors."""

import triton
import triton.language as tl

from ferrule import math as fm
from ferrule.ops.elementwise import BITS, INTEGERS
from ferrule.ops.groups import Group

group = Group("Logic, bits and divisors")
_BOTH = "input other"


@group.operator("ALWAYS_BOOL")
def logical_and(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (input != 0) & (other != 0)


@group.operator("ALWAYS_BOOL")
def logical_or(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (input != 0) | (other != 0)


@group.operator("ALWAYS_BOOL")
def logical_xor(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (input != 0) ^ (other != 0)


@group.operator("ALWAYS_BOOL")
def logical_not(input: tl.tensor) -> tl.tensor:
    return input == 0


@group.operator(dtypes=BITS, either=_BOTH)
def bitwise_and(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input & other


@group.operator(dtypes=BITS, either=_BOTH)
def bitwise_or(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input | other


@group.operator(dtypes=BITS, either=_BOTH)
def bitwise_xor(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return input ^ other


@group.operator(dtypes=BITS)
def bitwise_not(input: tl.tensor) -> tl.tensor:
    return ~input


@triton.jit
def _is_within_word(count: tl.tensor) -> tl.tensor:
    """Whether the shift count is in range. Any other is undefined in Triton, and shifts every bit out in PyTorch."""
    return (count >= 0) & (count < count.dtype.primitive_bitwidth)


@group.operator(dtypes=INTEGERS, either=_BOTH)
def bitwise_left_shift(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    within = _is_within_word(other)
    return tl.where(within, input << tl.where(within, other, 0), 0)


@group.operator(dtypes=INTEGERS, either=_BOTH)
def bitwise_right_shift(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    within = _is_within_word(other)
    shifted = input >> tl.where(within, other, other.dtype.primitive_bitwidth - 1)
    return shifted if input.dtype.is_int_signed() else tl.where(within, shifted, 0)


@triton.jit
def _euclid(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Euclid's algorithm. A block iterates until its slowest element is done."""
    a, b = tl.broadcast(tl.abs(x), tl.abs(y))
    while tl.max((b != 0).to(tl.int32)) != 0:
        a, b = tl.where(b == 0, a, b), fm.fmod(a, b)
    return a


@group.operator(dtypes=INTEGERS)
def gcd(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return _euclid(input, other)


@group.operator(dtypes=INTEGERS)
def lcm(input: tl.tensor, other: tl.tensor) -> tl.tensor:
    multiple = fm.trunc_divide(input, _euclid(input, other))
    if input.dtype.primitive_bitwidth < 32:  # PyTorch takes the magnitude before the product wraps.
        multiple = multiple.to(tl.int32)
    return tl.abs(multiple * other)
