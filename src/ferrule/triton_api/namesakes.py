"""Keeps apart jit functions that share a qualified name, as those of one factory or one template do.

Triton names a callee's IR by that name and its arguments' types, and builds each name once. So a kernel that calls two
namesakes would run the first one twice. While ferrule builds a kernel's IR, each later namesake gets a number.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from triton.runtime.jit import get_full_name

from ferrule.triton_api import JITFunction

# By name, the functions that the current build has met. None outside a build, where Triton's names are unchanged.
_met = contextvars.ContextVar[dict[str, list[Any]] | None]("met", default=None)


def _numbering(name_of: Callable[[Any], str]) -> Callable[[Any], str]:
    def numbered(fn: Any) -> str:
        if (met := _met.get()) is None:
            return name_of(fn)
        namesakes = met.setdefault(get_full_name(fn), [])
        if fn not in namesakes:
            namesakes.append(fn)
        return f"{name_of(fn)}_namesake{number}" if (number := namesakes.index(fn)) else name_of(fn)

    return numbered


@functools.cache
def _install() -> None:
    """A function that is called is named by `get_full_name`, and one that is passed by its `repr`."""
    from triton.compiler import code_generator

    code_generator.get_full_name = _numbering(get_full_name)
    JITFunction.__repr__ = _numbering(JITFunction.__repr__)


def kept_apart(make_ir: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _install()
    token = _met.set({})
    try:
        return make_ir(*args, **kwargs)
    finally:
        _met.reset(token)
