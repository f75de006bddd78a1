"""A jit function's launch on symbols: the binaries to choose from, and when each may run.

Triton's own binder gives a binary's specialization. It runs on stand-ins for the arguments, first like an example's,
then with less and less to specialize on. Each assumption about a stand-in becomes a condition on the real argument.
"""

import copy
import enum
import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule.bundles.tracing.launch_records import Binary
from ferrule.bundles.tracing.paths import current
from ferrule.bundles.tracing.statements import BinaryLaunch
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.errors import GridError
from ferrule.launch.arguments import is_descriptor, leaves
from ferrule.launch.launcher import make_request
from ferrule.launch.signature import bind
from ferrule.symbolic.expressions import FALSE, Node, Values, constant, evaluate, word_of
from ferrule.symbolic.symbols import Symbol, Unsigned, is_symbol, mapped, node_of, pinned, real, require, value_of
from ferrule.symbolic.trace import Inexpressible
from ferrule.triton_api import JITFunction, driver, sources

_ALIGNMENT = 16
_SOME_ADDRESS = 1 << 12


class _Likeness(enum.Enum):
    """The properties that a stand-in shares with the example, besides its integer width."""

    WHOLE = enum.auto()
    ONES_AND_ADDRESSES = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True)
class _Pointer:
    address: int
    dtype: Any

    def data_ptr(self) -> int:
        return self.address


class _Limit(NamedTuple):
    holds: Node
    why: str
    value: Node | None


class _Variant(NamedTuple):
    ones: tuple[Node, ...]  # the arguments that are specialized as 1
    multiples: tuple[Node, ...]  # and as multiples of 16
    ranges: tuple[_Limit, ...]  # the limits of the 32-bit integers
    limits: tuple[_Limit, ...]  # the limits of the other parameters' types
    words: tuple[Node, ...]
    wide: int  # how many integers have 64 bits
    binary: Binary

    @property
    def assumptions(self) -> list[Node]:
        return [
            *(node_of(value_of(n) == 1) for n in self.ones),
            *(node_of(value_of(n) % _ALIGNMENT == 0) for n in self.multiples),
        ]


def with_constants(
    fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pins every argument whose value the compiler sees."""
    at_run_time = {p.name for p in fn.params if not p.is_constexpr}

    def settle(name: str, leaf: Any) -> Any:
        if is_descriptor(leaf):
            leaf = copy.copy(leaf)  # also for a config's hook, which changes it
            leaf.block_shape = list(pinned(f"the block of {name}", tuple(leaf.block_shape)))
        return pinned(name, leaf) if name not in at_run_time or isinstance(leaf, sources.constexpr) else leaf

    names = [*fn.arg_names, *[fn.arg_names[-1] if fn.arg_names else ""] * len(args)]
    args = tuple(mapped(functools.partial(settle, name), value) for name, value in zip(names, args, strict=False))
    return args, {name: mapped(functools.partial(settle, name), value) for name, value in kwargs.items()}


def _address(name: str, pointer: Any) -> Symbol:
    address: Symbol = pointer.data_ptr()
    if not is_symbol(address):
        raise Inexpressible(f"{name} is a tensor from elsewhere. Pass it to the function as an argument")
    return address


def _stand_in(name: str, is_annotated: bool, example: Values, likeness: _Likeness, leaf: Any) -> Any:
    if is_descriptor(leaf):
        leaf = copy.copy(leaf)
        leaf.base = _Pointer(_SOME_ADDRESS, leaf.base.dtype)
        return leaf
    if isinstance(leaf, Unsigned):
        node, width = leaf.node, 2**63
    elif hasattr(leaf, "data_ptr"):
        aligned = not (evaluate(_address(name, leaf).node, example) or 0) % _ALIGNMENT
        return _Pointer(_SOME_ADDRESS + (0 if aligned and likeness is not _Likeness.NONE else 8), leaf.dtype)
    elif not is_symbol(leaf):
        return leaf
    elif leaf.node.kind is not int:
        return leaf.node.kind(1)
    elif (known := current().known(leaf.node)) is not None:
        return known
    else:
        node, width = leaf.node, 0
    value = evaluate(node, example)
    if not width and not is_annotated and value is not None and not -(2**31) <= value < 2**31:
        width = 2**32
    if value == 1 and not width and likeness is not _Likeness.NONE:
        return 1
    return width + (_ALIGNMENT if value is not None and not value % _ALIGNMENT and likeness is _Likeness.WHOLE else 3)


def _typed(name: str, value: Any, kind: Any, hint: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Triton keeps a tuple's types and its hints in two parallel tuples."""
    if isinstance(kind, tuple):
        for index, parts in enumerate(zip(value, kind, hint, strict=True)):
            yield from _typed(f"{name}[{index}]", *parts)
    else:
        yield name, value, kind, hint


def _descriptor(name: str, descriptor: Any) -> tuple[list[tuple[Any, str, Any]], list[Any]]:
    """A descriptor's limits and its parameter words."""
    address, size = _address(name, descriptor.base), descriptor.base.dtype.itemsize
    *outer, last = descriptor.strides
    owner = f"the descriptor {name}"
    limits = [(address % _ALIGNMENT == 0, f"{owner} needs an address that is a multiple of 16", None)]
    limits += [((n > 0) & (n < 2**31), f"{owner} needs sizes from 1 to 2**31 - 1", n) for n in descriptor.shape]
    limits += [(n * size % _ALIGNMENT == 0, f"{owner} needs strides that are multiples of 16 bytes", n) for n in outer]
    limits += [(last == 1, f"{owner} needs a last stride of 1", last)]
    flags = descriptor.padding == "nan", getattr(descriptor, "round_f32_to_tf32", False)
    return limits, [address, *descriptor.shape, *descriptor.strides, *flags]


def _variant(
    tracer: Tracer, fn: JITFunction, arguments: dict[str, Any], options: dict[str, Any], like: Any
) -> _Variant:
    shown = {
        p.name: mapped(functools.partial(_stand_in, p.name, bool(p.annotation_type), *like), arguments[p.name])
        for p in fn.params
    }
    request = make_request(fn, (), {**shown, **options}, tracer.target)
    ones, multiples, words, wide = list[Node](), list[Node](), list[Node](), 0
    limits, ranges = list[tuple[Any, str, Any]](), list[tuple[Any, str, Any]]()
    for parameter, specialization in zip(fn.params, request.specialization, strict=True):
        for name, value, kind, hint in _typed(parameter.name, arguments[parameter.name], *specialization):
            if kind == "constexpr":
                ones += [value.node] if is_symbol(value) else []
            elif is_descriptor(value):
                more, fields = _descriptor(name, value)
                limits, words = limits + more, words + list(map(node_of, fields))
            else:
                if isinstance(value, Unsigned):
                    value = Symbol(value.node)
                    limits += [] if parameter.annotation_type else [(value < 0, f"{name} must be 2**63 or more", None)]
                value = _address(name, value) if hasattr(value, "data_ptr") else 0 if value is None else value
                if kind in ("i8", "i16", "i32"):
                    bound, advice = 1 << int(kind[1:]) - 1, "" if parameter.annotation_type else ", as in the examples"
                    limit = (-bound <= value) & (value < bound), f"{name} must fit in {kind[1:]} bits{advice}", value
                    (ranges if kind == "i32" else limits).append(limit)
                if not is_symbol(value) and kind == "u64":
                    value = word_of(int(value))
                multiples += [node_of(value)] if hint == "D" else []
                words.append(real(node_of(value)) if kind.startswith(("fp", "bf")) else node_of(value))
                wide += kind == "i64"
    constants = {p.name: arguments[p.name] for p in fn.params if p.is_constexpr}
    binary = tracer.binary(request, {**constants, **options})

    def explained(found: list[tuple[Any, str, Any]]) -> tuple[_Limit, ...]:
        return tuple(
            _Limit(node_of(ok), f"{fn.__name__}: {why}", n.node if is_symbol(n) else None) for ok, why, n in found
        )

    return _Variant(tuple(ones), tuple(multiples), explained(ranges), explained(limits), tuple(words), wide, binary)


def _all_bits(nodes: Iterable[Node]) -> Any:
    """The bitwise OR of the values, so that one test covers them all."""
    return functools.reduce(operator.or_, map(value_of, dict.fromkeys(nodes)), 0)


def _launch(tracer: Tracer, variant: _Variant, grid: tuple[Node, ...]) -> None:
    def check_ranges() -> None:
        values = [limit.value for limit in variant.ranges if limit.value]
        if any(limit.holds is FALSE for limit in variant.ranges) or _all_bits(values) >> 31:
            for limit in variant.ranges:
                current().require(*limit)

    for node in variant.ones:
        require(value_of(node) == 1)
    require(_all_bits(variant.multiples) % _ALIGNMENT == 0)
    for limit in variant.limits:
        current().require(*limit)
    with current().unguided():
        current().aside(check_ranges)
    current().record(BinaryLaunch(variant.binary, grid, variant.words))
    tracer.want(variant.binary)


def _grid(name: str, grid: Any, arguments: dict[str, Any]) -> tuple[Node, ...]:
    sizes = grid(dict(arguments)) if callable(grid) else grid
    has_axes = isinstance(sizes, tuple | list) and 0 < len(sizes) <= 3
    if not has_axes or not all(hasattr(n, "__index__") for n in sizes):
        raise GridError(f"{name}: the grid must be a tuple of one to three integers, such as (8,), not {sizes!r}.")
    nodes = tuple(map(node_of, sizes))
    if any(node.kind is float for node in nodes):
        raise GridError(f"{name}: the grid {sizes!r} has a float, where it needs integers.")
    return *nodes, *[constant(1)] * (3 - len(nodes))


def launch_function(tracer: Tracer, fn: JITFunction, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    args, kwargs = with_constants(fn, args, kwargs)
    arguments, path = bind(fn, args, kwargs), current()
    for hook in fn.pre_run_hooks:
        hook(*args, **driver.implicit_options(fn, kwargs))
    for name, value in (leaf for item in arguments.items() for leaf in leaves(*item)):
        if is_descriptor(value) and len({*map(len, (value.shape, value.strides, value.block_shape))}) > 1:
            raise ValueError(f"the descriptor {name} has a shape, strides and a block of different lengths")
    options = {name: value for name, value in kwargs.items() if name not in arguments}
    with path.unguided():
        sizes = _grid(fn.__name__, grid, arguments)
    examples = [path.guide] if path.guide is not None else path.examples() or path.exploration.examples
    likenesses = [_Likeness.WHOLE] if path.guide is not None else list(_Likeness)
    found = (_variant(tracer, fn, arguments, options, (each, like)) for like in likenesses for each in examples)
    variants = [each for each in dict.fromkeys(found) if all(map(path.is_possible, each.assumptions))]
    require(bool(variants))
    variants.sort(key=lambda variant: (variant.wide, -len(variant.assumptions)))
    path.first_of([path.branch(functools.partial(_launch, tracer, variant, sizes)) for variant in variants])
