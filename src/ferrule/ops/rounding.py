"""Rounding, and replacing NaN and infinities."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.errors import UnsupportedError
from ferrule.ops.elementwise import FLOATS, NUMBERS
from ferrule.ops.groups import Group

group = Group("Rounding")
_DECIMALS = "decimals must lie between -308 and 308."


@group.operator(dtypes=NUMBERS)
def ceil(input: tl.tensor) -> tl.tensor:
    return fm.ceil(input)


@group.operator(dtypes=NUMBERS)
def floor(input: tl.tensor) -> tl.tensor:
    return fm.floor(input)


@group.operator(dtypes=NUMBERS, aliases="fix")
def trunc(input: tl.tensor) -> tl.tensor:
    return fm.trunc(input)


@group.operator(dtypes=FLOATS)
def frac(input: tl.tensor) -> tl.tensor:
    return input - fm.trunc(input)


@group.kernel("round", dtypes=NUMBERS)
def _round(input: tl.tensor) -> tl.tensor:
    return fm.round(input)


@group.kernel("round", dtypes=FLOATS, like=lambda input, up, down: input.round())
def _round_scaled(input: tl.tensor, up: float, down: float) -> tl.tensor:
    """One of the two factors is 1."""
    return fm.div(fm.round(fm.div(input * up, down)) * down, up)


@group.function(exceptions=[_DECIMALS, "With decimals, half types are scaled in float32, as PyTorch does on a CPU."])
def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Any:
    if not decimals:
        return _round(input, out=out)
    if not -308 <= decimals <= 308:
        raise UnsupportedError(f"round: {_DECIMALS}")
    return _round_scaled(input, 10.0 ** max(decimals, 0), 10.0 ** max(-decimals, 0), out=out)


@group.kernel("nan_to_num")
def _replace(input: tl.tensor, nan: float, posinf: float, neginf: float) -> tl.tensor:
    if input.dtype.is_floating():
        input = tl.where(input != input, nan, tl.where(fm.isinf(input), tl.where(input > 0, posinf, neginf), input))
    return input


_LARGEST: dict[object, float] = {dtype: torch.finfo(dtype).max for dtype in FLOATS}


@group.function()
def nan_to_num(
    input: Tensor,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    out: Tensor | None = None,
) -> Any:
    largest = _LARGEST.get(getattr(input, "dtype", None), 0.0)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return _replace(input, 0.0 if nan is None else nan, high, low, out=out)
