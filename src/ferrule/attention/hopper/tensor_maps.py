"""TMA descriptors for a paged cache. Each views it as a matrix whose rows are one slot's stride long."""

from typing import Any

from ferrule.attention.hopper.pipeline import BOX, SWIZZLED
from ferrule.attention.kernel_groups import CacheStrides
from ferrule.attention.problem import MAX_INDEX, Problem
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan
from ferrule.op.recording import is_exporting
from ferrule.triton_api.gluon_descriptor import Descriptor


def _matrix(problem: Problem, pages: Any, strides: tuple[Any, ...]) -> tuple[Any, int] | None:
    """Its shape, if each page starts a row, no head runs past a row's end, and 32 bits hold every coordinate."""
    page, slot, head, start = map(int, strides)
    if not 0 < slot <= MAX_INDEX or page % slot or pages == 0:
        return None
    corners = [divmod(start + each * head, slot) for each in range(problem.kv_heads)]
    rows = (pages - 1) * (page // slot) + corners[-1][0] + problem.page_size
    fits = all(column + problem.head_dim <= slot for _, column in corners) and rows <= MAX_INDEX
    return (rows, slot) if fits else None


def add_maps(
    plan: LaunchPlan, problem: Problem, pages: tuple[Any, Any], strides: CacheStrides, k: Any, v: Any
) -> dict[str, Any]:
    """The kernel's `k_map` and `v_map`, or nothing if it is to gather the keys. The batch plays no part in the choice.

    Smaller boxes are no faster than a gather. In a window, a KV split may start in the middle of a box.
    """
    if not problem.page_size or problem.page_size % BOX.value or problem.parts[1] or problem.window >= 0:
        return {}
    if is_exporting():
        return {}
    k_shape, v_shape = _matrix(problem, pages[0], (*strides[:3], 0)), _matrix(problem, pages[1], strides[3:])
    if k_shape is None or v_shape is None:
        return {}
    fields = {"block_shape": (BOX.value, BOX.value), "layout": SWIZZLED.value}
    return {
        name: plan.call(native.descriptor, Descriptor, base=base, shape=shape, strides=(shape[1], 1), **fields)
        for name, base, shape in (("k_map", k, k_shape), ("v_map", v, v_shape))
    }
