"""Finds the names that a jit function's source reads from outside: globals, closure cells and module attributes."""

import ast
import functools
import sys
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from types import CellType, ModuleType
from typing import Any

import triton.language as tl

from ferrule.triton_api import JITCallable, JITFunction
from ferrule.triton_api.guards import MISSING, Guard, watch
from ferrule.triton_api.inlining import inline_form, inlined, inlined_deeply


@dataclass(frozen=True)
class Reference:
    """A name, with the attributes that were followed through users' modules."""

    path: tuple[str, ...]
    steps: tuple[Guard, ...]
    attributes: frozenset[str]  # those that the source goes on to read, as `SIZE` in `Options.SIZE`

    @property
    def value(self) -> Any:
        return inlined(self.steps[-1][2])

    @property
    def is_inlined(self) -> bool:
        return inline_form(self.steps[-1][2]) is not None

    @property
    def from_closure(self) -> bool:
        return isinstance(self.steps[0][0], CellType)


def belongs_to_triton(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] == "triton"


def is_library(fn: JITCallable) -> bool:
    """Whether a jit function is Triton's own, or part of `ferrule.math`."""
    return belongs_to_triton(fn) or str(fn.__module__).startswith("ferrule.math.")


def is_users_module(value: Any) -> bool:
    return (
        isinstance(value, ModuleType)
        and not belongs_to_triton(value)
        and value.__name__.partition(".")[0] not in sys.stdlib_module_names
    )


def is_language_member(value: Any) -> bool:
    """Whether this is part of `triton.language`. Gluon is not: it has other ways to write memory."""
    return str(getattr(getattr(value, "fn", value), "__module__", "")).startswith("triton.language")


def is_extension(member: Any) -> bool:
    """Whether a member of the language is a vendor's addition, which may do anything with a pointer."""
    module = str(getattr(member, "fn", member).__module__)
    return module.startswith("triton.language.extra") and not module.endswith("libdevice")


def is_tensor_method(name: str) -> bool:
    return hasattr(tl.tensor, name) or hasattr(tl.tensor_descriptor, name) or hasattr(tl.dtype, name)


def aggregate_class(value: Any) -> type | None:
    """The class of an aggregate, from itself or from an instance."""
    value = value.value if isinstance(value, tl.constexpr) else value
    cls = value if isinstance(value, type) else type(value)
    return cls if getattr(cls, "__triton_aggregate__", False) else None


def is_pointer_type(value: Any) -> bool:
    return isinstance(value.value if isinstance(value, tl.constexpr) else value, tl.pointer_type)


def as_jit_callable(value: Any) -> Any:
    """The jit function behind a value, or None. Under TRITON_INTERPRET, `triton.jit` returns a different class."""
    if isinstance(value, JITCallable):
        return getattr(value, "__func__", value)
    if type(value).__name__ == "InterpretedFunction":
        if "_ferrule_twin" not in vars(value):
            value._ferrule_twin = JITFunction(value.fn)
        return value._ferrule_twin
    return None


def dotted_path(node: ast.expr) -> tuple[str, ...] | None:
    """("a", "b") for the expression `a.b`."""
    if isinstance(node, ast.Name):
        return (node.id,)
    base = dotted_path(node.value) if isinstance(node, ast.Attribute) else None
    return (*base, node.attr) if base and isinstance(node, ast.Attribute) else None


def assigned_names(trees: Iterable[ast.AST]) -> frozenset[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))


class _FreePaths(ast.NodeVisitor):
    """Visits in the order of evaluation, because Triton lets a function read a global and then shadow it."""

    def __init__(self) -> None:
        self.paths: dict[tuple[str, ...], None] = {}
        self.local: set[str] = set()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.visit(node.args)
        self.local |= {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        for child in (*node.body, *filter(None, [node.returns])):
            self.visit(child)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.local.add(node.id)
        elif node.id not in self.local:
            self.paths[(node.id,)] = None

    def visit_Attribute(self, node: ast.Attribute) -> None:
        path = dotted_path(node)
        if path is None:
            self.generic_visit(node)
        elif path[0] not in self.local:
            self.paths[path] = None

    def _value_first(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> None:
        if node.value is not None:
            self.visit(node.value)
        self.generic_visit(node)

    def _loops_first(self, node: ast.ListComp | ast.GeneratorExp) -> None:
        for child in (*node.generators, node.elt):
            self.visit(child)

    visit_Assign = visit_AnnAssign = visit_NamedExpr = _value_first
    visit_ListComp = visit_GeneratorExp = _loops_first


@functools.lru_cache(maxsize=1024)
def _free_paths(source: str) -> tuple[tuple[str, ...], ...]:
    finder = _FreePaths()
    finder.visit(ast.parse(source))
    return tuple(finder.paths)


def references(fn: JITCallable) -> list[Reference]:
    cells = dict(zip(fn.fn.__code__.co_freevars, fn.fn.__closure__ or (), strict=True))
    found: dict[tuple[str, ...], Reference] = {}
    for path in _free_paths(fn.src):
        steps = [watch(cells[path[0]]) if path[0] in cells else watch(fn.__globals__, path[0])]
        while len(steps) < len(path) and is_users_module(module := steps[-1][2]):
            getattr(module, path[len(steps)], None)  # a lazy module fills its dict on first access
            steps.append(watch(vars(module), path[len(steps)]))
        if steps[-1][2] is not MISSING:
            name, rest = path[: len(steps)], frozenset(path[len(steps) :])
            found[name] = Reference(name, tuple(steps), rest | found[name].attributes if name in found else rest)
    return list(found.values())


class ParsedFunction:
    """A jit function's syntax tree, and the values that its source reads from outside."""

    def __init__(self, fn: JITCallable) -> None:
        self.tree: ast.FunctionDef = fn.parse().body[0]
        self.outside = {found.path: found.value for found in references(fn)}

    def resolve(self, node: ast.expr, variables: Container[str], default: Any = None) -> Any:
        """The outside value for a dotted name. `variables` are the local names, which hide any such."""
        path = dotted_path(node) or ()
        for length in range(len(path), 0, -1):
            if path[0] not in variables and path[:length] in self.outside:
                found = self.outside[path[:length]]
                return functools.reduce(lambda owner, name: getattr(owner, name, None), path[length:], found)
        return default


def inlined_scope(fn: JITCallable) -> dict[str, Any]:
    """The names that the compiler's front end may look up, with jit functions in place of operators."""
    scope: dict[str, Any] = type(fn).get_capture_scope(fn)
    roots = {reference.path[0] for reference in references(fn) if reference.is_inlined}
    return scope | {name: inlined_deeply(scope[name]) for name in roots}


def captures(
    fn: JITCallable, excerpt: Callable[[ModuleType], Any]
) -> tuple[dict[str, Any], dict[str, Any], list[tuple[Any, str, Any]]]:
    """The globals, closure cells and (module, name, value) attributes that a copy of the function needs.

    A user's module of which only attributes are used is replaced by `excerpt(module)`.
    """
    names: dict[str, Any] = {}
    cells: dict[str, Any] = {}
    members = []
    found = references(fn)
    used_whole = {id(reference.value) for reference in found}
    for reference in found:
        real = [inlined(value) for _, _, value in reference.steps]
        values = [excerpt(value) if is_users_module(value) and id(value) not in used_whole else value for value in real]
        (cells if reference.from_closure else names)[reference.path[0]] = values[0]
        steps = zip(real, values, reference.path[1:], values[1:], strict=False)
        members += [(owner, name, value) for module, owner, name, value in steps if owner is not module]
    return names, cells, members
