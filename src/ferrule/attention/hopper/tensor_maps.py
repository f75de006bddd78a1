"""TMA descriptors for a paged cache. Each views it as a matrix whose rows are one slot's stride long."""

import functools
from typing import Any

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ferrule.attention.hopper.pipeline import BOX_COLUMNS, SWIZZLED
from ferrule.attention.kernel_groups import CacheStrides
from ferrule.attention.problem import MAX_INDEX, Problem
from ferrule.attention.schedule import GRAIN
from ferrule.launch.plans import LaunchPlan


def _describe(slot_stride: int, slots: int, cache: torch.Tensor) -> TensorDescriptor:
    return TensorDescriptor(
        cache, [MAX_INDEX, slot_stride], [slot_stride, 1], [slots, BOX_COLUMNS.value], SWIZZLED.value
    )


def _is_matrix(layout: tuple[int, ...], heads: int, dims: int) -> bool:
    """Whether each page starts a row, and no head runs past a row's end."""
    page, slot, head, start = layout
    return slot > 0 and page % slot == 0 and all((start + each * head) % slot + dims <= slot for each in range(heads))


def add_maps(plan: LaunchPlan, problem: Problem, strides: CacheStrides, k: Any, v: Any) -> dict[str, Any]:
    """The kernel's `k_map` and `v_map`, or nothing where the keys cannot be copied a box of slots at a time."""
    slots = min(problem.page_size, GRAIN)  # Every KV split starts a box, except in a window.
    if slots not in (16, 32, 64) or problem.page_size % slots or problem.parts[1] or problem.window >= 0:
        return {}
    numbers = tuple(map(int, strides))
    layouts = {"k_map": (k, (*numbers[:3], 0)), "v_map": (v, numbers[3:])}
    if not all(_is_matrix(layout, problem.kv_heads, problem.head_dim) for _, layout in layouts.values()):
        return {}
    return {name: plan.call(functools.partial(_describe, layout[1], slots), x) for name, (x, layout) in layouts.items()}
