"""`ferrule.enable()`."""

from ferrule.errors import SettingError, suggest
from ferrule.locks import Lock
from ferrule.ops import table
from ferrule.routing.names import Names, select
from ferrule.routing.registration import Registration
from ferrule.summary import Counts, Summary

_KEYS = {"cuda": "CUDA", "cpu": "CPU"}

_lock = Lock()
_in_force: list["Routing"] = []
_registered: dict[str, dict[str, Registration]] = {device: {} for device in _KEYS}


def _collect(device: str) -> None:
    """Adds the calls since the last collection to each routing that is in force."""
    for name, registration in _registered[device].items():
        counts = sum((route.take_counts() for route in registration.routes), Counts())
        for routing in _in_force if counts.routed or counts.fallbacks else ():
            if routing.device == device:
                routing._counts[name] = routing._counts.get(name, Counts()) + counts


def _apply(device: str) -> None:
    """Updates the registrations. For each operator, the newest routing that names it decides."""
    wanted: set[str] = set()
    for routing in _in_force:
        if routing.device == device:
            wanted = (wanted | routing.operators) - routing._excluded
    registered = _registered[device]
    for name in registered.keys() - wanted:
        registered.pop(name).remove()
    for name in sorted(wanted - registered.keys()):
        registered[name] = Registration(table.TABLE[name], _KEYS[device])


class Routing:
    """In force from its creation, in every thread, until it is undone."""

    def __init__(self, included: set[str], excluded: set[str], device: str) -> None:
        self.operators, self._excluded, self.device = frozenset(included - excluded), excluded, device
        self._counts: dict[str, Counts] = {}
        self.__enter__()

    def __enter__(self) -> "Routing":
        with _lock:
            if self not in _in_force:
                _collect(self.device)
                _in_force.append(self)
                try:
                    _apply(self.device)
                except BaseException:
                    self.undo()
                    raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def undo(self) -> None:
        with _lock:
            if self in _in_force:
                _collect(self.device)
                _in_force.remove(self)
                _apply(self.device)

    def summary(self) -> Summary:
        """The calls of routed operators while this was in force."""
        with _lock:
            _collect(self.device)
            return Summary(self._counts)


def enable(include: Names | None = None, exclude: Names | None = None, *, device: str = "cuda") -> Routing:
    """Route PyTorch's operators to ferrule's. In a `with` statement, only for the block.

    include  names of operators or groups, "default" or "all"; by default, the operators measured to be no slower
    exclude  names that PyTorch keeps, even if an earlier call routed them
    device   "cuda", or "cpu" to route CPU tensors to the CPU back end, which is meant for tests
    """
    if not isinstance(device, str) or device not in _KEYS:
        raise SettingError(f"Operators cannot be routed for the device {device!r}. {suggest(str(device), _KEYS)}")
    included = select("include", "default" if include is None else include)
    return Routing(included, select("exclude", () if exclude is None else exclude), device)
