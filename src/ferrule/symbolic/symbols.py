"""Symbolic numbers. Arithmetic on one builds an expression, and testing one is a branch."""

import dis
import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple, cast

from ferrule.symbolic.expressions import INT64, Node, apply, constant, negation
from ferrule.symbolic.trace import OWN_PACKAGES, Inexpressible, active, current, package_of
from ferrule.triton_api import sources

_ADVICE = "Use Python's operators on it, or assert its value first"


def node_of(value: Any) -> Node:
    if type(value) is Symbol:
        return value.node
    if type(value) is int and value in INT64:
        return constant(value)
    if isinstance(value, numbers.Integral) and int(value) not in INT64:
        raise Inexpressible(f"{value} does not fit in 64 bits")
    return constant(
        value if isinstance(value, bool) else int(value) if isinstance(value, numbers.Integral) else float(value)
    )


def value_of(node: Node) -> Any:
    return node.value if node.is_constant else Symbol(node)


def real(node: Node) -> Node:
    return node if node.kind is float else apply("to_real", node)


def _operator(on_integers: Callable[..., Node] | str | None, on_reals: Callable[..., Node] | str | None) -> Any:
    def operate(left: Any, right: Any) -> Any:
        if not all(type(each) in (Symbol, int) or isinstance(each, numbers.Real) for each in (left, right)):
            return NotImplemented
        nodes = [node_of(left), node_of(right)]
        is_real = on_integers is None or any(each.kind is float for each in nodes)
        if not (how := on_reals if is_real else on_integers):
            raise Inexpressible("of the operators, floats have only +, -, *, /, ** and comparisons")
        nodes = list(map(real, nodes)) if is_real else nodes
        return value_of(apply(how, *nodes) if isinstance(how, str) else how(*nodes))

    return operate


def _both_ways(operate: Any) -> tuple[Any, Any]:
    return operate, lambda right, left: operate(left, right)


def _comparison(compare: Any) -> Any:
    """The user's code gets a real bool, and so a branch, since a symbol would fail `is True`."""

    def operate(left: Any, right: Any) -> Any:
        outcome = compare(left, right)
        is_users = active() and package_of(sys._getframe(1)) not in OWN_PACKAGES
        return bool(outcome) if is_users and is_symbol(outcome) else outcome

    return operate


def _integer_power(base: Node, exponent: Node) -> Node:
    if base.is_constant and base.value == 2:
        return apply("shift_left", constant(1), exponent)
    count = exponent.value if exponent.is_constant else Symbol(exponent)._concrete("an exponent")
    if count < 0:
        return apply("real_power", real(base), real(constant(count)))
    if count >= 64:
        raise Inexpressible(f"a power of {count} does not fit in 64 bits")
    return functools.reduce(functools.partial(apply, "multiply"), [base] * count, constant(1))


def _set_searched(frame: FrameType) -> Any:
    """The set, if the frame is at `n in {16, 32}` or `n in SIZES`. Python hashes `n` there, and compares it later."""
    for before, step in itertools.pairwise(dis.get_instructions(frame.f_code)):
        if step.offset == frame.f_lasti and step.opname == "CONTAINS_OP" and not step.is_jump_target:
            scopes = {"LOAD_GLOBAL": frame.f_globals, "LOAD_FAST": frame.f_locals, "LOAD_DEREF": frame.f_locals}
            found = scopes[before.opname].get(before.argval) if before.opname in scopes else before.argval
            if isinstance(found, set | frozenset | dict) and all(type(each) is int for each in found):
                return found
    return None


_equal = _operator(lambda a, b: apply("equal", *((b, a) if a.is_constant else (a, b))), "real_equal")
_unequal = _operator(lambda a, b: negation(apply("equal", a, b)), lambda a, b: negation(apply("real_equal", a, b)))
_at_most = _operator(
    lambda a, b: negation(apply("less", b, a)),
    lambda a, b: apply("bit_or", apply("real_less", a, b), apply("real_equal", a, b)),
)


class Symbol:
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to these

    def __init__(self, node: Node) -> None:
        self.node = node
        self._hashed: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, or code that checks for an int would take another branch than in Python."""
        return self.node.kind

    __add__, __radd__ = _both_ways(_operator("add", "real_add"))
    __sub__, __rsub__ = _both_ways(_operator("subtract", "real_subtract"))
    __mul__, __rmul__ = _both_ways(_operator("multiply", "real_multiply"))
    __truediv__, __rtruediv__ = _both_ways(_operator(None, "real_divide"))
    __floordiv__, __rfloordiv__ = _both_ways(_operator("divide", None))
    __mod__, __rmod__ = _both_ways(_operator("modulo", None))
    __pow__, __rpow__ = _both_ways(_operator(_integer_power, "real_power"))
    __and__, __rand__ = _both_ways(_operator("bit_and", None))
    __or__, __ror__ = _both_ways(_operator("bit_or", None))
    __xor__, __rxor__ = _both_ways(_operator("bit_xor", None))
    __lshift__, __rlshift__ = _both_ways(_operator("shift_left", None))
    __rshift__, __rrshift__ = _both_ways(_operator("shift_right", None))
    __lt__, __gt__ = map(_comparison, _both_ways(_operator("less", "real_less")))
    __le__, __ge__ = map(_comparison, _both_ways(_at_most))
    __ne__ = _comparison(_unequal)

    @_comparison
    def __eq__(self, other: object) -> Any:
        # A symbol that is a key in the program's own cache outlives the trace.
        return self._hashed == other if self._hashed is not None and not active() else _equal(self, other)

    def __hash__(self) -> int:
        if (members := _set_searched(sys._getframe(1))) is not None:
            return hash(next((each for each in sorted(members) if self == each), None))
        self._hashed = self._concrete("used as a key")
        return hash(self._hashed)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self * 1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return Symbol(apply("real_abs", self.node)) if self.node.kind is float else select(self < 0, -self, self)

    def __floor__(self) -> Any:
        return Symbol(apply("floor", self.node)) if self.node.kind is float else self

    def __ceil__(self) -> Any:
        return -(-self).__floor__()

    def bit_length(self) -> Any:
        return Symbol(apply("bit_length", self.node))

    def __bool__(self) -> bool:
        return current().holds(self.node if self.node.kind is bool else node_of(self != 0))

    def _is_listed(self) -> bool:
        path = current()
        return path.known(self.node) is not None or path.listed(self.node) is not None

    def _concrete(self, use: str) -> Any:
        if not self._is_listed():
            raise Inexpressible(f"{self} is {use}, which needs its value. {_ADVICE}")
        return current().pin(self.node, str(self))

    def __int__(self) -> int:
        return int(self._concrete("given to int()"))

    def __float__(self) -> float:
        return float(self._concrete("given to float() or to a function of `math`"))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._concrete("rounded"), digits) if self.node.kind is float or digits else self

    def __index__(self) -> int:
        """Torch calls this before it hands `torch.empty` to the tracer, which then withdraws the deferred error."""
        if self.node.kind is float:
            raise TypeError(f"{self} is a float, where an integer is needed")
        if self._is_listed():
            return int(self)
        frame = sys._getframe(1)
        complaint = Inexpressible(f"{self} is used as a count or an index, which needs its value. {_ADVICE}", frame)
        current().conversions.append((frame, frame.f_lasti, complaint))
        return 1

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, specification: str) -> str:
        """A name in place of the value does for a log or an error's message, but could mislead any other code."""
        name, frame = self.node.text(), sys._getframe(1)
        while frame.f_code.co_name in ("__repr__", "__format__") and package_of(frame) == "ferrule":
            assert frame.f_back
            frame = frame.f_back
        if (path := active()) and package_of(frame) not in ("ferrule", "logging"):
            if (value := path.known(self.node)) is not None:
                return format(self.node.kind(value), specification)
            advice = "Assert its value first, or leave the formatting to `logging`"
            path.made_text = Inexpressible(f"{name} is turned into text, which needs its value. {advice}", frame)
        return name

    def __copy__(self) -> "Symbol":
        return self

    def __deepcopy__(self, memo: object) -> "Symbol":
        return self


def is_symbol(value: Any) -> bool:
    return type(value) is Symbol


def as_float(value: Any) -> float:
    """`float(value)`, but a symbol stays one."""
    return cast(float, value * 1.0) if is_symbol(value) else float(value)


def select(condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`. Like the next five functions, it takes no branch on symbols."""
    if not is_symbol(condition):
        return yes if condition else no
    return value_of(apply("select", *map(node_of, (condition, yes, no))))


def minimum(a: int, b: int) -> int:
    return cast(int, select(a < b, a, b))


def maximum(a: int, b: int) -> int:
    return cast(int, select(a < b, b, a))


def every(conditions: Iterable[Any]) -> Any:
    return functools.reduce(lambda a, b: a & b, conditions, True)


def some(conditions: Iterable[Any]) -> Any:
    return functools.reduce(lambda a, b: a | b, conditions, False)


def never(condition: Any) -> Any:
    return value_of(negation(node_of(condition)))


def require(condition: Any, why: str = "", shown: Any = None) -> None:
    current().require(node_of(condition), why, shown.node if is_symbol(shown) else None)


def typical_value(symbol: Any) -> Any:
    """An example's value, with no condition on it. For choices that affect only speed."""
    return current().typical(symbol.node)


class Unsigned(NamedTuple):
    """An integer that may be past 2**63, and so can only be passed on. The node holds its bits."""

    node: Node


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to each leaf of nested tuples."""
    if not isinstance(value, tuple) or isinstance(value, Unsigned):
        return function(value)
    items = [mapped(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def pinned(name: str, value: Any) -> Any:
    """Replaces each symbol with a number, as a cache key or a compile-time constant needs."""

    def pin(leaf: Any) -> Any:
        if isinstance(leaf, sources.constexpr):
            return sources.constexpr(pinned(name, leaf.value))
        if isinstance(leaf, Unsigned):
            return current().pin(leaf.node, name) % 2**64
        return current().pin(leaf.node, name) if is_symbol(leaf) else leaf

    return mapped(pin, value) if active() else value
