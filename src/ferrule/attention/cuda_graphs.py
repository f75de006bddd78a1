"""Graph mode: each plan overwrites the same table, so that captured launches follow it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ferrule.attention.batch import Batch
from ferrule.attention.plan_sizing import NEVER, Request, lay_out
from ferrule.attention.plan_table import Frame, pages_at, table_size, write_table
from ferrule.attention.problem import Problem
from ferrule.attention.schedule import Schedule, make_schedule, most_splits, slot_bytes
from ferrule.errors import ArgumentError
from ferrule.settings import current

# Programs with nothing to do still take time, so a fixed split gets room for only so many.
_MOST_FIXED_PROGRAMS = 16384


class _FirstPlan(NamedTuple):
    options: tuple[Any, ...]
    frame: Frame
    queries: int
    table: torch.Tensor


class GraphState:
    """`buffers` maps each role to the constructor argument's name and its tensor, or None."""

    def __init__(self, buffers: dict[str, tuple[str, Any]], device: torch.device) -> None:
        for role, (name, buffer) in buffers.items():
            if buffer is None and role in ("mask", "mask_starts"):
                continue
            dtypes = (torch.uint8,) if role == "mask" else (torch.int32, torch.int64)
            suits = isinstance(buffer, torch.Tensor) and buffer.ndim == 1 and buffer.is_contiguous()
            if not suits or buffer.dtype not in dtypes or buffer.device != device:
                raise ArgumentError(f"With use_cuda_graph, {name} must be a dense vector of {dtypes[0]} on {device}.")
        self.buffers, self._device = buffers, device
        self._requests = len(buffers["kv_indptr"][1]) - 1
        self._first: _FirstPlan | None = None
        # The smallest q and cache of any captured run. A replay checks nothing, so each plan must fit.
        self.captured_queries = self.captured_cache = math.inf

    def start_again(self) -> None:
        """Lets the next plan have other options, as the first may."""
        if self.captured_queries < math.inf:
            raise ArgumentError("A run of this wrapper has been captured, so its options cannot change. Use another.")
        self._first = None

    def _worst_case_frame(self, request: Request, tight: Frame, room: float) -> tuple[Frame, int]:
        """A frame for any batch with no more requests than the buffers hold, or queries than this one has."""
        problem, batch, _, fixed_rows = request
        if fixed_rows and "qo_indptr" not in self.buffers:
            rows, longest = self._requests * fixed_rows, fixed_rows
        else:
            rows = longest = batch.queries * problem.group
        tile_rows = min(tight.machine.rows, max(longest, 1))
        tiles = (rows + self._requests * (tight.machine.rows - 1)) // tight.machine.rows
        pages = len(self.buffers["indices"][1]) if problem.page_size else 0
        if tight.split is None:
            extra = most_splits(problem, tight.machine)
        else:
            extra = 0 if tight.split == NEVER else max(_MOST_FIXED_PROGRAMS // problem.kv_heads, tight.slots)
        slots = int(min(min(tiles, extra) + extra, room // slot_bytes(problem, tile_rows)))
        return tight._replace(
            tile_rows=tile_rows,
            work_items=tiles + min(extra, slots),
            merges=min(tiles, extra, slots // 2),
            slots=slots,
            pages=pages,
            many_parts=tight.many_parts or extra > 8 * tiles,
        ), rows // problem.group

    def frame_for(self, request: Request, backend: str, room: float) -> tuple[Frame, int]:
        if self._first:
            return self._first.frame, self._first.queries
        return self._worst_case_frame(request, lay_out(request, backend, self._device, room, graphs=True)[0], room)

    def adopt(
        self, request: Request, backend: str, room: float, copied: dict[str, Any]
    ) -> tuple[Request, Frame, torch.Tensor]:
        """Nothing is written unless the whole plan fits. `copied` has the contents of the buffers, by role."""
        problem, batch = request.problem, request.batch
        if self._first and self._first.options != _options(request):
            _require_same(self._first.options, _options(request))
        if batch.mask is not None:
            copied = {**copied, "mask": batch.mask, "mask_starts": batch.mask_starts}
        self._check_buffers(copied)
        frame, queries = self.frame_for(request, backend, room)
        schedule = make_schedule(problem, batch, frame.machine, frame.tile_rows, frame.split, frame.slots)
        self._check_fit(batch, schedule, frame, queries)

        if not self._first:
            with torch.inference_mode(False):
                table = torch.zeros(table_size(problem, frame), dtype=torch.int32, device=self._device)
            self._first = _FirstPlan(_options(request), frame, queries, table)
        table = write_table(problem, batch, schedule, frame, self._device, self._first.table)
        if "indices" in copied:  # The caller's may be a part of the buffer, and the table's are on the device already.
            first_page = pages_at(problem, frame)
            copied = {**copied, "indices": table[first_page : first_page + batch.page_ids.shape[0]]}
        with torch.inference_mode():  # The buffers may have been made in it.
            for role, values in copied.items():
                if (buffer := self.buffers[role][1]) is not None:
                    source = values if isinstance(values, torch.Tensor) else _as_tensor(values, buffer.dtype)
                    (buffer if buffer.shape == source.shape else buffer[: len(values)]).copy_(source, non_blocking=True)
        if batch.mask is not None:
            request = request._replace(batch=batch._replace(mask=self.buffers["mask"][1]))
        return request, frame, table

    def _check_buffers(self, copied: dict[str, Any]) -> None:
        for role, values in copied.items():
            name, buffer = self.buffers[role]
            if buffer is None and role == "mask":
                raise ArgumentError(f"With use_cuda_graph, a custom mask needs {name} in the constructor.")
            if buffer is not None and values.shape[0] > buffer.shape[0]:
                raise ArgumentError(f"This plan needs {len(values)} entries in {name}, which has {len(buffer)}.")

    def _check_fit(self, batch: Batch, schedule: Schedule, frame: Frame, queries: int) -> None:
        limits = {
            "queries, and the wrapper's first plan made room for": (batch.queries, queries),
            "queries, and a captured run was given": (batch.queries, self.captured_queries),
            "pages or tokens of the cache, and a captured run was given": (batch.pages_needed, self.captured_cache),
            "split parts, and the workspace and first plan have room for": (schedule.slots, frame.slots),
            "work items, and the first plan made room for": (schedule.work_items, frame.work_items),
        }
        for what, (needed, limit) in limits.items():
            if needed > limit:
                raise ArgumentError(f"This plan needs {needed} {what} {limit}.")


def _as_tensor(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """A copy, since the array may be the caller's pinned memory, which the GPU would read later."""
    return torch.from_numpy(values.astype(np.int32 if dtype == torch.int32 else np.int64))


def _options(request: Request) -> tuple[Any, ...]:
    """Everything but the batch that a frame depends on."""
    problem, _, split, fixed_rows = request
    return *problem, split, fixed_rows and fixed_rows // problem.group, current().batch_invariant


def _require_same(first: tuple[Any, ...], later: tuple[Any, ...]) -> None:
    for name, old, new in zip(
        (*Problem._fields, "split", "q_len_per_req", "batch_invariant"), first, later, strict=True
    ):
        if old != new:
            raise ArgumentError(
                f"With use_cuda_graph only the batch may change between plans, but {name} went from {old} to {new}. "
                "Use a wrapper for each."
            )
