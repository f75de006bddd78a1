"""Fuses `cat`: the work after it is done on each part, and each part's kernel writes straight into the result.

Equal parts, such as RoPE's halves, share a kernel. So for them the work before the `cat` is split too, and a
reduction along the joined axis first combines the parts.
"""

import dataclasses
import itertools
import operator
from typing import Any

import torch

from ferrule.fusion import scalars
from ferrule.fusion.graph import Graph, Node, Users, cast_to, item_of, pointwise, reached, view_of
from ferrule.fusion.regions import MOST_NODES

aten = torch.ops.aten
_COMBINES = {"sum": "ops.add({0}, {1}, 1)", "amax": "ops.maximum({0}, {1})", "amin": "ops.minimum({0}, {1})"}


class _Parts:
    """Values cut as one `cat` is."""

    def __init__(self, graph: Graph, join: Node) -> None:
        self.join, self.shape = join, join.tensor.shape
        self.axis = join.dims[0] - len(self.shape)  # from the end, as for broadcasting
        self.lengths = self._lengths(join)
        self._starts = list(itertools.accumulate(self.lengths, initial=0))
        steps = map(graph.size_at_run_time, self.lengths[:-1])
        starts = itertools.accumulate(steps, lambda *pair: Node("free", "add", None, operator.add, pair))
        self._bounds = [0, *starts, None]
        self._found: dict[Node, list[Node]] = {}

    def _lengths(self, join: Node) -> list[Any]:
        return [each.tensor.shape[self.axis] for each in join.operands]

    def is_cut(self, shape: tuple[Any, ...]) -> bool:
        return len(shape) >= -self.axis and shape[self.axis] == self.shape[self.axis] != 1

    def slices(self, node: Node) -> list[Node]:
        return [
            view_of(node, node.tensor.resized(self.axis, length), aten.slice.Tensor, self.axis, *bounds)
            for length, bounds in zip(self.lengths, itertools.pairwise(self._bounds), strict=True)
        ]

    def of(self, node: Node) -> list[Node]:
        if not (node.meta and self.is_cut(node.meta.shape)):
            return [node] * len(self.lengths)
        is_joined = node.kind == "join" and node.dims == (len(node.meta.shape) + self.axis,)
        if is_joined and self._lengths(node) == self.lengths:
            return node.operands
        if node not in self._found:
            kept: Any = {"kind": "constant", "expression": node.expression} if node.kind == "constant" else {}
            self._found[node] = [dataclasses.replace(each, **kept) for each in self.slices(node)]
        return self._found[node]

    def matched(self, node: Node) -> Node:
        """The part that a slice is, or else the node itself."""
        if node.kind != "free" or node.target is not aten.slice.Tensor or not node.meta or len(node.args) not in (3, 4):
            return node
        source, dim, start = node.args[:3]
        is_along = dim in (self.axis, len(node.meta.shape) + self.axis)
        if not (is_along and source.meta and self.is_cut(source.meta.shape)):
            return node
        place = start.size if isinstance(start, Node) else start or 0, node.meta.shape[self.axis]
        places = list(zip(self._starts, self.lengths, strict=False))
        return self.of(source)[places.index(place)] if place in places else node

    def reduces_across(self, node: Node) -> bool:
        return node.kind == "reduction" and len(node.extent) + self.axis in node.dims

    def split(self, node: Node) -> None:
        columns = list(zip(*(self.of(self.matched(each)) for each in node.operands), strict=True))
        if self.reduces_across(node):
            wide = scalars.accumulator_of(node.operands[0].tensor.dtype)
            first, *others = (cast_to(each, wide) for [each] in columns)
            for other in others:
                first = pointwise(node.name, first.tensor, _COMBINES[node.name], first, other)
            node.operands = [first]
            return
        parts = [
            dataclasses.replace(node, meta=node.tensor.resized(self.axis, length), operands=list(operands))
            for length, operands in zip(self.lengths, columns, strict=True)
        ]
        node.become(Node("join", "cat", node.meta, operands=parts, dims=(len(node.tensor.shape) + self.axis,)))

    def around(self, users: Users, both_ways: bool) -> set[Node]:
        """The connected work that lies within the `cat`'s shape."""

        def is_near(node: Node | None) -> bool:
            if node and both_ways and node.kind == "free" and node.target is aten.slice.Tensor:
                return node.meta is not None
            if not node or node.kind not in ("pointwise", "reduction", "join"):
                return False
            pairs = enumerate(zip(reversed(node.extent), reversed(self.shape), strict=False), 1)
            fits = all(size in (1, whole) or -axis == self.axis for axis, (size, whole) in pairs)
            return fits and len(node.extent) <= len(self.shape) and (both_ways or self.is_cut(node.extent))

        return reached(
            self.join, lambda node: [x for x in (*node.inputs() * both_ways, *users[node]) if x and is_near(x)]
        )


def _split_around(graph: Graph, join: Node, users: Users) -> None:
    parts = _Parts(graph, join)
    are_equal = len(set(parts.lengths)) == 1
    for both_ways in (True, False) if are_equal else (False,):
        near = parts.around(users, both_ways)
        work = [x for x in users if x in near and x.is_fusible and parts.is_cut(x.extent)]
        if len(work) * len(parts.lengths) <= MOST_NODES and (are_equal or not any(map(parts.reduces_across, work))):
            for node in work:
                parts.split(node)
            for node in graph.ordered():
                node.operands = [parts.matched(each) if each in near else each for each in node.operands]
            return


def split(graph: Graph) -> None:
    for join in [each for each in graph.ordered() if each.kind == "join"]:
        if join in (users := graph.users()):
            _split_around(graph, join, users)


def _lowered(graph: Graph, join: Node) -> Node:
    if join.target and not any(each.is_fusible for each in join.operands):
        return dataclasses.replace(join, kind="torch", reason="no part of it is fusible")
    meta = join.tensor
    sizes, options = tuple(map(graph.size_at_run_time, meta.shape)), {"dtype": meta.dtype, "device": meta.device}
    whole = Node("free", "empty", meta, aten.empty_permuted.default, (sizes, meta.order[::-1]), options)
    writes = [
        Node("write", "cat", each.meta, operands=[part], expression=scalars.converted("{0}", meta.dtype), memory=each)
        for part, each in zip(join.operands, _Parts(graph, join).slices(whole), strict=True)
    ]
    return item_of(Node("free", "add", None, operator.add, ((whole,), tuple(writes))), 0, meta)  # after every write


def lower(graph: Graph) -> None:
    while joins := [each for each in graph.ordered() if each.kind == "join"]:
        for join in reversed(joins):
            join.become(_lowered(graph, join))
