"""The plan's table, which is the one tensor through which a plan reaches the kernels, and its sections' sizes."""

from typing import NamedTuple

import numpy as np
import torch

from ferrule.attention import variants
from ferrule.attention.batch import Batch
from ferrule.attention.merge_kernels import MERGE_RECORD
from ferrule.attention.problem import MAX_INDEX, Problem
from ferrule.attention.schedule import Machine, Schedule
from ferrule.attention.work_items import RECORD
from ferrule.codegen.lists.address_table import upload
from ferrule.errors import ArgumentError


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
        return self.work_items * int(RECORD.value)

    @property
    def items_at(self) -> int:
        return self.merges_at + self.merges * int(MERGE_RECORD.value)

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


def write_table(problem: Problem, batch: Batch, schedule: Schedule, frame: Frame, device: torch.device) -> torch.Tensor:
    """The table up to its last page id. Records that the schedule does not fill are zero, and so have no rows."""
    table_size(problem, frame)
    first_page = pages_at(problem, frame)
    words = np.zeros((first_page + len(batch.page_ids) + 2) // 2 * 2, np.int32)
    sections = [
        (0, schedule.records),
        (frame.merges_at, schedule.merges),
        (frame.items_at, batch.item_starts),
        (frame.constants_at, variants.variant_of(problem).constants),
        (first_page, batch.page_ids),
    ]
    for start, values in sections:
        words[start : start + values.size] = values.reshape(-1)
    return upload(words.view(np.int64), device).view(torch.int32)
