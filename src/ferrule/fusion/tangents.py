"""The backward for a loss that leaves outputs unused, whose tangents are then absent.

Zeros in their place would not do: times an infinite derivative they give NaN, and an optimizer updates a parameter
whose gradient is zero, but not one whose gradient is None.
"""

from collections.abc import Iterable, Sequence
from types import NoneType
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ferrule.torch_api.aot import node_for_size
from ferrule.torch_api.capture import expression_of

aten = torch.ops.aten
# In place of a tangent: it is absent, and the backward returns this output's gradient and follows it no further.
STOP = ...
Absent = tuple[bool | None, ...]  # for each tangent, with None for `STOP`


def absence_of(kinds: Iterable[type]) -> Absent:
    return tuple([None if each is type(STOP) else each is NoneType for each in kinds])


def _layout(node: Node) -> tuple[Any, ...]:
    value = node.meta["val"]
    return value.dtype, *map(expression_of, (*value.shape, *value.stride()))


class _Pruning:
    def __init__(self) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.absent: set[Node] = set()
        self.gradients: set[Node] = set()  # the nodes that depend on a tangent

    def copy_of(self, node: Node) -> Node:
        """An absent gradient becomes zeros only beside a present one, as in the backward of `split`."""
        if node not in self.copies:
            value = node.meta["val"]
            layout = tuple([node_for_size(self.graph, x) for x in each] for each in (value.shape, value.stride()))
            options = {"dtype": value.dtype, "device": value.device}
            empty = self.graph.call_function(aten.empty_strided.default, layout, options)
            self.copies[node] = zeros = self.graph.call_function(aten.full_like.default, (empty, 0))
            empty.meta["val"] = zeros.meta["val"] = value
        return self.copies[node]

    def add(self, node: Node) -> None:
        gradients = [each for each in node.all_input_nodes if each in self.gradients]
        is_gradient = bool(gradients) and isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
        self.gradients.update([node] * is_gradient)
        if node.target is aten.add.Tensor and not node.kwargs and len(node.all_input_nodes) == 2:
            # Autograd's accumulation. The other term may depend on no tangent, if a custom function made it up.
            terms = [each for each in node.all_input_nodes if each not in self.absent]
            if len(terms) == 1 and isinstance(terms[0].meta["val"], torch.Tensor) and _layout(*terms) == _layout(node):
                self.copies[node] = self.copies[terms[0]]
                return
            is_gradient = not terms
        if is_gradient and self.absent.issuperset(gradients):  # a backward is linear in its tangents
            self.absent.add(node)
        else:
            self.copies[node] = self.graph.node_copy(node, self.copy_of)


def without_absent(backward: GraphModule, absent: Absent, totals: Sequence[int | None]) -> GraphModule:
    """The tangents are the last inputs, and stay inputs. For each, `totals` may name the node of the whole gradient.

    The gradients at which it stops are its last results.
    """
    nodes = list(backward.graph.nodes)
    stops = [None if at is None else nodes[at] for at, each in zip(totals, absent, strict=False) if each is None]
    stopped: dict[Node | None, Node] = {}
    pruning, inputs = _Pruning(), backward.graph.find_nodes(op="placeholder")
    *calls, output = (node for node in backward.graph.nodes if node.op != "placeholder")
    tangents = inputs[len(inputs) - len(absent) :]
    pruning.gradients.update(tangents)
    pruning.absent.update(node for node, is_absent in zip(tangents, absent, strict=True) if is_absent is not False)
    for node in inputs:
        copy = pruning.graph.node_copy(node)
        if node in pruning.absent:
            copy.meta.clear()
        else:
            pruning.copies[node] = copy
    for node in calls:
        pruning.add(node)
        if node in stops and node not in pruning.absent:
            stopped[node] = pruning.copies.pop(node)
            pruning.absent.add(node)
    results = [None if x in pruning.absent else pruning.copies.get(x, x) for x in output.args[0]]
    pruning.graph.output([*results, *map(stopped.get, stops)])
    pruning.graph.eliminate_dead_code()
    return GraphModule(backward, pruning.graph)
