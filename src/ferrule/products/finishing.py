"""From a tile of sums to a tile of the result: scales, bias and the caller's epilogue."""

import triton
import triton.language as tl

from ferrule.products.places import batch_offset

# What an extra does. Those of the epilogue come last.
SCALE, DIVISOR, BIAS, OPERAND = (tl.constexpr(role) for role in range(4))
# How it is read: as it is, or from memory along neither, either or both of the tile's axes.
BY_VALUE, ALONG_ROWS, ALONG_COLUMNS = tl.constexpr(4), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _read(
    extra: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    N: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    if FORM == BY_VALUE:
        return extra
    else:
        at = extra + batch_offset(batch, sizes, strides) + tl.zeros((1, 1), tl.int32)
        inside = tl.full((1, 1), True, tl.int1)
        if FORM & ALONG_ROWS:
            at, inside = at + rows.to(tl.int64) * strides[len(sizes)], inside & (rows < end)
        if FORM & ALONG_COLUMNS:
            at, inside = at + columns.to(tl.int64) * strides[len(sizes) + 1], inside & (columns < N)
        x = tl.load(at, inside)
        if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32:
            x = x.to(tl.float32)
        return x


@triton.jit
def finish(
    total: tl.tensor,
    extras: tl.tuple,
    extra_strides: tl.tuple,
    constants: tl.tuple,
    sizes: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    N: tl.tensor,
    ROLES: tl.constexpr,
    FORMS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    operands = ()  # type: tl.tuple
    for index in tl.static_range(len(extras)):
        x = _read(extras[index], extra_strides[index], sizes, batch, rows, columns, end, N, FORMS[index])
        if ROLES[index] == SCALE:
            total *= x
        elif ROLES[index] == DIVISOR:
            total *= tl.div_rn(1.0, tl.cast(x, tl.float32))
        elif ROLES[index] == BIAS:
            total += x
        else:
            operands = operands + (x,)
    if EPILOGUE is not None:
        total = tl.broadcast_to(EPILOGUE(total, *operands, *constants), total.shape)
    return total
