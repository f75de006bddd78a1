"""`ferrule.quant.FP4Tensor`."""

import math
from dataclasses import KW_ONLY, dataclass, fields

import torch

from ferrule.errors import ArgumentError, OperandError
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.quant import reference
from ferrule.quant.checks import (
    FLOATS,
    check_dtype,
    check_tensor,
    chosen,
    is_whole_number,
    read_global_scale,
    whole_number,
)
from ferrule.quant.fp4_kernels import dequantize_fp4, rows_per_scale, split_global_scale, tiling
from ferrule.quant.layouts import TILE_ROWS, padded_shape
from ferrule.triton_api.host_math import cdiv

# The elements that share a scale, by the scales' dtype.
BLOCKS = {torch.float8_e4m3fn: 16, torch.float8_e8m0fnu: 32}
_OWNER = "FP4Tensor"


def _launch(
    out: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    global_scales: torch.Tensor | None,
    global_scale: float,
    start_row: int,
    width: int,
    block: int,
    tile_rows: int,
) -> None:
    if out.numel():
        scales = scales.view(torch.uint8)
        given = global_scale if global_scales is None else global_scales
        if reference.runs_on_torch(out):
            reference.dequantize_fp4(out, data, scales, given, start_row, width, block, tile_rows)
            return
        rows = math.prod(out.shape[:-1])
        programs, tile = tiling(rows, width, block, tile_rows)
        sizes = rows, start_row, out.shape[-1], data.shape[-1], width, rows_per_scale(rows, global_scales)
        dequantize_fp4[(programs,)](data, scales, given, out, *sizes, **tile, enable_fp_fusion=True)


_DEQUANTIZE = Handwritten("quant.fp4_dequantize", _launch)


@dataclass(frozen=True, eq=False)
class FP4Tensor:
    """Values that were quantized along their last axis. All other axes count as rows.

    data            uint8 or float4_e2m1fn_x2, two values to a byte
    scales          one for each block of a row: float8_e4m3fn for NVFP4, float8_e8m0fnu for MXFP4
    global_scale    NVFP4 only: the values' multiplier. One, or one for each index of the first axis
    start_row       the row of `scales` that belongs to the first row of `data`, where several tensors share them
    original_shape  needed only if the last size was odd
    layout          of `scales`: "128x4", "8x4" or "linear"
    transposed      whether it stands for the values with their last two axes swapped, as `.T` does
    """

    data: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | float | None = None
    _: KW_ONLY
    start_row: int = 0
    original_shape: tuple[int, ...] = None  # type: ignore[assignment]
    layout: str = "128x4"
    transposed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.transposed, bool):
            raise ArgumentError(f"{_OWNER}: transposed must be True or False, not {self.transposed!r}.")
        check_tensor(_OWNER, "data", self.data, [torch.uint8, torch.float4_e2m1fn_x2], least_rank=1 + self.transposed)
        check_tensor(_OWNER, "scales", self.scales, device=self.data.device)
        if self.scales.dtype not in BLOCKS:
            raise OperandError(
                f"{_OWNER}: 'scales' is {self.scales.dtype}. View it as torch.float8_e4m3fn for NVFP4, or as "
                "torch.float8_e8m0fnu for MXFP4."
            )
        for name, tensor in (("data", self.data), ("scales", self.scales)):
            if not tensor.is_contiguous():
                raise OperandError(f"{_OWNER}: {name!r} has the strides {tensor.stride()}, but must be contiguous.")
        object.__setattr__(self, "data", self.data.view(torch.uint8))
        object.__setattr__(self, "original_shape", self._checked_shape())
        self._check_scales()
        if self.global_scale is not None:
            scale = read_global_scale(_OWNER, self.global_scale, self.format, self.original_shape, self.device)
            object.__setattr__(self, "global_scale", scale)

    def _checked_shape(self) -> tuple[int, ...]:
        *leading, packed = self.data.shape
        if (given := self.original_shape) is None:
            return (*leading, 2 * packed)
        fitting = [(*leading, length) for length in (2 * packed, 2 * packed - 1) if length >= 0]
        is_shape = isinstance(given, tuple | list) and all(map(is_whole_number, given))
        if not is_shape or tuple(given) not in fitting:
            raise OperandError(
                f"{_OWNER}: original_shape is {given!r}, but data of the shape {tuple(self.data.shape)} holds "
                f"{' or '.join(map(str, fitting))}."
            )
        return tuple(map(int, given))

    def _check_scales(self) -> None:
        tile_rows = chosen(_OWNER, "layout", self.layout, TILE_ROWS)
        object.__setattr__(self, "start_row", whole_number(_OWNER, "start_row", self.start_row, 0))
        rows, width = math.prod(self.data.shape[:-1]), self._scale_width
        count, last = self.scales.numel(), self.scales.shape[-1:]
        found = f"{_OWNER}: 'scales' has the shape {tuple(self.scales.shape)}"
        if (self.scales.ndim > 1 and last != (width,)) or count % max(width * tile_rows, 1):
            raise OperandError(
                f"{found}, but {self.format} rows of {self.original_shape[-1]} values need a multiple of {tile_rows} "
                f"rows of {width} in the {self.layout} layout."
            )
        if (self.start_row + rows) * width > count:
            raise OperandError(f"{found}, which lacks some of the {rows} rows from start_row {self.start_row}.")

    @property
    def format(self) -> str:
        return "nvfp4" if self.scales.dtype == torch.float8_e4m3fn else "mxfp4"

    @property
    def _scale_width(self) -> int:
        """The number of scales in a row, including padding."""
        return padded_shape(0, cdiv(self.original_shape[-1], BLOCKS[self.scales.dtype]), TILE_ROWS[self.layout])[1]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def shape(self) -> torch.Size:
        shape = self.original_shape
        return torch.Size((*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape)

    @property
    def mT(self) -> "FP4Tensor":
        """A view with the last two axes swapped."""
        if self.data.ndim < 2:
            raise OperandError(f"{_OWNER}: the shape {self.original_shape} has no two axes to swap.")
        swapped = object.__new__(FP4Tensor)  # skips the checks, since a caller may transpose for every matmul
        for name in _FIELDS:
            object.__setattr__(swapped, name, not self.transposed if name == "transposed" else getattr(self, name))
        return swapped

    T = mT

    def as_float4(self) -> torch.Tensor:
        """A view of the data as `torch.float4_e2m1fn_x2`."""
        view = self.data.view(torch.float4_e2m1fn_x2)
        return view.mT if self.transposed else view

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        check_dtype(_OWNER, "dtype", dtype, FLOATS)
        layout = self.start_row, self._scale_width, BLOCKS[self.scales.dtype], TILE_ROWS[self.layout]
        scales = self.scales, *split_global_scale(self.global_scale)
        [out] = _DEQUANTIZE([New(self.original_shape, dtype)], self.data, *scales, *layout)
        return out.mT if self.transposed else out


_FIELDS = tuple(field.name for field in fields(FP4Tensor))
