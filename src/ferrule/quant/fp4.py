"""Quantizing to NVFP4 and MXFP4, and back."""

import math

import torch

from ferrule.errors import ArgumentError
from ferrule.quant.checks import FLOATS, check_tensor, chosen, rows_per_global_scale
from ferrule.quant.codes import converts_e4m3
from ferrule.quant.fp4_kernels import quantize_fp4, tiling
from ferrule.quant.layouts import TILE_ROWS, padded_shape
from ferrule.quant.maxima import find_global_scales
from ferrule.quant.tensor import BLOCKS, FP4Tensor
from ferrule.triton_api.host_math import cdiv

_SCALE_DTYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}


def fp4_global_scale(x: torch.Tensor, *, per_matrix: bool = False) -> torch.Tensor:
    """NVFP4's usual global scale, 448 * 6 over the largest size: of all x, or for each index of its first axis."""
    check_tensor("fp4_global_scale", "x", x, FLOATS, least_rank=3 if per_matrix else 1)
    return find_global_scales(x, per_matrix=bool(per_matrix))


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
    run = None
    if format == "nvfp4":
        global_scale = 1.0 if global_scale is None else global_scale
        run = rows_per_global_scale(owner, global_scale, tuple(x.shape), x.device)
        global_scale = float(global_scale) if isinstance(global_scale, int) else global_scale
    elif global_scale is not None:
        raise ArgumentError(f"{owner}: MXFP4 has no global scale, but it is {global_scale!r}.")

    *leading, length = x.shape
    rows, packed_length = math.prod(leading), cdiv(length, 2)
    padded_rows, width = padded_shape(rows, cdiv(length, BLOCKS[dtype]), tile_rows)
    data = x.new_empty((*leading, packed_length), dtype=torch.uint8)
    scales = x.new_empty((padded_rows, width), dtype=torch.uint8)
    if x.numel():
        matrix = x.reshape(rows, length)
        programs, tile = tiling(padded_rows, width, BLOCKS[dtype], tile_rows)
        sizes = rows, padded_rows, length, packed_length, width, *matrix.stride(), run
        quantize_fp4[(programs,)](
            matrix, global_scale, data, scales, *sizes, IN_HARDWARE=converts_e4m3(x.device), **tile
        )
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
