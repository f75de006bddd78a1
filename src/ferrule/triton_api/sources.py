"""Saves and rebuilds a jit function's source and options, so that the copy hashes as the original does."""

import inspect
from types import FunctionType
from typing import Any

import triton
import triton.language as tl
from triton.runtime import jit
from triton.runtime.jit import ConstexprFunction

from ferrule.triton_api import JITCallable, JITFunction
from ferrule.triton_api.references import belongs_to_triton

constexpr, dtype, set_allocator = tl.constexpr, tl.dtype, triton.set_allocator


def jit_facts(fn: JITCallable) -> dict[str, Any]:
    """The function's kind, source and options, as plain data."""
    if not isinstance(fn, JITFunction):
        return {"kind": "constexpr", "src": fn.src, "options": {}}
    options = {
        "do_not_specialize": [p.name for p in fn.params if p.do_not_specialize],
        "do_not_specialize_on_alignment": [p.name for p in fn.params if p.do_not_specialize_on_alignment],
        "debug": fn.debug,
        "noinline": fn.noinline,
    }
    return {"kind": "gluon" if fn.is_gluon() else "jit", "src": fn.src, "options": options}


def written_source(fn: JITCallable) -> tuple[str, int]:
    """The source with its decorators, and the line that it starts on. Both are part of Triton's hash."""
    return "".join(fn.raw_src), fn.starting_line_number


def namer_of(fn: JITCallable) -> Any:
    """The function that was passed as `repr`."""
    return getattr(fn, "_repr", None)


def aggregate_parts(cls: Any) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The types of an aggregate's fields, and its methods and defaults. None for any other class."""
    if not getattr(cls, "__triton_aggregate__", False):
        return None
    # In older versions the fields are known only to the class that was decorated.
    declared = cls if "__annotations__" in vars(cls) else inspect.getclosurevars(cls.__new__).nonlocals["cls"]
    constructor, *methods = cls.hash_attrs
    members = {name: member for name, member in vars(cls).items() if any(member is method for method in methods)}
    if not belongs_to_triton(constructor):
        members["__init__"] = constructor
    return dict(declared.__annotations__), {**getattr(cls, "__aggregate_defaults__", {}), **members}


def make_aggregate(name: str, fields: dict[str, Any], members: dict[str, Any]) -> Any:
    return tl.core._aggregate(type(name, (), {"__annotations__": fields, **members}))


def rebuild(function: FunctionType, facts: dict[str, Any], namer: Any, file: str) -> JITCallable:
    """`inspect` must be able to find the function's source. Afterwards the binary's line table names `file`."""
    cls = ConstexprFunction if facts["kind"] == "constexpr" else JITFunction
    if facts["kind"] == "gluon":
        from triton.experimental.gluon._runtime import GluonJITFunction

        cls = GluonJITFunction
    registry = getattr(jit, "_triton_jit_function_registry", {})
    name = f"{function.__module__}:{function.__qualname__}"
    original = registry.get(name)
    fn = cls(function, **facts["options"])
    if original is not None:  # the program's own kernel keeps its place
        registry[name] = original
    fn._unsafe_update_src(facts["src"])
    fn._repr, fn._ferrule_rebuilt, fn.file_name = namer, True, file
    function.__code__ = function.__code__.replace(co_filename=file)
    return fn
