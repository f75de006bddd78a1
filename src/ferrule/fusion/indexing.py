"""Nodes that depend on an element's position or on an index: ranges, dropout's mask, and look-ups in a table."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ferrule.fusion import scalars
from ferrule.fusion.graph import (
    Graph,
    Meta,
    Node,
    Unfusible,
    Users,
    broadcast_shape,
    cast_to,
    in_dependency_order,
    pointwise,
    unsqueezed,
    view_of,
)
from ferrule.op.random_keys import KEY_BOUND

aten = torch.ops.aten
_RANGE = "cast({{index}}, tl.int64) * {step} + {start}"
_FROM_ZERO = scalars.converted(_RANGE.format(step=1, start=0), torch.int64)


def _size(graph: Graph, size: Any) -> Any:
    if (found := graph.size_at_run_time(size)) is None:
        raise Unfusible("the graph's inputs do not give its sizes")
    return found


def _with_numbers(name: str, meta: Meta, text: str, tensors: list[Node], *numbers: Any) -> Node:
    """`text` has a field for each tensor, and then for each number, which may be a node."""
    operands = [*tensors, *(each for each in numbers if isinstance(each, Node))]
    fields = [f"{{{operands.index(x)}}}" if isinstance(x, Node) else repr(x) for x in (*tensors, *numbers)]
    return pointwise(name, meta, text.format(*fields), *operands)


def with_shape_of(graph: Graph, meta: Meta, dtype: torch.dtype = torch.uint8) -> Node:
    """One element, expanded."""
    sizes = tuple(_size(graph, each) for each in meta.shape)
    options = {"dtype": dtype, "device": meta.device}
    return Node("free", "empty", meta, aten.empty_strided.default, (sizes, (0,) * len(sizes)), options)


def _indexed(graph: Graph, name: str, meta: Meta, expression: str, *operands: Node) -> Node:
    shape = with_shape_of(graph, meta)
    expression = scalars.converted(expression, meta.dtype)
    return Node("indexed", name, meta, operands=list(operands), expression=expression, memory=shape)


def _range(graph: Graph, node: Node, *arguments: Any) -> Node:
    start = 0 if node.target is aten.arange.default else arguments[0]
    step = arguments[2] if node.target is aten.arange.start_step else 1
    if node.tensor.dtype not in (torch.int64, torch.int32) or type(start) is not int or type(step) is not int:
        raise Unfusible("it is a range of floats, or has a dynamic start or step")
    if node.kwargs.get("pin_memory"):
        raise Unfusible("it pins memory")
    found = _indexed(graph, "arange", node.tensor, _RANGE.format(step=step, start=start))
    return dataclasses.replace(found, target=node.target, args=node.args, kwargs=node.kwargs)


def dropout(graph: Graph, meta: Meta, x: Node, p: Any, train: bool | None) -> tuple[Node, Node]:
    """The result and the mask, with the key and the stream of `ferrule.ops.dropout`."""
    if train is False or type(p) not in (int, float) or not 0 < p < 1 or x.kind == "constant":
        raise Unfusible("it drops all or nothing, or its probability is known only at run time")
    key_meta = Meta((), torch.int64, meta.device, ())
    key = Node("torch", "randint", key_meta, aten.randint.default, (KEY_BOUND, ()), {"device": meta.device})
    key.reason = "it draws dropout's key, for another mask than eager's with the same seed"
    keeps = f"random_word({{0}}, {{index}}) >= tl.full((), {int(p * 2**32)}, tl.uint32)"
    mask = _indexed(graph, "dropout_mask", meta._replace(dtype=torch.bool), keeps, key)
    graph.effects.append(key)
    return pointwise("dropout", meta, f"ops.native_dropout_backward({{0}}, {{1}}, {1 / (1 - p)!r})", x, mask), mask


def _lookup(name: str, meta: Meta, table: Node, dim: int, index: Node) -> Node:
    """The table and the index have the result's rank."""
    memory = view_of(table, table.tensor, aten.alias.default)
    return Node("lookup", name, meta, operands=[cast_to(index, torch.int64)], dims=(dim,), memory=memory)


def _check(table: Node, index: Node) -> None:
    if not (table.meta and index.meta and table.meta.shape) or 0 in table.meta.shape or index.kind == "constant":
        raise Unfusible("its table is empty or 0-dim, or its index is constant")
    if index.meta.dtype not in (torch.int64, torch.int32):
        raise Unfusible(f"its index has {index.meta.dtype}")


def _rows(node: Node, table: Node, dim: int, index: Node) -> Node:
    """The index's axes take the place of the table's `dim`."""
    _check(table, index)
    if not (rank := len(index.tensor.shape)):
        raise Unfusible("its index is 0-dim")
    dim %= len(table.tensor.shape)
    index = unsqueezed(unsqueezed(index, rank, len(table.tensor.shape) - dim - 1), 0, dim)
    return _lookup(node.name, node.tensor, unsqueezed(table, dim, rank - 1), dim + rank - 1, index)


def _gather(graph: Graph, node: Node, table: Node, dim: int, index: Node, *options: Any) -> Node:
    _check(table, index)
    shape = table.tensor.shape
    if len(index.tensor.shape) != len(shape):
        raise Unfusible("its index is 0-dim")
    for axis, size in enumerate(node.tensor.shape):
        if axis != dim % len(shape) and size != shape[axis]:
            table = view_of(table, table.tensor.resized(axis, size), aten.slice.Tensor, axis, 0, _size(graph, size))
    return _lookup(node.name, node.tensor, table, dim % len(shape), index)


def _index(graph: Graph, node: Node, table: Node, indices: list[Node | None]) -> Node:
    if len(given := [(dim, each) for dim, each in enumerate(indices) if each]) != 1:
        raise Unfusible("it has several indices")
    [(dim, index)] = given
    _check(table, index)
    meta, size = index.tensor._replace(dtype=torch.int64), _size(graph, table.tensor.shape[dim])
    wrapped = _with_numbers("where", meta, "tl.where({0} < 0, {0} + {1}, {0})", [cast_to(index, torch.int64)], size)
    return _rows(node, table, dim, wrapped)


# Each takes the graph, the node and all its arguments.
READERS: dict[Any, Callable[..., Node]] = {
    aten.arange.default: _range,
    aten.arange.start: _range,
    aten.arange.start_step: _range,
    aten.embedding.default: lambda graph, node, table, index, *options: _rows(node, table, 0, index),
    aten.index_select.default: lambda graph, node, *arguments: _rows(node, *arguments),
    aten.gather.default: _gather,
    aten.index.Tensor: _index,
}


def _varies(node: Node, axis: int) -> bool:
    """`axis` counts from the end."""
    return node.meta is not None and len(node.meta.shape) >= -axis and node.meta.shape[axis] != 1


def _pick_from_inputs(lookup: Node, users: Users) -> None:
    """For one element of each row, `f(a, b)[i]` becomes `f(a[i], b[i])`, so that `f(a, b)` never reaches memory."""
    assert lookup.memory
    [dim], [index], table, rank = lookup.dims, lookup.operands, lookup.memory.args[0], len(lookup.tensor.shape)

    def is_repeated(node: Node) -> bool:
        is_stored = any(each is not lookup.memory and not (each and each.is_fusible) for each in users[node])
        has_constant = any(each.kind == "constant" and _varies(each, dim - rank) for each in node.operands)
        return node.kind == "pointwise" and _varies(node, dim - rank) and not (is_stored or has_constant)

    if lookup.tensor.shape[dim] != 1 or not is_repeated(table):
        return
    picked: dict[Node, Node] = {}
    for node in in_dependency_order([table], lambda node: node.inputs() if is_repeated(node) else ()):
        if is_repeated(node):
            operands = [picked.get(each, each) for each in node.operands]
            picked[node] = dataclasses.replace(
                node, meta=node.tensor.contiguous(broadcast_shape(operands)), operands=operands
            )
        elif _varies(node, dim - rank):
            whole = unsqueezed(node, 0, rank - len(node.tensor.shape))
            shape = broadcast_shape([dataclasses.replace(whole, meta=whole.tensor.resized(dim, 1)), index])
            picked[node] = _lookup(lookup.name, node.tensor.contiguous(shape), whole, dim, index)
    lookup.become(dataclasses.replace(picked[table], meta=lookup.meta))


def _sum_one_hot(total: Node, graph: Graph) -> None:
    """`where(i == arange(n), v, 0).sum(-1)`, as in the backward of a cross entropy, is `v` if `i` is in range."""
    [chosen], rank = total.operands, len(total.tensor.shape)
    if chosen.kind == "pointwise" and chosen.name == "_to_copy" and chosen.tensor.dtype == torch.float32:
        chosen = chosen.operands[0]
    if total.dims != (rank - 1,) or (chosen.kind, chosen.name, len(chosen.operands)) != ("pointwise", "where", 3):
        return
    test, value, zero = chosen.operands
    if (test.kind, test.name, len(test.operands), zero.kind) != ("pointwise", "eq", 2, "constant"):
        return
    index, steps = test.operands
    is_range = steps.kind == "indexed" and steps.expression == _FROM_ZERO and index.tensor.dtype == torch.int64
    if not is_range or zero.expression not in ("0", "0.0") or _varies(index, -1) or _varies(value, -1):
        return
    if value.tensor.dtype == chosen.tensor.dtype and broadcast_shape([index, value]) == total.tensor.shape:
        text, length = "tl.where(({0} >= 0) & ({0} < {2}), {1}, 0)", graph.size_at_run_time(steps.tensor.shape[0])
        total.become(_with_numbers("where", total.tensor, text, [index, value], length))


def pick_early(graph: Graph) -> None:
    """Where only one element of each row counts, the others are not computed."""
    for node in graph.ordered():
        if node.kind == "lookup":
            _pick_from_inputs(node, graph.users())
        elif node.kind == "reduction" and node.name == "sum":
            _sum_one_hot(node, graph)


def repeat_ranges(graph: Graph) -> None:
    """Each fusible user computes a range for itself. For any other, PyTorch makes it, which needs no compile."""
    for node, users in graph.users().items():
        if node.kind == "indexed" and node.name == "arange":
            for user in (each for each in users if each and each.has_operands):
                user.operands = [dataclasses.replace(node) if each is node else each for each in user.operands]
            node.kind, node.reason = "torch", "no fused kernel reads it"
