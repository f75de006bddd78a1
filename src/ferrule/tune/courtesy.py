"""Keeps background searches and the calls that lend to them from wanting the GIL at the same time.

A trial gives the GIL up dozens of times, and a search that is at work can keep it for 5 ms each time. So a call lends
nothing while a search is awake, and a search that wakes lets such a call end first. Neither defers for long.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from ferrule.locks import after_fork

# A call that has lent has yet to launch, which takes about this long.
_PAUSE_SECONDS = 0.001
# A search that is awake for longer is probably waiting for the store, and a call for the device.
_PATIENCE_SECONDS = 0.05

_awake_since: dict[int, float] = {}
_lending: set[int] = set()
after_fork(_awake_since.clear)
after_fork(_lending.clear)


def _wake() -> None:
    since = _awake_since[threading.get_ident()] = time.monotonic()
    while _lending and time.monotonic() - since < _PATIENCE_SECONDS:
        time.sleep(_PAUSE_SECONDS)
    time.sleep(_PAUSE_SECONDS)


@contextlib.contextmanager
def searching() -> Iterator[None]:
    """Encloses all that a search's thread does."""
    _wake()
    try:
        yield
    finally:
        _awake_since.pop(threading.get_ident(), None)


@contextlib.contextmanager
def asleep() -> Iterator[None]:
    """Encloses each of its waits."""
    _awake_since.pop(threading.get_ident(), None)
    try:
        yield
    finally:
        _wake()


@contextlib.contextmanager
def lending() -> Iterator[None]:
    _lending.add(threading.get_ident())
    try:
        yield
    finally:
        _lending.discard(threading.get_ident())


def a_search_is_awake() -> bool:
    return any(time.monotonic() - since < _PATIENCE_SECONDS for since in _awake_since.copy().values())
