"""Rewrites code for one block of a row as code for several, called chunks. A chunk's names end with its number."""

import ast
import re

from ferrule.codegen import emit
from ferrule.codegen.rows.within_blocks import chunks_max, chunks_sum
from ferrule.triton_api import JITFunction

_ROW_REDUCTION = re.compile(r"row_(sum|max)\((.*), mask\)")


def copies(text: str, names: str, chunks: int) -> list[str]:
    """The text for each chunk. `names` is a pattern for the variables that differ between chunks."""
    return [re.sub(rf"\b({names})\b", rf"\g<0>_{chunk}", text) for chunk in range(chunks)]


def function_in_chunks(function: JITFunction, chunks: int) -> JITFunction:
    """Repeats each parameter, assignment and result for each chunk, but a reduction takes all the chunks at once.

    The function is a list of assignments, each with at most one reduction, and a return statement with none.
    """
    *assignments, result = function.parse().body[0].body
    variables = (node for each in assignments for node in ast.walk(each) if isinstance(node, ast.Name))
    stored = (each.id for each in variables if isinstance(each.ctx, ast.Store))
    names = "|".join(dict.fromkeys([*function.arg_names, *stored]))

    def listed(text: str) -> str:
        return ", ".join(copies(text, names, chunks))

    found = [f"@triton.jit\ndef {function.__name__}({listed(', '.join(function.arg_names))}):"]
    for statement in map(ast.unparse, assignments):
        if not (reduction := _ROW_REDUCTION.search(statement)):
            found += copies(statement, names, chunks)
            continue
        target, _, value = statement.partition(" = ")
        first, *others = copies(target, names, chunks)
        before, after = (copies(each, names, 1)[0] for each in value.split(reduction[0]))
        value = f"{before}chunks_{reduction[1]}(({listed(reduction[2])}), ({listed('mask')})){after}"
        found += f"{first} = {value}", *(f"{each} = {first}" for each in others)
    returned = ", ".join(map(ast.unparse, getattr(result.value, "elts", [result.value])))
    text = "\n    ".join([*found, f"return {listed(returned)}"]) + "\n"
    visible = function.__globals__ | {"chunks_max": chunks_max, "chunks_sum": chunks_sum}
    return emit.define(function.__name__, text, visible)
