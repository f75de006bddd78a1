"""A planned batch, which can be run on any tensors that suit it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ferrule.attention import launches, operands, tiling
from ferrule.attention.batch import Batch
from ferrule.attention.choice import choose
from ferrule.attention.operands import Style
from ferrule.attention.plain import attend_plainly
from ferrule.attention.problem import MAX_INDEX, Problem, whole_number
from ferrule.attention.schedule import Schedule, make_schedule, slot_bytes
from ferrule.attention.table import Frame
from ferrule.errors import ArgumentError
from ferrule.hardware import properties
from ferrule.launch import plans
from ferrule.settings import current

NEVER = MAX_INDEX // 2  # a split that no request reaches
_MAX_RECIPES = 64


class Request(NamedTuple):
    """What a `plan` call asks for."""

    problem: Problem
    batch: Batch
    split: int | None  # in keys
    steady_rows: int | None  # the rows of each request, if the kind of call fixes them as in decoding


def read_split(fixed_split_size: Any, disable_split_kv: bool, page_size: int) -> int | None:
    if fixed_split_size is None or fixed_split_size == -1:
        return NEVER if disable_split_kv else None
    if disable_split_kv:
        raise ArgumentError("fixed_split_size asks for a split, and disable_split_kv for none. Pass one of them.")
    return min(whole_number("fixed_split_size", fixed_split_size) * max(page_size, 1), NEVER)


def lay_out(request: Request, backend: str, device: torch.device, room: float, graphs: bool) -> tuple[Frame, Schedule]:
    """The tightest frame for a batch, with at most `room` bytes of workspace if the split is free."""
    problem, batch, split, steady_rows = request
    invariant, typical = current().batch_invariant, tiling.typical_rows(problem, batch)
    if invariant:  # Nothing that decides a row's arithmetic may depend on the other requests.
        typical = steady_rows or NEVER
    found = properties.device(device)
    name = choose(problem, min(typical, 128), found, graphs, backend=backend)
    machine = tiling.machine_for(name, problem, typical, found)
    tile_rows = min(machine.rows, max(int(batch.query_counts.max(initial=1)), 1) * problem.group)
    if name == "torch" or (invariant and split is None):
        split = max(512, 32 * min(machine.rows, steady_rows)) if steady_rows and name != "torch" else NEVER
    schedule = make_schedule(problem, batch, machine, tile_rows, split, room / slot_bytes(problem, tile_rows))
    programs = len(schedule.records) * problem.kv_heads
    short = not len(schedule.records) or schedule.records[0, 7] - schedule.records[0, 6] <= 256
    load = tiling.UNTUNED if invariant else 0 if short else 1 if programs <= 1.5 * machine.width else 2
    sizes = len(schedule.records), len(schedule.merges), schedule.slots, len(batch.item_starts), len(batch.page_ids)
    many_parts = invariant or int(schedule.merges[:, 4].max(initial=0)) > 8
    return Frame(name, machine, tile_rows, split, *sizes, load, many_parts), schedule


def workspace_bytes(problem: Problem, frame: Frame) -> int:
    return frame.slots * slot_bytes(problem, frame.tile_rows)


class _Recipe(NamedTuple):
    launch: launches.Launch
    new_out: Callable[[], torch.Tensor]
    new_lse: Callable[[], torch.Tensor]
    conditions: list[plans.Condition]
    cache_size: int


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() & 15


class Plan:
    def __init__(
        self, request: Request, frame: Frame, backend: str, workspace: torch.Tensor, table: torch.Tensor, graphs: bool
    ) -> None:
        self.problem, self.batch, self.frame, self.device = request.problem, request.batch, frame, table.device
        self._asked, self._held, self._graphs = backend, (workspace, table, request.batch.mask), graphs
        self._recipes: dict[tuple[Any, ...], _Recipe] = {}
        self.last_cache_size = 0

    def run(
        self, q: Any, q_rest: Any, k: Any, v: Any, out: Any, lse: Any, scales: tuple[Any, ...], style: Style
    ) -> tuple[torch.Tensor, Any]:
        """Checks hold for every call with the same layouts, so only the first is checked."""
        try:
            key = (
                *(style, _layout(q), _layout(k), v is None or _layout(v), q_rest is None or _layout(q_rest)),
                *(out is None or _layout(out), lse is None or _layout(lse)),
            )
        except (AttributeError, RuntimeError):  # no tensor, as the checks will say
            key = ()
        recipe = self._recipes.get(key)
        if recipe is None or (recipe.conditions and any(ask() != value for ask, value in recipe.conditions)):
            if len(self._recipes) >= _MAX_RECIPES:
                self._recipes = {}
            recipe = self._prepare(q, q_rest, k, v, out, lse, style)
            if key:
                self._recipes[key] = recipe
        if out is None:
            out = recipe.new_out()
        else:
            operands.mark_written(out)
        if lse is not None:
            operands.mark_written(lse)
        elif style[0]:
            lse = recipe.new_lse()
        recipe.launch(q, q_rest, k, v, out, lse, *scales)
        self.last_cache_size = recipe.cache_size
        return out, lse

    def _prepare(self, q: Any, q_rest: Any, k: Any, v: Any, out: Any, lse: Any, style: Style) -> _Recipe:
        problem, device = self.problem, self.device
        operands.check_queries(problem, q, q_rest, self.batch.queries, self._graphs, device)
        views = operands.cache_views(problem, k, v)
        operands.check_cache(problem, views, self.batch.pages_needed, device)
        operands.check_results(problem, out, lse, len(q), style, device)
        out_shape, lse_shape = operands.result_shapes(problem, len(q), style)
        model_out, model_lse = (
            torch.empty(shape, device="meta") if given is None else given
            for shape, given in ((out_shape, out), (lse_shape, lse))
        )
        new_out, conditions = plans.allocator(out_shape, model_out.stride(), problem.out_dtype, device)
        new_lse, _ = plans.allocator(lse_shape, model_lse.stride(), torch.float32, device)
        if self.frame.backend == "torch":
            launch = self._plain_launch(style)
        elif any(part is not None and part.stride(2) != 1 for part in (q, q_rest)):
            launch = self._copying_launch(style)
        else:
            lse_strides = model_lse.stride()[:: -1 if style.heads_first_lse else 1] if style.wants_lse else None
            geometry = launches.Geometry(q, q_rest, *views, model_out, k.stride(1) if v is None else 0)
            backend = self._backend_for(geometry, (q, q_rest, k, v, out), style)
            found = properties.device(device)
            launch = launches.prepare(backend, problem, self.frame, self._held, geometry, lse_strides, style, found)
        return _Recipe(launch, new_out, new_lse, conditions, min(map(len, views)))

    def _backend_for(self, geometry: launches.Geometry, tensors: tuple[Any, ...], style: Style) -> str:
        """The portable kernel can follow a plan that was made for Hopper's."""
        oddity = "ckv_scale and kpe_scale must be equal" if style.two_scales else ""
        if geometry.unit == 1 or any(each is not None and each.data_ptr() % 16 for each in tensors):
            oddity = "each head of each tensor must start at a multiple of 16 bytes"
        if self.frame.backend != "hopper" or not oddity:
            return self.frame.backend
        return str(choose(self.problem, 128, properties.device(self.device), self._graphs, oddity, backend=self._asked))

    def _copying_launch(self, style: Style) -> launches.Launch:
        def dense(x: Any) -> Any:
            return x if x is None else torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())

        def launch(q: Any, q_rest: Any, k: Any, v: Any, out: Any, lse: Any, *scales: Any) -> None:
            self.run(dense(q), dense(q_rest), k, v, out, lse, scales, style)

        return launch

    def _plain_launch(self, style: Style) -> launches.Launch:
        if style.pdl:
            raise ArgumentError("enable_pdl is True, but the back end 'torch' has no such launches. Leave it at None.")
        problem, batch, alone = self.problem, self.batch, self.frame.load == tiling.UNTUNED
        lse_scale = 1.0 if style.natural_lse else math.log2(math.e)

        def launch(q: Any, q_rest: Any, k: Any, v: Any, out: Any, lse: Any, *scales: Any) -> None:
            lse = lse.T if lse is not None and style.heads_first_lse else lse
            tensors = q, q_rest, *operands.cache_views(problem, k, v), out, lse
            attend_plainly(problem, batch, alone, tensors, (scales[0], scales[1] or 1.0, scales[2], lse_scale))

        return launch
