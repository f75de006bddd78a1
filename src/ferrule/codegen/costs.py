"""The bytes and FLOPs of a generated kernel's launch, as Triton's `launch_metadata` declares them."""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ferrule.triton_api import JITFunction
from ferrule.triton_api.references import as_jit_callable, dotted_path, is_library, references

_FREE_CALLS = frozenset({"to", "cast", "constexpr", "static_assert", "full", "zeros_like", "float", "int"})


def operations(function: JITFunction, callers: tuple[int, ...] = ()) -> int:
    """FLOPs per element, counted in the source: each operator, comparison and library call counts as one."""
    outside = {reference.path: as_jit_callable(reference.value) for reference in references(function)}
    count = 0
    for node in (node for statement in function.parse().body[0].body for node in ast.walk(statement)):
        if isinstance(node, ast.Call):
            callee = outside.get(dotted_path(node.func) or ())
            if isinstance(callee, JITFunction) and not is_library(callee):
                count += 0 if id(callee) in callers else operations(callee, (*callers, id(function)))
            else:
                count += getattr(node.func, "attr", getattr(node.func, "id", "")) not in _FREE_CALLS
        elif isinstance(node, ast.UnaryOp):
            count += not isinstance(node.operand, ast.Constant)
        else:
            count += isinstance(node, ast.BinOp | ast.AugAssign | ast.Compare | ast.BoolOp)
    return count


def _distinct_bytes(tensor: Any) -> int:
    """The tensor's bytes, counting a broadcast axis once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return int(math.prod(sizes) * tensor.element_size())


def declaration(function: JITFunction) -> Callable[[Any, Any, dict[str, Any]], dict[str, int]]:
    count = functools.cache(lambda: operations(function))

    def declare(grid: Any, metadata: Any, arguments: dict[str, Any]) -> dict[str, int]:
        tensors = [value for value in arguments.values() if hasattr(value, "data_ptr")]
        return {"bytes": sum(map(_distinct_bytes, tensors)), "flops": count() * arguments["out0"].numel()}

    return declare


def declaration_of_rows(
    functions: Sequence[JITFunction], moved: tuple[str, ...]
) -> Callable[[Any, Any, dict[str, Any]], dict[str, int]]:
    """`functions` run for each element. The launch reads or writes the operands whose names start with `moved`."""
    count = functools.cache(lambda: sum(map(operations, functions)))

    def declare(grid: Any, metadata: Any, arguments: dict[str, Any]) -> dict[str, int]:
        tensors = [value for name, value in arguments.items() if name.startswith(moved) and hasattr(value, "data_ptr")]
        return {"bytes": sum(map(_distinct_bytes, tensors)), "flops": count() * arguments["rows"] * arguments["length"]}

    return declare
