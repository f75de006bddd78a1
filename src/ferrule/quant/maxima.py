"""The largest size among some values, from which scales are made. A NaN among them wins."""

import torch
import triton
import triton.language as tl

from ferrule.generate.rows.operators import reduction
from ferrule.math.arithmetic import larger


@triton.jit
def _size(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def fp8_scale(largest: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """What brings the largest size down to the limit. It is a normal number, so that zeros can be divided by it."""
    return larger(tl.div_rn(largest, limit), 2.0**-126)


@triton.jit
def _global_scale(largest: tl.tensor) -> tl.tensor:
    """What brings the largest size up to the largest scale times the largest code."""
    return tl.where(largest == 0, 1.0, tl.minimum(tl.div_rn(448.0 * 6, largest), 2.0**127, tl.PropagateNan.ALL))


_OPTIONS = {"identity": 0, "map": _size, "promotion_methods": [(0, "COMPUTE_TYPE")]}
_fp8_scales = reduction(larger, finalize=fp8_scale, name="fp8_scales", **_OPTIONS)
_global_scales = reduction(larger, finalize=_global_scale, name="fp4_global_scale", **_OPTIONS)


def find_fp8_scales(x: torch.Tensor, limit: float, *, per_row: bool) -> torch.Tensor:
    scales: torch.Tensor = _fp8_scales(x.detach(), limit, dim=-1 if per_row else None, keepdim=per_row)
    return scales


def find_global_scales(x: torch.Tensor, *, per_matrix: bool) -> torch.Tensor:
    scales: torch.Tensor = _global_scales(x.detach(), dim=tuple(range(per_matrix, x.ndim)))
    return scales
