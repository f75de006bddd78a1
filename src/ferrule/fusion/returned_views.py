"""Moves the views that a graph only returns out of it. PyTorch then makes them, with eager's autograd and aliasing."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ferrule.torch_api.tensor_kinds import base_of


def _is_view(node: Node) -> bool:
    """A tracked view of its first argument, or several, as from `split`."""

    def tensors(each: Any) -> list[Any]:
        value = each.meta.get("example_value") if isinstance(each, Node) else None
        return list(value) if isinstance(value, tuple | list) else [value]

    if node.op not in ("call_function", "call_method") or not node.args:
        return False
    views, sources = tensors(node), tensors(node.args[0])
    if not (views and sources and all(isinstance(each, torch.Tensor) for each in (*views, *sources))):
        return False
    name = str(getattr(node.target, "__name__", node.target))
    is_write = name.endswith("_") or any(each is node.args[0].meta["example_value"] for each in views)  # type: ignore[union-attr]
    return not is_write and all(x.requires_grad and base_of(x) is base_of(sources[0]) for x in views)


def split_off(module: GraphModule) -> Callable[..., Any] | None:
    """Changes Dynamo's graph in place. The result takes its inputs and its new outputs, and returns the old outputs."""
    output, moved = module.graph.output_node(), dict[Node, None]()
    for node in reversed(module.graph.nodes):
        if node is output or (_is_view(node) and node.users and all(each in moved for each in node.users)):
            moved[node] = None
    inputs = module.graph.find_nodes(op="placeholder")
    results = list(dict.fromkeys(x for each in moved for x in each.all_input_nodes if x not in (*moved, *inputs)))
    if len(moved) == 1 or any(isinstance(each.meta.get("example_value"), tuple | list) for each in results):
        return None
    views = Graph()
    copies = {node: views.placeholder(node.name) for node in (*inputs, *results)}
    for node in reversed(moved):
        copies[node] = views.node_copy(node, copies.__getitem__)
    output.args = (tuple(results),)
    for node in list(moved)[1:]:
        module.graph.erase_node(node)
    module.recompile()
    return GraphModule({}, views).forward
