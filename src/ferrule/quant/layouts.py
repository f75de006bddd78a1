"""Swizzled layouts of FP4 block scales, and the row shuffles that other libraries' kernels expect."""

import torch

from ferrule.errors import OperandError
from ferrule.op.backward_rules import is_tracked
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.quant.checks import check_tensor, chosen, whole_number
from ferrule.symbolic.symbols import is_symbol

# The rows of a tile of scales, which has four columns unless it is linear.
TILE_ROWS = {"128x4": 128, "8x4": 8, "linear": 1}
_SCALE_DTYPES = (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8)
_REORDER = Handwritten("quant.reorder", lambda out, source, codes: out.view(torch.uint8).copy_(codes))


def _as_dtype_of(source: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """`codes` holds the bytes of `source`, reordered. A plain view would silently drop the source's gradient."""
    if is_tracked([source]):
        return _REORDER([New(codes.shape, source.dtype)], source, codes)[0]
    return codes.contiguous().view(source.dtype)


def _packed(view: torch.Tensor) -> torch.Tensor:
    """A contiguous copy. Unlike `contiguous` and `reshape`, `copy_` can be exported."""
    return view.new_empty(view.shape).copy_(view)


def padded_shape(rows: int, columns: int, tile_rows: int) -> tuple[int, int]:
    return (rows, columns) if tile_rows == 1 else (rows + -rows % tile_rows, columns + -columns % 4)


def _check_matrix(owner: str, scales: torch.Tensor) -> None:
    check_tensor(owner, "scales", scales, _SCALE_DTYPES)
    if scales.ndim != 2:
        raise OperandError(f"{owner}: 'scales' has the shape {tuple(scales.shape)}, but must be a matrix.")


def _tile_axes(rows: int, columns: int, tile_rows: int) -> tuple[int, ...]:
    """The 5-D shape of a matrix as tiles of 4 columns and runs of up to 32 rows. Tiling swaps axes 1 and 3."""
    run = min(tile_rows, 32)
    return rows // tile_rows, tile_rows // run, run, columns // 4, 4


def tile_scales(scales: torch.Tensor, layout: str = "128x4") -> torch.Tensor:
    """Swizzles linear scales into `layout`, padded with zeros."""
    tile_rows = chosen("tile_scales", "layout", layout, TILE_ROWS)
    _check_matrix("tile_scales", scales)
    if tile_rows == 1:
        return scales.contiguous()
    codes, (rows, columns) = scales.view(torch.uint8), scales.shape
    padded = codes.new_zeros(shape := padded_shape(rows, columns, tile_rows))
    padded.narrow(0, 0, rows).narrow(1, 0, columns).copy_(codes)
    tiled = _packed(padded.view(_tile_axes(*shape, tile_rows)).transpose(1, 3))
    return _as_dtype_of(scales, tiled.view(shape))


def untile_scales(scales: torch.Tensor, rows: int, columns: int, layout: str = "128x4") -> torch.Tensor:
    """The linear [rows, columns] scales that `scales` holds in this layout."""
    tile_rows = chosen("untile_scales", "layout", layout, TILE_ROWS)
    check_tensor("untile_scales", "scales", scales, _SCALE_DTYPES)
    rows, columns = (
        size if is_symbol(size) else whole_number("untile_scales", name, size, 0)
        for name, size in (("rows", rows), ("columns", columns))
    )
    padded = padded_shape(rows, columns, tile_rows)
    if scales.numel() != padded[0] * padded[1]:
        raise OperandError(
            f"untile_scales: 'scales' has the shape {tuple(scales.shape)}, but {rows} rows of {columns} take {padded} "
            f"in the {layout} layout."
        )
    codes = scales.view(torch.uint8)
    if tile_rows == 1:
        return _as_dtype_of(scales, codes.reshape(padded))
    down, runs, run, across, width = _tile_axes(*padded, tile_rows)
    linear = _packed(codes.reshape(down, across, run, runs, width).transpose(1, 3)).view(padded)
    return _as_dtype_of(scales, _packed(linear.narrow(0, 0, rows).narrow(1, 0, columns)))


def _transpose_rows(owner: str, x: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Permutes each group of height * width rows, by transposing it as a [height, width] table."""
    rows = x.shape[-2]
    if height and width and rows % (height * width):
        raise OperandError(f"{owner}: there are {rows} rows, which is no multiple of {height * width}.")
    bits = x.view(torch.uint8) if x.element_size() == 1 else x  # PyTorch cannot copy every 8-bit dtype
    table = bits.unflatten(-2, (rows // max(height * width, 1), height, width))
    permuted = _packed(table.transpose(-2, -3)).view(x.shape)
    return permuted if bits is x else _as_dtype_of(x, permuted)


def _shuffle(owner: str, x: torch.Tensor, epilogue_tile_m: int) -> torch.Tensor:
    return _transpose_rows(owner, x, 8, 2 if whole_number(owner, "epilogue_tile_m", epilogue_tile_m, 1) % 128 else 4)


def shuffle_rows(x: torch.Tensor, epilogue_tile_m: int = 128) -> torch.Tensor:
    """FlashInfer's `shuffle_matrix_a`: a permutation within each 32 rows, or 16 unless 128 divides the tile."""
    check_tensor("shuffle_rows", "x", x, least_rank=2)
    return _shuffle("shuffle_rows", x, epilogue_tile_m)


def shuffle_scales(scales: torch.Tensor, epilogue_tile_m: int = 128) -> torch.Tensor:
    """FlashInfer's `shuffle_matrix_sf_a`: linear scales with their rows shuffled likewise, in the 128x4 layout."""
    _check_matrix("shuffle_scales", scales)
    return tile_scales(_shuffle("shuffle_scales", scales, epilogue_tile_m))


def interleave_halves(x: torch.Tensor) -> torch.Tensor:
    """FlashInfer's `reorder_rows_for_gated_act_gemm`: the rows of the upper and lower half in turn."""
    check_tensor("interleave_halves", "x", x, least_rank=2)
    if x.shape[-2] % 2:
        raise OperandError(f"interleave_halves: there are {x.shape[-2]} rows, which is odd.")
    return _transpose_rows("interleave_halves", x, 2, x.shape[-2] // 2)
