"""The one tensor through which a plan reaches the kernels, and the sizes that their launches are given."""

from dataclasses import dataclass

import numpy as np
import torch

from ferrule.attention import positions
from ferrule.attention.batch import Batch
from ferrule.attention.merging import MERGE_RECORD
from ferrule.attention.problem import MAX_INDEX, Problem
from ferrule.attention.schedule import Machine, Schedule
from ferrule.attention.steps import RECORD
from ferrule.errors import ArgumentError
from ferrule.generate.lists.table import upload


@dataclass(frozen=True)
class Frame:
    """What launches depend on. A CUDA graph keeps one, and each later plan must fit into it."""

    backend: str
    machine: Machine
    tile_rows: int  # the most that any tile has
    split: int | None
    stretches: int
    merges: int
    slots: int
    queries: int  # those that have an item's start
    pages: int
    load: int  # a coarse class of the batch, by which the kernel is tuned
    many_parts: bool

    @property
    def merges_at(self) -> int:
        return self.stretches * int(RECORD.value)

    @property
    def items_at(self) -> int:
        return self.merges_at + self.merges * int(MERGE_RECORD.value)

    @property
    def constants_at(self) -> int:
        return self.items_at + self.queries


def constants(problem: Problem) -> np.ndarray:
    if problem.positions == "ALIBI":
        return positions.alibi_slopes(problem.q_heads).astype(np.float32).view(np.int32)
    if problem.positions == "ROPE_LLAMA":
        return positions.frequency_words(problem.head_dim, problem.rope_scale, problem.rope_theta)
    return np.zeros(0, np.int32)


def pages_at(problem: Problem, frame: Frame) -> int:
    return frame.constants_at + max(problem.q_heads, problem.head_dim) * (problem.positions != "NONE")


def table_size(problem: Problem, frame: Frame) -> int:
    size = pages_at(problem, frame) + frame.pages + 2
    if size > MAX_INDEX or frame.stretches * problem.kv_heads > MAX_INDEX:
        raise ArgumentError(f"The plan takes {size} words, and the limit is {MAX_INDEX}. Plan fewer requests at once.")
    return size


def write_table(problem: Problem, batch: Batch, schedule: Schedule, frame: Frame, device: torch.device) -> torch.Tensor:
    """Up to the last page id. Records that the schedule does not fill are zero, and have no rows."""
    table_size(problem, frame)
    first_page = pages_at(problem, frame)
    words = np.zeros((first_page + len(batch.page_ids) + 2) // 2 * 2, np.int32)
    sections = [
        (0, schedule.records),
        (frame.merges_at, schedule.merges),
        (frame.items_at, batch.item_starts),
        (frame.constants_at, constants(problem)),
        (first_page, batch.page_ids),
    ]
    for start, values in sections:
        words[start : start + values.size] = values.reshape(-1)
    return upload(words.view(np.int64), device).view(torch.int32)
