"""Quantizing to NVFP4 and MXFP4, and back."""

import math

import torch

from ferrule.quant.checks import FLOATS, check_tensor, chosen, is_traced, read_global_scale
from ferrule.quant.codes import converts_fp8
from ferrule.quant.fp4_kernels import quantize_fp4, rows_per_scale, split_global_scale, tiling
from ferrule.quant.layouts import TILE_ROWS, padded_shape
from ferrule.quant.maxima import find_global_scales
from ferrule.quant.tensor import BLOCKS, FP4Tensor
from ferrule.triton_api.host_math import cdiv

_SCALE_DTYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}


def fp4_global_scale(x: torch.Tensor, *, per_matrix: bool = False) -> torch.Tensor:
    """NVFP4's usual global scale, 448 * 6 over the largest size: of all x, or for each index of its first axis."""
    check_tensor("fp4_global_scale", "x", x, FLOATS, least_rank=3 if per_matrix else 1)
    return find_global_scales(x, per_matrix=bool(per_matrix))


def fill(
    data: torch.Tensor,
    scales: torch.Tensor,
    x: torch.Tensor,
    global_scales: torch.Tensor | None,
    global_scale: float,
    block: int,
    tile_rows: int,
) -> None:
    if x.numel():
        matrix, (padded_rows, width) = x.reshape(-1, x.shape[-1]), scales.shape
        rows, length = matrix.shape
        programs, tile = tiling(padded_rows, width, block, tile_rows)
        given = global_scale if global_scales is None else global_scales
        sizes = rows, padded_rows, length, data.shape[-1], width, *matrix.stride(), rows_per_scale(rows, global_scales)
        quantize_fp4[(programs,)](matrix, given, data, scales, *sizes, IN_HARDWARE=converts_fp8(x.device), **tile)


def fp4_quantize(
    x: torch.Tensor, global_scale: torch.Tensor | float | None = None, *, format: str = "nvfp4", layout: str = "128x4"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed data and the block scales of x, in blocks along its last axis.

    global_scale  NVFP4 only: what x is multiplied by first, by default 1. One, or one for each index of the first axis
    format        "nvfp4" or "mxfp4"
    layout        that of the scales: "128x4", "8x4" or "linear"
    """
    owner = "fp4_quantize"
    check_tensor(owner, "x", x, FLOATS, least_rank=1)
    dtype, tile_rows = chosen(owner, "format", format, _SCALE_DTYPES), chosen(owner, "layout", layout, TILE_ROWS)
    if global_scale is not None:
        global_scale = read_global_scale(owner, global_scale, format, tuple(x.shape), x.device)

    launch = fill
    if is_traced(owner, x):
        from ferrule.quant.tracing import fill_fp4 as launch

    *leading, length = x.shape
    data = x.new_empty((*leading, cdiv(length, 2)), dtype=torch.uint8)
    scales = x.new_empty(padded_shape(math.prod(leading), cdiv(length, BLOCKS[dtype]), tile_rows), dtype=torch.uint8)
    x = x.detach() if x.requires_grad else x
    launch(data, scales, x, *split_global_scale(global_scale), BLOCKS[dtype], tile_rows)
    return data, scales.view(dtype)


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
