"""Static analysis of a scalar function's source."""

import ast
from collections.abc import Iterator

from ferrule.triton_api import JITFunction
from ferrule.triton_api.references import as_jit_callable, dotted_path, is_library, is_users_module, references

# With these, an element's result would depend on the tile that it happens to fall in.
_ACROSS_ELEMENTS = frozenset(
    {"sum", "max", "min", "argmax", "argmin", "xor_sum", "reduce", "softmax", "cumsum", "cumprod", "associative_scan"}
    | {"sort", "topk", "flip", "histogram", "gather", "dot", "arange", "program_id", "num_programs"}
)


def scalar_function(value: object) -> JITFunction | None:
    function = as_jit_callable(value)
    return function if isinstance(function, JITFunction) else None


def with_callees(function: JITFunction, kind: type = JITFunction) -> list[JITFunction]:
    """The function and its transitive callees of type `kind`, excluding Triton's library and `ferrule.math`."""
    found = [] if is_library(function) else [function]
    for caller in found:
        for reference in references(caller):
            callee = as_jit_callable(reference.value)
            if isinstance(callee, kind) and not is_library(callee) and all(callee is not each for each in found):
                found.append(callee)
    return found


def called_name(node: ast.AST) -> str | None:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def returned_counts(function: JITFunction) -> Iterator[int | None]:
    """For each return statement, how many values it gives, or None where only running it would tell."""
    for node in ast.walk(function.parse()):
        if isinstance(node, ast.Return) and node.value is not None:
            if isinstance(node.value, ast.Tuple):
                yield None if any(isinstance(item, ast.Starred) for item in node.value.elts) else len(node.value.elts)
            else:
                yield 1 if isinstance(node.value, ast.BinOp | ast.UnaryOp | ast.Compare | ast.Constant) else None


def require_elementwise(function: JITFunction) -> None:
    for each in with_callees(function):
        own_modules = {ref.path[0] for ref in references(each) if is_users_module(ref.steps[0][2])}
        for node in ast.walk(each.parse()):
            if isinstance(node, ast.Call) and called_name(node) in _ACROSS_ELEMENTS:
                path = dotted_path(node.func)
                if path is None or path[0] not in own_modules:
                    advice = "For the larger of two values, say, use tl.maximum"
                    raise ValueError(f"`{ast.unparse(node)}` is not elementwise. {advice}.")


def conditions(function: JITFunction) -> set[str]:
    """The names that the function uses as truth values."""
    used: list[ast.expr] = []
    for node in ast.walk(function.parse()):
        if isinstance(node, ast.Call) and called_name(node) == "where":
            used += node.args[:1]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Invert | ast.Not):
            used.append(node.operand)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr | ast.BitXor):
            used += node.left, node.right
        elif isinstance(node, ast.BoolOp):
            used += node.values
    return {node.id for node in used if isinstance(node, ast.Name)}
