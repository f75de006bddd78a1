"""Replaces elementwise nodes by ones that take fewer instructions."""

import dataclasses

import torch

from ferrule.codegen.dtypes import saturates
from ferrule.fusion import scalars
from ferrule.fusion.decompositions import LOG2_E
from ferrule.fusion.graph import Graph, Node, Users, pointwise, view_of

_HALVES = (torch.float16, torch.bfloat16)
_WIDE = "cast({0}, tl.float32)"


def _quicker(node: Node) -> str | None:
    """For a node that computes in float32."""
    dtype, operands = node.tensor.dtype, node.operands
    if node.name == "tanh" and dtype == torch.float32:
        return f"quick_tanh({_WIDE})"
    first = operands[0] if operands[0].kind == "pointwise" else node
    if node.name == "exp" and (dtype in _HALVES or (first.name, first.operands[-1].name) == ("sub", "amax")):
        return f"quick_exp({_WIDE})"  # its error grows with the exponent, where a softmax's terms vanish
    if node.name == "exp2" and first.name == "mul" and first.args[1:] == (LOG2_E,):  # a log-softmax's backward
        return f"tl.exp2({_WIDE})"  # which flushes subnormal results
    if node.name == "silu_backward" and dtype in _HALVES and all(each.tensor.dtype == dtype for each in operands):
        return "quick_silu_backward({0}, {1})"
    if node.name != "div" or len(operands) != 2 or not operands[0].meta or node.tensor.shape[-1:] in ((), (1,)):
        return None
    if (divisor := operands[1].meta) is None or divisor.shape[-1:] in ((), (1,)):
        return f"shared_div({_WIDE}, cast({{1}}, tl.float32))"
    return f"{_WIDE} / cast({{1}}, tl.float32)" if dtype in _HALVES else None


def _store_codes(cast: Node) -> None:
    """An FP8 value that no kernel reads on is encoded once, and by the GPU's instruction if it has one."""
    meta = cast.tensor
    text = f"e4m3_codes({{0}}, IN_HARDWARE, {saturates(meta.dtype)})"
    codes = pointwise(cast.name, meta._replace(dtype=torch.uint8), text, *cast.operands)
    cast.become(view_of(codes, meta, torch.ops.aten.view.dtype, meta.dtype))


def _narrow_sum(cast: Node, users: Users) -> None:
    """A reduction that is only cast to a half type is written in it, which saves a launch."""
    chain = [cast.operands[0]]
    if chain[0].kind == "free" and chain[0].name == "squeeze":
        chain.append(chain[0].args[0])
    if chain[-1].kind != "reduction" or any(len(users[each]) != 1 for each in chain):
        return
    if chain[0].tensor == cast.tensor._replace(dtype=torch.float32):
        for each in chain:
            each.meta = each.tensor._replace(dtype=cast.tensor.dtype)
        cast.become(dataclasses.replace(chain[0]))


def substitute(graph: Graph) -> None:
    for node in (users := graph.users()):
        if node.kind != "pointwise":
            continue
        dtype, is_on_gpu = node.tensor.dtype, scalars.is_gpu(node.tensor.device)
        if node.name == "pow" and len(node.operands) == 1 and node.args[1:] == (1,):  # as in a square's backward
            node.expression = scalars.converted("{0}", dtype)
        elif node.name == "_to_copy" and dtype in _HALVES:
            _narrow_sum(node, users)
        elif is_on_gpu and dtype == torch.float8_e4m3fn and not any(x and x.is_fusible for x in users[node]):
            _store_codes(node)
        elif is_on_gpu and dtype in (*_HALVES, torch.float32) and (text := _quicker(node)):
            node.expression = scalars.converted(text, dtype)
