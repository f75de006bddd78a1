"""From a tile of sums to a tile of the result: scales, bias and the caller's epilogue."""

import triton
import triton.language as tl

from ferrule.math.casts import is_literal
from ferrule.products.places import batch_offset

# What an extra does. Those of the epilogue come last.
SCALE, DIVISOR, BIAS, OPERAND = (tl.constexpr(role) for role in range(4))
# How it is read: as it is, or from memory along neither, either or both of the tile's axes.
BY_VALUE, ALONG_ROWS, ALONG_COLUMNS = tl.constexpr(4), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _read(extra: tl.tensor, strides: tl.tuple, place: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    sizes, batch, rows, columns, end, N = place
    if FORM == BY_VALUE:
        return tl.cast(extra, tl.int32) if is_literal(extra) else extra  # Triton compiles a 1 in
    elif FORM == 0:
        return tl.load(extra + batch_offset(batch, sizes, strides))
    else:
        at, inside = extra + batch_offset(batch, sizes, strides), tl.full((1, 1), True, tl.int1)
        if FORM & ALONG_ROWS:
            at, inside = at + rows.to(tl.int64) * strides[len(sizes)], inside & (rows < end)
        if FORM & ALONG_COLUMNS:
            at, inside = at + columns.to(tl.int64) * strides[len(sizes) + 1], inside & (columns < N)
        return tl.load(at, inside)


@triton.jit
def read_extras(extras: tl.tuple, strides: tl.tuple, place: tl.tuple, FORMS: tl.constexpr) -> tl.tuple:
    """A place is the batch's sizes, an index in it, a column of rows, a row of columns, and the ends of both."""
    values = ()  # type: tl.tuple
    for index in tl.static_range(len(extras)):
        values = values + (_read(extras[index], strides[index], place, FORMS[index]),)
    return values


@triton.jit
def finish(
    total: tl.tensor, values: tl.tuple, constants: tl.tuple, ROLES: tl.constexpr, EPILOGUE: tl.constexpr
) -> tl.tensor:
    operands = ()  # type: tl.tuple
    for index in tl.static_range(len(values)):
        x = values[index]
        if ROLES[index] != OPERAND or (x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32):
            x = tl.cast(x, tl.float32)
        if ROLES[index] == SCALE:
            total *= x
        elif ROLES[index] == DIVISOR:
            total *= tl.div_rn(1.0, x)
        elif ROLES[index] == BIAS:
            total += x
        else:
            operands = operands + (x,)
    if EPILOGUE is not None:
        total = tl.broadcast_to(EPILOGUE(total, *operands, *constants), total.shape)
    return total


@triton.jit
def store(out: tl.tensor, strides: tl.tuple, place: tl.tuple, tile: tl.tensor) -> None:
    sizes, batch, rows, columns, end, N = place
    at = rows.to(tl.int64) * strides[len(sizes)] + columns.to(tl.int64) * strides[len(sizes) + 1]
    tl.store(out + batch_offset(batch, sizes, strides) + at, tile, (rows < end) & (columns < N))
