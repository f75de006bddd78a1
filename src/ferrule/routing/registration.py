"""Registers routes with PyTorch's dispatcher, and removes them."""

import time
import warnings
from collections import deque

import torch

from ferrule.ops.table import Entry
from ferrule.routing.original import Overload
from ferrule.routing.route import Route
from ferrule.torch_api.operators import unregister

GRACE_SECONDS = 30

# Removed kernels, kept for a while: another thread may have picked one and be waiting for the GIL.
_retired: deque[tuple[float, list[object]]] = deque()


def _overloads(entry: Entry, key: str) -> list[tuple[Overload, str]]:
    found = []
    for name in entry.overloads:
        try:
            overload = Overload(name)
        except AttributeError:  # this version of PyTorch lacks it
            continue
        if overload.can_be_routed(key):
            found.append((overload, name))
    return found


class Registration:
    """All the overloads of one operator, for one dispatch key."""

    def __init__(self, entry: Entry, key: str) -> None:
        self.routes = [Route(entry.name, each, key, entry.overloads[name]) for each, name in _overloads(entry, key)]
        self._library = torch.library.Library("aten", "IMPL")
        self._kernels: list[object] = []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for route in self.routes:
                op = route.overload.op
                self._library.impl(op, route, key, allow_override=True)
                self._kernels.append(torch.library.get_kernel(op, key))

    def remove(self) -> None:
        now = time.monotonic()
        while _retired and _retired[0][0] < now - GRACE_SECONDS:
            _retired.popleft()
        _retired.append((now, self._kernels))
        unregister(self._library)
