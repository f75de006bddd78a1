"""The amax (largest magnitude) reductions from which scales are computed. NaN propagates."""

import torch
import triton
import triton.language as tl

from ferrule.codegen.reduction import reduction
from ferrule.math.arithmetic import larger
from ferrule.quant import reference


@triton.jit
def _size(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def fp8_scale(amax: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """amax / limit, kept a normal number so that a block of zeros can be divided by it."""
    return larger(tl.div_rn(amax, limit), 2.0**-126)


@triton.jit
def _global_scale(amax: tl.tensor) -> tl.tensor:
    """The factor that maps amax to the largest block scale times the largest code."""
    return tl.where(amax == 0, 1.0, tl.minimum(tl.div_rn(448.0 * 6, amax), 2.0**127, tl.PropagateNan.ALL))


_OPTIONS = {"identity": 0, "map": _size, "promotion_methods": [(0, "COMPUTE_TYPE")]}
_fp8_scales = reduction(larger, finalize=fp8_scale, name="fp8_scales", **_OPTIONS)
_global_scales = reduction(larger, finalize=_global_scale, name="fp4_global_scale", **_OPTIONS)


def find_fp8_scales(out: torch.Tensor, x: torch.Tensor, limit: float) -> None:
    """Writes one scale per row, or one for the tensor if `out` is 0-dim."""
    per_row = out.ndim > 0
    if reference.runs_on_torch(x):
        out.copy_(reference.fp8_scales(x, limit, per_row=per_row))
    else:
        _fp8_scales(x, limit, dim=-1 if per_row else None, keepdim=per_row, out=out)


def find_global_scales(out: torch.Tensor, x: torch.Tensor) -> None:
    """Writes one scale per index of the first axis, or one for the tensor if `out` is 0-dim."""
    if reference.runs_on_torch(x):
        out.copy_(reference.global_scales(x, per_matrix=out.ndim > 0))
    else:
        _global_scales(x, dim=tuple(range(out.ndim, x.ndim)), out=out)
