"""Quantizing to FP8, with one scale for a tensor or for each row."""

import torch
import triton
import triton.language as tl

from ferrule.codegen.dtypes import short_name
from ferrule.errors import OperandError
from ferrule.kernel.decorators import jit
from ferrule.math import float_to_fp8
from ferrule.math.arithmetic import larger
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.quant import reference
from ferrule.quant.checks import FLOATS, FP8_DTYPES, as_matrix, check_dtype, check_tensor, chosen, positive
from ferrule.quant.codes import converts_fp8, prescaling, ratio, times, to_e4m3
from ferrule.quant.maxima import find_fp8_scales, fp8_scale
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_OWNER = "fp8_quantize"
_TILE = 4096
# A row up to this long stays in registers while its scale is computed, and so is read once.
LONGEST_HELD_ROW = 32768


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """x / scale, correctly rounded in two instructions for each element, and clamped to twice the limit."""
    prescale, _ = prescaling(scale)
    reach = 2.0 * limit * (scale * prescale)
    return times(tl.clamp(x * prescale, -reach, reach, tl.PropagateNan.ALL), ratio(1.0, scale * prescale))


@jit(do_not_specialize=["rows"])
def quantize_fp8(
    x: tl.tensor,
    scales: tl.tensor,
    data: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    scale_stride: tl.tensor,
    limit: tl.tensor,
    FORMAT: tl.constexpr,
    IN_HARDWARE: tl.constexpr,
    FINDS_SCALES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """A program takes PIECES tiles side by side, so that a long row need not be padded to a power of two."""
    across = tl.cdiv(length, PIECES * WIDTH)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = (tl.program_id(0) % across).to(tl.int64) * (PIECES * WIDTH) + tl.arange(0, WIDTH)[None, :]
    pieces, magnitudes = (), tl.zeros((ROWS, WIDTH), tl.float32)  # type: tl.tuple, tl.tensor
    for index in tl.static_range(PIECES):
        at = first + index * WIDTH
        pieces = pieces + (tl.load(x + row * row_stride + at * stride, (row < rows) & (at < length), 0.0),)
        magnitudes = larger(magnitudes, tl.abs(pieces[index].to(tl.float32)))
    if FINDS_SCALES:
        scale = fp8_scale(tl.reduce(magnitudes, 1, larger, keep_dims=True), limit)
        tl.store(scales + row, scale, row < rows)
    else:
        scale = tl.load(scales + row * scale_stride, row < rows, 1.0)
    for index in tl.static_range(PIECES):
        at = first + index * WIDTH
        values = divide(pieces[index].to(tl.float32), scale, limit)
        codes = to_e4m3(values, IN_HARDWARE) if FORMAT == "float8_e4m3fn" else float_to_fp8(values, FORMAT, True)
        tl.store(data + row * length + at, codes, (row < rows) & (at < length))


def _launch(
    data: torch.Tensor, found: torch.Tensor | None, given: torch.Tensor | None, x: torch.Tensor, dtype: torch.dtype
) -> None:
    """Quantizes with the `given` scales, or computes scales and writes them to `found`."""
    if x.numel():
        matrix, [scales] = as_matrix(x), [each.reshape(-1) for each in (found, given) if each is not None]
        if reference.runs_on_torch(x):
            if given is None:
                scales.copy_(reference.fp8_scales(matrix, torch.finfo(dtype).max, per_row=True)[:, 0])
            reference.quantize_fp8(data, matrix, scales, dtype)
            return
        (rows, length), scale_stride = matrix.shape, scales.stride(0) if scales.shape[0] > 1 else 0
        width = min(next_power_of_2(length), _TILE)
        height, pieces = _TILE // width, cdiv(length, width) if given is None else 1
        quantize_fp8[(cdiv(rows, height) * cdiv(length, pieces * width),)](
            *(matrix, scales, data, rows, length, *matrix.stride(), scale_stride, torch.finfo(dtype).max),
            *(short_name(dtype), converts_fp8(x.device), given is None, height, width, pieces),
            num_warps=min(4 * next_power_of_2(pieces), 16),
            enable_fp_fusion=True,
        )


def _find_and_quantize(data: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> None:
    if scales.ndim and 0 < x.shape[-1] <= LONGEST_HELD_ROW:
        _launch(data.view(torch.uint8), scales, None, x, data.dtype)
    else:
        find_fp8_scales(scales, x, torch.finfo(data.dtype).max)
        _quantize(data, x, scales)


def _quantize(data: torch.Tensor, x: torch.Tensor, scales: torch.Tensor) -> None:
    _launch(data.view(torch.uint8), None, scales, x, data.dtype)


_FIND_AND_QUANTIZE = Handwritten("quant.fp8_quantize", _find_and_quantize)
_QUANTIZE = Handwritten("quant.fp8_quantize_by", _quantize)


def _given_scale(scale: torch.Tensor | float, x: torch.Tensor, per_row: bool) -> torch.Tensor:
    shape = (*x.shape[:-1], 1) if per_row else ()
    if not isinstance(scale, torch.Tensor):
        return x.new_full(shape, positive(_OWNER, "scale", scale), dtype=torch.float32)
    check_tensor(_OWNER, "scale", scale, [torch.float32], device=x.device)
    if scale.shape != shape and (per_row or scale.numel() != 1):
        each = "row" if per_row else "tensor"
        raise OperandError(f"{_OWNER}: 'scale' has the shape {tuple(scale.shape)}, but per={each!r} needs {shape}.")
    return scale


def fp8_quantize(
    x: torch.Tensor,
    scale: torch.Tensor | float | None = None,
    *,
    per: str = "tensor",
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and the float32 scale whose product is nearest to x. Values out of range saturate.

    scale  by default, amax divided by the format's largest value
    per    "tensor" for one scale, or "row" for one along each last axis
    """
    check_tensor(_OWNER, "x", x, FLOATS, least_rank=1)
    check_dtype(_OWNER, "dtype", dtype, FP8_DTYPES)
    per_row = chosen(_OWNER, "choice of per", per, {"tensor": False, "row": True})
    if scale is not None:
        scales = _given_scale(scale, x, per_row)
        return _QUANTIZE([New(x.shape, dtype)], x, scales)[0], scales
    data, scales = _FIND_AND_QUANTIZE(
        [New(x.shape, dtype), New((*x.shape[:-1], 1) if per_row else (), torch.float32)], x
    )
    return data, scales
