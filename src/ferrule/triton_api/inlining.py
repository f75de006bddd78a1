"""Lets jit functions call a Python callable, such as `ferrule.ops.silu`, that has a jit function to inline for it."""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ferrule.triton_api import JITFunction


class InlineForm:
    """The jit functions that stand for `owner`. They are built on first use, which raises if there can be none."""

    def __init__(self, owner: Any, handle: str, build: Callable[[bool], JITFunction]) -> None:
        """`build` takes whether the function is for an epilogue. Traced graphs name the epilogue by `handle`."""
        self.owner, self.handle, self._build = owner, handle, build

    @functools.cached_property
    def callee(self) -> JITFunction:
        return self._build(False)

    @functools.cached_property
    def epilogue(self) -> JITFunction:
        function = self._build(True)
        function._ferrule_handle = self.handle
        return function

    def __iter__(self) -> Iterator[JITFunction]:
        yield self.callee


def declare_inline(owner: Any, handle: str, build: Callable[[bool], JITFunction]) -> None:
    # Triton hashes an aggregate by its `hash_attrs`. So a caller hashes like its worker's copy, which has the callee.
    vars(owner).update(__triton_aggregate__=True, hash_attrs=InlineForm(owner, handle, build))


def inline_form(value: Any) -> InlineForm | None:
    """The value's inline form, or None. A wrapper that got the attribute from `functools.wraps` has none."""
    form = getattr(value, "hash_attrs", None) if callable(value) else None
    return form if isinstance(form, InlineForm) and form.owner is value else None


def inlined(value: Any) -> Any:
    """The value as a jit function sees it."""
    form = inline_form(value)
    return value if form is None else form.callee


def inlined_deeply(value: Any) -> Any:
    """As `inlined`, and for a module a view whose attributes are inlined too."""
    if not isinstance(value, ModuleType):
        return inlined(value)
    view = ModuleType(value.__name__)
    vars(view)["__getattr__"] = lambda name: inlined_deeply(getattr(value, name))
    return view
