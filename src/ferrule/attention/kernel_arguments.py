"""Turns a plan and the layouts of `run`'s tensors into its one or two launches."""

import math
from typing import Any

import torch

from ferrule.attention import kernel_configs, variants
from ferrule.attention.kernel_groups import Addressing, CacheStrides, OutputLayout, PlanSizes, QueryStrides
from ferrule.attention.merge_kernels import merge_splits
from ferrule.attention.online_softmax import FP_FUSION, padded
from ferrule.attention.plan_table import Frame, pages_at
from ferrule.attention.problem import FP8_DTYPES, Problem
from ferrule.attention.tensor_checks import Style
from ferrule.codegen.dtypes import as_bytes, short_name
from ferrule.errors import ArgumentError
from ferrule.hardware.properties import Properties
from ferrule.launch.plans import LaunchPlan
from ferrule.quant.codes import converts_fp8
from ferrule.triton_api.host_math import cdiv

LOG2_E = math.log2(math.e)
Held = tuple[Any, torch.Tensor, torch.Tensor | None]  # the workspace, the table and the packed mask


def _strides(x: torch.Tensor, axes: int) -> list[int]:
    """An axis of size 1 gets the stride 0: its real stride is arbitrary, and would lower the common divisor."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape[:axes], x.stride(), strict=False)]


class Geometry:
    """The strides of one call's tensors. `v_start` is the values' offset if one cache has both."""

    def __init__(
        self, q: torch.Tensor, q_rest: Any, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, v_start: int | None
    ) -> None:
        self.joined = v_start is not None
        rest = [0, 0] if q_rest is None else _strides(q_rest, 2)
        k_strides, v_strides = _strides(k, 3), _strides(v, 3)
        self.queries = QueryStrides(*_strides(q, 2), *rest)
        self.cache = CacheStrides._make((*k_strides, *v_strides, v_start or 0))
        self.out = _strides(out, 2)
        common = math.gcd(*self.queries, *self.cache, *self.out)
        self.unit = next(unit for unit in (max(16 // k.itemsize, 8), 8, 1) if common % unit == 0)
        self.alike = k_strides[:2] == v_strides[:2]
        self.wide = any(x.shape[0] * x.stride(0) + x.shape[1] * x.stride(1) >= 2**31 for x in (k, v))


def reads_fp8_itself(device: Properties) -> bool:
    return device.vendor == "cpu" or converts_fp8(device)


def _pdl_options(style: Style, device: Properties) -> dict[str, bool]:
    if style.pdl and "pdl" not in device.features:
        raise ArgumentError(f"enable_pdl is True, but {device} has no programmatic dependent launch. Leave it at None.")
    return {"launch_pdl": True} if style.pdl is not False and "pdl" in device.features else {}


def add_launches(
    plan: LaunchPlan,
    operands: list[Any],
    backend: str,
    problem: Problem,
    frame: Frame,
    held: Held,
    geometry: Geometry,
    lse_strides: tuple[int, ...] | None,
    style: Style,
    device: Properties,
) -> None:
    """The operands are q and its positional part, k and v, the three scales of `run`, out and the LSE."""
    q, q_rest, k, v, *others = operands
    partials, table, _ = held
    overlap = _pdl_options(style, device)
    takes_bytes = problem.kv_dtype in FP8_DTYPES and not reads_fp8_itself(device)
    lse_scale = 0.0 if lse_strides is None else 1 / LOG2_E if style.natural_lse else 1.0
    programs = frame.work_items * problem.kv_heads
    page_ids_at = pages_at(problem, frame)
    stats_at = frame.slots * problem.kv_heads * frame.tile_rows * problem.value_dim
    output = OutputLayout._make((*geometry.out, *(lse_strides or (0, 0)), lse_scale, stats_at, frame.tile_rows))
    unit, fp8 = geometry.unit, short_name(problem.kv_dtype) if takes_bytes else ""

    # The tuples come before the numbers, whose part of the cache key a launch plan computes only once.
    fixed = (
        *held,
        *variants.variant_of(problem).kernel_arguments().values(),
        *(stride // unit for stride in (*geometry.queries, *geometry.cache)),
        *output._replace(out_token=output.out_token // unit, out_head=output.out_head // unit),
        *PlanSizes(frame.load, frame.constants_at, frame.items_at, page_ids_at, programs, problem.kv_heads),
        *problem.head_shape,
        *Addressing(fp8, unit, geometry.wide, geometry.alike),
        *(bool(overlap), frame.machine.rows),
    )
    options = {**overlap, **FP_FUSION}
    if takes_bytes:
        k, v = plan.call(as_bytes, k), v if geometry.joined else plan.call(as_bytes, v)
    if backend == "hopper":
        attend, programs = kernel_configs.hopper_kernel(), min(programs, frame.machine.width)
    else:
        attend = kernel_configs.tuned_attend
    plan.launch(attend, (programs,), q, q_rest, k, k if geometry.joined else v, *others, *fixed, **options)
    if frame.merges:
        columns = min(padded(problem.value_dim), 128 if frame.many_parts else 512)
        grid = frame.merges * frame.tile_rows, problem.kv_heads, cdiv(problem.value_dim, columns)
        arguments = (
            *(partials, table, *geometry.out, output.lse_token, output.lse_head, lse_scale, frame.tile_rows, stats_at),
            *(frame.merges_at, problem.group, problem.value_dim, bool(overlap), 32 if frame.many_parts else 4, columns),
        )
        plan.launch(merge_splits, grid, *others[-2:], *arguments, num_warps=2, **options)
