"""Takes views from between fusible nodes, where each would end a kernel.

Only the operands of fusible nodes change, so every tensor that PyTorch or the caller sees keeps its strides.
"""

import dataclasses
from typing import Any

import torch

from ferrule.fusion.graph import Graph, Node, Users, broadcast_shape, first_entries, item_of, view_of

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
        small[node] = dataclasses.replace(
            node, meta=node.tensor.contiguous(broadcast_shape(narrowed)), operands=narrowed
        )


def _stores_more(operand: Node, source: Node, users: Users) -> bool:
    """Whether it is a view of a wider value than `source`, which would reach memory only for this."""
    if operand.kind != "free" or not operand.args or not isinstance(viewed := operand.args[0], Node):
        return False
    is_stored = any(not (each and each.is_fusible) for each in users.get(viewed, ()))
    is_whole = viewed.kind == "pointwise" and viewed.tensor.shape == source.tensor.shape
    return is_whole and not is_stored and viewed.tensor.dtype.itemsize > source.tensor.dtype.itemsize


def _hoisted(view: Node, users: Users) -> Node:
    """`view(f(a, b))` as `f(view(a), view(b))`, if nothing else needs `f(a, b)` but other slices."""
    if view.kind != "free" or view.target not in (*_IN_ORDER, *_REARRANGING) or not view.meta or 0 in view.meta.shape:
        return view
    viewed = view.args[0]
    others = [each for each in users.get(viewed, [None]) if each is not view]
    is_shared = len(users.get(viewed, ())) != 1 and not all(
        each and each.target is aten.slice.Tensor for each in others
    )
    if is_shared and viewed.name != "arange":
        return view
    if (source := _hoisted(viewed, users)).kind == "indexed" and view.target in _IN_ORDER:  # which keep every index
        return dataclasses.replace(
            source, meta=view.meta, memory=dataclasses.replace(view, args=(source.memory, *view.args[1:]))
        )
    if source.kind != "pointwise" or is_shared:
        return view
    tensors = [each for each in source.operands if each.meta and each.meta.shape and each.kind != "constant"]
    are_whole = all(each.tensor.shape == source.tensor.shape for each in tensors)
    if not tensors or (view.target in _RESHAPES and not are_whole):  # reshaping a broadcast would copy it
        return view
    expanded = Node("free", "broadcast_tensors", None, aten.broadcast_tensors.default, (tensors,))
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

    found = dataclasses.replace(source, meta=view.meta, operands=list(map(moved, source.operands)))
    return view if any(_stores_more(each, source, users) for each in found.operands) else found


def _narrow_index(lookup: Node, small: dict[Node, Node]) -> None:
    """An index that is expanded along the table's rows is read once for each."""
    index = small.get(lookup.operands[0], lookup.operands[0])
    has_rank = len(index.tensor.shape) == len(lookup.tensor.shape)
    if has_rank and broadcast_shape([first_entries(lookup), index]) == lookup.tensor.shape:
        lookup.operands = [index]


def _sum_before_view(total: Node) -> None:
    """A bias's gradient sums the rows of a matrix. Before they were flattened, it can share their kernel."""
    [view] = total.operands
    if view.kind != "free" or view.target not in _RESHAPES or total.dims != (0,) or len(view.tensor.shape) != 2:
        return
    *leading, length = (source := view.args[0]).tensor.shape or (None,)
    if source.kind == "pointwise" and leading and length == view.tensor.shape[1]:
        meta = total.tensor.contiguous((*[1] * len(leading), length))
        kept = dataclasses.replace(total, meta=meta, operands=[source], dims=tuple(range(len(leading))))
        total.become(view_of(kept, total.tensor, aten.view.default, (1, -1)))


def drop_redundant(graph: Graph) -> None:
    small: dict[Node, Node] = {}
    for node in graph.ordered():
        if node.kind == "free" and node.target is aten.expand.default and node.args[0].meta:
            small[node] = small.get(source := _unviewed(node.args[0]), source)
        node.operands = list(map(_unviewed, node.operands))
        if node.kind == "pointwise":
            _drop_expands(node, small)
        elif node.kind == "lookup":
            _narrow_index(node, small)
        if node.kind in ("reduction", "lookup") and node.operands[0].kind == "constant":
            node.operands = [dataclasses.replace(node.operands[0], kind="torch")]
        elif node.kind == "reduction":
            _sum_before_view(node)


def hoist(graph: Graph) -> None:
    users = graph.users()
    hoisted: dict[Node, Node] = {}
    for node in users:
        for each in node.operands:
            if each not in hoisted and all(user and user.has_operands for user in users.get(each, [None])):
                hoisted[each] = _hoisted(each, users)
        node.operands = [hoisted.get(each, each) for each in node.operands]
