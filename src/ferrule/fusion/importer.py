"""Reads an FX graph of ATen operators into the fuser's graph, and decides which nodes can be fused."""

import dataclasses
import itertools
import operator
from typing import Any, cast

import torch

from ferrule.codegen.cpu.machine_code import missing_tools
from ferrule.codegen.dtypes import FP8
from ferrule.codegen.rows.axes import wrapped_dims
from ferrule.fusion import decompositions, indexing, scalars, scatters
from ferrule.fusion.graph import Graph, Node, Unfusible, cast_to, meta_of
from ferrule.fusion.sizes import Sizes
from ferrule.log import warn_once
from ferrule.ops.elementwise import FLOATS, USUAL
from ferrule.settings import current
from ferrule.torch_api.capture import expression_of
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
# Eager may refuse their numbers.
_CHECK_NUMBERS = ("clamp", "clamp_max", "clamp_min", "hardtanh", "masked_fill", "pow", "threshold")
_TAKE_SIZES = ("add", "div", "mul", "rsub", "sub")
_MOST_PARTS = 8  # of a cat. Each shape among them takes a launch
_COPIES = (aten._to_copy.default, aten.clone.default, torch.ops.prims.convert_element_type.default)
_REDUCTIONS = (aten.sum.default, aten.sum.dim_IntList, aten.amax.default, aten.amin.default)
# By operator, the position of its value.
_CONSTANTS = {aten.scalar_tensor.default: 0, aten.full.default: 1, aten.full_like.default: 1}
_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)


def _bound(node: Node) -> list[Any]:
    """All arguments by position, with the defaults."""
    declared = schema_of(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in declared)]


def _check_tensors(node: Node, allowed: frozenset[torch.dtype]) -> None:
    if node.meta is None or 0 in node.meta.shape:
        raise Unfusible("its result is empty, not strided, or of a size that depends on data")
    if node.meta.device.type not in ("cpu", "cuda"):
        raise Unfusible(f"it is on {node.meta.device}")
    if node.meta.device.type == "cpu" and current().cpu_backend == "auto" and (missing := missing_tools()):
        warn_once("fuse", f"ferrule.fuse leaves CPU tensors to PyTorch, because {missing}.")
        raise Unfusible(missing)  # the interpreter would take thousands of times as long
    for meta in (node.meta, *(each.meta for each in node.inputs() if each.meta)):
        if meta.dtype not in allowed:
            raise Unfusible(f"it works on {meta.dtype}")
        if meta.device != node.meta.device:
            raise Unfusible("its tensors are on several devices")


def _common_dtype(operands: list[Node]) -> torch.dtype:
    samples = (torch.empty([1] * bool(each.tensor.shape), dtype=each.tensor.dtype, device="meta") for each in operands)
    return torch.result_type(*samples)


def _with_eagers_numbers(node: Node) -> tuple[str, list[Any]]:
    """The operator and its arguments. Eager treats a Python number in one way on a GPU, and in another on the CPU."""
    arguments, (_, dtype, device, _) = _bound(node), node.tensor
    if len(arguments) < 2 or type(number := arguments[1]) not in (int, float) or not dtype.is_floating_point:
        return node.name, arguments
    if (
        node.name == "div"
        and arguments[2:] in ([], [None])
        and scalars.is_gpu(device)
        and 2**-100 < abs(number) < 2**100
    ):
        return "mul", [arguments[0], 1 / number]
    if node.name in ("add", "sub", "rsub") and dtype.itemsize == 2 and device.type == "cpu":
        arguments[1] = scalars.rounded(number, dtype)
    return node.name, arguments


def _call_text(node: Node) -> tuple[str, list[Node]]:
    """A call of the library's operator, with a field for each operand."""
    (name, arguments), operands, texts = _with_eagers_numbers(node), list[Node](), []
    if node.name == "div" and arguments[2:] not in ([], [None]):
        raise Unfusible("it rounds a quotient")  # on integers, a zero divisor must raise as in eager
    for value in arguments:
        if not isinstance(value, Node):
            if not isinstance(value, bool | int | float | str | None):
                raise Unfusible(f"it takes a {type(value).__name__}")
            if name in _CHECK_NUMBERS and type(value) in (int, float) and not scalars.fits(value, node.tensor.dtype):
                raise Unfusible(f"{value} overflows {node.tensor.dtype}")
            texts.append(scalars.literal(value))
            continue
        if value.meta is None and not (value.size is not None and name in _TAKE_SIZES and len(texts) < 2):
            raise Unfusible("it takes a number that is known only at run time")
        texts.append(f"{{{len(operands)}}}")
        operands.append(value)
    if node.name in _ROUND_OPERANDS and sum(each.meta is not None for each in operands) == 2:
        texts[:2] = [scalars.converted(each, _common_dtype(operands)) for each in texts[:2]]
    return f"ops.{name}({', '.join(texts)})", operands


def _as_pointwise(node: Node) -> Node:
    is_copy = node.target in _COPIES
    _check_tensors(node, USUAL | FP8 if is_copy else USUAL)
    if node.kwargs.get("pin_memory"):
        raise Unfusible("it pins memory")
    text, operands = ("{0}", [node.args[0]]) if is_copy else _call_text(node)
    if not any(each.meta and each.kind != "constant" for each in operands) or any(
        each.meta is None and each.size is None for each in operands
    ):
        raise Unfusible("it reads no strided tensor")
    reads_floats = any(each.meta and each.meta.dtype.is_floating_point for each in operands)
    if not (is_copy or reads_floats) and node.tensor.dtype.is_floating_point and node.tensor.dtype != torch.float32:
        raise Unfusible("it promotes integers to a default dtype other than float32")
    expression, dtypes = scalars.converted(text, node.tensor.dtype), tuple(x.meta and x.meta.dtype for x in operands)
    if obstacle := scalars.obstacle_to(expression, dtypes, node.tensor.device.type == "cpu"):
        raise Unfusible(obstacle)
    return dataclasses.replace(node, kind="pointwise", operands=operands, expression=expression)


def _as_reduction(node: Node) -> Node:
    """A reduction that keeps its dims, and then a view without them if the operator drops them."""
    _check_tensors(node, USUAL)
    (source, dim, keepdim, *_), result = (
        (*_bound(node)[: 3 if node.target != aten.sum.default else 1], None, False),
        node.tensor,
    )
    if source.meta is None or not source.meta.shape or 0 in source.meta.shape or source.kind == "constant":
        raise Unfusible("its input is 0-dim, empty or constant")
    if not result.dtype.is_floating_point and (node.name != "sum" or result.dtype != torch.int64):
        raise Unfusible(f"it reduces to {result.dtype}")
    dims, rank = wrapped_dims(node.name, dim, len(source.meta.shape)), len(source.meta.shape)
    shape = tuple(1 if axis in dims else size for axis, size in enumerate(source.meta.shape))
    if result.order != tuple(reversed(range(len(result.shape)))):
        raise Unfusible("its result is not contiguous")
    meta = result._replace(shape=shape, order=tuple(reversed(range(rank))))
    kept = Node("reduction", node.name, meta, operands=[cast_to(source, result.dtype)], expression=node.name, dims=dims)
    return kept if keepdim else Node("free", "squeeze", result, aten.squeeze.dims, (kept, dims))


def _as_join(node: Node, sizes: Sizes) -> Node:
    _check_tensors(node, USUAL)
    (parts, dim), shape = _bound(node), node.tensor.shape
    if len(parts) > _MOST_PARTS:
        raise Unfusible(f"it has more than {_MOST_PARTS} parts")
    if any(not each.meta or len(each.meta.shape) != len(shape) or 0 in each.meta.shape for each in parts):
        raise Unfusible("a part is empty, or of a size that depends on data")
    if None in map(sizes.at_run_time, (*shape, *(each.meta.shape[dim] for each in parts))):
        raise Unfusible("the graph's inputs do not give its sizes")
    operands = [cast_to(each, node.tensor.dtype) for each in parts]
    return dataclasses.replace(node, kind="join", operands=operands, dims=(dim % len(shape),))


def _is_constant(node: Node) -> bool:
    """A value that overflows its dtype is left to PyTorch, which raises."""
    number = node.args[_CONSTANTS[node.target]] if node.target in _CONSTANTS else None
    return type(number) in (bool, int, float) and bool(node.meta) and scalars.fits(number, node.tensor.dtype)


def _classified(node: Node, value: Any, graph: Graph, sizes: Sizes) -> Node | tuple[Node, ...]:
    """`node` arrives as PyTorch's."""
    if node.target is operator.getitem or (isinstance(value, _SIZES) and not _reads_data(node)):
        return dataclasses.replace(node, kind="free")
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return dataclasses.replace(node, reason="it is a custom operator")
    if node.target.is_view or node.target is aten._unsafe_view.default:
        return dataclasses.replace(node, kind="free")
    if _is_constant(node):
        return dataclasses.replace(
            node, kind="constant", expression=scalars.literal(node.args[_CONSTANTS[node.target]])
        )
    try:
        if node.target is aten.native_dropout.default:
            _check_tensors(like := dataclasses.replace(node, meta=meta_of(value[0], sizes.canonical)), FLOATS)
            return indexing.dropout(graph, like.tensor, *_bound(node))
        if reader := indexing.READERS.get(node.target):
            _check_tensors(node, USUAL)
            return reader(graph, node, *_bound(node))
        if node.target in scatters.TARGETS:
            _check_tensors(node, USUAL)
            return scatters.read(graph, node, *_bound(node))
        if node.target is aten.cat.default:
            return _as_join(node, sizes)
        if node.target in _REDUCTIONS:
            return _as_reduction(node)
        if node.target in _COPIES or (node.name in _ELEMENTWISE and not schema_of(node.target).is_mutable):
            return _as_pointwise(node)
        raise Unfusible("it is neither elementwise nor a reduction or look-up that the fuser knows")
    except Unfusible as reason:
        return dataclasses.replace(node, reason=str(reason))


def _reads_data(node: Node) -> bool:
    return any(each.meta for each in node.inputs()) and not node.name.startswith("sym_")


def _equal_sizes(module: torch.fx.GraphModule) -> Sizes:
    """Sizes that meet in elementwise work are equal, by the graph's guards, even where their expressions differ."""
    sizes, halved = Sizes(), list[tuple[Any, Any]]()
    for node in module.graph.nodes:
        if not isinstance(result := node.meta.get("val"), torch.Tensor):
            continue
        operands: Any = node.args[0] if node.target is aten.cat.default else node.all_input_nodes
        shapes = [getattr(each.meta.get("val"), "shape", ()) for each in operands]
        if _name_of(node) in _ELEMENTWISE:
            for pair in (pair for x in shapes for pair in zip(reversed(x), reversed(result.shape), strict=False)):
                sizes.unite(*pair)
        elif node.target is aten.cat.default and all(len(each) == result.ndim for each in shapes):
            dim = (*node.args, node.kwargs.get("dim", 0))[1] % result.ndim
            for shape, axis in itertools.product(shapes, range(result.ndim)):
                if axis != dim:
                    sizes.unite(shape[axis], result.shape[axis])
            if decompositions.are_halves(shapes, dim):
                halved += [(result.shape[dim], each[dim]) for each in shapes]
    halves: dict[Any, Any] = {}
    for whole, half in halved:
        sizes.unite(half, halves.setdefault(sizes.canonical(expression_of(whole)), half))
    return sizes


def _name_of(node: torch.fx.Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.name))


def read(module: torch.fx.GraphModule) -> Graph:
    sizes, nodes = _equal_sizes(module), dict[torch.fx.Node, Any]()
    graph = Graph([], (), [], sizes.at_run_time)
    for original in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((original.args, original.kwargs), cast(Any, nodes.__getitem__))
        meta = meta_of(value := original.meta.get("val"), sizes.canonical)
        size = sizes.canonical(expression_of(value)) if isinstance(value, torch.SymInt) else None
        node: Any = Node("torch", _name_of(original), meta, original.target, args, dict(kwargs), size=size)
        if original.op == "output":
            graph.outputs = tuple(args[0])
        elif original.op == "placeholder":
            graph.inputs.append(node := Node("input", original.name, meta, size=size))
            sizes.add_input(node)
        elif original.op == "get_attr":
            node = Node("free", original.name, meta, operator.attrgetter(original.target), (module,))
        elif original.target is operator.getitem and isinstance(args[0], tuple):
            node = args[0][args[1]]
        elif original.target is aten.sym_size.int and size is not None:  # so that a fused tensor need not exist
            known = sizes.at_run_time(expression_of(value))
            node = known if isinstance(known, Node) else dataclasses.replace(node, kind="free")
        else:
            node = _classified(node, value, graph, sizes)
            graph.effects += [node] * (isinstance(node, Node) and node.kind == "torch")
        nodes[original] = node
    return graph
