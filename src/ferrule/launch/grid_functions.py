"""Reads a grid function's bytecode, so that the C extension can do its arithmetic, or at least build a smaller dict."""

import dis
import functools
from types import CodeType
from typing import Any

# The positions of the only arguments that the function reads, and its steps. Either may be unknown.
Analysis = tuple[tuple[int, ...] | None, tuple[Any, ...] | None]

# `enum GridStep` in csrc/grids.c.
_ARGUMENT, _CONSTANT, _CELL, _GLOBAL, _ATTRIBUTE, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _CALL = range(10)
_ARITHMETIC = {"+": _ADD, "-": _SUBTRACT, "*": _MULTIPLY, "//": _DIVIDE}
_LOADS = {"LOAD_CONST": _CONSTANT, "LOAD_SMALL_INT": _CONSTANT, "LOAD_GLOBAL": _GLOBAL}
_LOADS |= {"LOAD_ATTR": _ATTRIBUTE, "LOAD_METHOD": _ATTRIBUTE}
_WITHOUT_EFFECT = ("RESUME", "COPY_FREE_VARS", "PUSH_NULL", "PRECALL", "NOP")


def _key_looked_up(instructions: list[dis.Instruction]) -> str | None:
    """NAME, if the instructions start with `variable["NAME"]`."""
    if len(instructions) < 3:
        return None
    load, key, lookup = instructions[:3]
    loads = load.opname in ("LOAD_FAST", "LOAD_FAST_BORROW") and key.opname == "LOAD_CONST"
    subscripts = lookup.opname == "BINARY_SUBSCR" or (lookup.opname, lookup.argrepr) == ("BINARY_OP", "[]")
    return key.argval if loads and subscripts and isinstance(key.argval, str) else None


def keys_read(code: CodeType) -> tuple[str, ...] | None:
    """The keys that a grid function looks up, if `meta["NAME"]` is provably the only use that it makes of `meta`."""
    meta = code.co_varnames[0] if code.co_argcount else None
    if meta is None or meta in code.co_cellvars or {"locals", "vars", "eval", "exec"} & set(code.co_names):
        return None
    instructions, keys = list(dis.get_instructions(code)), []
    for at, each in enumerate(instructions):
        if each.opcode in dis.haslocal and meta in (each.argval if isinstance(each.argval, tuple) else [each.argval]):
            if (key := _key_looked_up(instructions[at:])) is None:
                return None
            keys.append(key)
    return tuple(dict.fromkeys(keys))


def steps_of(code: CodeType, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    """A stack program for a function that only returns a tuple of arithmetic: the steps' codes, then their operands."""
    pending = [each for each in dis.get_instructions(code) if each.opname not in _WITHOUT_EFFECT]
    if not code.co_argcount == code.co_nlocals == 1:
        return None
    if [each.opname for each in pending[-2:]] != ["BUILD_TUPLE", "RETURN_VALUE"] or pending[-2].arg not in (1, 2, 3):
        return None
    steps: list[tuple[int, Any]] = []
    del pending[-2:]
    while pending:
        each = pending[0]
        if (key := _key_looked_up(pending)) in names:
            steps.append((_ARGUMENT, names.index(key)))
        elif each.opname in _LOADS:
            steps.append((_LOADS[each.opname], each.argval))
        elif each.opname == "LOAD_DEREF" and each.argval in code.co_freevars:
            steps.append((_CELL, code.co_freevars.index(each.argval)))
        elif each.opname == "BINARY_OP" and each.argrepr in _ARITHMETIC:
            steps.append((_ARITHMETIC[each.argrepr], None))
        elif (each.opname, each.arg) == ("CALL", 2):
            steps.append((_CALL, None))
        else:
            return None
        del pending[: 1 if key is None else 3]
    codes, operands = zip(*steps, strict=True)
    return bytes(codes), *operands


@functools.lru_cache(maxsize=1024)
def analyze(code: CodeType, names: tuple[str, ...]) -> Analysis:
    """`names` are the kernel's parameters."""
    keys = keys_read(code)
    return None if keys is None else tuple(names.index(key) for key in keys if key in names), steps_of(code, names)
