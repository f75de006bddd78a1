"""Arithmetic on shapes and strides: broadcasting, the strides of new outputs, and the simplest equivalent layout."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule.symbolic.symbols import every, is_symbol, select

Ints = tuple[int, ...]

_CHANNELS_LAST = (1, 3, 2, 0)


class View(NamedTuple):
    shape: Ints
    strides: Ints


class Layout(NamedTuple):
    """Innermost axis first. There is at least one axis, and only a lone one can have size 1."""

    sizes: Ints
    strides: tuple[Ints, ...]  # of each operand


def broadcast(one: Ints, other: Ints) -> Ints | None:
    """The broadcast shape, or None. On symbols, the only branch is whether the shapes broadcast."""
    if len(one) < len(other):
        one, other = other, one
    extra = len(one) - len(other)
    pairs = list(zip(one[extra:], other, strict=True))
    if any(is_symbol(a) or is_symbol(b) for a, b in pairs):
        fits = every((a == b) | (a == 1) | (b == 1) for a, b in pairs)
    else:
        fits = all(a == 1 or b == 1 or a == b for a, b in pairs)
    return (*one[:extra], *(select(a == 1, b, a) for a, b in pairs)) if fits else None


def contiguous_strides(shape: Sequence[Any]) -> Ints:
    """Row-major strides, with no branch on symbolic sizes, either ferrule's or PyTorch's."""
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * (select(size == 0, 1, size) if is_symbol(size) else torch.sym_max(size, 1)))
    return tuple(strides[: len(shape)])


def spread_strides(view: View, rank: int) -> Ints:
    """The view's strides at this rank, with 0 for each missing or size-1 axis. It takes no branch on symbols."""
    own = (select(size == 1, 0, stride) for size, stride in zip(*view, strict=True))
    return *[0] * (rank - len(view.shape)), *own


def expanded_strides(view: View, shape: Ints) -> Ints:
    extra = len(shape) - len(view.shape)
    if not extra and view.shape == shape:
        return view.strides
    kept = zip(view.shape, view.strides, shape[extra:], strict=True)
    return (0,) * extra + tuple(stride if size == full else 0 for size, stride, full in kept)


def packed_strides(shape: Ints, order: Iterable[int], least: int = 0) -> Ints:
    """Strides with no gaps. `order` goes from the innermost axis out, and a size counts as at least `least`."""
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis] = step
        step *= max(shape[axis], least)
    return tuple(strides)


def _is_packed(view: View, order: Iterable[int]) -> bool:
    step = 1
    for axis in order:
        if view.shape[axis] != 1 and view.strides[axis] != step:
            return False
        step *= view.shape[axis]
    return True


def _goes_outside(axis: int, other: int, shape: Ints, operands: Sequence[Ints]) -> bool | None:
    """Whether `axis` goes outside `other`. The first operand with a stride along both decides; None if none does."""
    for strides in operands:
        if strides[axis] and strides[other]:
            if strides[axis] != strides[other]:
                return strides[axis] > strides[other]
            if shape[axis] > shape[other]:
                return True
    return None


def output_strides(shape: Ints, views: Sequence[View]) -> Ints:
    """The strides that PyTorch gives a new result. `views` has the outputs passed in, then the inputs."""
    row_major = list(reversed(range(len(shape))))
    if all(view.shape == shape for view in views):
        if 0 in shape or all(_is_packed(view, row_major) for view in views):
            return packed_strides(shape, row_major, 1)
        if len(shape) == 4 and all(_is_packed(view, _CHANNELS_LAST) for view in views):
            return packed_strides(shape, _CHANNELS_LAST)
        first = views[0]
        if all(view == first for view in views) and _is_packed(first, sorted(row_major, key=first.strides.__getitem__)):
            return tuple(map(abs, first.strides))

    # The comparison is not transitive, so the result depends on this being PyTorch's kind of insertion sort.
    operands = [tuple(map(abs, expanded_strides(view, shape))) for view in views]
    order = list(row_major)
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            verdict = _goes_outside(order[earlier], order[moving], shape, operands)
            if verdict:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
            elif verdict is not None:
                break
    return packed_strides(shape, order, 1 if order == row_major else 0)


def channels_last_strides(shape: Ints, views: Sequence[View]) -> Ints | None:
    """Strides for a result that is channels-last if all these views are, as PyTorch's `cat` and `pad` make it."""
    order = [1, *reversed(range(2, len(shape))), 0]
    if len(shape) not in (4, 5) or not views:
        return None
    for sizes, strides in views:
        steps = [strides[axis] for axis in order]
        if not (sizes[1] > 1) & (steps[0] > 0) & (steps[0] < steps[1]) & every(map(operator.le, steps, steps[1:])):
            return None
    return packed_strides(shape, order, 1)


def reorder(layout: Layout, axes: Sequence[int]) -> Layout:
    return Layout(
        tuple(layout.sizes[axis] for axis in axes),
        tuple(tuple(strides[axis] for axis in axes) for strides in layout.strides),
    )


def normalize(shape: Ints, operands: Sequence[Ints], leader: int) -> Layout:
    """Drop axes of size 1, sort the rest by the leading operand's strides, and coalesce contiguous ones."""
    axes = sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: abs(operands[leader][axis]))
    kept: list[int] = []
    sizes: list[int] = []
    for axis in axes:
        if kept and all(strides[axis] == strides[kept[-1]] * sizes[-1] for strides in operands):
            sizes[-1] *= shape[axis]
        else:
            kept.append(axis)
            sizes.append(shape[axis])
    if not kept:
        return Layout((1,), ((1,),) * len(operands))
    return Layout(tuple(sizes), tuple(tuple(strides[axis] for axis in kept) for strides in operands))
