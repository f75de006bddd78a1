"""The fuser's graph: an ATen graph's nodes, each marked as elementwise work, a reduction, a view or PyTorch's."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from ferrule.fusion.scalars import converted
from ferrule.torch_api.capture import example_of, expression_of

Shape = tuple[Any, ...]  # ints, and SymPy expressions for dynamic sizes
# "free" is for what launches nothing: views, and arithmetic on sizes.
Kind = Literal["input", "constant", "pointwise", "reduction", "indexed", "lookup", "write", "join", "free", "torch"]
_FUSIBLE = ("pointwise", "reduction", "indexed", "lookup", "write")


class Unfusible(Exception):
    """Its message says why a node is left to PyTorch."""


class Meta(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # the axes as they lie in memory, innermost first

    def resized(self, axis: int, size: Any) -> "Meta":
        shape = list(self.shape)
        shape[axis] = size
        return self._replace(shape=tuple(shape))

    def contiguous(self, shape: Shape) -> "Meta":
        return self._replace(shape=shape, order=tuple(reversed(range(len(shape)))))


@dataclass(eq=False)
class Node:
    """`target(*args, **kwargs)` computes it, where a `Node` among the arguments stands for its value.

    A constant's `expression` is its value. These kinds have `operands` in place of arguments:

    pointwise  its expression, formatted with the operands
    reduction  it keeps its `dims`, with size 1, and its expression names how it combines
    indexed    as pointwise, and `{index}` is an element's row-major index. `memory` gives the shape
    lookup     the elements of `memory` that its operand indexes along `dims`. The other axes broadcast
    write      as pointwise, but its result is stored in `memory`
    join       its operands, concatenated along `dims`. It becomes writes before the graph is scheduled
    """

    kind: Kind
    name: str  # of the operator
    meta: Meta | None = None  # None unless it is a strided tensor
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    operands: list["Node"] = field(default_factory=list)
    expression: str = ""
    dims: tuple[int, ...] = ()
    is_over_groups: bool = False  # whether a reduction's last axis was cut from a longer row
    memory: "Node | None" = None  # a free node, and so never in this one's kernel
    size: Any = None  # its expression, if it is a dynamic size
    reason: str = ""  # why it is left to PyTorch

    @property
    def is_fusible(self) -> bool:
        return self.kind in _FUSIBLE

    @property
    def tensor(self) -> Meta:
        assert self.meta is not None
        return self.meta

    @property
    def extent(self) -> Shape:
        """The shape that its work runs over."""
        return (self.operands[0] if self.kind == "reduction" else self).tensor.shape

    @property
    def has_operands(self) -> bool:
        return self.is_fusible or self.kind == "join"

    def inputs(self) -> list["Node"]:
        """The nodes whose values it needs. A kernel has its constants compiled in."""
        if self.has_operands:
            return [each for each in (*self.operands, self.memory) if each and each.kind != "constant"]
        return list(nodes_in((self.args, self.kwargs)))

    def become(self, other: "Node") -> None:
        """Another way to compute the same value, which all its users then get."""
        vars(self).update(vars(other))


Users = dict[Node, list[Node | None]]  # None stands for the graph's caller


class Rows(NamedTuple):
    """How one pass over whole rows computes all of a region's reductions."""

    rank: int = 0  # the trailing axes that a row has, or 0 if there is no such pass
    batch_rank: int = 0  # the leading axes that sums down the columns keep
    has_groups: bool = False  # whether some reductions are over the last of a row's two axes


class Region(NamedTuple):
    nodes: tuple[Node, ...]  # each after its inputs
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    shape: Shape  # the iteration space
    rows: Rows
    matmul: "MatmulParts | None" = None  # then the nodes are a matmul and those of its neighbours


class MatmulParts(NamedTuple):
    prologue: Region | None
    result: Node  # the matmul, or the view of it that the epilogue reads
    has_bias: bool
    epilogue: Region | None


@dataclass
class Graph:
    inputs: list[Node]
    outputs: Any  # a tuple of nodes and constants
    effects: list[Node]  # PyTorch's nodes, which keep their order, since they may draw random numbers or communicate
    size_at_run_time: Callable[[Any], Any]  # as `Sizes.at_run_time`

    def ordered(self) -> list[Node]:
        """The nodes that are needed, each after its inputs."""
        return in_dependency_order([*self.inputs, *self.effects, *nodes_in(self.outputs)], Node.inputs)

    def users(self) -> Users:
        """In the order of `ordered`."""
        found: Users = {node: [] for node in self.ordered()}
        for node in found:
            for each in dict.fromkeys(node.inputs()):
                found[each].append(node)
        for node in nodes_in(self.outputs):
            found[node].append(None)
        return found


def in_dependency_order(roots: Sequence[Any], inputs_of: Callable[[Any], Sequence[Any]]) -> list[Any]:
    """Depth first, so that a value is made shortly before its first use. A deep graph would overflow a recursion."""
    done: dict[Any, None] = {}
    pending = list(reversed(roots))
    while pending:
        if missing := [each for each in inputs_of(pending[-1]) if each not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(each)


def meta_of(value: Any, canonical: Callable[[Any], Any]) -> Meta | None:
    """`canonical` gives one expression for all the sizes that are known to be equal."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    sizes, strides = ([example_of(each) for each in numbers] for numbers in (value.shape, value.stride()))
    if None in (*sizes, *strides):
        return None
    # An axis of size 1 may lie anywhere, so it must not hide that a tensor is contiguous.
    order = sorted(
        (axis for axis in reversed(range(value.ndim)) if sizes[axis] != 1), key=lambda axis: strides[axis] or 0
    )
    places = iter(order)
    whole = tuple(axis if sizes[axis] == 1 else next(places) for axis in reversed(range(value.ndim)))
    return Meta(tuple(canonical(expression_of(each)) for each in value.shape), value.dtype, value.device, whole)


def broadcast_shape(nodes: Sequence[Node]) -> Shape:
    """For nodes that are known to broadcast. Numbers and constants take no part."""
    shapes = [node.meta.shape for node in nodes if node.meta and node.kind != "constant"]
    rank = max(map(len, shapes), default=0)
    columns = zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def reached(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = {start}, [start]
    while pending:
        found.update(new := {each for each in neighbours(pending.pop()) if each not in found})
        pending += new
    return found


def view_of(node: Node, meta: Meta, target: Any, *arguments: Any) -> Node:
    return Node("free", target.__name__.partition(".")[0], meta, target, (node, *arguments))


def unsqueezed(node: Node, axis: int, count: int = 1) -> Node:
    for _ in range(count):
        shape, order = node.tensor.shape, [each + (each >= axis) for each in node.tensor.order]
        order.insert(order.index(axis - 1) if axis else len(order), axis)
        meta = node.tensor._replace(shape=(*shape[:axis], 1, *shape[axis:]), order=tuple(order))
        node = view_of(node, meta, torch.ops.aten.unsqueeze.default, axis)
    return node


def pointwise(name: str, meta: Meta, expression: str, *operands: Node) -> Node:
    return Node("pointwise", name, meta, operands=list(operands), expression=converted(expression, meta.dtype))


def cast_to(node: Node, dtype: torch.dtype) -> Node:
    return node if node.tensor.dtype == dtype else pointwise("_to_copy", node.tensor._replace(dtype=dtype), "{0}", node)


def first_entries(lookup: Node) -> Node:
    """A lookup's table at index 0, which broadcasts to the lookup's shape."""
    assert lookup.memory
    [dim], table = lookup.dims, lookup.memory
    return view_of(table, table.tensor.resized(dim, 1), torch.ops.aten.slice.Tensor, dim, 0, 1)


def item_of(node: Node, index: int, meta: Meta) -> Node:
    return Node("free", "getitem", meta, operator.getitem, (node, index))
