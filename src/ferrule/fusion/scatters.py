"""A look-up's backward adds gradients into a table of zeros. On a GPU, the library's operators do that."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from ferrule.fusion import indexing, scalars
from ferrule.fusion.graph import Graph, Node, Unfusible
from ferrule.op.plan_cache import RecordedFunction
from ferrule.ops.scatter_gather import add_into_zeros

aten = torch.ops.aten
TARGETS = (aten.embedding_dense_backward.default, aten.index_add.default, aten.scatter_add.default)


class ScatterSpec(NamedTuple):
    name: str  # of the ATen operator
    option: int  # an embedding's padding index, or else the dim


@functools.lru_cache(maxsize=256)
def function_for(spec: ScatterSpec) -> RecordedFunction:
    """Takes a tensor with the table's shape, the values and the index."""
    return RecordedFunction(spec.name, functools.partial(add_into_zeros, *spec), 3, constants=())


def read(graph: Graph, node: Node, *arguments: Any) -> Node:
    if node.target is aten.embedding_dense_backward.default:
        values, index, _, option, by_frequency = arguments
        is_plain = not by_frequency
    else:
        table, option, index, values, *alpha = arguments
        is_plain = table.kind == "constant" and table.expression in ("0", "0.0") and alpha in ([], [1])
    meta = node.tensor
    if not (is_plain and type(option) is int and scalars.is_gpu(meta.device)):
        raise Unfusible("only a plain sum into zeros, on a GPU, is ferrule's")
    if not all(each and each.shape for each in (meta, index.meta, values.meta)) or meta != meta.contiguous(meta.shape):
        raise Unfusible("a tensor is 0-dim, of a size that depends on data, or not contiguous")
    args = indexing.with_shape_of(graph, meta, meta.dtype), values, index
    return dataclasses.replace(node, target=ScatterSpec(node.name, option), args=args, kwargs={})
