"""Takes views from between fusible nodes, where each would end a kernel."""

import dataclasses
from typing import Any

import torch

from ferrule.fusion.graph import Graph, Node, broadcast_shape, item_of

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
# With these, every element stays in its place if the shape comes out the same.
_IN_ORDER = (
    *_RESHAPES,
    aten.alias.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
_REARRANGING = (aten.permute.default, aten.t.default, aten.transpose.int, aten.slice.Tensor, aten.select.int)


def _unviewed(node: Node) -> Node:
    """The earliest node that has the same elements in the same shape."""
    found = source = node
    while source.target in _IN_ORDER and source.kind == "free":
        source = source.args[0]
        if source.meta and node.meta and source.meta.shape == node.meta.shape:
            found = source
    return found


def _drop_expands(node: Node, small: dict[Node, Node]) -> None:
    """A kernel broadcasts by itself. `small` has the nodes that are a smaller one, expanded."""
    narrowed = [small.get(each, each) for each in node.operands]
    if broadcast_shape(narrowed) == node.tensor.shape:
        node.operands = narrowed
        return
    if broadcast_shape(node.operands) != node.tensor.shape:  # only a constant has the whole shape
        node.operands = [dataclasses.replace(x, kind="torch") if x.kind == "constant" else x for x in node.operands]
    if not all(each.kind == "constant" or each.meta is None for each in narrowed):
        shape = broadcast_shape(narrowed)
        meta = node.tensor._replace(shape=shape, order=tuple(reversed(range(len(shape)))))
        small[node] = dataclasses.replace(node, meta=meta, operands=narrowed)


def _hoisted(view: Node, users: dict[Node, list[Node | None]]) -> Node:
    """`view(f(a, b))` as `f(view(a), view(b))`, if nothing else needs `f(a, b)` but other slices."""
    if view.kind != "free" or view.target not in (*_IN_ORDER, *_REARRANGING) or not view.meta or 0 in view.meta.shape:
        return view
    viewed = view.args[0]
    others = [each for each in users.get(viewed, [None]) if each is not view]
    is_shared = len(users.get(viewed, ())) != 1 and not all(
        each and each.target is aten.slice.Tensor for each in others
    )
    if is_shared or (source := _hoisted(viewed, users)).kind != "pointwise":
        return view
    tensors = [each for each in source.operands if each.meta and each.meta.shape and each.kind != "constant"]
    are_whole = all(each.tensor.shape == source.tensor.shape for each in tensors)
    if not tensors or (view.target in _RESHAPES and not are_whole):  # reshaping a broadcast would copy it
        return view
    expanded = Node("free", "broadcast_tensors", None, torch.broadcast_tensors, tuple(tensors))
    target: Any = aten.reshape.default if view.target in _RESHAPES else view.target

    def moved(operand: Node) -> Node:
        if operand not in tensors:
            return operand
        if operand.tensor.shape != source.tensor.shape:
            operand = item_of(expanded, tensors.index(operand), operand.tensor._replace(shape=source.tensor.shape))
        meta = view.tensor._replace(dtype=operand.tensor.dtype)
        # Tried as the same view first, so that it moves on through the operand's own arithmetic.
        further = _hoisted(same := dataclasses.replace(view, meta=meta, args=(operand, *view.args[1:])), users)
        return dataclasses.replace(same, target=target) if further is same else further

    return dataclasses.replace(source, meta=view.meta, operands=list(map(moved, source.operands)))


def simplify(graph: Graph) -> None:
    """Only the operands of fusible nodes change, so every tensor that PyTorch or the caller sees keeps its strides."""
    users = graph.users()
    hoisted: dict[Node, Node] = {}
    small: dict[Node, Node] = {}
    for node in users:
        if node.kind == "free" and node.target is aten.expand.default and node.args[0].meta:
            small[node] = small.get(source := _unviewed(node.args[0]), source)
        if not node.is_fusible:
            continue
        node.operands = list(map(_unviewed, node.operands))
        for each in node.operands:
            if each not in hoisted and all(user and user.is_fusible for user in users.get(each, [None])):
                hoisted[each] = _hoisted(each, users)
        node.operands = [hoisted.get(each, each) for each in node.operands]
        if node.kind == "pointwise":
            _drop_expands(node, small)
