"""Abstract values for `load_analysis`: a kernel's expression as a linear form, with the loads that it comes from."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

UNKNOWN = object()


class Lanes(NamedTuple):
    """The symbol of one `arange`."""

    place: Hashable


@dataclass(frozen=True)
class Value:
    """`constant` plus each symbol of `terms` times its coefficient. For a pointer, that is its offset in elements."""

    constant: int = 0
    terms: dict[Hashable, int] = field(default_factory=dict)
    literal: Any = UNKNOWN  # the Python value, where it is known
    tensors: frozenset[int] = frozenset()  # ids of the tensors that it may point into
    is_recast: bool = False  # a pointer whose elements may not be its tensor's
    loads: frozenset[Any] = frozenset()  # the loads that it is computed from, other than through a comparison
    whole: frozenset[Any] = frozenset()  # the subset of `loads` that was not hashed, reduced or cut into bits
    lanes: frozenset[Lanes] = frozenset()
    by_program: bool = False  # whether it is computed from a program id
    bounds: frozenset[tuple[Any, Lanes]] = frozenset()  # for a mask: each load that limits an `arange`
    signed: frozenset[int] = frozenset()  # ids of the tensors whose negative elements can make it negative


# A tuple keeps its items apart, so that one item's use says nothing about another's.
Item = Value | tuple[Any, ...]


def known(literal: Any) -> Value:
    if isinstance(literal, int):
        return Value(int(literal), literal=literal)
    return Value(terms={"a constant": 1}, literal=literal)


def _flat(item: Item) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    else:
        for each in item:
            yield from _flat(each)


def monotone(symbol: Hashable, *items: Item) -> Value:
    """A result that is not linear, but is still a size if its operands are: a product, a quotient, a minimum."""
    values = list(_flat(items))
    sets: dict[str, Any] = {
        name: frozenset().union(*(getattr(value, name) for value in values))
        for name in ("tensors", "loads", "whole", "lanes", "bounds", "signed")
    }
    is_recast, by_program = any(value.is_recast for value in values), any(value.by_program for value in values)
    return Value(terms={symbol: 1}, is_recast=is_recast, by_program=by_program, **sets)


def opaque(symbol: Hashable, *items: Item) -> Value:
    return replace(monotone(symbol, *items), whole=frozenset())


def single(symbol: Hashable, item: Item) -> Value:
    return item if isinstance(item, Value) else monotone(symbol, item)


def scaled(value: Value, factor: int) -> Value:
    terms = {symbol: factor * each for symbol, each in value.terms.items() if factor}
    literal = value.literal * factor if isinstance(value.literal, int) else UNKNOWN
    return replace(value, constant=value.constant * factor, terms=terms, literal=literal)


def added(first: Value, second: Value) -> Value:
    if isinstance(first.literal, int) and isinstance(second.literal, int):
        return known(first.constant + second.constant)
    terms = {symbol: first.terms.get(symbol, 0) + second.terms.get(symbol, 0) for symbol in first.terms | second.terms}
    both, constant = monotone(None, first, second), first.constant + second.constant
    whole = frozenset(load for load in both.whole if terms.get(load) != 0)
    return replace(both, constant=constant, terms={symbol: each for symbol, each in terms.items() if each}, whole=whole)


def between(start: Value, end: Value) -> frozenset[Any]:
    """The loads that act as a range's lengths and offsets. A range of fixed length, such as `id * width` to `id * width
    + 4`, has none."""
    lengths = added(end, scaled(start, -1)).whole
    return lengths and lengths | {load for load in start.whole if start.terms.get(load) == 1}


def either(symbol: Hashable, first: Item, second: Item) -> Item:
    """The join of a variable's values where two control-flow paths meet."""
    if first is second:
        return first
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        items = [either((symbol, place), *pair) for place, pair in enumerate(zip(first, second, strict=True))]
        return getattr(first, "_make", tuple)(items)
    a, b = single(symbol, first), single(symbol, second)
    if isinstance(a.literal, int) and isinstance(b.literal, int) and a.literal == b.literal:
        return a
    terms = {each: math.gcd(a.terms[each], b.terms[each]) for each in a.terms if each in b.terms}
    terms = a.terms | b.terms | {each: step for each, step in terms.items() if a.terms[each] != b.terms[each]}
    if a.constant != b.constant:
        terms[symbol] = math.gcd(terms.get(symbol, 0), a.constant - b.constant)
    return replace(monotone(symbol, a, b), constant=min(a.constant, b.constant), terms=terms)
