"""Parsed source of jit functions, and facts about it that hold for every launch."""

import ast
import functools

from ferrule.triton_api.references import assigned_names


@functools.lru_cache(maxsize=1024)
def body(source: str) -> list[ast.stmt]:
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    return function.body


@functools.lru_cache(maxsize=1024)
def branches(node: ast.If) -> tuple[bool, frozenset[str]]:
    """Whether a branch returns, and the names that both assign: only those outlive a run-time `if`."""
    returns = any(isinstance(inner, ast.Return) for inner in ast.walk(node))
    return returns, assigned_names(node.body) & assigned_names(node.orelse)


def headline(statement: ast.stmt) -> str:
    return ast.unparse(statement).splitlines()[0][:200]
