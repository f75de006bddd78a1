"""Expressions of a call's inputs. Each operation is a method of `Arithmetic` in cpp/include/ferrule/plan.hpp."""

import math
import operator
import struct
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

Number = bool | int | float
INT64 = range(-(2**63), 2**63)


class Operation(NamedTuple):
    apply: Callable[..., Any]
    text: str
    kind: type | None = None  # the result's type, if it is not the last operand's


def word_of(number: Number) -> int:
    """A number's 64 bits, as the signed integer that the runtime holds."""
    if isinstance(number, float):
        return int(struct.unpack("q", struct.pack("d", number))[0])
    return number - 2**64 * (number >= 2**63)


def _shifted_left(number: int, places: int) -> int:
    return number << min(places, 64)


def _reciprocal(size: int) -> int:
    """The multiplier of `codegen.traversal.divisor` for 64 bits, as a signed word."""
    return word_of((((1 << (size - 1).bit_length()) - size) << 64) // (size if size > 0 else 0) + 1)


# In the order of FERRULE_OPERATIONS. Bundles name them, so none may change its meaning.
OPERATIONS = {
    "add": Operation(operator.add, "({} + {})", int),
    "subtract": Operation(operator.sub, "({} - {})", int),
    "multiply": Operation(operator.mul, "({} * {})", int),
    "divide": Operation(operator.floordiv, "({} // {})", int),
    "modulo": Operation(operator.mod, "({} % {})", int),
    "bit_and": Operation(operator.and_, "({} & {})"),
    "bit_or": Operation(operator.or_, "({} | {})"),
    "bit_xor": Operation(operator.xor, "({} ^ {})"),
    "shift_left": Operation(_shifted_left, "({} << {})", int),
    "shift_right": Operation(operator.rshift, "({} >> {})", int),
    "bit_length": Operation(int.bit_length, "{}.bit_length()", int),
    "reciprocal": Operation(_reciprocal, "reciprocal({})", int),
    "equal": Operation(operator.eq, "({} == {})", bool),
    "less": Operation(operator.lt, "({} < {})", bool),
    "select": Operation(lambda condition, yes, no: yes if condition else no, "({1} if {0} else {2})"),
    "to_real": Operation(float, "float({})", float),
    "floor": Operation(math.floor, "floor({})", int),
    "real_add": Operation(operator.add, "({} + {})"),
    "real_subtract": Operation(operator.sub, "({} - {})"),
    "real_multiply": Operation(operator.mul, "({} * {})"),
    "real_divide": Operation(operator.truediv, "({} / {})"),
    "real_power": Operation(math.pow, "({} ** {})"),
    "real_abs": Operation(abs, "abs({})"),
    "real_asinh": Operation(math.asinh, "asinh({})"),
    "real_equal": Operation(operator.eq, "({} == {})", bool),
    "real_less": Operation(operator.lt, "({} < {})", bool),
}
# Each operation's identity element, on the right and on the left.
_NEUTRAL = {
    "add": (0, 0),
    "subtract": (0, None),
    "multiply": (1, 1),
    "divide": (1, None),
    "shift_left": (0, None),
    "bit_or": (0, 0),
}


class Node:
    """An interned expression, so equal ones are one object. `value` is a constant's value or an input's name."""

    __slots__ = ("__weakref__", "kind", "operands", "operation", "subject", "value")

    def __init__(self, operation: str, kind: type, operands: tuple["Node", ...], value: Any) -> None:
        self.operation, self.kind, self.operands, self.value = operation, kind, operands, value
        subjects = {each.subject for each in operands} - {None}
        # The smallest subexpression that alone determines this node.
        self.subject: Node | None = None if self.is_constant else subjects.pop() if len(subjects) == 1 else self

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    def text(self, depth: int = 4) -> str:
        if not self.operands:
            return str(self.value)
        shown = (each.text(depth - 1) for each in self.operands)
        return OPERATIONS[self.operation].text.format(*shown) if depth else "..."


Values = dict[Node, Any]  # None stands for a value that is unknown, or that faults
_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


def _node(operation: str, kind: type, operands: tuple[Node, ...] = (), value: Any = None) -> Node:
    key = operation, kind, operands, repr(value)
    return _nodes.get(key) or _nodes.setdefault(key, Node(operation, kind, operands, value))


def constant(value: Number) -> Node:
    return _node("constant", type(value), value=value)


def variable(name: str, kind: type = int) -> Node:
    return _node("input", kind, value=name)


TRUE, FALSE = constant(True), constant(False)
# The first two inputs of every program, which the runtime supplies.
WORKSPACE, MULTIPROCESSORS = variable("the workspace"), variable("the number of multiprocessors")


def _computed(operation: str, values: list[Any]) -> Any:
    try:
        result = OPERATIONS[operation].apply(*values)
    except (ArithmeticError, ValueError):
        return None
    return result if isinstance(result, float) or result in INT64 else None


def apply(operation: str, *operands: Node) -> Node:
    first, last = operands[0], operands[-1]
    kinds = {each.kind for each in operands[operation == "select" :]}
    kind = OPERATIONS[operation].kind or (last.kind if len(kinds) == 1 else int)
    if all(each.is_constant for each in operands):
        if (value := _computed(operation, [each.value for each in operands])) is not None:
            return constant(kind(value))
    elif operation == "select" and (first.is_constant or operands[1] is last):
        return operands[1] if first.is_constant and first.value else last
    elif operation in ("equal", "less") and first is last:
        return constant(operation == "equal")
    elif operation in ("divide", "modulo") and last.is_constant and last.value > 1 and last.value.bit_count() == 1:
        masks = operation == "modulo"  # both round down, as Python's division does
        return (
            apply("bit_and", first, constant(last.value - 1))
            if masks
            else apply("shift_right", first, constant(last.value.bit_length() - 1))
        )
    elif operation in _NEUTRAL or (operation == "bit_and" and kind is bool):
        neutral = _NEUTRAL.get(operation, (True, True))
        for fixed, other, value in ((last, first, neutral[0]), (first, last, neutral[1])):
            if fixed.is_constant and fixed.value == value and other.kind is kind:
                return other
            if fixed.is_constant and (kind is bool or (operation == "multiply" and fixed.value == 0)):
                return constant(kind(fixed.value))
    return _node(operation, kind, operands)


def negation(condition: Node) -> Node:
    if condition.operation == "equal" and condition.operands[1] is FALSE and condition.operands[0].kind is bool:
        return condition.operands[0]
    return apply("equal", condition, FALSE)


def parts(node: Node, known: Container[Node] = ()) -> Iterator[Node]:
    """The subexpressions in post-order, skipping the `known` ones."""
    stack, seen = [(node, False)], set[Node]()
    while stack:
        part, ready = stack.pop()
        if ready:
            yield part
        elif part not in seen and part not in known:
            seen.add(part)
            stack += [(part, True), *((each, False) for each in reversed(part.operands))]


def without_division_by_zero(node: Node) -> Node:
    """Replaces zero divisors with 1. For the arms of a `select`, which are all computed."""
    rebuilt: dict[Node, Node] = {}
    for part in parts(node):
        operands = [rebuilt[each] for each in part.operands]
        if part.operation in ("divide", "modulo"):
            operands[1] = apply("select", operands[1], operands[1], constant(1))
        rebuilt[part] = apply(part.operation, *operands) if operands else part
    return rebuilt[node]


def evaluate(node: Node, values: Values) -> Any:
    """The node's value. Every subexpression's value is cached in `values`."""
    for part in parts(node, values):
        if part.operands:
            given = [values[each] for each in part.operands]
            values[part] = None if None in given else _computed(part.operation, given)
        else:
            values[part] = part.value if part.is_constant else None
    return values[node]
