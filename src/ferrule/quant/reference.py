"""The "torch" back end of quantizing: the default on the CPU, and the kernels' reference.

It rounds where the kernels in codes.py round, and so gives their bits. Only the sign of a NaN may differ, as it does
between a GPU and the interpreter.
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from ferrule.quant.checks import chosen
from ferrule.quant.codes import NVFP4_BLOCK
from ferrule.quant.layouts import TILE_ROWS, tile_scales, untile_scales
from ferrule.settings import current
from ferrule.torch_api.constants import constant_when_traced
from ferrule.triton_api.host_math import cdiv

_LAYOUTS = {rows: name for name, rows in TILE_ROWS.items()}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Elements converted at a time, so that the temporaries stay in the cache.
_CHUNK = 1 << 17

Ratio = tuple[torch.Tensor, torch.Tensor]


@constant_when_traced
def forces_interpreter() -> bool:
    return current().cpu_backend == "interpreter"


def runs_on_torch(x: torch.Tensor) -> bool:
    return x.is_cpu and not forces_interpreter()


def uses_torch(owner: str, backend: str, x: torch.Tensor) -> bool:
    """Whether a call with this `backend` option runs in plain PyTorch."""
    return chosen(owner, "backend", backend, {"auto": runs_on_torch(x), "triton": False, "torch": True})


def _chunks(rows: int, length: int) -> Iterator[slice]:
    step = cdiv(_CHUNK, length)
    return (slice(first, first + step) for first in range(0, rows, step))


def _amax(x: torch.Tensor, dim: tuple[int, ...], keepdim: bool) -> torch.Tensor:
    """The largest magnitude, or 0 among no elements. In float64, whose quotients round correctly to fp32."""
    return (x.detach().abs().amax(dim, keepdim) if x.numel() else x.detach().sum(dim, keepdim)).double().contiguous()


def fp8_scales(x: torch.Tensor, limit: float, *, per_row: bool) -> torch.Tensor:
    return (_amax(x, (-1,) if per_row else tuple(range(x.ndim)), per_row) / limit).float().clamp(min=2.0**-126)


def global_scales(x: torch.Tensor, *, per_matrix: bool) -> torch.Tensor:
    amax = _amax(x, tuple(range(per_matrix, x.ndim)), False)
    return torch.where(amax == 0, 1.0, (448.0 * 6 / amax).float().clamp(max=2.0**127))


def _prescaling(scale: torch.Tensor) -> torch.Tensor:
    """The power of two that keeps a scale away from fp32's limits, or NaN for a negative scale."""
    power = torch.ones_like(scale).masked_fill_(scale > 2.0**64, 2.0**-64).masked_fill_(scale < 2.0**-64, 2.0**64)
    return power.masked_fill_(scale < 0, torch.nan)


def _fma(x: torch.Tensor, y: torch.Tensor, addend: torch.Tensor) -> torch.Tensor:
    """PyTorch has no fused multiply-add, but float64 holds the product exactly."""
    return x.double().mul_(y.double()).add_(addend.double()).float()


def _ratio(top: torch.Tensor, bottom: torch.Tensor) -> Ratio:
    reciprocal = torch.where(bottom > 0, bottom.reciprocal(), 0.0)
    high = top * reciprocal
    return high, _fma(high, -bottom, top) * reciprocal


def _times(x: torch.Tensor, factor: Ratio) -> torch.Tensor:
    return _fma(x, factor[0], x * factor[1])


def _saturate(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limit = torch.finfo(dtype).max
    return x.clamp_(-limit, limit).to(dtype)


@torch.no_grad()
def quantize_fp8(data: torch.Tensor, x: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> None:
    """`x` is a matrix, with one scale or one for each row."""
    scales = scales.reshape(-1, 1)
    prescale = _prescaling(scales)
    scales = scales * prescale
    per_row = prescale, 2 * torch.finfo(dtype).max * scales, *_ratio(torch.ones_like(scales), scales)
    for rows in _chunks(*x.shape):
        power, reach, high, low = (each.expand(len(x), 1)[rows] for each in per_row)
        values = (x[rows].float() * power).clamp_min_(-reach).clamp_max_(reach)
        data.view(x.shape)[rows] = _saturate(_times(values, (high, low)), dtype).view(torch.uint8)


def _row_scales(global_scale: torch.Tensor | float, x: torch.Tensor) -> torch.Tensor:
    """A column with the global scale of each row of a matrix."""
    scales = torch.as_tensor(global_scale, dtype=torch.float32, device=x.device).reshape(-1, 1)
    return scales.repeat_interleave(len(x) // len(scales), 0)


def _blocks(x: torch.Tensor, block: int) -> torch.Tensor:
    if missing := -x.shape[1] % block:
        x = pad(x, (0, missing))
    return x.reshape(len(x), -1, block).float()


def _encode(magnitude: torch.Tensor, signed: torch.Tensor) -> torch.Tensor:
    """Packed e2m1 codes. A code is the least of three linear functions of the value, each rounded to even."""
    magnitude = magnitude.nan_to_num_(6.0).clamp_(0.0, 6.0)
    codes = torch.minimum((magnitude * 2).round_(), magnitude.round().add_(2))
    codes = torch.minimum(codes, magnitude.mul_(0.5).round_().add_(4))
    nibbles = codes.int().bitwise_or_((signed.view(torch.int32) >> 28).bitwise_and_(8)).flatten(1)
    return torch.add(nibbles[:, 0::2], nibbles[:, 1::2], alpha=16)


def _nvfp4_scales(amax: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    prescale = _prescaling(global_scale)
    global_scale = global_scale * prescale
    finite = torch.minimum(amax / prescale, 1e4 / global_scale)
    return _saturate(_times(finite, _ratio(global_scale, torch.full_like(global_scale, 6.0))), torch.float8_e4m3fn)


@torch.no_grad()
def quantize_fp4(
    data: torch.Tensor,
    scales: torch.Tensor,
    x: torch.Tensor,
    global_scale: torch.Tensor | float,
    block: int,
    tile_rows: int,
) -> None:
    """`x` is a matrix, and `scales` has the layout's padded shape."""
    data, row_scales = data.view(len(x), -1), _row_scales(global_scale, x)
    linear = torch.zeros_like(scales)
    if block == NVFP4_BLOCK.value:  # the kernel treats padding as zero blocks, which a NaN global scale spoils
        padding = _nvfp4_scales(torch.zeros_like(row_scales), row_scales).view(torch.uint8)
        linear[: len(x)] = padding
        if not isinstance(global_scale, torch.Tensor) or global_scale.numel() == 1:
            linear[len(x) :] = padding[0]
    for rows in _chunks(*x.shape):
        blocks = _blocks(x[rows], block)
        magnitude = blocks.abs()
        amax = magnitude.amax(2, keepdim=True)
        if block == NVFP4_BLOCK.value:
            tensor_scale = row_scales[rows, None]
            prescale, found = _prescaling(tensor_scale), _nvfp4_scales(amax, tensor_scale)
            magnitude = _times(magnitude, _ratio(tensor_scale * prescale, found.float())).div_(prescale)
            found = found.view(torch.uint8)
        else:
            # 6 is 1.5 * 2**2, so the exponent rounds up once the fraction is past a half.
            exponent = ((amax.view(torch.int32) + 0x3FFFFF >> 23) - 2).clamp_(min=0)
            found = torch.where(amax.isfinite(), exponent, 0xFF)
            magnitude *= (254 - found << 23).view(torch.float32)
        linear[: len(x)][rows, : found.shape[1]] = found[..., 0]
        data[rows] = _encode(magnitude, blocks)[:, : data.shape[1]]
    scales.copy_(tile_scales(linear, _LAYOUTS[tile_rows]))


def unpack_fp4(
    data: torch.Tensor, scales: torch.Tensor, length: int, start_row: int, width: int, block: int, tile_rows: int
) -> torch.Tensor:
    """A matrix's codes times their block scales, which is exact in fp32. `width` counts the padded scales of a row."""
    rows, count = len(data), cdiv(length, block)
    first, end = start_row // tile_rows * tile_rows, cdiv(start_row + rows, tile_rows) * tile_rows
    tiles = scales.view(torch.uint8).view(-1)[first * width : end * width]
    linear = untile_scales(tiles, end - first, count, _LAYOUTS[tile_rows])[start_row - first :][:rows]
    factors = linear.view(torch.float8_e4m3fn if block == NVFP4_BLOCK.value else torch.float8_e8m0fnu).float()

    # One lookup in a table of 8-byte entries decodes both halves of a byte.
    values = factors.new_tensor([*_E2M1, *(-value for value in _E2M1)])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int64).view(-1)
    if missing := count * block // 2 - data.shape[1]:
        data = pad(data, (0, missing))
    blocks = pairs.index_select(0, data.reshape(-1).int()).view(torch.float32).view(rows, count, block)
    return blocks.mul_(factors[..., None]).flatten(1)[:, :length]


@torch.no_grad()
def dequantize_fp4(
    out: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | float,
    start_row: int,
    *layout: int,
) -> None:
    """`layout` is the width, block and tile rows of `unpack_fp4`."""
    out, data = out.view(-1, out.shape[-1]), data.view(-1, data.shape[-1])
    row_scales = _row_scales(global_scale, out)
    for rows in _chunks(*out.shape):
        values = unpack_fp4(data[rows], scales, out.shape[1], start_row + rows.start, *layout)
        out[rows] = values.div_(row_scales[rows])
