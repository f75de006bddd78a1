"""The weight gradient of a grouped GEMM: for each group of rows, `x[rows].T @ y[rows]`."""

import functools
import itertools
from typing import Any

import torch
import triton
import triton.language as tl

from ferrule.gemm import spaces
from ferrule.gemm.epilogues import store
from ferrule.gemm.mainloop import pointer_mainloop
from ferrule.gemm.planner import has_tf32
from ferrule.gemm.reference import exact_dtype
from ferrule.gemm.tile_scheduler import swizzle_tile
from ferrule.hardware import properties
from ferrule.kernel.decorators import autotune, jit
from ferrule.op.handwritten import Handwritten
from ferrule.op.inference import New
from ferrule.quant.reference import runs_on_torch
from ferrule.settings import current
from ferrule.torch_api.modes import fp32_precision
from ferrule.triton_api.host_math import cdiv


@triton.jit
def _group_end(offsets: tl.tensor, group: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(offsets + group, group >= 0, 0), 0), tokens).to(tl.int32)


@jit(do_not_specialize=["tokens", "groups"])
def multiply_groups(
    out: tl.tensor, x: tl.tensor, y: tl.tensor, offsets: tl.tensor,
    M: tl.tensor, N: tl.tensor, tokens: tl.tensor, groups: tl.tensor,
    x_token: tl.tensor, x_column: tl.tensor, y_token: tl.tensor, y_column: tl.tensor,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is a contiguous [groups, M, N]. Each program sums one tile over its group's tokens, in order."""
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    group = tl.program_id(0) // (tiles_m * tiles_n)
    tile_m, tile_n = swizzle_tile(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n)
    start = _group_end(offsets, group - 1, tokens)
    length = _group_end(offsets, group, tokens) - start
    rows, columns = tile_m * BM + tl.arange(0, BM), tile_n * BN + tl.arange(0, BN)
    x_lines = x + start.to(tl.int64) * x_token + rows[:, None].to(tl.int64) * x_column
    y_lines = y + start.to(tl.int64) * y_token + columns[:, None].to(tl.int64) * y_column
    acc = pointer_mainloop(
        (x_lines, rows[:, None] < M, x_token, length),
        (y_lines, columns[:, None] < N, y_token, length),
        tl.zeros((), tl.int32), length, BK, PRECISION,
    )  # fmt: skip
    store(out + group.to(tl.int64) * M * N, (N, 1), ((), 0, rows[:, None], columns[None, :], M, N), acc)


@functools.cache
def tuned(family: spaces.TileFamily) -> Any:
    key = ["M", "N", "tokens", "groups"]
    return autotune(spaces.candidates(family), key, strategy={"tokens": "log"}, policy="race")(multiply_groups)


def _grid(meta: dict[str, Any]) -> tuple[int]:
    return (meta["groups"] * cdiv(meta["M"], meta["BM"]) * cdiv(meta["N"], meta["BN"]),)


def _in_torch(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor, offsets: torch.Tensor) -> None:
    dtype = exact_dtype()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for group, (start, end) in enumerate(itertools.pairwise([0, *offsets.clamp(0, len(x)).tolist()])):
            out[group] = x[start:end].T.to(dtype) @ y[start:end].to(dtype)


def _launch(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor, offsets: torch.Tensor, allows_tf32: bool) -> None:
    if runs_on_torch(out):
        _in_torch(out, x, y, offsets)
    elif out.numel():
        (groups, M, N), here = out.shape, properties.device(out.device)
        tf32 = allows_tf32 and has_tf32(here)
        family = spaces.TileFamily(
            here.architecture,
            here.shared_memory,
            (x.dtype, y.dtype, out.dtype),
            int(spaces.rows_for(M, packed=False, invariant=current().batch_invariant)),
            descriptors=False,
            packed=False,
            grouped=False,
            exact=x.dtype == torch.float32 and not tf32,
            invariant=current().batch_invariant,
        )
        numbers = M, N, x.shape[0], groups, *x.stride(), *y.stride(), "tf32" if tf32 else "ieee"
        tuned(family)[_grid](out, x, y, offsets, *numbers, enable_fp_fusion=not family.invariant)


_WGRAD = Handwritten("matmul.grouped_wgrad", _launch)


def grouped_wgrad(x: torch.Tensor, y: torch.Tensor, offsets: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """x and y are matrices of one dtype, with a row for each token. Tokens past the last offset are not read."""
    allows_tf32 = fp32_precision("cuda", "matmul") == "tf32"
    return _WGRAD([New((offsets.shape[0], x.shape[1], y.shape[1]), dtype)], x, y, offsets, allows_tf32)[0]
