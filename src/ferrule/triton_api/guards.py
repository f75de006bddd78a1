"""Guards: facts about Python objects that the native launcher can check in nanoseconds.

A guard is `(holder, key, expected)` and holds while `holder[key] is expected`. The holder is a dict, a list or a
closure cell. With None for a key, the dict or list must have `expected` items.
"""

from collections.abc import Iterable
from types import CellType
from typing import Any

Guard = tuple[Any, Any, Any]

MISSING: Any = object()


def _look(holder: Any, key: Any) -> Any:
    try:
        return holder.cell_contents if isinstance(holder, CellType) else holder[key]
    except (ValueError, LookupError):
        return MISSING


def watch(holder: Any, key: Any = None) -> Guard:
    """A guard on the current value of `holder[key]`, or of a cell."""
    return holder, key, holder.get(key, MISSING) if isinstance(holder, dict) else _look(holder, key)


def watch_size(holder: dict[Any, Any] | list[Any]) -> Guard:
    return holder, None, len(holder)


def all_hold(guards: Iterable[Guard]) -> bool:
    for holder, key, expected in guards:
        if key is None and not isinstance(holder, CellType):
            if len(holder) != expected:
                return False
        elif watch(holder, key)[2] is not expected:
            return False
    return True
