"""Keeps background searches and the calls that run their trials from contending for the GIL.

A trial releases the GIL dozens of times, and a busy search thread can keep it for 5 ms each time. So a call runs no
trials while a search is awake, and a search that wakes lets such a call finish first. Both waits are bounded.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from ferrule.locks import after_fork

# After its trials a call still has to launch, which takes about this long.
_PAUSE_SECONDS = 0.001
# The longest wait. Beyond it, a search is probably blocked on the store, and a call on the device.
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
    """Wraps the whole life of a search's thread."""
    _wake()
    try:
        yield
    finally:
        _awake_since.pop(threading.get_ident(), None)


@contextlib.contextmanager
def asleep() -> Iterator[None]:
    """Wraps each wait of a search's thread."""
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
