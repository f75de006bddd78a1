"""The outside names and values that a Python function reads, from its bytecode and its closure."""

import contextlib
import dis
import functools
import gc
import itertools
from types import CodeType, FunctionType
from typing import Any, NamedTuple


class Names(NamedTuple):
    """The names in a code object and in the lambdas and comprehensions inside it."""

    globals: frozenset[str]
    attributes: frozenset[str]  # includes string constants, which may be passed to `getattr`
    imports: frozenset[str]
    bare_calls: frozenset[tuple[str, ...]]  # ("a", "b") for the call `a.b()`, which has no arguments
    computes_names: bool


def _spells_its_name(steps: list[dis.Instruction]) -> bool:
    """For the instructions after `getattr`: whether the second argument is a literal."""
    rest = list(itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", steps[1:]))
    given = list(itertools.takewhile(lambda step: step.opname.startswith(("LOAD", "BUILD_LIST", "BUILD_MAP")), rest))
    if not given or given[0].opname != "LOAD_CONST" or isinstance(steps[0].argval, tuple):  # two loads in one
        return False
    return "CALL" in rest[len(given)].opname and rest[len(given)].arg in (2, 3)


def _bare_callee(steps: list[dis.Instruction]) -> tuple[str, ...]:
    """For the instructions before a call without arguments: the callee's dotted name, or () if it has none."""
    path: tuple[str, ...] = ()
    for step in reversed(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or step.opname.startswith("LOAD_FAST"):
            return step.argval[-1] if isinstance(step.argval, tuple) else step.argval, *path
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path = step.argval, *path
        elif step.opname not in ("PRECALL", "PUSH_NULL"):
            break
    return ()


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names, attributes, imports, calls, computes = set(), set(), set(), set(), False
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(step.argval)
            computes |= step.argval in ("globals", "vars")
            computes |= step.argval in ("getattr", "hasattr") and not _spells_its_name(steps[at + 1 :])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.add("." * steps[at - 2].argval + step.argval)
        elif step.opname == "CALL" and not step.arg and (callee := _bare_callee(steps[:at])):
            calls.add(callee)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            names, attributes, imports = names | inner.globals, attributes | inner.attributes, imports | inner.imports
            calls, computes = calls | inner.bare_calls, computes or inner.computes_names
        elif isinstance(constant, str):
            attributes.add(constant)
    return Names(frozenset(names), frozenset(attributes), frozenset(imports), frozenset(calls), computes)


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The function's closure variables by name, without the unassigned ones."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that the function reads, sorted by name. Built-ins are left out."""
    scope = function.__globals__
    return {name: scope[name] for name in sorted(names_in(function.__code__).globals) if name in scope}


def class_dict(cls: type) -> dict[str, Any]:
    """The real dict behind the proxy `vars(cls)`, which a guard can watch."""
    members: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return members
