"""A Python function as source text, and back. No statement of that text runs until the function is called."""

import __future__

import ast
import builtins
import linecache
from collections.abc import Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from ferrule.triton_api.code import digest_of

AccessPath = tuple[Any, ...]  # ("a", ["b"]) for `variable.a["b"]`


class UnrecordableError(Exception):
    """A value cannot be written to a workload. The message names it."""


def _encloses(node: Any, code: CodeType) -> bool:
    """Whether the code's instructions all lie within this lambda, and some within its body."""
    start, body = (node.lineno, node.col_offset), (node.body.lineno, node.body.col_offset)
    spans: list[Any] = [((line, column), (last, end)) for line, last, column, end in code.co_positions()]
    spans = [(first, last) for first, last in spans if None not in (*first, *last) and first != last]
    within = all(start <= first and last <= (node.end_lineno, node.end_col_offset) for first, last in spans)
    return within and any(body <= first for first, _ in spans)


def source_of(function: FunctionType) -> str:
    """The function's source text, without decorators."""
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    found: ast.AST | None = None
    for node in ast.walk(tree):  # outer nodes come first, so the innermost lambda is kept
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            found = node if node.lineno == code.co_firstlineno and _encloses(node, code) else found
        elif isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            node.decorator_list = []
            found = node if first_line == code.co_firstlineno else found
    if found is None:
        raise UnrecordableError(f"the source of {function.__qualname__} cannot be found")
    return ast.unparse(found)


def access_paths(source: str, variable: str) -> list[AccessPath]:
    """The attributes and constant keys that each use of a variable reads."""
    tree, paths = ast.parse(source), []
    parents = {child: parent for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent)}
    for name in (each for each in ast.walk(tree) if isinstance(each, ast.Name) and each.id == variable):
        node, path = parents[name], list[Any]()
        while isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Load):
            if isinstance(node, ast.Attribute):
                path.append(node.attr)
            elif isinstance(node.slice, ast.Constant):
                path.append([node.slice.value])
            else:
                break
            node = parents[node]
        paths.append(tuple(path))
    return paths


def make_function(source: str, line: int, cells: Sequence[str], scope: dict[str, Any]) -> FunctionType:
    """Build a function from source, without defaults, annotations or cell values. `inspect` finds it at `line`."""
    indented = source[:1].isspace()
    statement: Any = ast.parse("if 1:\n" * indented + source).body[0]
    statement = ast.increment_lineno(statement.body[0] if indented else statement, line - 1 - indented)
    name = getattr(statement, "name", "<lambda>")
    own_name = f"global {name}" if name.isidentifier() and name not in cells else "pass"
    module: Any = ast.parse(f"def enclosing({', '.join(cells)}): {own_name}")
    module.body[0].body.append(statement)
    label = f"<ferrule workload {digest_of(source, line)[:12]}>"
    linecache.cache[label] = len(source), None, ["\n"] * (line - 1) + source.splitlines(keepends=True), label
    code = compile(module, label, "exec", __future__.annotations.compiler_flag, dont_inherit=True)
    for wanted in ("enclosing", name):  # a lambda among the decorators or defaults comes before the body
        code = [inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == wanted][-1]
    scope.setdefault("__builtins__", builtins)  # C code that imports looks for it in the calling frame
    return FunctionType(code, scope, closure=tuple(CellType(None) for _ in code.co_freevars))
