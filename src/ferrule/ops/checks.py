"""Argument checks that several operators share."""

import math
from typing import Any

import torch

from ferrule.errors import ArgumentError, OperandError
from ferrule.ops.elementwise import FLOATS, INTEGERS

# An unsigned type also takes a negative int, which wraps.
_RANGES: dict[object, tuple[float, float]] = {
    **{dtype: (torch.finfo(dtype).min, torch.finfo(dtype).max) for dtype in FLOATS},
    **{dtype: (torch.iinfo(dtype).min or -torch.iinfo(dtype).max, torch.iinfo(dtype).max) for dtype in INTEGERS},
}


def check_fits(operator: str, value: Any, like: Any) -> None:
    """Refuses a number that the dtype of the tensor `like` cannot hold.

    A launch plan is keyed by a number's type and not by its value, so this runs on every call.
    """
    if type(value) in (int, float) and (bounds := _RANGES.get(getattr(like, "dtype", None))):
        low, high = bounds
        low = 0 if type(value) is float and like.dtype == torch.uint8 else low
        if not low <= value <= high and (math.isfinite(value) or like.dtype in INTEGERS):
            raise OperandError(f"{operator}: {value} cannot be converted to {like.dtype} without overflow.")


def check_is_tensor(operator: str, name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{operator}: {name!r} must be a tensor, not {type(value).__name__}.")
