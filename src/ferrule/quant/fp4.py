"""Quantizing to NVFP4 and MXFP4, and back."""

import math

import torch

from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.quant import reference
from ferrule.quant.checks import FLOATS, as_matrix, check_tensor, chosen, read_global_scale
from ferrule.quant.codes import converts_fp8
from ferrule.quant.fp4_kernels import quantize_fp4, rows_per_scale, split_global_scale, tiling
from ferrule.quant.layouts import TILE_ROWS, padded_shape
from ferrule.quant.maxima import find_global_scales
from ferrule.quant.tensor import BLOCKS, FP4Tensor
from ferrule.triton_api.host_math import cdiv

_SCALE_DTYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
_GLOBAL_SCALES = Handwritten("quant.fp4_global_scale", find_global_scales)


def fp4_global_scale(x: torch.Tensor, *, per_matrix: bool = False) -> torch.Tensor:
    """NVFP4's usual global scale, 448 * 6 / amax: over all of x, or for each index of its first axis."""
    check_tensor("fp4_global_scale", "x", x, FLOATS, least_rank=3 if per_matrix else 1)
    return _GLOBAL_SCALES([New(x.shape[:1] if per_matrix else (), torch.float32)], x)[0]


def _launch(
    data: torch.Tensor,
    scales: torch.Tensor,
    x: torch.Tensor,
    global_scales: torch.Tensor | None,
    global_scale: float,
    block: int,
    tile_rows: int,
) -> None:
    if x.numel():
        scales = scales.view(torch.uint8)
        matrix, (padded_rows, width) = as_matrix(x), scales.shape
        rows, length = matrix.shape
        given = global_scale if global_scales is None else global_scales
        if reference.runs_on_torch(x):
            reference.quantize_fp4(data, scales, matrix, given, block, tile_rows)
            return
        programs, tile = tiling(padded_rows, width, block, tile_rows)
        sizes = rows, padded_rows, length, data.shape[-1], width, *matrix.stride(), rows_per_scale(rows, global_scales)
        quantize_fp4[(programs,)](
            matrix, given, data, scales, *sizes, IN_HARDWARE=converts_fp8(x.device), **tile, enable_fp_fusion=True
        )


_QUANTIZE = Handwritten("quant.fp4_quantize", _launch)


def fp4_quantize(
    x: torch.Tensor, global_scale: torch.Tensor | float | None = None, *, format: str = "nvfp4", layout: str = "128x4"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed data and the block scales of x, in blocks along its last axis.

    global_scale  NVFP4 only: multiplies x first; by default 1. One, or one for each index of the first axis
    format        "nvfp4" or "mxfp4"
    layout        of the scales: "128x4", "8x4" or "linear"
    """
    owner = "fp4_quantize"
    check_tensor(owner, "x", x, FLOATS, least_rank=1)
    dtype, tile_rows = chosen(owner, "format", format, _SCALE_DTYPES), chosen(owner, "layout", layout, TILE_ROWS)
    if global_scale is not None:
        global_scale = read_global_scale(owner, global_scale, format, tuple(x.shape), x.device)

    *leading, length = x.shape
    outputs = [
        New((*leading, cdiv(length, 2)), torch.uint8),
        New(padded_shape(math.prod(leading), cdiv(length, BLOCKS[dtype]), tile_rows), dtype),
    ]
    data, scales = _QUANTIZE(outputs, x, *split_global_scale(global_scale), BLOCKS[dtype], tile_rows)
    return data, scales


def fp4_dequantize(
    data: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | float | None = None,
    *,
    layout: str = "128x4",
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """The inverse of `fp4_quantize`. The scales' dtype tells the format."""
    return FP4Tensor(data, scales, global_scale, layout=layout).dequantize(dtype)
