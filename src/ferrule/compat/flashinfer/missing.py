"""How the names and options that FlashInfer has, and ferrule lacks, say so."""

import opcode
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ferrule.errors import UnsupportedError

# For the options that False or 0 does not leave off.
_OFF = {
    "backend": ("auto", "trtllm-gen"),
    "cp_world": (1,),
    "o_scale": (1,),
    "uses_shared_paged_kv_idx": (True,),
    "window_right": (-1,),
}


def _absence(name: str) -> str:
    return f"ferrule stands in for FlashInfer here, and has no {name}. Its docs/flashinfer.md lists what it has."


class _Missing(type):
    """A class for each missing name, since only a class can stand in annotations and as a base."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(_absence(cls._missing_name))

    def __getattr__(cls, name: str) -> Any:
        raise AttributeError(_absence(cls._missing_name))


def missing_names(module: str) -> Callable[[str], type]:
    """A module's `__getattr__`.

    Engines import many names that they never call, so `from ... import` gets a placeholder that raises when it is used.
    Any other look-up fails at once, so that `hasattr` tells the truth.
    """
    prefix = module.removeprefix("ferrule.compat.")

    def look_up(name: str) -> type:
        caller = sys._getframe(1)
        if caller.f_code.co_code[caller.f_lasti] != opcode.opmap["IMPORT_FROM"]:
            raise AttributeError(_absence(f"{prefix}.{name}"))
        return _Missing(name, (), {"_missing_name": f"{prefix}.{name}"})

    return look_up


def refuse_options(function: str, options: dict[str, Any]) -> None:
    """Each option must be None, or have a value that leaves it off."""
    for name, value in options.items():
        is_off = isinstance(value, int | float | str) and value in _OFF.get(name, (False,))
        if value is not None and not is_off:
            raise UnsupportedError(f"ferrule's {function} does not support {name}. Leave it out.")
