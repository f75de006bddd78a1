"""How PyTorch treats the numbers among a call's arguments. A plan knows only their types, so checks run each time."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ferrule import math as fm
from ferrule.errors import OperandError
from ferrule.ops.elementwise import FLOATS, INTEGERS

# An unsigned type also takes a negative int, which wraps.
_RANGES: dict[object, tuple[float, float]] = {
    **{dtype: (torch.finfo(dtype).min, torch.finfo(dtype).max) for dtype in FLOATS},
    **{dtype: (torch.iinfo(dtype).min or -torch.iinfo(dtype).max, torch.iinfo(dtype).max) for dtype in INTEGERS},
}


def check_fits(operator: str, value: Any, like: Any) -> None:
    """Refuses a number that the dtype of the tensor `like` cannot hold."""
    if type(value) in (int, float) and (bounds := _RANGES.get(getattr(like, "dtype", None))):
        low, high = bounds
        low = 0 if type(value) is float and like.dtype == torch.uint8 else low
        if not low <= value <= high and (math.isfinite(value) or like.dtype in INTEGERS):
            raise OperandError(f"{operator}: {value} cannot be converted to {like.dtype} without overflow.")


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """Half types as fp32."""
    return x.to(tl.float32) if x.dtype.is_fp16() or x.dtype.is_bf16() else x


@triton.jit
def rounded(number: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Rounds a threshold to the tensor's dtype, before it is compared with the elements."""
    return widened(fm.cast(number, like.dtype))
