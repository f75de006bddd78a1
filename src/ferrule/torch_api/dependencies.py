"""Which inputs and outputs each output of a graph reaches in autograd, read while AOTAutograd traces it."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

_MARK, _TOTAL = "marks_gradient_of", "is_gradient_of"


class Reach(NamedTuple):
    """Of one output, by position."""

    inputs: list[int]
    outputs: list[int]  # those that it was computed from
    apart: list[int]  # those with which it shares no node, so that each may have a backward pass of its own
    first: int  # the first output that is the same tensor


def _edge(tensor: torch.Tensor) -> Any:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else id(tensor)


def _edges_from(tensor: torch.Tensor, ends: Collection[Any]) -> set[Any]:
    found, pending = set[Any](), list[Any]([tensor.grad_fn] if tensor.grad_fn else [])
    while pending:
        for node, number in pending.pop().next_functions:
            edge = id(node.variable) if isinstance(node, torch._C._functions.AccumulateGrad) else (node, number)  # type: ignore[attr-defined]
            if node is not None and edge not in found:
                found.add(edge)
                pending += [node] * (edge not in ends)
    return found


def _mark(position: int, grad: torch.Tensor) -> torch.Tensor:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    marked: torch.Tensor = torch.ops.aten.alias.default(grad)
    mode: Any = get_proxy_mode()
    mode.tracer.graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default)[-1].meta[_MARK] = position
    return marked


@contextlib.contextmanager
def reading(module: GraphModule) -> Iterator[dict[int, Reach]]:
    """Fills the dict for the outputs that require grad. It also marks the gradient of each that another reaches."""
    found, output = dict[int, Reach](), module.graph.output_node()

    def read(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        sources, edges = (
            {at: _edge(x) for at, x in enumerate(values) if isinstance(x, torch.Tensor) and x.requires_grad}
            for values in (inputs, outputs)
        )
        firsts = {edge: at for at, edge in reversed(edges.items())}
        ends = set(sources.values())
        reached = {at: _edges_from(outputs[at], ends) for at in edges}
        nodes = {
            at: {each[0] for each in (edge, *reached[at]) if type(each) is tuple and each not in ends}
            for at, edge in edges.items()
        }
        for at, edge in edges.items():
            found[at] = Reach(
                [position for position, each in sources.items() if each in reached[at]],
                sorted(first for each, first in firsts.items() if each in reached[at]),
                [other for other in edges if nodes[at].isdisjoint(nodes[other])],
                firsts[edge],
            )
        for at in {at for each in found.values() for at in each.outputs if outputs[at].grad_fn}:
            outputs[at].register_hook(functools.partial(_mark, at))

    with module.graph.inserting_before(output):
        node = module.graph.call_function(read, (module.graph.find_nodes(op="placeholder"), output.args[0]))
    module.recompile()
    try:
        yield found
    finally:
        module.graph.erase_node(node)
        module.recompile()


def remove_marks(joint: GraphModule) -> None:
    """Call it before partitioning. The sum of the gradient's terms keeps the mark."""
    for node in [each for each in joint.graph.nodes if _MARK in each.meta]:
        [total] = node.all_input_nodes
        total.meta[_TOTAL] = node.meta[_MARK]
        node.replace_all_uses_with(total)
        joint.graph.erase_node(node)


def totals_in(backward: GraphModule) -> dict[int, int]:
    """By output, the position of the node that has its whole gradient: its tangent, and what other outputs add."""
    return {node.meta[_TOTAL]: at for at, node in enumerate(backward.graph.nodes) if _TOTAL in node.meta}
