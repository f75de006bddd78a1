"""Gives a matmul the elementwise regions on either side of it, as candidates for its prologue and its epilogue."""

import itertools

import torch

from ferrule.codegen.dtypes import FP8
from ferrule.fusion import scalars
from ferrule.fusion.graph import MatmulParts, Node, Region, Rows, Users, view_of
from ferrule.gemm.inference import MAX_OPERANDS, PROLOGUE_OPERANDS
from ferrule.quant.checks import FLOATS

aten = torch.ops.aten


def _is_matmul(step: Node) -> bool:
    """Of half types, with at most a bias for each column."""
    if step.target not in (aten.mm.default, aten.addmm.default) or step.kwargs or not step.meta:
        return False
    if any(not each.meta or 0 in each.meta.shape for each in step.args) or not scalars.is_gpu(step.meta.device):
        return False
    return step.meta.dtype in (torch.float16, torch.bfloat16) and all(len(x.meta.shape) == 1 for x in step.args[:-2])


def _regroups_rows(view: Node | None) -> bool:
    if not (view and view.meta) or view.target not in (aten.view.default, aten._unsafe_view.default):
        return False
    before, after = view.args[0].tensor.shape, view.meta.shape
    return min(len(before), len(after)) > 1 and before[-1] == after[-1]


def _is_elementwise(region: Region, like: Node) -> bool:
    """Whether it makes one contiguous float tensor in the shape of `like`."""
    meta = region.outputs[0].tensor
    is_plain = len(region.outputs) == 1 and all(node.kind == "pointwise" for node in region.nodes)
    has_fp8 = any(each.meta and each.meta.dtype in FP8 for each in region.inputs)
    return is_plain and not has_fp8 and meta.dtype in FLOATS and meta == meta.contiguous(like.tensor.shape)


def _epilogue(product: Node, users: Users, free: dict[Node, Region]) -> Region | None:
    region = free.get(first) if (first := users[product][0]) else None
    if not region or not set(region.nodes).issuperset(users[product]) or len(region.inputs) > 1 + MAX_OPERANDS:
        return None
    return region if _is_elementwise(region, product) else None


def _prologue(matmul: Node, users: Users, free: dict[Node, Region]) -> Region | None:
    chain = [matmul, matmul.args[-2]]
    chain += [chain[-1].args[0]] if _regroups_rows(chain[-1]) else []
    region = free.get(a := chain[-1])
    if not region or matmul.args.count(chain[1]) > 1 or any(users[x] != [y] for y, x in itertools.pairwise(chain)):
        return None
    metas = [each.meta for each in region.inputs]
    are_alike = all(meta and meta.shape and meta.dtype == a.tensor.dtype for meta in metas)
    has_whole = any(meta and meta.shape == a.tensor.shape for meta in metas)
    fits = are_alike and has_whole and len(metas) <= 1 + len(PROLOGUE_OPERANDS)
    return region if fits and _is_elementwise(region, a) else None


def attach(steps: list[Node | Region], users: Users) -> list[Node | Region]:
    """Such a step runs where its last part did. It takes `a` with the leading axes of its epilogue."""
    free = {node: step for step in steps if isinstance(step, Region) for node in step.nodes}
    replaced: dict[int, list[Node | Region]] = {}
    for matmul in (each for each in steps if isinstance(each, Node) and _is_matmul(each)):
        *bias, a, b = matmul.args
        view = users[matmul][0] if len(users[matmul]) == 1 and _regroups_rows(users[matmul][0]) else None
        after, before = _epilogue(product := view or matmul, users, free), _prologue(matmul, users, free)
        if before and after and before.shape[:-1] != after.shape[:-1]:
            before = None
        if not (before or after):
            continue
        product, new = product if after else matmul, list[Node | Region]()
        absorbed = [before, *[a] * bool(before), matmul, product, after]
        if product is not matmul and not before:
            meta = a.tensor.contiguous((*product.tensor.shape[:-1], a.tensor.shape[-1]))
            new.append(a := view_of(a, meta, aten.unflatten.int, 0, tuple(product.args[1][:-1])))
        trailing = [each for each in (after.inputs if after else ()) if each is not product]
        inputs = (b, *bias, *(before.inputs if before else [a]), *trailing)
        nodes = (*(before.nodes if before else ()), matmul, *(after.nodes if after else ()))
        outputs = after.outputs if after else (matmul,)
        parts = MatmulParts(before, product, bool(bias), after)
        new.append(Region(nodes, inputs, outputs, product.tensor.shape, Rows(), parts))
        replaced |= {id(each): [] for each in absorbed if each} | {id(after or matmul): new}
        for node in nodes:
            free.pop(node, None)
    return [each for step in steps for each in replaced.get(id(step), [step])]
