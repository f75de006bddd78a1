"""Joining two halves of a row, as in RoPE and in a gate's backward, as elementwise work.

A row of 2h elements is taken as [2, h], and a `where` picks each half. The operators around it move to that shape too,
so that one kernel does it all. It computes both halves for each element, which costs arithmetic and not memory.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule.fusion.graph import Graph, Meta, Node, in_dependency_order
from ferrule.fusion.regions import Users
from ferrule.ops.elementwise import FLOATS
from ferrule.torch_api.capture import is_known

aten = torch.ops.aten


def _is_half(x: torch.Tensor, dim: int) -> bool:
    is_row = x.ndim > 0 and dim % x.ndim == x.ndim - 1 and x.dtype in FLOATS
    return is_row and is_known(x.shape[-1] > 1) and is_known(x.stride(-1) == 1) and is_known(x.numel() > 0)


def _joined(first: Any, second: Any, like: torch.Tensor, length: int) -> torch.Tensor:
    is_second = torch.arange(2, dtype=torch.uint8, device=like.device).view(torch.bool).unsqueeze(1)
    first, second = (each.unsqueeze(-2) if isinstance(each, torch.Tensor) else each for each in (first, second))
    return torch.where(is_second, second, first).contiguous().view(*like.shape[:-1], length)


def cat(parts: Sequence[torch.Tensor], dim: int = 0) -> Any:
    if len(parts) != 2 or not all(_is_half(each, dim) for each in parts):
        return NotImplemented
    first, second = parts
    if first.dtype != second.dtype or not is_known(first.shape[-1] == second.shape[-1]):
        return NotImplemented
    return _joined(first, second, first, first.shape[-1] + second.shape[-1])


def slice_backward(grad: torch.Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    if not (_is_half(grad, dim) and is_known(step == 1) and is_known(2 * grad.shape[-1] == sizes[-1])):
        return NotImplemented
    if is_known(start == 0):
        return _joined(grad, 0, grad, sizes[-1])
    return _joined(0, grad, grad, sizes[-1]) if is_known(start == grad.shape[-1]) else NotImplemented


def _halves_of(node: Node) -> Node | None:
    """The elementwise node of shape [..., 2, h] that this one is the rows of."""
    if node.kind != "free" or node.target not in (aten.view.default, torch.flatten) or not node.meta:
        return None
    source = node.args[0]
    return source if source.kind == "pointwise" and source.tensor.shape[:-1] == (*node.meta.shape[:-1], 2) else None


def _split_meta(meta: Meta, half: Any) -> Meta:
    last, order = len(meta.shape) - 1, list(meta.order)
    order.insert(order.index(last), last + 1)
    return meta._replace(shape=(*meta.shape[:-1], *((1, 1) if meta.shape[-1] == 1 else (2, half))), order=tuple(order))


def _in_halves(node: Node, half: Any) -> Node:
    sizes = (1, 1) if node.tensor.shape[-1] == 1 else (2, -1)
    meta = _split_meta(node.tensor, half)
    return _halves_of(node) or Node("free", "unflatten", meta, torch.unflatten, (node, -1, sizes))


def _as_half(node: Node) -> Node:
    meta = _split_meta(node.tensor, 1)._replace(shape=(*node.tensor.shape[:-1], 1, node.tensor.shape[-1]))
    return Node("free", "unsqueeze", meta, aten.unsqueeze.default, (node, -2))


def _can_move(node: Node) -> bool:
    """A constant with axes may be all that gives the node its shape."""
    return node.kind == "pointwise" and not any(x.kind == "constant" and x.tensor.shape for x in node.operands)


def _moved(roots: Sequence[Node], view: Callable[[Node], Node], users: Users) -> list[Node]:
    """`view` of each root, computed from views of its inputs. Work that others need too is not repeated."""
    earlier = in_dependency_order(roots, lambda node: node.inputs() if _can_move(node) else ())
    inside = set[Node | None]()
    for node in reversed(earlier):
        if _can_move(node) and (node in roots or inside.issuperset(users.get(node, [None]))):
            inside.add(node)
    moved = {node: view(node) for node in earlier if node.meta and node.meta.shape}
    for node in (each for each in earlier if each in inside and each in moved):
        operands = [moved.get(each, each) for each in node.operands]
        moved[node] = dataclasses.replace(node, meta=moved[node].meta, operands=operands)
    return [moved[each] for each in roots]


def _move_writers(join: Node, users: Users) -> None:
    halves = [x for x in join.operands[1:] if x.target is aten.unsqueeze.default and x.args[1] == -2]
    halves = [x for x in halves if x.args[0].kind == "pointwise" and users.get(x.args[0]) == [x]]
    moved = dict(zip(halves, _moved([each.args[0] for each in halves], _as_half, users), strict=True))
    join.operands = [moved.get(each, each) for each in join.operands]


def _move_reader(node: Node, users: Users) -> None:
    for operand in node.operands:
        if (
            (halves := _halves_of(operand))
            and users.get(operand) == [node]
            and operand.tensor.shape == node.tensor.shape
        ):
            [moved] = _moved([node], functools.partial(_in_halves, half=halves.tensor.shape[-1]), users)
            vars(node).update(vars(Node("free", "flatten", node.meta, torch.flatten, (moved, -2))))
            return


def move_neighbours(graph: Graph) -> None:
    """A cast of the joined row stays where it is, since it may widen what is written for a reduction."""
    for node in (users := graph.users()):
        if node.kind == "pointwise" and node.name == "where":
            _move_writers(node, users)
        if _can_move(node) and len(node.operands) > 1:
            _move_reader(node, users)
