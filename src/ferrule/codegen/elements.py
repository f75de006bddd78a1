"""Block loads that undo fp8 and lazy negation, a broadcast, and the checks and stores for blocks of results."""

from typing import Any

import triton
import triton.language as tl

from ferrule.math import cast, float_to_fp8, fp8_to_float


@triton.constexpr_function
def count_of(returned: Any) -> int:
    return len(returned) if isinstance(returned, tl.tuple | tuple) else 1


@triton.constexpr_function
def is_float(x: Any) -> bool:
    return bool(x.dtype.is_floating() if isinstance(x, tl.tensor) else isinstance(x, float))


@triton.constexpr_function
def _is_boolean(x: Any) -> bool:
    return bool(x.dtype == tl.int1) if isinstance(x, tl.tensor) else isinstance(x, bool)


@triton.jit
def plus(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's `+`, except that True + True is True."""
    if _is_boolean(a) and _is_boolean(b):
        return a | b
    else:
        return a + b


@triton.jit
def not_a_float(x: tl.tensor) -> tl.tensor:
    tl.static_assert(not is_float(x), "the function returns floats for integers: give promotion_methods INT_TO_FLOAT")
    return x


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    return x * -1.0 if x.dtype.is_floating() else -x  # Triton's minus subtracts from 0, and so loses the sign of a zero


@triton.jit
def read(
    pointer: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    block: tl.tensor,
    FP8: tl.constexpr = None,
    NEGATED: tl.constexpr = False,
    EVICTION: tl.constexpr = None,
) -> tl.tensor:
    """The elements at these offsets, in the shape of `block`."""
    x = tl.load(pointer + offsets, mask, eviction_policy=EVICTION) if offsets.type.is_block() else tl.load(pointer)
    if FP8 is not None:
        x = fp8_to_float(x, FP8)
    if NEGATED:
        x = negate(x)
    return tl.broadcast(x, block)[0]


@triton.jit
def round_to_fp8(x: tl.tensor, FP8: tl.constexpr, SATURATE: tl.constexpr) -> tl.tensor:
    return fp8_to_float(float_to_fp8(cast(x, tl.float32), FP8, SATURATE), FP8)


@triton.jit
def write(
    pointer: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    x: tl.tensor,
    FP8: tl.constexpr = None,
    SATURATE: tl.constexpr = False,
    NEGATED: tl.constexpr = False,
    CACHING: tl.constexpr = None,
) -> None:
    """`x` has the tensor's dtype, or float32 for fp8."""
    if NEGATED:
        x = negate(x)
    if FP8 is not None:
        x = float_to_fp8(x, FP8, SATURATE)
    tl.store(pointer + offsets, x, mask, cache_modifier=CACHING)


@triton.jit
def repeat_each(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Repeats each element along the last axis, as `repeat_interleave` does."""
    copies = tl.expand_dims(x, -1).broadcast_to(x.shape + [TIMES])
    return copies.reshape(x.shape[:-1] + [x.shape[-1] * TIMES])
