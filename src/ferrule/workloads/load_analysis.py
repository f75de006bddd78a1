"""Finds how a kernel uses the values that it loads, from its source and one call's scalar arguments.

A load is *structural*, a length or an offset, only on evidence: its value bounds a loop, limits an `arange` in the mask
of a memory access, is the shape of a block pointer or descriptor, is the start of a run whose length is loaded, or only
says how many programs have work. Code that the analysis does not understand gives no evidence, so it errs towards
calling a value the user's data.
"""

import ast
import math
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ferrule.launch.arguments import pointers
from ferrule.launch.spans import reach
from ferrule.triton_api import JITFunction, sources
from ferrule.triton_api.references import ParsedFunction, as_jit_callable, is_library
from ferrule.workloads.linear_forms import (
    UNKNOWN,
    Item,
    Lanes,
    Value,
    added,
    between,
    either,
    known,
    monotone,
    opaque,
    scaled,
    single,
)

_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_EQUALITIES = {ast.Eq: operator.eq, ast.Is: operator.eq, ast.NotEq: operator.ne, ast.IsNot: operator.ne}
_RANGES = ("range", "static_range")
_CASTS = ("to", "cast")
_UNCHANGED = ("multiple_of", "max_contiguous", "max_constancy", "broadcast_to", "expand_dims", "reshape", "constexpr")
_MONOTONE = ("cdiv", "minimum", "maximum", "clamp")
_NEVER_NEGATIVE = ("abs", "exp", "exp2", "sigmoid", "softmax")
_NEED_POSITIVE = ("log", "log2", "log10", "sqrt", "sqrt_rn", "rsqrt", "rsqrt_rn", "pow", "lgamma")
_TYPE_ATTRIBUTES = ("dtype", "type", "shape", "numel", "block_shape")


@dataclass(eq=False)
class Load:
    """One load in the source. It may read the elements `start`, `start + step` and so on of a tensor's span."""

    start: int = 0
    step: int = 1  # 0 for one element
    stop: int | None = None
    is_structural: bool = False
    is_index: bool = False
    comparisons: set[ast.Compare] = field(default_factory=set)
    compared_with: set[int] = field(default_factory=set)
    lowest: int = 0  # values outside these limits would address no element
    highest: float = math.inf
    selects: set["Load"] = field(default_factory=set)  # the loads whose addresses depend on this one
    scatters: bool = False  # a store's address depends on it
    overlaps: bool = False  # stores for adjacent values may overlap


@dataclass
class Usage:
    """The analysis's result, by the ids of the call's tensors."""

    loads: dict[int, list[Load]] = field(default_factory=dict)
    positive: set[int] = field(default_factory=set)  # a negative element could reach a logarithm or a root


class _Analysis:
    def __init__(self) -> None:
        self.usage = Usage()
        self.spans: dict[int, int] = {}  # in elements
        self.ragged: set[Hashable] = set()  # the counters of loops with a loaded bound
        self.program_tests: set[ast.Compare] = set()  # each `if` that orders a program id and a loaded value
        self._loads: dict[Hashable, Load] = {}
        self._parsed: dict[int, ParsedFunction] = {}

    def parse(self, fn: JITFunction) -> ParsedFunction:
        if id(fn) not in self._parsed:
            self._parsed[id(fn)] = ParsedFunction(fn)
        return self._parsed[id(fn)]

    def argument(self, value: Any) -> Item:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.argument, value))
        for _, base in pointers({"": value}):
            if base is value and isinstance(base, torch.Tensor):
                self.spans[id(base)] = reach(base.shape, base.stride())[1] + 1
            is_recast = base is not value and hasattr(value, "data_ptr")
            return Value(tensors=frozenset({id(base)}), is_recast=is_recast)
        return known(value.value if isinstance(value, sources.constexpr) else value)

    def load(self, place: Hashable, pointer: Value) -> Value:
        start, step = pointer.constant, math.gcd(*pointer.terms.values())
        if is_vague := pointer.is_recast or len(pointer.tensors) != 1:
            start, step = 0, 1
        elif step and (start < 0 or min(pointer.terms.values()) < 0):
            start %= step
        load = self._loads.setdefault((place, pointer.tensors), Load(start, step))
        load.start, load.step = min(load.start, start), math.gcd(load.step, step, load.start - start)
        for index in pointer.loads:
            index.selects.add(load)
        for tensor in pointer.tensors:
            if load not in (loads := self.usage.loads.setdefault(tensor, [])):
                loads.append(load)
        own = frozenset({load})
        return Value(terms={load: 1}, loads=own, whole=frozenset() if is_vague else own, signed=pointer.tensors)

    def access(self, pointer: Value, mask: Value, *, stores: bool) -> None:
        _mark_structural(frozenset(load for load, _ in mask.bounds))
        runs = self.ragged | {lanes for _, lanes in mask.bounds}
        for load in pointer.loads:
            scale = pointer.terms.get(load, 0)
            beside = {symbol for symbol, each in pointer.terms.items() if each == scale and symbol is not load}
            load.is_index = True
            load.is_structural |= bool(beside & runs) and load in pointer.whole
            load.scatters |= stores
            load.overlaps |= stores and (bool(beside) or not scale)
            if scale > 0 and not pointer.is_recast:
                load.lowest = max(load.lowest, -(pointer.constant // scale))
                for span in filter(None, map(self.spans.get, pointer.tensors)):
                    load.highest = min(load.highest, (span - 1 - pointer.constant) // scale)


def _mark_structural(loads: frozenset[Load]) -> None:
    for load in loads:
        load.is_structural = True


def _is_call(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == name


def _outside_loads(node: ast.AST) -> Iterator[ast.AST]:
    if not _is_call(node, "load"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_loads(child)


def _names(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in _outside_loads(node) if isinstance(each, ast.Name)}


def _counters(loop: ast.While) -> set[str]:
    """The variables that the loop assigns a sum or a difference."""
    found = set[str]()
    for node in ast.walk(loop):
        if isinstance(node, ast.Assign | ast.AugAssign) and any(
            isinstance(each, ast.Add | ast.Sub) for each in _outside_loads(node)
        ):
            found |= _names(*node.targets) if isinstance(node, ast.Assign) else _names(node.target)
    return found


class _Function:
    """One call of one function. `path` is the chain of calls that led to it."""

    def __init__(self, analysis: _Analysis, fn: JITFunction, given: dict[str, Item], path: tuple[Any, ...]) -> None:
        self.analysis, self.path = analysis, path
        self.source = analysis.parse(fn)
        self.variables = {name: given.get(name, opaque((path, name))) for name in fn.arg_names}
        self.returned: Item | None = None

    def run(self) -> Item:
        self.block(self.source.tree.body)
        return known(None) if self.returned is None else self.returned

    def place(self, node: ast.AST) -> Hashable:
        return self.path, id(node)

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def meet(self, node: ast.AST, others: dict[str, Item]) -> None:
        for name, other in others.items():
            self.variables[name] = either((self.place(node), name), self.variables.get(name, other), other)

    def assign(self, target: ast.AST, item: Item) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = item
        elif isinstance(target, ast.Tuple | ast.List):
            matches = isinstance(item, tuple) and len(item) == len(target.elts)
            for index, inner in enumerate(target.elts):
                self.assign(inner, item[index] if matches else opaque(self.place(inner), item))  # type: ignore[index]
        elif isinstance(target, ast.Attribute | ast.Subscript):
            self.assign(target.value, opaque(self.place(target), self.item(target.value), item))

    def statement(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            item = self.item(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self.assign(target, item)
        elif isinstance(node, ast.AugAssign):
            self.assign(node.target, self.arithmetic(node, node.target, node.value))
        elif isinstance(node, ast.Return) and node.value:
            item = self.item(node.value)
            self.returned = item if self.returned is None else either(self.place(node), self.returned, item)
        elif isinstance(node, ast.If):
            self.branch(node)
        elif isinstance(node, ast.For | ast.While):
            self.loop(node)
        elif isinstance(node, ast.expr):
            self.item(node)
        else:
            for child in ast.iter_child_nodes(node):
                self.statement(child)

    def branch(self, node: ast.If) -> None:
        if isinstance(test := self.value(node.test).literal, int | None):
            return self.block(node.body if test else node.orelse)
        if isinstance(node.test, ast.Compare) and isinstance(node.test.ops[0], _ORDERINGS):
            a, b = self.value(node.test.left), self.value(node.test.comparators[0])
            if any(side.by_program and not side.loads and other.whole for side, other in ((a, b), (b, a))):
                self.analysis.program_tests.add(node.test)
        before = dict(self.variables)
        self.block(node.body)
        taken, self.variables = self.variables, before
        self.block(node.orelse)
        self.meet(node, taken)

    def loop(self, node: ast.For | ast.While) -> None:
        for _ in range(2):  # the second pass sees loop-carried values
            before = dict(self.variables)
            if isinstance(node, ast.For):
                self.assign(node.target, self.value(node.iter))
            else:
                self.condition(node)
            self.block(node.body)
            self.meet(node, before)

    def condition(self, loop: ast.While) -> None:
        """Only a counter's limits are lengths. In `while bits > 0` or `while key < token`, a value may be anything."""
        self.item(loop.test)
        for test in ast.walk(loop.test):
            if isinstance(test, ast.Compare) and isinstance(test.ops[0], _ORDERINGS):
                sides = test.left, test.comparators[0]
                if _names(*sides) & _counters(loop) and not any(isinstance(side, ast.Constant) for side in sides):
                    _mark_structural(between(*map(self.value, sides)))

    def value(self, node: ast.AST) -> Value:
        return single(self.place(node), self.item(node))

    def outside_value(self, node: ast.expr) -> Any:
        return self.source.resolve(node, self.variables, UNKNOWN)

    def item(self, node: ast.AST) -> Item:
        place = self.place(node)
        if isinstance(node, ast.Constant):
            return known(node.value)
        if isinstance(node, ast.Name) and node.id in self.variables:
            return self.variables[node.id]
        if isinstance(node, ast.Name | ast.Attribute) and (found := self.outside_value(node)) is not UNKNOWN:
            return self.analysis.argument(found)
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(self.item, node.elts))
        if isinstance(node, ast.Attribute):
            owner = self.item(node.value)
            if node.attr in getattr(owner, "_fields", ()):
                return getattr(owner, node.attr)  # type: ignore[no-any-return]
            return opaque(place) if node.attr in _TYPE_ATTRIBUTES else opaque(place, owner)
        if isinstance(node, ast.Subscript):
            owner, index = self.item(node.value), self.value(node.slice).literal
            is_item = isinstance(owner, tuple) and isinstance(index, int) and -len(owner) <= index < len(owner)
            return owner[index] if is_item else single(place, owner)  # type: ignore[index]
        if isinstance(node, ast.BinOp):
            return self.arithmetic(node, node.left, node.right)
        if isinstance(node, ast.UnaryOp):
            operand = self.value(node.operand)
            if isinstance(node.op, ast.Not) and isinstance(operand.literal, int | None):
                return known(not operand.literal)
            return scaled(operand, -1) if isinstance(node.op, ast.USub) else opaque(place, operand)
        if isinstance(node, ast.Compare):
            return self.comparison(node)
        if isinstance(node, ast.IfExp):
            if isinstance(test := self.value(node.test).literal, int | None):
                return self.item(node.body if test else node.orelse)
            return either(place, self.item(node.body), self.item(node.orelse))
        if isinstance(node, ast.Call):
            return self.call(node)
        for inner in getattr(node, "generators", ()):
            self.assign(inner.target, self.value(inner.iter))
        return opaque(place, *map(self.item, ast.iter_child_nodes(node)))

    def arithmetic(self, node: ast.BinOp | ast.AugAssign, left: ast.expr, right: ast.expr) -> Value:
        a, b, place = self.value(left), self.value(right), self.place(node)
        if isinstance(node.op, ast.Add | ast.Sub):
            return added(a, b if isinstance(node.op, ast.Add) else scaled(b, -1))
        if isinstance(node.op, ast.Mult):
            for factor, other in ((a, b), (b, a)):
                if isinstance(factor.literal, int):
                    return scaled(other, factor.literal)
            is_square = ast.dump(left) == ast.dump(right)
            return replace(monotone(place, a, b), signed=frozenset() if is_square else a.signed | b.signed)
        return monotone(place, a, b) if isinstance(node.op, ast.FloorDiv) else opaque(place, a, b)

    def comparison(self, node: ast.Compare) -> Value:
        a, b, *_ = map(self.value, (node.left, *node.comparators))
        equality, bounds = _EQUALITIES.get(type(node.ops[0])), set[tuple[Load, Lanes]]()
        if equality and all(isinstance(side.literal, int | str | None) for side in (a, b)):
            return known(equality(a.literal, b.literal))
        for side, other in ((a, b), (b, a)):
            for load in side.loads:
                load.comparisons.add(node)
                if isinstance(other.literal, int):
                    load.compared_with.add(other.literal)
            if isinstance(node.ops[0], _ORDERINGS) and side.whole and not side.lanes:
                # In `start + lanes < end` both are offsets.
                bounds |= {(load, lanes) for load in between(other, side) for lanes in other.lanes}
        return replace(opaque(self.place(node)), bounds=frozenset(bounds))

    def call(self, node: ast.Call) -> Item:
        place, callee = self.place(node), self.outside_value(node.func)
        items = list(map(self.item, node.args))
        named = {keyword.arg or "": self.item(keyword.value) for keyword in node.keywords}
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        is_method = callee is UNKNOWN and isinstance(node.func, ast.Attribute)
        fn = as_jit_callable(callee)
        if isinstance(fn, JITFunction) and not is_library(fn):
            is_spread = "" in named or any(isinstance(each, ast.Starred) for each in node.args)
            if not is_spread and len(items) <= len(fn.arg_names) and id(node) not in self.path:
                given = {p.name: self.analysis.argument(p.default) for p in fn.params if p.has_default}
                given |= dict(zip(fn.arg_names, items, strict=False)) | named
                return _Function(self.analysis, fn, given, (*self.path, id(node))).run()
            return self.unknown(place, (*items, *named.values()))
        if callee is UNKNOWN and not is_method and name in ("min", "max"):  # Python's, since Triton's are reductions
            return monotone(place, *items)
        if name == "sum" and node.args and _is_call(node.args[0], "where"):  # which picks one lane's value
            return replace(monotone(place, items[0]), lanes=frozenset())
        if is_method:
            items.insert(0, self.item(node.func.value))  # type: ignore[attr-defined]
        values = [single((place, index), item) for index, item in enumerate(items)]
        keywords = {key: single((place, key), item) for key, item in named.items()}
        if result := self.operation(getattr(callee, "__name__", name), place, values, keywords, is_method=is_method):
            return result
        return self.unknown(place, (*items, *named.values()))

    def unknown(self, place: Hashable, items: tuple[Item, ...]) -> Value:
        """An unknown call. Given a pointer, it may access any element, with its other arguments as indices."""
        result = opaque(place, items)
        if not result.tensors:
            return result
        vague = replace(result, is_recast=True, bounds=frozenset())
        self.analysis.access(vague, Value(), stores=True)
        return opaque(place, vague, self.analysis.load(place, vague))

    def operation(
        self, name: str, place: Hashable, values: list[Value], keywords: dict[str, Value], *, is_method: bool
    ) -> Value | None:
        def operand(index: int, keyword: str) -> Value:
            return values[index] if index < len(values) else keywords.get(keyword, Value())

        analysis, everything, first = self.analysis, (*values, *keywords.values()), operand(0, "pointer")
        if name in ("load", "store") or name.startswith("atomic_"):
            mask = operand(1 if name == "load" else 2, "mask")
            if is_method and name == "load" and not mask.bounds:  # a descriptor, with its offsets
                first = opaque(place, first, operand(1, "offsets"))
            elif is_method and name == "store" and len(values) == 3 and not mask.bounds:
                first = opaque(place, first, values[1])
            analysis.access(first, mask, stores=name == "store")
            return known(None) if name == "store" else analysis.load(place, first)
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            if lengths := operand(1, "shape").whole:  # and the block's offsets are positions within them
                _mark_structural(lengths | operand(3, "offsets").whole)
            return added(operand(0, "base"), opaque(place, operand(3, "offsets")))
        if name == "advance":
            return added(first, opaque(place, operand(1, "offsets")))
        if name == "arange":
            return Value(terms={Lanes(place): 1}, lanes=frozenset({Lanes(place)}))
        if name == "program_id":
            return Value(terms={place: 1}, by_program=True)
        if name in _RANGES:
            start, end = values[:2] if len(values) > 1 else (known(0), first)
            if limits := between(start, end):
                _mark_structural(limits)
                analysis.ragged.add(place)
            return added(start, opaque(place))
        if name in _CASTS:
            return replace(first, is_recast=bool(first.tensors))
        if name in _UNCHANGED:
            return first
        if name == "where" and len(values) == 3:
            # A constant is the usual stand-in for a value that is masked off.
            chosen = [value for value in values[1:] if value.literal is UNKNOWN] or values[1:]
            return single(place, either(place, chosen[0], chosen[-1]))
        if name in _NEED_POSITIVE:
            analysis.usage.positive |= first.signed
        if name in _NEVER_NEGATIVE:
            return replace(opaque(place, everything), signed=frozenset())
        return monotone(place, everything) if name in _MONOTONE else None


def usage_of(fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Usage:
    """A parameter that is not passed may have any value, since a config or a heuristic may replace its default."""
    analysis, arguments = _Analysis(), dict(zip(fn.arg_names, args, strict=False)) | kwargs
    _Function(analysis, fn, {name: analysis.argument(value) for name, value in arguments.items()}, ()).run()
    for loads in analysis.usage.loads.values():
        for load in loads:  # an id that picks its program is compared twice, or is an index too
            if len(load.comparisons) == 1 and load.comparisons <= analysis.program_tests and not load.is_index:
                load.is_structural = True
        # A tile schedule pairs each offset with the number of its sequence, and is only valid with both.
        if any(load.is_structural for load in loads):
            _mark_structural(frozenset(load for load in loads if any(each.is_structural for each in load.selects)))
    # ferrule's own kernels name a tensor that starts with a schedule, and the parameter that says where that ends.
    if declared := getattr(fn, "_ferrule_schedule", None):
        table, end = id(arguments[declared[0]]), arguments[declared[1]]
        rest = [load for load in analysis.usage.loads.get(table, ()) if load.start >= end and not load.is_structural]
        analysis.usage.loads[table] = [Load(stop=end, is_structural=True), Load(end), *rest]
    return analysis.usage
