"""Sort records: an element's integer key and its position in the row, in a tuple of one or two words.

No two records of a row are equal, and position breaks ties between keys. So any sort of records is stable.
"""

from typing import Any

import triton
import triton.language as tl


@triton.constexpr_function
def _key_type(dtype: tl.dtype) -> Any:
    return tl.dtype(f"int{max(dtype.primitive_bitwidth, 16)}")


@triton.constexpr_function
def _largest(dtype: tl.dtype) -> Any:
    return dtype.get_int_max_value()


@triton.jit
def load_keys(pointers: tl.tensor, mask: tl.tensor, descending: tl.tensor) -> tl.tensor:
    """Signed integers that ascend in the wanted order. Both zeros are equal, and all NaNs are above infinity."""
    x = tl.load(pointers, mask)
    KEY: tl.constexpr = _key_type(x.dtype)
    if x.dtype.is_floating():
        INFINITY: tl.constexpr = _largest(KEY) >> x.dtype.fp_mantissa_width << x.dtype.fp_mantissa_width
        bits = x.to(KEY, bitcast=True)
        magnitude = bits & _largest(KEY)
        key = tl.where(magnitude > INFINITY, _largest(KEY), tl.where(bits < 0, -magnitude, magnitude))
    else:
        key = x.to(KEY)
    return tl.where(mask, key ^ (-descending).to(KEY), _largest(KEY))


@triton.jit
def records_of(key: tl.tensor, position: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    """NARROW says that the key and the position have 16 bits each."""
    if NARROW:
        return ((key.to(tl.int32) << 16) | position,)
    elif key.dtype.primitive_bitwidth < 64:
        return ((key.to(tl.int64) << 32) | position.to(tl.uint32).to(tl.int64),)
    else:
        return key, tl.broadcast(position, key)[0]


@triton.jit
def position_of(records: tl.tuple) -> tl.tensor:
    if len(records) == 2:
        return records[1]
    elif records[0].dtype.primitive_bitwidth == 32:
        return records[0] & 0xFFFF
    else:
        return records[0].to(tl.int32)


@triton.jit
def precedes(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    if len(a) == 1:
        return a[0] < b[0]
    else:
        return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
