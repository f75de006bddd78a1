"""Reads an FX graph of ATen operators into the fuser's graph, and decides which nodes can be fused."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, cast

import torch

from ferrule.codegen.dtypes import FP8
from ferrule.codegen.rows.axes import wrapped_dims
from ferrule.fusion import scalars
from ferrule.fusion.graph import Graph, Node, meta_of
from ferrule.ops.elementwise import USUAL
from ferrule.torch_api.capture import example_of, expression_of
from ferrule.torch_api.operators import schema_of

aten = torch.ops.aten
# `ferrule.ops` takes the arguments of these ATen operators in the same order.
_ELEMENTWISE = frozenset(
    """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    clamp clamp_max clamp_min copysign cos cosh div eq erf erfc erfinv exp exp2 expm1 floor fmax fmin frac ge gelu gt
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward hypot isinf isnan le
    leaky_relu lerp log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor lt masked_fill maximum
    minimum mish mish_backward mul nan_to_num native_dropout_backward ne neg pow reciprocal relu round rsqrt rsub sgn
    sigmoid sign silu silu_backward sin sinh softplus softplus_backward sqrt sub tan tanh
    threshold threshold_backward trunc where
    """.split()  # noqa: SIM905
)
# Eager rounds two tensors to their common dtype. In a kernel, a 0-dim one would keep its precision.
_ROUND_OPERANDS = ("add", "eq", "ge", "gt", "le", "lt", "ne", "rsub", "sub")
_TAKE_SIZES = ("add", "div", "mul", "rsub", "sub")
_COPIES = (aten._to_copy.default, aten.clone.default, torch.ops.prims.convert_element_type.default)
_REDUCTIONS = (aten.sum.default, aten.sum.dim_IntList, aten.amax.default, aten.amin.default)
# By operator, the position of its value.
_CONSTANTS = {aten.scalar_tensor.default: 0, aten.full.default: 1, aten.full_like.default: 1}
_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)


class _Unfusible(Exception):
    """Its message says why a node is left to PyTorch."""


def _bound(node: Node) -> list[Any]:
    """All arguments by position, with the defaults."""
    declared = schema_of(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in declared)]


def _check_tensors(node: Node, allowed: frozenset[torch.dtype]) -> None:
    if node.meta is None or 0 in node.meta.shape:
        raise _Unfusible("its result is empty, not strided, or of a size that depends on data")
    if node.meta.device.type not in ("cpu", "cuda"):
        raise _Unfusible(f"it is on {node.meta.device}")
    for meta in (node.meta, *(each.meta for each in node.inputs() if each.meta)):
        if meta.dtype not in allowed:
            raise _Unfusible(f"it works on {meta.dtype}")
        if meta.device != node.meta.device:
            raise _Unfusible("its tensors are on several devices")


def _common_dtype(operands: list[Node]) -> torch.dtype:
    samples = (torch.empty([1] * bool(each.tensor.shape), dtype=each.tensor.dtype, device="meta") for each in operands)
    return torch.result_type(*samples)


def _call_text(node: Node, sizes: set[Node]) -> tuple[str, list[Node]]:
    """A call of the library's operator, with a field for each operand."""
    arguments, operands, texts = _bound(node), list[Node](), []
    if node.name == "div" and arguments[2:] not in ([], [None]):
        raise _Unfusible("it rounds a quotient")  # on integers, a zero divisor must raise as in eager
    for value in arguments:
        if not isinstance(value, Node):
            if not isinstance(value, bool | int | float | str | None):
                raise _Unfusible(f"it takes a {type(value).__name__}")
            texts.append(scalars.literal(value))
            continue
        if value.meta is None and not (value in sizes and node.name in _TAKE_SIZES and len(texts) < 2):
            raise _Unfusible("it takes a number that is known only at run time")
        texts.append(f"{{{len(operands)}}}")
        operands.append(value)
    if node.name in _ROUND_OPERANDS and sum(each.meta is not None for each in operands) == 2:
        texts[:2] = [scalars.converted(each, _common_dtype(operands)) for each in texts[:2]]
    return f"ops.{node.name}({', '.join(texts)})", operands


def _as_pointwise(node: Node, sizes: set[Node]) -> Node:
    is_copy = node.target in _COPIES
    _check_tensors(node, USUAL | FP8 if is_copy else USUAL)
    if node.kwargs.get("pin_memory"):
        raise _Unfusible("it pins memory")
    text, operands = ("{0}", [node.args[0]]) if is_copy else _call_text(node, sizes)
    if not any(each.meta and each.kind != "constant" for each in operands) or any(
        each.meta is None and each not in sizes for each in operands
    ):
        raise _Unfusible("it reads no strided tensor")
    reads_floats = any(each.meta and each.meta.dtype.is_floating_point for each in operands)
    if not (is_copy or reads_floats) and node.tensor.dtype.is_floating_point and node.tensor.dtype != torch.float32:
        raise _Unfusible("it promotes integers to a default dtype other than float32")
    expression, dtypes = scalars.converted(text, node.tensor.dtype), tuple(x.meta and x.meta.dtype for x in operands)
    if obstacle := scalars.obstacle_to(expression, dtypes, node.tensor.device.type == "cpu"):
        raise _Unfusible(obstacle)
    return dataclasses.replace(node, kind="pointwise", operands=operands, expression=expression)


def _as_reduction(node: Node) -> Node:
    """A reduction that keeps its dims, and then a view without them if the operator drops them."""
    _check_tensors(node, USUAL)
    (source, dim, keepdim, *_), result = (
        (*_bound(node)[: 3 if node.target != aten.sum.default else 1], None, False),
        node.tensor,
    )
    if source.meta is None or not source.meta.shape or 0 in source.meta.shape or source.kind == "constant":
        raise _Unfusible("its input is 0-dim, empty or constant")
    if not result.dtype.is_floating_point and (node.name != "sum" or result.dtype != torch.int64):
        raise _Unfusible(f"it reduces to {result.dtype}")
    dims, rank = wrapped_dims(node.name, dim, len(source.meta.shape)), len(source.meta.shape)
    shape = tuple(1 if axis in dims else size for axis, size in enumerate(source.meta.shape))
    if result.order != tuple(reversed(range(len(result.shape)))):
        raise _Unfusible("its result is not contiguous")
    meta = result._replace(shape=shape, order=tuple(reversed(range(rank))))
    kept = Node("reduction", node.name, meta, operands=[source], expression=node.name, dims=dims)
    return kept if keepdim else Node("free", "squeeze", result, aten.squeeze.dims, (kept, dims))


def _classified(node: Node, value: Any, sizes: set[Node]) -> Node:
    """`node` arrives as PyTorch's."""
    if node.target is operator.getitem or (isinstance(value, _SIZES) and not _reads_data(node)):
        return dataclasses.replace(node, kind="free")
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return dataclasses.replace(node, reason="it is a custom operator")
    if node.target.is_view or node.target is aten._unsafe_view.default:
        return dataclasses.replace(node, kind="free")
    number = node.args[_CONSTANTS[node.target]] if node.target in _CONSTANTS else None
    if type(number) in (bool, int, float) and node.meta and node.meta.dtype in USUAL:
        return dataclasses.replace(node, kind="constant", expression=scalars.literal(number))
    try:
        if node.target in _REDUCTIONS:
            return _as_reduction(node)
        if node.target in _COPIES or (node.name in _ELEMENTWISE and not schema_of(node.target).is_mutable):
            return _as_pointwise(node, sizes)
        raise _Unfusible("it is neither elementwise nor a sum, a maximum or a minimum")
    except _Unfusible as reason:
        return dataclasses.replace(node, reason=str(reason))


def _reads_data(node: Node) -> bool:
    return any(each.meta for each in node.inputs()) and not node.name.startswith("sym_")


def _equal_sizes(module: torch.fx.GraphModule) -> Callable[[Any], Any]:
    """Sizes that meet in elementwise work are equal, by the graph's guards, even where their expressions differ."""
    parents: dict[Any, Any] = {}

    def canonical(size: Any) -> Any:
        while size in parents:
            size = parents[size]
        return size

    for node in module.graph.nodes:
        if _name_of(node) not in _ELEMENTWISE or not isinstance(result := node.meta.get("val"), torch.Tensor):
            continue
        for operand in node.all_input_nodes:
            for pair in zip(
                reversed(getattr(operand.meta.get("val"), "shape", ())), reversed(result.shape), strict=False
            ):
                one, other = sorted((canonical(expression_of(each)) for each in pair), key=lambda x: type(x) is int)
                if one != other and example_of(pair[0]) == example_of(pair[1]) is not None:
                    parents[one] = other
    return canonical


def _name_of(node: torch.fx.Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.name))


def read(module: torch.fx.GraphModule) -> Graph:
    graph, nodes, sizes = Graph([], (), []), dict[torch.fx.Node, Node](), set[Node]()
    canonical = _equal_sizes(module)
    for original in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((original.args, original.kwargs), cast(Any, nodes.__getitem__))
        meta = meta_of(value := original.meta.get("val"), canonical)
        if original.op == "output":
            graph.outputs = tuple(args[0])
            continue
        if original.op == "placeholder":
            graph.inputs.append(node := Node("input", original.name, meta))
        elif original.op == "get_attr":
            node = Node("free", original.name, meta, operator.attrgetter(original.target), (module,))
        else:
            node = _classified(
                Node("torch", _name_of(original), meta, original.target, args, dict(kwargs)), value, sizes
            )
        nodes[original] = node
        graph.effects += [node] * (node.kind == "torch")
        if isinstance(value, torch.SymInt):
            sizes.add(node)
    return graph
