"""Turns a plan and the layouts of `run`'s tensors into its one or two launches."""

import math
from typing import Any, NamedTuple

import torch

from ferrule.attention import kernel_configs, variants
from ferrule.attention.device_schedule import ASSERTIONS
from ferrule.attention.kernel_groups import Addressing, CacheStrides, OutputLayout, Paging, PlanSizes, QueryStrides
from ferrule.attention.merge_kernels import merge_splits
from ferrule.attention.online_softmax import FP_FUSION, padded
from ferrule.attention.plan_table import Frame, pages_at
from ferrule.attention.problem import FP8_DTYPES, Problem
from ferrule.attention.resources import widening_for
from ferrule.attention.tensor_checks import Style
from ferrule.codegen.dtypes import as_bytes, short_name
from ferrule.errors import ArgumentError
from ferrule.hardware.properties import Properties
from ferrule.launch.plans import LaunchPlan
from ferrule.op.inference import New
from ferrule.quant.codes import converts_fp8
from ferrule.symbolic.symbols import select
from ferrule.triton_api.host_math import cdiv

_NO_PAGING = Paging._make(0 for _ in Paging._fields)._replace(share=0.0)
# The most programs for merging a schedule that is made on the device. They start whether or not a tile was split.
_MERGE_PROGRAMS = 4096


def strides_of(x: torch.Tensor | New) -> tuple[int, ...]:
    return tuple(x.with_strides().strides or ()) if isinstance(x, New) else x.stride()


def _strides(x: torch.Tensor | New, axes: int) -> list[int]:
    """An axis of size 1 gets the stride 0: its real stride is arbitrary, and would lower the common divisor."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape[:axes], strides_of(x), strict=False)]


class Geometry:
    """The strides of one call's tensors. `v_start` is the values' offset if one cache has both. `out` may be new."""

    def __init__(
        self, q: torch.Tensor, q_rest: Any, k: torch.Tensor, v: torch.Tensor, out: Any, v_start: int | None
    ) -> None:
        self.joined = v_start is not None
        rest = [0, 0] if q_rest is None else _strides(q_rest, 2)
        k_strides, v_strides = _strides(k, 3), _strides(v, 3)
        self.queries = QueryStrides(*_strides(q, 2), *rest)
        self.cache = CacheStrides._make((*k_strides, *v_strides, v_start or 0))
        self.pages, self.out = (k.shape[0], v.shape[0]), _strides(out, 2)
        common = math.gcd(*self.queries, *self.cache, *self.out)
        self.unit = next(unit for unit in (max(16 // k.itemsize, 8), 8, 1) if common % unit == 0)
        self.is_even = self.unit > 1 and k.itemsize == 1 and bool(v.data_ptr() % 2 == 0)
        self.alike = k_strides[:2] == v_strides[:2]
        self.wide = any(x.shape[0] * x.stride(0) + x.shape[1] * x.stride(1) >= 2**31 for x in (k, v))


def reads_fp8_itself(device: Properties) -> bool:
    return device.vendor == "cpu" or converts_fp8(device)


def pdl_options(style: Style, device: Properties) -> dict[str, bool]:
    if style.pdl and "pdl" not in device.features:
        raise ArgumentError(f"enable_pdl is True, but {device} has no programmatic dependent launch. Leave it at None.")
    return {"launch_pdl": True} if style.pdl is not False and "pdl" in device.features else {}


class Operands(NamedTuple):
    """The kernels' first parameters: a launch plan's values, or constants."""

    q: Any
    q_rest: Any
    k: Any
    v: Any
    scale: Any
    rest_scale: Any
    out_scale: Any
    out: Any
    lse: Any  # without an LSE any pointer to floats, so that the kernels need no second binary
    partials: Any
    table: Any
    mask: Any = None
    sinks: Any = None
    prefix_out: Any = None
    prefix_lse: Any = None
    block_table: Any = None
    kv_lens: Any = None
    own_table: Any = None


class Launches(NamedTuple):
    """The sizes and options with which the attention kernel and its merge are launched."""

    backend: str
    problem: Problem
    frame: Frame
    geometry: Geometry
    lse_strides: tuple[int, ...] | None
    style: Style
    device: Properties
    variant_args: tuple[Any, ...] = ()
    paging: Paging = _NO_PAGING
    request_block: int = 0  # if the kernel finds its own work items


def add_launches(plan: LaunchPlan, operands: Operands, launches: Launches) -> None:
    backend, problem, frame, geometry, lse_strides, style, device, variant_args, paging, request_block = launches
    overlap = pdl_options(style, device)
    takes_bytes = problem.kv_dtype in FP8_DTYPES and not reads_fp8_itself(device)
    lse_scale = 0.0 if lse_strides is None else math.log(2) if style.natural_lse else 1.0
    programs = frame.work_items * problem.kv_heads
    page_ids_at = pages_at(problem, frame)
    stats_at = frame.slots * problem.kv_heads * frame.tile_rows * problem.value_dim
    output = OutputLayout._make((*geometry.out, *(lse_strides or (0, 0)), lse_scale, stats_at, frame.tile_rows))
    unit, fp8 = geometry.unit, short_name(problem.kv_dtype) if takes_bytes else ""

    # The tuples come before the numbers, whose part of the cache key a launch plan computes only once.
    fixed = (
        *variants.variant_of(problem).kernel_arguments(variant_args).values(),
        *(stride // unit for stride in (*geometry.queries, *geometry.cache)),
        *output._replace(out_token=output.out_token // unit, out_head=output.out_head // unit),
        *PlanSizes(frame.load, frame.constants_at, frame.items_at, page_ids_at, programs, problem.kv_heads),
        *paging,
        *problem.head_shape,
        *Addressing(fp8, unit, geometry.wide, geometry.alike),
        *widening_for(problem, frame.machine.rows, geometry.is_even, device),
        *(request_block, bool(overlap), frame.machine.rows),
    )
    options = {**overlap, **FP_FUSION}
    if takes_bytes:
        names = ("q", "q_rest", "k", "v") if problem.q_dtype in FP8_DTYPES else ("k", "v")
        absent = {"q_rest": not problem.is_latent, "v": geometry.joined}
        viewed = {name: plan.call(as_bytes, getattr(operands, name)) for name in names if not absent.get(name)}
        operands = operands._replace(**viewed)
    if geometry.joined:
        operands = operands._replace(v=operands.k)
    maps = {}
    if backend == "hopper":
        from ferrule.attention.hopper.tensor_maps import add_maps

        maps = add_maps(plan, problem, geometry.pages, geometry.cache, operands.k, operands.v)
        attend = kernel_configs.hopper_kernel()
        programs = select(programs < frame.machine.width, programs, frame.machine.width)
    else:
        attend = kernel_configs.tuned_attend
    plan.launch(attend, (programs,), *operands, *fixed, **maps, **options, **(ASSERTIONS if request_block else {}))
    if frame.merges > 0:
        columns = min(padded(problem.value_dim), 128 if frame.many_parts else 512)
        records, on_device = frame.merges, operands.block_table is not None
        if on_device:
            most = max(_MERGE_PROGRAMS // (frame.tile_rows * problem.kv_heads), 1)
            records = select(records < most, records, most)
        grid = records * frame.tile_rows, problem.kv_heads, cdiv(problem.value_dim, columns)
        arguments = (
            *(operands.out, operands.lse, operands.partials, operands.table, *geometry.out),
            *(output.lse_token, output.lse_head, lse_scale, frame.tile_rows, stats_at, frame.merges_at, frame.merges),
            *(problem.group, problem.value_dim, bool(overlap), 32 if frame.many_parts else 4, columns, on_device),
        )
        plan.launch(merge_splits, grid, *arguments, num_warps=2, **options)


def with_dense_heads(plan: LaunchPlan, x: Any, operand: Any) -> tuple[Any, Any]:
    """The queries and their value in the plan, copied if their last stride is not 1."""
    if x is None or x.stride(2) == 1:
        return x, operand
    return x.new_empty(x.shape), plan.call(_dense, operand)


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape).copy_(x.detach())


def hopper_refusal(inputs: tuple[Any, ...], geometry: Geometry, rest_scale: Any = None) -> str:
    """Why Hopper's kernel cannot take these tensors, or "" if it can."""
    if rest_scale is not None:
        return "ckv_scale and kpe_scale must be equal"
    if geometry.unit == 1 or any(each is not None and each.data_ptr() % 16 for each in inputs):
        return "each head of each tensor must start at a multiple of 16 bytes"
    return ""
