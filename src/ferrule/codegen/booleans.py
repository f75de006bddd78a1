"""Makes True + True True, as in PyTorch. In Triton's int1 it wraps to False.

A function that only adds gets its booleans as int32. One that also uses logic needs them as int1, so it is rewritten.
"""

import ast
from collections.abc import Sequence
from typing import Literal

import triton

from ferrule.codegen import emit
from ferrule.codegen.elements import plus
from ferrule.codegen.emit import OutputSpec
from ferrule.codegen.inspection import called_name, with_callees
from ferrule.triton_api import JITFunction
from ferrule.triton_api.references import as_jit_callable, dotted_path, inlined_scope, is_library, references

_LOGIC = (ast.Invert, ast.Not, ast.BitAnd, ast.BitXor, ast.BoolOp, ast.Compare)


def remedy(functions: Sequence[JITFunction]) -> Literal["widen", "rewrite"] | None:
    """None if no function adds. The first function's logical operators also apply to what the others return."""
    trees = [[node for each in with_callees(function) for node in ast.walk(each.parse())] for function in functions]
    adding = next((nodes for nodes in trees if any(isinstance(node, ast.Add) for node in nodes)), None)
    if adding is None:
        return None
    uses_logic = any(isinstance(node, _LOGIC) or called_name(node) == "where" for node in trees[0] + adding)
    return "rewrite" if uses_logic else "widen"


class _Rewriter(ast.NodeTransformer):
    """Turns each `+` into a call of `plus`, except between compile-time constants, which a call would make tensors."""

    def __init__(self, function: JITFunction, tree: ast.AST, callers: tuple[int, ...]) -> None:
        self._callers = (*callers, id(function))
        self.scope = inlined_scope(function) | {"triton": triton, "_plus": plus}
        self._outside = {each.path: as_jit_callable(each.value) for each in references(function)}
        self._constants = {path[0] for path in self._outside}
        self._constants |= {each.name for each in function.params if each.is_constexpr}
        declared = (node for node in ast.walk(tree) if isinstance(node, ast.AnnAssign))
        self._constants |= {ast.unparse(x.target) for x in declared if "constexpr" in ast.unparse(x.annotation)}

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        self.generic_visit(node)
        if not isinstance(node.op, ast.Add) or names <= self._constants:
            return node
        return ast.Call(ast.Name("_plus"), [node.left, node.right], [])

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        return ast.Assign([node.target], self.visit(ast.BinOp(node.target, node.op, node.value)), lineno=node.lineno)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        callee = self._outside.get(dotted_path(node.func) or ())
        if isinstance(callee, JITFunction) and not is_library(callee) and id(callee) not in self._callers:
            node.func = ast.Name(f"_callee{len(self.scope)}")
            self.scope[node.func.id] = _rewritten(callee, self._callers)
        return node


def _rewritten(function: JITFunction, callers: tuple[int, ...] = ()) -> JITFunction:
    tree = function.parse()
    rewriter = _Rewriter(function, tree, callers)
    return emit.define(function.__name__, f"@triton.jit\n{ast.unparse(rewriter.visit(tree))}\n", rewriter.scope)


def as_called(function: JITFunction, results: Sequence[OutputSpec]) -> JITFunction:
    """The function that a kernel with these outputs calls in place of the user's."""
    return _rewritten(function) if any(each.rewritten for each in results) else function
