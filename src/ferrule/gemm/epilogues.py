"""The GEMM epilogue: applies scales, bias and the caller's function to the accumulator, and stores the tile."""

import triton
import triton.language as tl

from ferrule.gemm.tile_scheduler import batch_offset
from ferrule.math.casts import is_literal

# The roles of an extra, which is an input of the epilogue. Operands of the caller's function come last.
SCALE, DIVISOR, BIAS, OPERAND = (tl.constexpr(role) for role in range(4))
# The forms of an extra: passed by value, or loaded, with a flag for each tile axis along which it varies.
BY_VALUE, ALONG_ROWS, ALONG_COLUMNS = tl.constexpr(4), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _read(extra: tl.tensor, strides: tl.tuple, coords: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    sizes, batch, rows, columns, end, N = coords
    if FORM == BY_VALUE:
        return tl.cast(extra, tl.int32) if is_literal(extra) else extra  # Triton specializes 1 to a constant
    elif FORM == 0:
        return tl.load(extra + batch_offset(batch, sizes, strides))
    else:
        pointers, mask = extra + batch_offset(batch, sizes, strides), tl.cast(True, tl.int1)
        if FORM & ALONG_ROWS:
            pointers, mask = pointers + rows.to(tl.int64) * strides[len(sizes)], mask & (rows < end)
        if FORM & ALONG_COLUMNS:
            pointers, mask = pointers + columns.to(tl.int64) * strides[len(sizes) + 1], mask & (columns < N)
        return tl.load(pointers, mask)


@triton.jit
def read_extras(extras: tl.tuple, strides: tl.tuple, coords: tl.tuple, FORMS: tl.constexpr) -> tl.tuple:
    """`coords` is (batch sizes, batch index, row indices [BM, 1], column indices [1, BN], row bound, N)."""
    values = ()  # type: tl.tuple
    for index in tl.static_range(len(extras)):
        values = values + (_read(extras[index], strides[index], coords, FORMS[index]),)
    return values


@triton.jit
def apply_epilogue(
    acc: tl.tensor, values: tl.tuple, constants: tl.tuple, ROLES: tl.constexpr, EPILOGUE: tl.constexpr
) -> tl.tensor:
    operands = ()  # type: tl.tuple
    for index in tl.static_range(len(values)):
        x = values[index]
        if ROLES[index] != OPERAND or (x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32):
            x = tl.cast(x, tl.float32)
        if ROLES[index] == SCALE:
            acc *= x
        elif ROLES[index] == DIVISOR:
            acc *= tl.div_rn(1.0, x)
        elif ROLES[index] == BIAS:
            acc += x
        else:
            operands = operands + (x,)
    if EPILOGUE is not None:
        acc = tl.broadcast_to(EPILOGUE(acc, *operands, *constants), acc.shape)
    return acc


@triton.jit
def store(out: tl.tensor, strides: tl.tuple, coords: tl.tuple, tile: tl.tensor) -> None:
    sizes, batch, rows, columns, end, N = coords
    offsets = rows.to(tl.int64) * strides[len(sizes)] + columns.to(tl.int64) * strides[len(sizes) + 1]
    tl.store(out + batch_offset(batch, sizes, strides) + offsets, tile, (rows < end) & (columns < N))
