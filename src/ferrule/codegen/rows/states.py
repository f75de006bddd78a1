"""Helpers for states. A state is a tuple of 2-D blocks, whose first axis indexes the operands' rows."""

import math

import triton
import triton.language as tl

from ferrule.codegen.elements import repeat_each
from ferrule.math.block_promotion import unsigned
from ferrule.math.casts import is_literal


@triton.constexpr_function
def _in_range(number: float, dtype: tl.dtype) -> float:
    """Converts an identity to `dtype`. For integers an infinity means the end of the range, and other numbers wrap."""
    if dtype.is_floating():
        return float(number)
    if math.isnan(number):
        raise ValueError(f"the identity is NaN, but that part of the state is {dtype}")
    low, high = (0, 1) if dtype == tl.int1 else (dtype.get_int_min_value(), dtype.get_int_max_value())
    wrapped: int = (high if number > 0 else low) if math.isinf(number) else (int(number) - low) % (high - low + 1) + low
    return wrapped


@triton.constexpr_function
def halvings(size: int) -> int:
    return size.bit_length() - 1


@triton.constexpr_function
def _is_tuple(x: object) -> bool:
    return isinstance(x, tl.tuple | tuple)


@triton.jit
def tupled(x: tl.tensor) -> tl.tuple:
    if _is_tuple(x):
        return x
    else:
        return (x,)


@triton.jit
def padded(x: tl.tensor, mask: tl.tensor, IDENTITY: tl.constexpr) -> tl.tensor:
    return tl.where(mask, x, tl.full((), _in_range(IDENTITY, x.dtype), x.dtype))


@triton.jit
def identity_state(pad: tl.constexpr, like: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A block of identities. Only the types of `like` are used, so the compiler drops the code that computes it."""
    return pad([tl.zeros((ROWS, WIDTH), x.dtype) for x in like], tl.zeros((ROWS, WIDTH), tl.int1))


@triton.jit
def merged(combine: tl.constexpr, earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    if len(earlier) == 1:
        return (combine(earlier[0], later[0]),)
    else:
        return combine(*earlier, *later)


@triton.jit
def _spread(x: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.broadcast(tl.where(True, x, x) if is_literal(x) else x, block)[0]


@triton.jit
def typed_state(combine: tl.constexpr, mapped: tl.tuple, block: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """Makes a state of a map's results. These may be plain numbers, so each takes the type that `combine` returns."""
    tl.static_assert(len(mapped) == PARTS, "map must return one value for each part of the identity")
    blocks = [_spread(x, block) for x in mapped]
    combined = merged(combine, blocks, blocks)
    state = ()  # type: tl.tuple
    for part in tl.static_range(PARTS):
        state = state + (blocks[part].to(combined[part].dtype),)
    return state


@triton.jit
def state_types(fetch: tl.constexpr, begin: tl.constexpr, arguments: tl.tuple, row: tl.tensor) -> tl.tuple:
    """A dummy state, used only for its types. Its loads are fully masked."""
    nowhere = tl.zeros((row.shape[0], 1), tl.int1)
    return begin(fetch(row, tl.zeros((1,), row.dtype), nowhere, None, *arguments), nowhere, *arguments)


@triton.jit
def to_bits(x: tl.tensor) -> tl.tensor:
    return x.to(unsigned(x.dtype), bitcast=True).to(tl.uint64 if x.dtype.primitive_bitwidth == 64 else tl.uint32)


@triton.jit
def from_bits(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return bits.to(unsigned(dtype)).to(dtype, bitcast=True)


@triton.jit
def _picked(x: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    """x[..., AT]. `tl.split` would move each whole row into one thread, which takes minutes to compile."""
    chosen = tl.arange(0, x.shape[len(x.shape) - 1]) == AT
    return from_bits(tl.sum(tl.where(chosen, to_bits(x), 0), len(x.shape) - 1), x.dtype)


@triton.jit
def _halved(combine: tl.constexpr, state: tl.tuple) -> tl.tuple:
    pairs = [tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)) for x in state]
    return merged(combine, [_picked(x, 0) for x in pairs], [_picked(x, 1) for x in pairs])


@triton.jit
def fold_as_tree(combine: tl.constexpr, state: tl.tuple) -> tl.tuple:
    """Reduces to one column. Unlike in `tl.reduce`, the order of combining does not depend on the register layout."""
    for _ in tl.static_range(halvings(state[0].shape[1])):
        state = _halved(combine, state)
    return state


@triton.jit
def in_vectors(blocks: tl.tuple, LANES: tl.constexpr) -> tl.tuple:
    """[rows, vectors, LANES]. One thread holds a vector, so folding it at once saves registers at no cost."""
    return [tl.reshape(x, (x.shape[0], x.shape[1] // LANES, LANES)) for x in blocks]


@triton.jit
def in_strides(blocks: tl.tuple, LANES: tl.constexpr) -> tl.tuple:
    """As `in_vectors`, where vectors lie across the rows. A thread then holds evenly spaced elements of a row."""
    return [tl.reshape(x, (x.shape[0], LANES, x.shape[1] // LANES)).permute(0, 2, 1) for x in blocks]


@triton.jit
def column(state: tl.tuple, AT: tl.constexpr) -> tl.tuple:
    return [_picked(x, AT)[:, None] for x in state]


@triton.jit
def _afresh(x: tl.tensor) -> tl.tensor:
    if is_literal(x) or x.numel != 1 or len(x.shape) != 2:
        return x
    else:
        return tl.full((1, 1), from_bits(tl.sum(tl.sum(to_bits(x), 1), 0), x.dtype), x.dtype)


@triton.jit
def through_scalars(results: tl.tuple) -> tl.tuple:
    """Passes a lone row's results through scalars. Otherwise Triton may keep their layout and convert the whole row."""
    return [_afresh(x) for x in results]


@triton.jit
def _over_vectors(x: tl.tensor, BLOCK: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    if is_literal(x) or x.numel == 1 or len(x.shape) != 2:
        return x
    else:
        return repeat_each(x.broadcast_to(x.shape[0], BLOCK // LANES), LANES)


@triton.jit
def over_vectors(results: tl.tuple, BLOCK: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Broadcasts rows' results in the shape of `in_vectors`, or else Triton would convert the whole rows."""
    return [_over_vectors(x, BLOCK, LANES) for x in results]


@triton.jit
def with_prefix(combine: tl.constexpr, before: tl.tuple, state: tl.tuple) -> tl.tuple:
    """Combines `before`, a prefix of one column, into every column of the state."""
    return merged(combine, [tl.broadcast(x, state[0])[0] for x in before], state)
