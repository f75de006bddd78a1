"""Finds which parameters a kernel may read and write through, from its source.

Each variable is tagged with the parameters that it may derive from, regardless of statement order and of branches. An
unknown call counts as reading and writing all its arguments.
"""

import ast
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ferrule.launch.arguments import pointers
from ferrule.triton_api import JITFunction
from ferrule.triton_api.code import code_of
from ferrule.triton_api.references import (
    ParsedFunction,
    aggregate_class,
    as_jit_callable,
    is_extension,
    is_language_member,
    is_pointer_type,
    is_tensor_method,
    references,
)

# Tags other than parameter names.
LOADED = "<loaded>"  # comes from memory
RAW = "<raw>"  # an integer turned into a pointer: it may point anywhere
POINTER_TYPE = "<pointer type>"
NUMBER = "<number>"  # may be a loaded number, even if the same variable is a pointer elsewhere
VARYING = "<varying>"  # random, or depends on the order of atomics

Tags = frozenset[str]
_NONE: Tags = frozenset()
_TYPE_ATTRIBUTES = ("shape", "numel", "block_shape", "block_type", "element_ty")
_LOADS = ("load", "load_tensor_descriptor")
_STORES = ("store", "store_tensor_descriptor", "scatter")
_RANDOM = ("rand", "randn", "randint", "rand4x", "randn4x", "randint4x", "philox")
_OPAQUE = ("inline_asm_elementwise", "extern_elementwise")
_HARMLESS = ("range", "min", "max", "len", "int", "float", "print", "isinstance", "getattr", "hasattr", "list", "tuple")
_NARROW_TYPES = {"bfloat16": "bfloat16", "float16": "float16", "dot": "float16"}  # a dot may round to tf32


@dataclass
class Effects:
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    varying: set[str] = field(default_factory=set)  # written with values that may differ between runs
    scattered: set[str] = field(default_factory=set)  # written at addresses that may differ between runs
    roundings: set[str] = field(default_factory=set)  # narrow float types that the source mentions

    def write(self, pointer: Tags, value: Tags, mask: Tags = _NONE) -> None:
        self.writes |= pointer
        if VARYING in pointer | mask:
            self.scattered |= pointer
        if VARYING in pointer | value:
            self.varying |= pointer


class _Function:
    """One function, entered with given tags on its parameters."""

    def __init__(self, analysis: "_Analysis", fn: JITFunction, given: dict[str, Tags]) -> None:
        self.analysis, self.effects = analysis, analysis.effects
        self.source = analysis.parse(fn)
        self.variables = dict(given)
        self.returned = _NONE

    def run(self) -> Tags:
        while True:
            before = dict(self.variables)
            for statement in self.source.tree.body:
                self.statement(statement)
            if self.variables == before:
                return self.returned

    def assign(self, target: ast.AST, tags: Tags) -> None:
        for node in ast.walk(target):
            if isinstance(node, ast.Name):
                self.variables[node.id] = self.variables.get(node.id, _NONE) | tags

    def statement(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                operands = [target, node.value] if isinstance(node, ast.AugAssign) else [node.value]
                self.assign(target, self.combined(operands))
        elif isinstance(node, ast.Return):
            self.returned |= self.tags(node.value)
        elif isinstance(node, ast.expr):
            self.tags(node)
        else:
            if isinstance(node, ast.For):
                self.assign(node.target, self.tags(node.iter))
            if isinstance(node, ast.withitem) and node.optional_vars:
                self.assign(node.optional_vars, self.tags(node.context_expr))
            for child in ast.iter_child_nodes(node):
                self.statement(child)

    def combined(self, operands: Iterable[ast.AST | None]) -> Tags:
        """A pointer plus a loaded number is a pointer."""
        parts = [self.tags(operand) for operand in operands]
        return _NONE.union(*parts) - ({NUMBER} if self.has_pointer(parts) else _NONE)

    def has_pointer(self, parts: Iterable[Tags]) -> bool:
        return any(part & self.analysis.tensors and NUMBER not in part for part in parts)

    def tags(self, node: ast.AST | None) -> Tags:
        if node is None:
            return _NONE
        if isinstance(node, ast.Name):
            is_type = is_pointer_type(self.source.outside.get((node.id,)))
            return self.variables.get(node.id, frozenset({POINTER_TYPE}) if is_type else _NONE)
        if isinstance(node, ast.Call):
            return self.call(node)
        if isinstance(node, ast.BinOp):
            return self.combined([node.left, node.right])
        if isinstance(node, ast.comprehension | ast.NamedExpr):
            self.assign(node.target, self.tags(node.iter if isinstance(node, ast.comprehension) else node.value))
        tags = _NONE.union(*map(self.tags, ast.iter_child_nodes(node)))
        if isinstance(node, ast.Attribute):
            if node.attr in _NARROW_TYPES or node.attr.startswith("float8"):
                self.effects.roundings.add(_NARROW_TYPES.get(node.attr, "float8"))
            if is_pointer_type(self.outside_value(node)):
                return frozenset({POINTER_TYPE})
            if node.attr in ("dtype", "type"):
                return frozenset({POINTER_TYPE}) if tags & {RAW, *self.analysis.tensors} else _NONE
            if node.attr in _TYPE_ATTRIBUTES:
                return _NONE
        if isinstance(node, ast.Compare):
            return tags & {LOADED, VARYING}
        return tags

    def outside_value(self, node: ast.expr) -> Any:
        return self.source.resolve(node, self.variables)

    def call(self, node: ast.Call) -> Tags:
        positional = [self.tags(argument) for argument in node.args]
        named = {keyword.arg or "": self.tags(keyword.value) for keyword in node.keywords}
        receiver, callee = self.tags(node.func), self.outside_value(node.func)
        everything = receiver.union(*positional, *named.values())
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if is_language_member(callee) and not (is_extension(callee) and self.has_pointer([everything])):
            return self.operation(getattr(callee, "__name__", name), positional, named, everything)
        if isinstance(fn := as_jit_callable(callee), JITFunction):
            spread = "" in named or any(isinstance(argument, ast.Starred) for argument in node.args)
            spread |= isinstance(node.func, ast.Attribute) and bool(
                aggregate_class(self.outside_value(node.func.value))
            )
            given = dict(zip(fn.arg_names, positional, strict=False)) | named
            if spread or len(positional) > len(fn.arg_names) or fn.fn.__code__.co_flags & inspect.CO_VARARGS:
                given = dict.fromkeys(fn.arg_names, everything)
            return self.analysis.enter(fn, given)
        if callee is None and isinstance(node.func, ast.Name) and name in _HARMLESS:
            return everything
        if fn is not None:  # a constexpr function, which may return an aggregate
            self.analysis.note_aggregates(fn)
            return everything
        self.analysis.enter_methods(name, everything)
        if callee is None and isinstance(node.func, ast.Attribute) and is_tensor_method(name):
            # An aggregate's method may share its name with a tensor's, but only the former takes pointers.
            given_pointers = [part for part in (*positional, *named.values()) if self.has_pointer([part])]
            self.analysis.unknown_call(_NONE.union(*given_pointers) & self.analysis.tensors)
            return self.operation(name, [receiver, *positional], named, everything)
        return self.analysis.unknown_call(everything)

    def operation(self, name: str, positional: list[Tags], named: dict[str, Tags], everything: Tags) -> Tags:
        pointer = positional[0] if positional else everything
        value = _NONE.union(*positional[1:], *named.values())
        if name in _LOADS or name == "gather":
            self.effects.reads |= pointer
            return frozenset({LOADED, NUMBER}) | (everything if name == "gather" else everything & {VARYING})
        if name in _STORES:
            # A descriptor's store takes its offsets first, so every argument after the second counts as a mask.
            mask = _NONE.union(*positional[2:], *(tags for key, tags in named.items() if key != "value"))
            self.effects.write(pointer, value, mask)
            return _NONE
        if name.startswith("atomic_"):
            self.effects.reads |= pointer
            self.effects.write(pointer, value | ({VARYING} if name in ("atomic_xchg", "atomic_cas") else _NONE))
            return frozenset({LOADED, VARYING})
        if name in _RANDOM:
            return frozenset({VARYING})
        if name == "pointer_type":
            return frozenset({POINTER_TYPE})
        if name in ("to", "cast"):
            # Casting a pointer keeps it within its tensor. Only a loaded value or an integer can point elsewhere.
            stays_put = POINTER_TYPE not in value or self.has_pointer([pointer])
            return pointer if stays_put else pointer | {RAW}
        return self.analysis.unknown_call(everything) if name in _OPAQUE else everything


class _Analysis:
    def __init__(self, tensors: Tags) -> None:
        self.effects, self.tensors = Effects(), tensors
        self._parsed: dict[int, ParsedFunction] = {}
        self._results: dict[Any, Tags] = {}
        self._aggregates: dict[type, None] = {}

    def parse(self, fn: JITFunction) -> ParsedFunction:
        if id(fn) not in self._parsed:
            self._parsed[id(fn)] = ParsedFunction(fn)
            self.note_aggregates(fn)
        return self._parsed[id(fn)]

    def enter(self, fn: JITFunction, given: dict[str, Tags]) -> Tags:
        key = id(fn), frozenset(given.items())
        if key not in self._results:
            self._results[key] = _NONE.union(*given.values(), {LOADED})  # the result that a recursive call gets
            self._results[key] = _Function(self, fn, dict.fromkeys(fn.arg_names, _NONE) | given).run()
        return self._results[key]

    def note_aggregates(self, fn: Any) -> None:
        self._aggregates |= dict.fromkeys(filter(None, (aggregate_class(found.value) for found in references(fn))))

    def enter_methods(self, name: str, tags: Tags) -> None:
        """Analyse the method of this name in every aggregate, since the receiver's class is not known. Such a method
        may write through an address that it loads."""
        for aggregate in list(self._aggregates):
            if isinstance(method := as_jit_callable(getattr(aggregate, name, None)), JITFunction):
                self.enter(method, dict.fromkeys(method.arg_names, tags))

    def unknown_call(self, tags: Tags) -> Tags:
        self.effects.reads |= tags
        self.effects.write(tags - {VARYING}, frozenset({LOADED}))
        return tags | {LOADED}


def effects_of(fn: JITFunction, tensors: frozenset[str]) -> Effects:
    """`tensors` names the parameters that hold tensors in this call."""
    key = code_of(fn).digest, tensors
    known = vars(fn).get("_ferrule_effects")
    if known is None or known[0] != key:
        analysis = _Analysis(tensors)
        analysis.enter(fn, {name: frozenset({name}) for name in fn.arg_names})
        # A generator knows its kernel's outputs, which the analysis loses where steps are passed as arguments.
        if (outputs := getattr(fn, "_ferrule_outputs", None)) is not None:
            analysis.effects = Effects({*tensors} - outputs, {*outputs}, roundings=analysis.effects.roundings)
        known = fn._ferrule_effects = key, analysis.effects
    effects: Effects = known[1]
    return effects


def parameter_of(leaf: str) -> str:
    """`pair` for the name `pair[1]`."""
    return leaf.partition("[")[0]


def effects_of_call(fn: JITFunction, arguments: dict[str, Any]) -> Effects:
    return effects_of(fn, frozenset(parameter_of(name) for name, _ in pointers(arguments)))


def integer_addresses(fn: JITFunction, arguments: dict[str, Any]) -> set[str]:
    """The parameters that are annotated as pointers and are given an address as an integer."""
    annotated = (p.name for p in fn.params if p.annotation_type.startswith("*"))
    return {name for name in annotated if isinstance(value := arguments.get(name), int) and value}
