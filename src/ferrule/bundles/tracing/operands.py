"""What generated operators and products check of their tensors, as conditions and without a branch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ferrule.bundles.tracing.paths import current
from ferrule.bundles.tracing.symbols import every, never, require, select, some
from ferrule.bundles.tracing.tensors import Numbers, lies_as
from ferrule.generate.layout import View


def broadcast(owner: str, shapes: dict[str, Numbers]) -> Numbers:
    result: Numbers = ()
    for name, shape in shapes.items():
        shared = min(len(shape), len(result))
        pairs = list(zip(result[len(result) - shared :], shape[len(shape) - shared :], strict=True))
        fits = every((a == b) | (a == 1) | (b == 1) for a, b in pairs)
        require(fits, f"{owner}: the shape of {name!r} does not broadcast with the others")
        longer = max(result, shape, key=len)
        result = (*longer[: len(longer) - shared], *(select(a == 1, b, a) for a, b in pairs))
    return result


def require_fit(owner: str, name: str, shape: Sequence[Any], whole: Sequence[Any], *, exact: bool) -> None:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    fits = (len(shape) == len(whole) if exact else len(shape) <= len(whole)) & every(
        (a == b) | (not exact and a == 1) for a, b in pairs
    )
    require(fits, f"{owner}: {name!r} must {'have' if exact else 'broadcast to'} the shape of the result")


def spread_strides(view: View, rank: int) -> Numbers:
    """0 along each axis that it lacks or has once."""
    own = (select(size == 1, 0, stride) for size, stride in zip(*view, strict=True))
    return *[0] * (rank - len(view.shape)), *own


def _require_no_overlap(out: Any, x: Any, may_coincide: bool, why: str) -> None:
    """Views with gaps may interleave, which takes a search to find out. As in PyTorch, those pass."""
    a, b = out.data_ptr(), x.data_ptr()
    if (a < b + x.nbytes) & (b < a + out.nbytes):
        meets = ((a == b) | (out.contiguity() & x.contiguity())) & (x.numel() > 0)
        if may_coincide and x.itemsize == out.itemsize:
            strides = spread_strides(View(x.shape, x.stride()), out.ndim)
            meets &= never((a == b) & lies_as(out.shape, out.stride(), strides[len(strides) - out.ndim :]))
        require(never(meets), why)


def require_apart(owner: str, written: dict[str, Any], read: dict[str, Any], *, in_place: Sequence[str]) -> None:
    """What is written has elements."""
    others, path = dict(read), current()
    for name, out in written.items():
        repeats = some((size > 1) & (stride == 0) for size, stride in zip(out.shape, out.stride(), strict=True))
        require(never(repeats), f"{owner}: more than one element of {name!r} refers to a single memory location")
        for other, x in others.items():
            path.aside(
                functools.partial(
                    _require_no_overlap, out, x, other in in_place, f"{owner}: {name!r} overlaps {other!r}"
                )
            )
        others[name] = out


def like_examples_or_else(planned: Callable[[], None], *general: Callable[[], None]) -> None:
    """Calls for which the planner decides as it does for an example get its plan. The rest get a general one."""
    path = current()
    guides = [path.guide] if path.guide is not None else path.examples()
    blocks = [path.branch(planned, guide) for guide in guides]
    blocks += [path.branch(work) for work in general if path.guide is None]
    path.first_of([block for place, block in enumerate(blocks) if block not in blocks[:place]])
