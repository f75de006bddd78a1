"""The fuser's graph: an ATen graph's nodes, each marked as elementwise work, a reduction, a view or PyTorch's."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from ferrule.torch_api.capture import example_of, expression_of

Shape = tuple[Any, ...]  # ints, and SymPy expressions for dynamic sizes
# "free" is for what launches nothing: views, and arithmetic on sizes.
Kind = Literal["input", "constant", "pointwise", "reduction", "free", "torch"]


class Meta(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # the axes as they lie in memory, innermost first


@dataclass(eq=False)
class Node:
    """`target(*args, **kwargs)` computes it, where a `Node` among the arguments stands for its value.

    A fusible node has `operands` in their place. A pointwise one is its `expression`, formatted with them. A reduction
    keeps its `dims`, with size 1, and its expression names how it combines. A constant's expression is its value.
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
    reason: str = ""  # why it is left to PyTorch

    @property
    def is_fusible(self) -> bool:
        return self.kind in ("pointwise", "reduction")

    @property
    def tensor(self) -> Meta:
        assert self.meta is not None
        return self.meta

    def inputs(self) -> list["Node"]:
        """The nodes whose values it needs. A kernel has its constants compiled in."""
        if self.is_fusible:
            return [each for each in self.operands if each.kind != "constant"]
        return list(nodes_in((self.args, self.kwargs)))


@dataclass
class Graph:
    inputs: list[Node]
    outputs: Any  # a tuple of nodes and constants
    effects: list[Node]  # PyTorch's nodes, which keep their order, since they may draw random numbers or communicate

    def ordered(self) -> list[Node]:
        """The nodes that are needed, each after its inputs."""
        return in_dependency_order([*self.inputs, *self.effects, *nodes_in(self.outputs)], Node.inputs)

    def users(self) -> dict[Node, list[Node | None]]:
        """In the order of `ordered`. None stands for the graph's caller."""
        found: dict[Node, list[Node | None]] = {node: [] for node in self.ordered()}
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


def item_of(node: Node, index: int, meta: Meta) -> Node:
    return Node("free", "getitem", meta, operator.getitem, (node, index))
