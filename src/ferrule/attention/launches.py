"""Turns a plan and the layouts of `run`'s tensors into its one or two launches."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ferrule.attention import tiling
from ferrule.attention.merging import merge_splits
from ferrule.attention.operands import Style
from ferrule.attention.problem import FP8_DTYPES, Problem
from ferrule.attention.steps import padded
from ferrule.attention.table import Frame, pages_at
from ferrule.errors import ArgumentError
from ferrule.generate.dtypes import short_name
from ferrule.hardware.properties import Properties
from ferrule.launch.layers import native
from ferrule.quant.codes import converts_fp8
from ferrule.triton_api.host_math import cdiv

LOG2_E = math.log2(math.e)
# Takes q, its positional part, k, v, the scales of the scores, their positional part and the output, out and the LSE.
Launch = Callable[..., None]
# The operands that the kernels start with. One tensor with both keys and values is passed twice.
_APART, _JOINED, _RESULTS = bytes(range(9)), bytes((0, 1, 2, 2, 4, 5, 6, 7, 8)), bytes((7, 8))
Held = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # the workspace, the table and the packed mask


def _strides(x: torch.Tensor, axes: int) -> list[int]:
    """That of an axis with one element is arbitrary, and would spoil the unit."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape[:axes], x.stride(), strict=False)]


class Geometry:
    """Where the elements of one call's tensors lie. `v_start` is the values' offset if one cache has both."""

    def __init__(
        self, q: torch.Tensor, q_rest: Any, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, v_start: int | None
    ) -> None:
        self.joined = v_start is not None
        rest = [0, 0] if q_rest is None else _strides(q_rest, 2)
        k_strides, v_strides = _strides(k, 3), _strides(v, 3)
        self.strides = [*_strides(q, 2), *rest, *_strides(out, 2), *k_strides, *v_strides, v_start or 0]
        common = math.gcd(*self.strides)
        self.unit = next(unit for unit in (max(16 // k.itemsize, 8), 8, 1) if common % unit == 0)
        self.alike = k_strides[:2] == v_strides[:2]
        self.wide = any(len(x) * x.stride(0) + x.shape[1] * x.stride(1) >= 2**31 for x in (k, v))


def reads_fp8_itself(device: Properties) -> bool:
    return device.vendor == "cpu" or converts_fp8(device)


def _pdl_options(style: Style, device: Properties) -> dict[str, bool]:
    if style.pdl and "pdl" not in device.features:
        raise ArgumentError(f"enable_pdl is True, but {device} has no programmatic dependent launch. Leave it at None.")
    return {"launch_pdl": True} if style.pdl is not False and "pdl" in device.features else {}


def prepare(
    backend: str,
    problem: Problem,
    frame: Frame,
    held: Held,
    geometry: Geometry,
    lse_strides: tuple[int, ...] | None,
    style: Style,
    device: Properties,
) -> Launch:
    partials, table, mask = held
    overlap = _pdl_options(style, device)
    as_bytes = problem.kv_dtype in FP8_DTYPES and not reads_fp8_itself(device)
    lse_scale = 0.0 if lse_strides is None else 1 / LOG2_E if style.natural_lse else 1.0
    programs, partial_lses = frame.stretches * problem.kv_heads, frame.slots * problem.kv_heads * frame.tile_rows
    partial_lses *= problem.value_dim
    lse_strides = lse_strides or (0, 0)

    fixed = (
        *(partials, table, mask, *(stride // geometry.unit for stride in geometry.strides), *lse_strides),
        *(lse_scale, problem.cap * LOG2_E, problem.window, problem.kv_heads, frame.tile_rows, partial_lses),
        *(frame.constants_at, frame.items_at, pages_at(problem, frame), programs, frame.load),
        *(problem.group, problem.page_size, *problem.parts, problem.value_dim, problem.is_latent, problem.mask),
        *(problem.positions, problem.window >= 0, problem.cap > 0, short_name(problem.kv_dtype) if as_bytes else ""),
        *(geometry.unit, geometry.wide, geometry.alike, bool(overlap), frame.machine.rows),
    )
    if backend == "hopper":
        attend = tiling.hopper_kernel()[(min(programs, frame.machine.width),)]
    else:
        attend = tiling.tuned_attend[(programs,)]

    merging = None
    if frame.merges:
        columns = min(padded(problem.value_dim), 128 if frame.many_parts else 512)
        merge = merge_splits[frame.merges * frame.tile_rows, problem.kv_heads, cdiv(problem.value_dim, columns)]
        options = {"num_warps": 2, **overlap}
        arguments = (
            *(partials, table, *geometry.strides[4:6], *lse_strides, lse_scale, frame.tile_rows, partial_lses),
            *(frame.merges_at, problem.group, problem.value_dim, bool(overlap), 32 if frame.many_parts else 4, columns),
        )
        merging = native.Prepared(merge, _RESULTS, (*arguments, *options.values()), tuple(options))
    sources = _JOINED if geometry.joined else _APART
    launch = native.Prepared(attend, sources, (*fixed, *overlap.values()), tuple(overlap), merging)

    def launch_on_bytes(q: Any, q_rest: Any, k: Any, v: Any, *others: Any) -> None:
        launch(q, q_rest, k.view(torch.uint8), v if v is None else v.view(torch.uint8), *others)

    return launch_on_bytes if as_bytes else launch
