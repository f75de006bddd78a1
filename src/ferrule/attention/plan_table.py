"""The plan's table, which is the one tensor through which a plan reaches the kernels, and its sections' sizes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.attention import variants
from ferrule.attention.batch import Batch
from ferrule.attention.merge_kernels import MERGE_RECORD
from ferrule.attention.problem import MAX_INDEX, Problem
from ferrule.attention.schedule import Machine, Schedule
from ferrule.attention.work_items import RECORD
from ferrule.codegen.lists.address_table import upload
from ferrule.errors import ArgumentError
from ferrule.hardware.runtime import gpu

# The driver queues a copy of this much pageable memory at once. A larger copy may wait for the stream.
_MOST_PAGEABLE_WORDS = 1 << 14
_RECORD, _MERGE_RECORD = int(RECORD.value), int(MERGE_RECORD.value)


class Frame(NamedTuple):
    """The back end and sizes that launches depend on. A CUDA graph keeps its first frame, so later plans must fit."""

    backend: str
    machine: Machine
    tile_rows: int  # the rows of the fullest tile
    split: int | None
    work_items: int
    merges: int
    slots: int
    queries: int  # entries in the section of item starts, for multi-item scoring
    pages: int
    load: int  # a coarse class of the batch, by which the kernel is tuned
    many_parts: bool

    @property
    def merges_at(self) -> int:
        return self.work_items * _RECORD

    @property
    def items_at(self) -> int:
        return self.merges_at + self.merges * _MERGE_RECORD

    @property
    def constants_at(self) -> int:
        return self.items_at + self.queries


def pages_at(problem: Problem, frame: Frame) -> int:
    return frame.constants_at + len(variants.variant_of(problem).constants)


def table_size(problem: Problem, frame: Frame) -> int:
    size = pages_at(problem, frame) + frame.pages + 2
    if size > MAX_INDEX or frame.work_items * problem.kv_heads > MAX_INDEX:
        raise ArgumentError(f"The plan takes {size} words, and the limit is {MAX_INDEX}. Plan fewer requests at once.")
    return size


def write_table(
    problem: Problem, batch: Batch, schedule: Schedule, frame: Frame, device: torch.device, table: Any = None
) -> torch.Tensor:
    """Fills a table up to its last page id. Records that the schedule does not fill are zero, and so have no rows.

    A new table's size is rounded up, since it is part of the key under which a `run` finds its launches.
    """
    size, ids = table_size(problem, frame), batch.page_ids
    rounded, first_page, ids_on_host = 1 << size.bit_length(), size - frame.pages - 2, isinstance(ids, np.ndarray)
    on_gpu = device.type == "cuda"
    is_capturing = on_gpu and gpu(device.index).is_capturing()
    # A small new table is sent whole, which takes one PyTorch call in place of three.
    is_whole = table is None and rounded <= _MOST_PAGEABLE_WORDS and not is_capturing
    count = rounded if is_whole else first_page + (len(ids) if ids_on_host else 0)
    if on_gpu and count > _MOST_PAGEABLE_WORDS and not is_capturing:
        words = (staged := torch.empty(count, dtype=torch.int32, device="cpu", pin_memory=True)).numpy()
        words[schedule.work_items * _RECORD : first_page] = 0
    else:
        staged = torch.from_numpy(words := np.zeros(count, np.int32))
    raw, merges_at = words.view(np.uint8).data, 4 * frame.merges_at
    raw[: len(schedule.records)] = schedule.records
    raw[merges_at : merges_at + len(schedule.merge_records)] = schedule.merge_records
    if first_page > (items_at := frame.items_at):
        words[items_at : items_at + len(batch.item_starts)] = batch.item_starts
        words[frame.constants_at : first_page] = variants.variant_of(problem).constants.ravel()
    if ids_on_host:
        words[first_page : first_page + len(ids)] = ids
    if is_whole:
        table = staged.to(device, non_blocking=True, copy=True)
    else:
        table = torch.empty(rounded, dtype=torch.int32, device=device) if table is None else table
        table[:count].copy_(upload_words(words, device) if is_capturing else staged, non_blocking=True)
    if not ids_on_host:
        table[first_page : first_page + ids.shape[0]].copy_(ids)
    found: torch.Tensor = table
    return found


def upload_words(words: NDArray[np.int32], device: torch.device) -> torch.Tensor:
    """Also under graph capture."""
    return upload(np.pad(words, (0, len(words) % 2)).view(np.int64), device).view(torch.int32)[: len(words)]
