"""Decides which of a tensor's contents a workload may hold, and makes up the rest.

Lengths and offsets are kept. Other integers are replaced by a count from the lowest valid index, which wraps after as
many values as were distinct. If the originals were valid, so is that range, and it reveals nothing of their values,
their order or which of them were equal.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ferrule.codegen.dtypes import short_name
from ferrule.workloads.load_analysis import Load

_SENTINELS = frozenset({-1, -100})
Array = np.ndarray[Any, Any]


class Redacted(NamedTuple):
    data: bytes
    kept: Array  # the indices of the elements that were not replaced
    collides: bool  # whether the made-up indices may send two stores to one place


def is_initial_value(fill: bytes, dtype: torch.dtype) -> bool:
    """Whether an output's fill value is the initial value of a maximum, a minimum or an index, rather than a result."""
    if dtype.itemsize == 1 or dtype.is_complex:  # any byte may be text, or a flag
        return False
    value = torch.frombuffer(bytearray(fill), dtype=dtype).item()
    if dtype.is_floating_point:
        return abs(value) >= torch.finfo(dtype).max
    return value != 0 and value in (-1, torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def other_fill(fill: bytes, tensor: torch.Tensor) -> bytes | None:
    """The fill to record in place of the real one: zeros, or None. A single element or a bool tensor always gets zeros,
    since "not zero" would reveal its value."""
    return bytes(len(fill)) if not any(fill) or tensor.numel() == 1 or tensor.dtype == torch.bool else None


def own_elements(shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Which elements of a view's span belong to the view."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if stride]
    own = np.zeros(1 + sum((size - 1) * stride for size, stride in axes), dtype=bool)
    np.lib.stride_tricks.as_strided(own, [size for size, _ in axes], [stride for _, stride in axes])[...] = True
    return own


def _reach(load: Load, own: Array) -> Array:
    reached = np.zeros_like(own)
    reached[load.start : load.stop if load.step else load.start + 1 : load.step or 1] = True
    return reached & own


def _structure(values: Array, own: Array, loads: Sequence[Load]) -> Array:
    """A mask of the elements that are lengths or offsets. A tensor may also hold ids, so an element that another load
    may reach is kept only if the structural load is the more exact, or the tensor is a prefix sum."""
    mine, kept = values[own], np.zeros_like(own)
    is_prefix_sum = mine[0] == 0 and (mine[1:] >= mine[:-1]).all()
    for load in (load for load in loads if load.is_structural):
        reached = _reach(load, own)
        for other in loads:
            is_exact = (load.step or math.inf) > (other.step or math.inf) or load.step == 0
            if not (other.is_structural or is_exact or is_prefix_sum):
                reached &= ~_reach(other, own)
        kept |= reached
    return kept


def _groups(loads: Sequence[Load], elements: Array) -> list[tuple[Array, list[Load]]]:
    """Group the loads that may read the same elements. A replacement must be valid for its whole group."""
    groups: list[tuple[Array, list[Load]]] = []
    for load in loads:
        reached, members, apart = _reach(load, elements), [load], []
        for others_reach, others in groups:
            if (others_reach & reached).any():
                reached, members = reached | others_reach, members + others
            else:
                apart.append((others_reach, others))
        groups = [*apart, (reached, members)] if reached.any() else apart
    return groups


def _stand_ins(values: Array, loads: Sequence[Load]) -> tuple[Array, bool]:
    lowest, highest = max(load.lowest for load in loads), min(load.highest for load in loads)
    # Only an index that the kernel tests has sentinels. Elsewhere -1 may be a label, or need a mask that is made up.
    is_tested = any(load.is_index for load in loads) and any(load.comparisons for load in loads)
    constants = {constant for load in loads for constant in load.compared_with if is_tested}
    distinct = set(np.unique(values).tolist())
    valid = {value for value in distinct if lowest <= value <= highest}
    # A sentinel addresses nothing, and is a constant that the workload holds anyway, or a customary one.
    negative = {value for value in distinct if value < 0}
    sentinels = (distinct - valid) & constants | (negative if is_tested and negative <= _SENTINELS else set())
    is_data = ~np.isin(values, list(sentinels))
    choices = list(range(lowest, lowest + max(len(valid), 1)))
    if valid and max(valid) in constants:  # it may only look valid, as an `ignore_index` of 255 among 4 classes does
        choices[-1] = max(valid)
    made_up, count = values.copy(), int(is_data.sum())
    made_up[is_data] = np.resize(np.array(choices).astype(values.dtype), count)
    return made_up, any((load.overlaps and count > 1) or (load.scatters and count > len(choices)) for load in loads)


def redact(tensor: torch.Tensor, data: Array, loads: Sequence[Load], shown: Array) -> Redacted | None:
    """`data` is the bytes that an integer tensor spans, and `shown` the indices that another view has already kept.

    Returns None if any made-up bytes will do.
    """
    if tensor.dtype == torch.bool or (
        tensor.element_size() == 1 and not any(load.is_index or load.is_structural for load in loads)
    ):
        return None
    values, own = data.view(short_name(tensor.dtype)), own_elements(tensor.shape, tensor.stride())
    kept = _structure(values, own, loads)
    kept[shown[(shown >= 0) & (shown < len(kept))]] = True
    result, collides = np.where(kept, values, 0).astype(values.dtype), False
    for reached, group in _groups([load for load in loads if not load.is_structural], own & ~kept):
        result[reached], may_collide = _stand_ins(values[reached], group)
        collides |= may_collide
    return Redacted(result.tobytes(), np.flatnonzero(kept), collides)
