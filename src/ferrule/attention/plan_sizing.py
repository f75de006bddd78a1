"""Chooses a plan's back end, schedule and launch sizes."""

import functools
from typing import Any, NamedTuple

import torch

from ferrule.attention import _planning, kernel_configs
from ferrule.attention.backend_choice import choose
from ferrule.attention.batch import Batch
from ferrule.attention.plan_table import Frame
from ferrule.attention.problem import MAX_INDEX, Problem, whole_number
from ferrule.attention.schedule import Machine, Schedule, make_schedule, slot_bytes
from ferrule.hardware import properties
from ferrule.settings import current

NEVER = MAX_INDEX // 2  # a split that no request reaches


class Request(NamedTuple):
    """The checked arguments of one `plan` call."""

    problem: Problem
    batch: Batch
    split: int | None  # in keys
    fixed_rows: int | None  # the rows of each request, if the kind of call fixes them as in decoding


def read_split(fixed_split_size: Any, disable_split_kv: bool, page_size: int) -> int | None:
    if disable_split_kv or fixed_split_size is None or fixed_split_size == -1:
        return NEVER if disable_split_kv else None
    return min(whole_number("fixed_split_size", fixed_split_size) * max(page_size, 1), NEVER)


@functools.lru_cache(maxsize=256)
def _backend_and_machine(
    problem: Problem, rows: int, backend: str, device: torch.device, graphs: bool, settings_id: int
) -> tuple[str, Machine, Any]:
    """The result holds the settings, so that no others take their id."""
    found = properties.device(device)
    name = choose(problem, rows, found, graphs, backend=backend)
    return name, kernel_configs.machine_for(name, problem, rows, found), current()


def lay_out(
    request: Request, backend: str, device: torch.device, room: float, graphs: bool, one_binary: bool = False
) -> tuple[Frame, Schedule]:
    """The tightest frame for a batch, with at most `room` bytes of workspace if the split is free.

    With `one_binary`, the tile and the config do not follow the batch. Graphs are not tuned either: an engine captures
    requests of one key, whose best config would be slow for the real ones that are replayed.
    """
    problem, batch, split, fixed_rows = request
    settings, group = current(), problem.group
    invariant = settings.batch_invariant
    most_queries, weighted_queries, weights = _planning.measure(batch.query_starts, batch.key_counts)
    # The mean rows of a request, weighted by keys so that a long prompt outweighs decoding steps.
    typical = weighted_queries * group // (weights or 1) or fixed_rows or 1
    if invariant or one_binary:  # For invariance, nothing that decides a row's arithmetic may depend on other requests.
        typical = fixed_rows or NEVER
    rows = min(1 << (typical - 1).bit_length(), 128)
    name, machine, _ = _backend_and_machine(problem, rows, backend, device, graphs, id(settings))
    tile_rows = min(machine.rows, (most_queries or 1) * group)
    if name == "torch" or (invariant and split is None):
        split = max(512, 32 * min(machine.rows, fixed_rows)) if fixed_rows and name != "torch" else NEVER
    schedule = make_schedule(problem, batch, machine, tile_rows, split, room / slot_bytes(problem, tile_rows))
    if invariant or ((graphs or one_binary) and name != "torch"):
        load = kernel_configs.UNTUNED
        if graphs and fixed_rows and len(batch.key_counts) and not invariant:
            is_crowded = kernel_configs.is_crowded(problem, len(batch.key_counts), machine, properties.device(device))
            load = kernel_configs.CROWDED if is_crowded else load
    else:
        load = (
            0 if schedule.longest <= 256 else 1 if schedule.work_items * problem.kv_heads <= 1.5 * machine.width else 2
        )
    sizes = schedule.work_items, schedule.merges, schedule.slots, len(batch.item_starts), batch.page_ids.shape[0]
    many_parts = invariant or one_binary or schedule.most_parts > 8
    return Frame(name, machine, tile_rows, split, *sizes, load, many_parts), schedule


def workspace_bytes(problem: Problem, frame: Frame) -> int:
    return frame.slots * slot_bytes(problem, frame.tile_rows)
