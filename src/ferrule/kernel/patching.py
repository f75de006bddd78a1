"""`ferrule.patch()`."""

from typing import Any

from ferrule import log
from ferrule.kernel import inductor, methods
from ferrule.locks import Lock
from ferrule.triton_api import Autotuner, Heuristics, JITFunction, is_stock
from ferrule.triton_api.guards import MISSING
from ferrule.triton_api.host_math import HOST_MATH_PATCHES

# Methods, not decorators, are replaced: that reaches kernels made earlier, and subclasses that call `super()`.
_REPLACEMENTS = [
    (JITFunction, "__getitem__", methods.getitem),
    (JITFunction, "run", methods.jit_run),
    (Heuristics, "__getitem__", methods.heuristics_getitem),
    (Heuristics, "run", methods.heuristics_run),
    (Autotuner, "__getitem__", methods.getitem),
    (Autotuner, "run", methods.tuner_run),
    (Autotuner, "warmup", methods.tuner_warmup),
    (Autotuner, "prune_configs", methods.tuner_prune_configs),
    (Autotuner, "configs", inductor.CONFIGS),
    *HOST_MATH_PATCHES,
]

_lock = Lock()
_in_force: set["Patch"] = set()
_originals: list[tuple[Any, str, Any]] = []


def _is_overridden(owner: Any, name: str) -> bool:
    """Whether the program has replaced this method of Triton's class. Its method stays, as a subclass's would."""
    if name not in ("run", "warmup", "prune_configs") or is_stock(getattr(owner, name)):
        return False
    if name == "run":
        message = f"{owner.__name__}.run was replaced before ferrule.patch(), which leaves that layer of kernels to it."
        log.warn_once(("overridden", owner), f"{message} Call patch() first.")
    return True


class Patch:
    """In force from its creation. Triton's methods are restored when every patch has been undone."""

    def __init__(self) -> None:
        self.__enter__()

    def __enter__(self) -> "Patch":
        with _lock:
            for owner, name, replacement in () if _in_force else _REPLACEMENTS:
                if _is_overridden(owner, name):
                    continue
                _originals.append((owner, name, type(owner) if name == "__class__" else vars(owner).get(name, MISSING)))
                setattr(owner, name, replacement)
            _in_force.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def undo(self) -> None:
        with _lock:
            _in_force.discard(self)
            while _originals and not _in_force:
                owner, name, original = _originals.pop()
                delattr(owner, name) if original is MISSING else setattr(owner, name, original)


def patch() -> Patch:
    """Send every Triton kernel in this process down ferrule's path. In a `with` statement, only for the block."""
    return Patch()
