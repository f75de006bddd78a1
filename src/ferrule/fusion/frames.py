"""Moves a view past all the work before it, reductions included, so that both of its sides can share a kernel.

That is for a transpose of leading axes, as between a per-head norm and RoPE, and for a row that is cut into groups.
"""

import dataclasses
from typing import Any, NamedTuple

import torch

from ferrule.fusion.graph import Graph, Meta, Node, Users, reached, unsqueezed, view_of

aten = torch.ops.aten


class _Transpose(NamedTuple):
    axes: tuple[int, ...]  # as `permute` takes them

    def dims(self, dims: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(map(self.axes.index, dims)))

    def meta(self, meta: Meta) -> Meta:
        shape = tuple(meta.shape[axis] for axis in self.axes)
        return meta._replace(shape=shape, order=tuple(map(self.axes.index, meta.order)))

    def applied(self, node: Node) -> Node:
        missing = len(self.axes) - len(node.tensor.shape)
        if self.axes[missing:] == tuple(range(missing, len(self.axes))):
            return node
        node = unsqueezed(node, 0, missing)
        return view_of(node, self.meta(node.tensor), aten.permute.default, self.axes)

    def undone(self, node: Node, meta: Meta) -> Node:
        return view_of(node, meta, aten.permute.default, tuple(map(self.axes.index, range(len(self.axes)))))

    def suits(self, node: Node) -> bool:
        return node.kind != "reduction" or self.dims(node.dims) == node.dims


class _Groups(NamedTuple):
    rank: int  # before the last axis is cut
    length: Any
    shape: tuple[Any, Any]
    arguments: tuple[Any, Any]  # that shape at run time

    def dims(self, dims: tuple[int, ...]) -> tuple[int, ...]:
        return (*dims, self.rank) if self.rank - 1 in dims else dims

    def meta(self, meta: Meta) -> Meta:
        last, order = len(meta.shape) - 1, list(meta.order)
        order.insert(order.index(last), last + 1)
        ending = (1, 1) if meta.shape[-1] == 1 else self.shape
        return meta._replace(shape=(*meta.shape[:-1], *ending), order=tuple(order))

    def applied(self, node: Node) -> Node:
        sizes = (1, 1) if node.tensor.shape[-1] == 1 else self.arguments
        return view_of(node, self.meta(node.tensor), aten.unflatten.int, -1, sizes)

    def undone(self, node: Node, meta: Meta) -> Node:
        return view_of(node, meta, aten.flatten.using_ints, -2, -1)

    def suits(self, node: Node) -> bool:
        return node.kind in ("pointwise", "reduction") and node.extent[-1] in (1, self.length)


def _frame_of(view: Node, graph: Graph) -> _Transpose | _Groups | None:
    before, after = view.args[0].tensor.shape, view.tensor.shape
    axes = list(range(len(before)))
    if view.target is aten.view.default and len(after) == len(before) + 1 > 1 and after[:-2] == before[:-1]:
        groups = graph.size_at_run_time(after[-2])
        return None if groups is None or 1 in after[-2:] else _Groups(len(before), before[-1], after[-2:], (groups, -1))
    if view.target is aten.permute.default:
        axes = [axes[each] for each in view.args[1]]
    elif view.target is aten.transpose.int and axes:
        axes[view.args[1]], axes[view.args[2]] = axes[view.args[2]], axes[view.args[1]]
    return _Transpose(tuple(axes)) if axes != sorted(axes) and axes[-1] == len(axes) - 1 else None


def _is_slice(node: Node) -> bool:
    return node.kind == "free" and node.target is aten.slice.Tensor and node.meta is not None


def _work_around(start: Node, users: Users) -> set[Node]:
    """The connected work of this rank. A slice is part of it only between two nodes that are."""

    def is_work(node: Node | None) -> bool:
        if node and _is_slice(node):
            return is_work(node.args[0]) and all(each and each.has_operands for each in users[node])
        kinds = ("pointwise", "reduction", "join")
        return node is not None and node.kind in kinds and len(node.tensor.shape) == len(start.tensor.shape)

    return reached(start, lambda node: [x for x in (*node.inputs(), *users[node]) if x and is_work(x)])


def _move(view: Node, frame: _Transpose | _Groups, work: set[Node], users: Users) -> None:
    moved: dict[Node, Node] = {}

    def operand(node: Node) -> Node:
        if node not in moved:
            if not (node.meta and node.meta.shape):
                return node
            moved[node] = frame.applied(node)
            if node.kind == "constant":  # compiled in as before, and the view is what would make it
                moved[node] = dataclasses.replace(moved[node], kind="constant", expression=node.expression)
        return moved[node]

    for node in (each for each in users if each in work):
        meta, operands = frame.meta(node.tensor), list(map(operand, node.operands))
        moved[node] = dataclasses.replace(node, meta=meta, operands=operands, dims=frame.dims(node.dims))
        moved[node].is_over_groups &= moved[node].dims == node.dims
        if node.kind == "join":
            moved[node].target = None  # its arguments are those of the old frame
        elif _is_slice(node):
            dim, *bounds = node.args[1:] or (0,)
            moved[node].args = moved[node.args[0]], *frame.dims((dim % len(meta.shape),)), *bounds
    result = moved[view.args[0]]
    for node in work:
        node.become(frame.undone(moved[node], node.tensor))
    for user in filter(None, users[view]):
        user.operands = [result if each is view else each for each in user.operands]
        if _is_slice(user):
            user.args = result, *user.args[1:]


def align(graph: Graph) -> None:
    for view in (users := graph.users()):
        is_view = view in users and view.kind == "free" and view.meta and view.args and isinstance(view.args[0], Node)
        if not (is_view and view.args[0].kind in ("pointwise", "join") and (frame := _frame_of(view, graph))):
            continue
        work, readers = _work_around(view.args[0], users), [each for each in users[view] if each and each.has_operands]
        is_elementwise = all(each.kind in ("pointwise", "free") for each in work)  # which `view_motion.hoist` moves
        if not readers or work.intersection(readers) or is_elementwise or not all(map(frame.suits, work)):
            continue
        if isinstance(frame, _Groups):
            later = {node for each in readers for node in _work_around(each, users) if node.kind == "reduction"}
            if any(node.dims != (frame.rank,) for node in later):
                continue
            for node in later:
                node.is_over_groups = True
        _move(view, frame, work, users)
        users = graph.users()
