"""A graph as Halide expressions, with the meaning that each operation has on a GPU."""

import operator
from collections.abc import Callable, Sequence

import halide as hl

from ferrule.codegen.cpu.lowering import formats, libdevice
from ferrule.codegen.cpu.lowering.reals import Expr, Real, as_signed, as_unsigned, unsigned
from ferrule.triton_api.graphs import Graph, Node, UntranslatableError, bits_of

# Gives an input's value, from its name and dtype.
Inputs = Callable[[str, str], Expr]


def _like(x: Expr, number: int) -> Expr:
    return unsigned(x.type().bits(), number)


def _in_order(x: Expr) -> Expr:
    """Flips the sign bit, so that unsigned comparison gives the signed order."""
    return x ^ _like(x, 1 << x.type().bits() - 1)


def _negated_if(negative: Expr, x: Expr) -> Expr:
    """-x where the sign bit of `negative` is set, and x elsewhere."""
    mask = as_unsigned(as_signed(negative) >> (x.type().bits() - 1))
    return (x ^ mask) - mask


def _size(x: Expr) -> Expr:
    return _negated_if(x, x)


def _shift(direction: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def shifted(x: Expr, by: Expr) -> Expr:
        last = _like(x, x.type().bits() - 1)
        return hl.select(by <= last, direction(x, by & last), _like(x, 0))

    return shifted


def _high_product(a: Expr, b: Expr) -> Expr:
    if a.type().bits() < 64:
        wide = hl.UInt(2 * a.type().bits())
        return hl.cast(a.type(), (hl.cast(wide, a) * hl.cast(wide, b)) >> a.type().bits())
    low = unsigned(64, 2**32 - 1)
    middle = (a >> 32) * (b & low) + (((a & low) * (b & low)) >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + (((a & low) * (b >> 32) + (middle & low)) >> 32)


_ORDERS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
# Halide's quotient and remainder are 0 for a zero divisor, as the interpreter's are.
_ON_INTEGERS: dict[str, Callable[..., Expr]] = {
    **_LOGIC,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{f"icmpU{name}": order for name, order in _ORDERS.items()},
    **{f"icmpS{name}": lambda a, b, order=order: order(_in_order(a), _in_order(b)) for name, order in _ORDERS.items()},
    "icmpEQ": operator.eq,
    "icmpNE": operator.ne,
    "udiv": operator.truediv,
    "urem": operator.mod,
    "sdiv": lambda a, b: _negated_if(a ^ b, _size(a) / _size(b)),
    "srem": lambda a, b: _negated_if(a, _size(a) % _size(b)),
    "shl": _shift(operator.lshift),
    "lshr": _shift(operator.rshift),
    "ashr": lambda x, by: as_unsigned(as_signed(x) >> hl.min(by, _like(x, x.type().bits() - 1))),
    "minui": hl.min,
    "maxui": hl.max,
    "minsi": lambda a, b: _in_order(hl.min(_in_order(a), _in_order(b))),
    "maxsi": lambda a, b: _in_order(hl.max(_in_order(a), _in_order(b))),
    "iabs": _size,
    "umulhi": _high_product,
}
_FLOAT_TESTS: dict[str, Callable[[Real, Real], Expr]] = {
    **{f"fcmpO{name}": order for name, order in _ORDERS.items()},
    "fcmpOEQ": Real.equals,
    "fcmpUNE": lambda a, b: hl.logical_not(a.equals(b)),
}
# For each operation: whether it is a maximum, and whether it propagates NaN.
_EXTREMES = {"minnumf": (False, False), "maxnumf": (True, False), "minimumf": (False, True), "maximumf": (True, True)}


def _extreme(a: Real, b: Real, larger: bool, nan_wins: bool) -> Real:
    """Minimum or maximum, with -0.0 < 0.0. The two selects below differ only between zeros and on NaN."""
    if larger and nan_wins:  # the usual step of a reduction, in fewer instructions
        chosen = a.unless(b > a, b).bits & (b.bits | a.word((1 << a.width - 1) - 1))
        return Real.from_bits(chosen | hl.select(b.is_nan(), a.word(-1), a.word(0)))
    beats = operator.gt if larger else operator.lt
    one, other = b.unless(beats(a, b), a), a.unless(beats(b, a), b)
    if not nan_wins:
        one, other = one.unless(b.is_nan(), a), other.unless(a.is_nan(), b)
    either = one.bits | other.bits
    return Real.from_bits(either ^ (one.sign ^ other.sign) if larger else either)


def _bounded(x: Real, bound: Real, larger: bool, nan_wins: bool, tie_to_bound: bool) -> Real:
    """`_extreme` in one comparison, for a constant bound that is not NaN."""
    if nan_wins:
        beaten = ((operator.gt, operator.ge), (operator.lt, operator.le))[larger][tie_to_bound]
        return x.unless(beaten(x, bound), bound)
    beats = ((operator.le, operator.lt), (operator.ge, operator.gt))[larger][tie_to_bound]
    return bound.unless(beats(x, bound), x)


def _tie_goes_to(node: Node, larger: bool) -> bool | None:
    """Whether `_bounded` returns this bound on a tie. None unless the node is a constant that `_bounded` accepts."""
    if node.operation != "constant" or node.dtype not in ("fp32", "fp64"):
        return None
    sign, size = divmod(int(node.detail), 1 << bits_of(node.dtype) - 1)
    return None if size > (0x7F8 << 20 if node.dtype == "fp32" else 0x7FF << 52) else bool(size or sign != larger)


def _limited(x: Real, bound: Real, source: Node, larger: bool, nan_wins: bool) -> Real:
    tie = _tie_goes_to(source, larger)
    return _extreme(x, bound, larger, nan_wins) if tie is None else _bounded(x, bound, larger, nan_wins, tie)


def _is_never_positive(graph: Graph, node: Node) -> bool:
    """Whether the node is a minimum with zero, as the rescaling exponent of an online softmax is."""
    zero = Node("constant", node.dtype, (), 0)
    return node.operation in ("minnumf", "minimumf") and any(graph.nodes[at] == zero for at in node.operands)


def _of_floats(graph: Graph, node: Node, sources: Sequence[Node], reals: Sequence[Real]) -> Expr:
    name = node.operation
    if name in _FLOAT_TESTS:
        return _FLOAT_TESTS[name](*reals)
    if name in ("fp_to_si", "fp_to_ui"):
        return formats.truncated(reals[0], bits_of(node.dtype), name == "fp_to_si")
    if name in ("fp_to_fp", "fp_ext", "fp_trunc"):
        value = reals[0]
    elif name in _EXTREMES:
        first = int(sources[0].operation == "constant")
        value = _limited(reals[first], reals[1 - first], sources[1 - first], *_EXTREMES[name])
    elif name == "clampf":
        above = _limited(reals[0], reals[1], sources[1], True, bool(node.detail))
        value = _limited(above, reals[2], sources[2], False, bool(node.detail))
    elif name in ("exp", "exp2"):
        value = libdevice.FUNCTIONS[name](*reals, _is_never_positive(graph, sources[0]))
    else:
        value = (libdevice.external(str(node.detail)) if name == "extern" else libdevice.FUNCTIONS[name])(*reals)
    if not isinstance(value, Real):
        return formats.resized(value, bits_of(node.dtype))
    if node.dtype.startswith("i"):
        return formats.truncated(value, bits_of(node.dtype), True)
    return formats.rounded(value, node.dtype)


def _of_integers(node: Node, values: Sequence[Expr]) -> Expr:
    name, bits = node.operation, bits_of(node.dtype)
    if name == "int_cast":
        return formats.resized(values[0], bits, bool(node.detail))
    if name in ("si_to_fp", "ui_to_fp"):
        return formats.from_integer(values[0], name == "si_to_fp", node.dtype)
    if name not in _ON_INTEGERS:
        raise UntranslatableError(
            f"the external function {node.detail}" if name == "extern" else f"the operation {name}"
        )
    if bits == 1 and name in _LOGIC:
        return values[0] != values[1] if name == "xor" else _LOGIC[name](*values)
    value = _ON_INTEGERS[name](*map(formats.to_storage, values))
    return value if name.startswith("icmp") else formats.resized(value, bits)


def _expression(graph: Graph, node: Node, values: Sequence[Expr]) -> Expr:
    sources = [graph.nodes[at] for at in node.operands]
    if node.operation == "constant":
        return formats.constant(int(node.detail), node.dtype)
    if node.operation == "select":
        return hl.select(*values)
    if node.operation == "bitcast" or "_as_" in str(node.detail):
        return formats.from_storage(formats.to_storage(values[0]), node.dtype)
    if any(source.dtype.startswith("i") for source in sources):
        return _of_integers(node, values)
    reals = [formats.widened(x, each.dtype) for x, each in zip(values, sources, strict=True)]
    return _of_floats(graph, node, sources, reals)


def evaluate(graph: Graph, inputs: Inputs) -> dict[str, Expr]:
    """The expression of each output, by name."""
    values: list[Expr] = []
    for node in graph.nodes:
        if node.operation == "input":
            values.append(inputs(str(node.detail), node.dtype))
        else:
            values.append(_expression(graph, node, [values[at] for at in node.operands]))
    return {name: values[at] for name, at in graph.outputs}
