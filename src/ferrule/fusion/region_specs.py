"""A region's kernels, as plain data with no reference to its graph, so that equal layers of a model share them.

Where it can, one pass over rows computes the whole region. Otherwise the kernels run in turn: one for each reduction,
look-up and indexed node, and then one for the outputs of each shape. Each recomputes its elementwise work.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ferrule.codegen.dtypes import triton_name
from ferrule.codegen.rows.persistent import Features
from ferrule.fusion import scalars
from ferrule.fusion.graph import MatmulParts, Node, Region, broadcast_shape, in_dependency_order
from ferrule.triton_api.code import digest_of

_ALONG_ROWS = {"sum": "row_sum({}, mask)", "amax": "row_max({}, mask)", "amin": "row_max({} * -1.0, mask) * -1.0"}
_IN_GROUPS = {
    "sum": "group_sum({}, GROUP)",
    "amax": "group_max({}, GROUP)",
    "amin": "group_max({} * -1.0, GROUP) * -1.0",
}
_NAMED_OPERATORS = 4


class Result(NamedTuple):
    dtype: torch.dtype
    order: tuple[int, ...]  # of its axes in memory
    spans: tuple[bool, ...]  # for each axis, whether it has the kernel's size there, or else 1
    into: int | None  # the value that it is stored in. Without one it is allocated


class KernelSpec(NamedTuple):
    name: str
    reads: tuple[int, ...]  # positions among the region's values: its inputs, then what its kernels wrote
    first_tensor: int  # among the reads
    is_first_bool: bool
    statements: tuple[str, ...]
    writes: tuple[Result, ...]
    kind: str = "pointwise"  # or "indexed", "lookup", or how it reduces
    dims: tuple[int, ...] = ()

    @property
    def parameters(self) -> list[str]:
        return [f"x{at}" for at in range(len(self.reads))]


class PassSpec(NamedTuple):
    """How the kernel for one pass sees its region."""

    row_rank: int  # 0 if it has no reduction, so that any axes will do
    domains: tuple[str, ...]  # of the outputs: "elements", "rows", "columns" or "groups"
    features: Features
    has_groups: bool
    tables: tuple[tuple[int, int], ...]  # each one's position among the inputs, and the axis that is looked up


class RegionSpec(NamedTuple):
    inputs: int
    in_turn: tuple[KernelSpec, ...]
    outputs: tuple[int, ...]  # among the values
    at_once: KernelSpec | None
    one_pass: PassSpec | None
    matmul: "MatmulSpec | None" = None  # then `in_turn` only lists its neighbours' kernels
    is_combo: bool = False  # whether the kernels are independent, and so may share a launch


class MatmulSpec(NamedTuple):
    prologue: RegionSpec | None
    leader: int  # among the prologue's inputs, one in the shape of its result
    has_bias: bool
    epilogue: RegionSpec | None
    product: int  # among the epilogue's inputs
    with_axes: tuple[int, ...]  # likewise, the tensors that are not 0-dim
    dtype: torch.dtype
    digest: str  # of the code, under which a race's winner is stored


def _constant(node: Node) -> str:
    """A block promotes as a tensor with axes does, and a scalar as one without."""
    value = scalars.converted(node.expression, node.tensor.dtype)
    return f"tl.full((1,), {value}, {triton_name(node.tensor.dtype)})" if node.tensor.shape else value


def _operands(node: Node) -> list[Node]:
    return [each for each in node.operands if each.kind != "constant"]


def result_of(node: Node, values: Sequence[Node]) -> Result:
    into = values.index(node.memory) if node.kind == "write" else None
    return Result(node.tensor.dtype, node.tensor.order, tuple(size != 1 for size in node.tensor.shape), into)


class Code:
    """Computes `targets` from `values`. A reduction among the targets gives what it accumulates."""

    def __init__(self, targets: Sequence[Node], values: Sequence[Node], also_read: Sequence[Node] = ()) -> None:
        self._targets, self._values = targets, values
        needed = in_dependency_order([*also_read, *targets], lambda node: () if node in values else _operands(node))
        self.read, self.computed = [x for x in needed if x in values], [x for x in needed if x not in values]
        self.names = {node: f"x{at}" for at, node in enumerate(self.read)}

    def operand(self, node: Node, user: Node) -> str:
        return _constant(node) if node.kind == "constant" else self.names[node]

    def expression(self, node: Node, operands: list[str]) -> str:
        if node.kind == "reduction":
            return scalars.converted(operands[0], scalars.accumulator_of(node.operands[0].tensor.dtype))
        return node.expression.format(*operands, index="index")

    def loaded(self) -> list[Node]:
        return [each for each in self.read if each.meta]

    def kernel(self) -> KernelSpec:
        # The generator may widen its inputs, but each operator must see its operands' own dtypes.
        names = self.names
        statements = [
            f"{names[x]} = {scalars.converted(names[x], scalars.held_as(x.tensor.dtype))}" for x in self.loaded()
        ]
        for node in self.computed:
            text = self.expression(node, [self.operand(each, node) for each in node.operands])
            names[node] = f"v{len(names)}"
            statements.append(f"{names[node]} = {text}")
        statements.append(f"return {', '.join(names[node] for node in self._targets)}")
        operators = list(dict.fromkeys(node.name.strip("_") for node in self.computed))
        first = next((at for at, node in enumerate(self.read) if node.meta), 0)
        return KernelSpec(
            "_".join(["fused", *operators[-_NAMED_OPERATORS:]]),
            tuple(map(self._values.index, self.read)),
            first,
            bool(self.loaded()) and self.read[first].tensor.dtype == torch.bool,
            tuple(statements),
            tuple(result_of(node, self._values) for node in self._targets),
        )


class _PassCode(Code):
    """On blocks of rows. A group's value is held once, and repeated only for a node that needs each element's."""

    def __init__(self, region: Region) -> None:
        self.tables = [(x.memory, x.dims[0]) for x in region.nodes if x.kind == "lookup" and x.memory]
        super().__init__(region.outputs, region.inputs, [table for table, _ in self.tables])
        self.rows, self.rank = region.rows, len(region.shape)
        self.indexed = [node for node in self.computed if node.kind == "indexed"]
        self.by_group: set[Node] = set()
        for node in self.computed if self.rows.has_groups else ():
            varying = [x for x in _operands(node) if x.meta and any(size != 1 for size in x.meta.shape[-2:])]
            if node.is_over_groups or (node.kind == "pointwise" and varying and self.by_group.issuperset(varying)):
                self.by_group.add(node)

    def loaded(self) -> list[Node]:
        return [each for each in self.read[len(self.tables) :] if each.meta]

    def operand(self, node: Node, user: Node) -> str:
        text = super().operand(node, user)
        return (
            f"repeat_each({text}, GROUP)"
            if node in self.by_group and (user.is_over_groups or user not in self.by_group)
            else text
        )

    def expression(self, node: Node, operands: list[str]) -> str:
        if node.kind == "indexed":
            return node.expression.format(*operands, index=f"index{self.indexed.index(node)}")
        if node.kind == "lookup":
            assert node.memory
            at = self.read.index(node.memory)
            return f"look_up(x{at}, {operands[0]}, size{at}, stride{at}, mask, MULTIPLE{at})"
        text = super().expression(node, operands)
        if node.kind != "reduction" or self.rank - 1 not in node.dims:
            return text
        if node in self.by_group:
            return scalars.converted(_IN_GROUPS[node.name].format(f"tl.broadcast({text}, mask)[0]"), node.tensor.dtype)
        return scalars.converted(_ALONG_ROWS[node.name].format(text), node.tensor.dtype)

    def axes_of(self, node: Node) -> tuple[int, ...]:
        return tuple(
            axis for axis, size in enumerate(node.tensor.shape, self.rank - len(node.tensor.shape)) if size != 1
        )


def _domain(node: Node, region: Region, code: _PassCode) -> str | None:
    """None for an output that the pass cannot write."""
    meta, rank = node.tensor, len(region.shape)
    is_contiguous = [x for x in meta.order if meta.shape[x] != 1] == list(reversed(code.axes_of(node)))
    if node.kind == "reduction" and rank - 1 not in node.dims:
        return "columns" if is_contiguous else None
    if node in code.by_group:
        return "groups" if is_contiguous else None
    if meta.shape == region.shape and node.kind != "reduction":
        return "elements" if meta.order[0] == rank - 1 else None
    return "rows" if all(size == 1 for size in meta.shape[rank - region.rows.rank :]) else None


def _at_once(region: Region) -> tuple[KernelSpec, PassSpec] | tuple[None, None]:
    """Elementwise work, or a single reduction of rows, has a better kernel, unless it needs an index."""
    kinds = [node.kind for node in region.nodes]
    is_single = kinds.count("reduction") == len(region.outputs) == 1 and region.outputs[0].kind == "reduction"
    is_plain = len(kinds) == 1 or not {"indexed", "lookup"}.intersection(kinds)
    if "reduction" in kinds:
        gains = region.rows.rank > 0 and (region.rows.batch_rank > 0 or not (is_plain and is_single))
    else:
        gains = bool(region.shape) and not is_plain
    if not gains:
        return None, None
    code = _PassCode(region)
    domains = tuple(filter(None, (_domain(node, region, code) for node in region.outputs)))
    if len(domains) < len(region.outputs):
        return None, None
    features = Features(
        cut=all(code.rank - 1 not in node.dims for node in region.nodes if node.kind == "reduction"),
        batch_rank=region.rows.batch_rank,
        indices=tuple(map(code.axes_of, code.indexed)),
        few_warps=region.rows.has_groups and "columns" not in domains,
        tables=tuple(range(1, 1 + len(code.tables))),  # after the input that gives the shape
    )
    tables = tuple((region.inputs.index(table), dim) for table, dim in code.tables)
    return code.kernel(), PassSpec(region.rows.rank, domains, features, region.rows.has_groups, tables)


def _sum_of_exponentials(peak: Node, region: Region) -> Node | None:
    """The region's `exp(x - peak).sum()`, if `peak` is the maximum of `x`. An online softmax makes both in one read."""
    [x] = peak.operands
    for node in region.nodes if peak.name == "amax" and x.tensor.dtype.itemsize >= 4 else ():
        if (node.kind, node.name, node.dims, node.tensor.dtype) == ("reduction", "sum", peak.dims, x.tensor.dtype):
            [power] = node.operands
            if power in region.nodes and power.name == "exp" and (gap := power.operands[0]).operands == [x, peak]:
                return node if gap.name == "sub" and not gap.kwargs else None
    return None


class _InTurn:
    def __init__(self, region: Region) -> None:
        self.values, self.kernels = list(region.inputs), list[KernelSpec]()
        for node in (each for each in region.nodes if each.kind not in ("pointwise", "write")):
            if node not in self.values:
                self._add_own_kernel(node, region)
        elementwise = [node for node in region.outputs if node not in self.values]
        for shape in dict.fromkeys(node.tensor.shape for node in elementwise):
            self._add_elementwise([node for node in elementwise if node.tensor.shape == shape])

    def _add(self, kernel: KernelSpec, targets: Sequence[Node]) -> None:
        self.kernels.append(kernel._replace(writes=tuple(result_of(each, self.values) for each in targets)))
        self.values += targets

    def _add_elementwise(self, targets: Sequence[Node]) -> None:
        code = Code(targets, self.values)
        if not code.loaded() or broadcast_shape(code.read) != targets[0].tensor.shape:  # as for a constant part
            code = Code(targets, self.values, [each.memory for each in targets if each.memory][:1])
        self._add(code.kernel(), targets)

    def _add_own_kernel(self, node: Node, region: Region) -> None:
        if node.kind == "reduction":
            kernel = Code([node], self.values).kernel()._replace(kind=node.name, dims=node.dims)
            if total := _sum_of_exponentials(node, region):
                self._add(kernel._replace(kind="softmax"), [node, total])
            else:
                self._add(kernel, [node])
            return
        assert node.memory
        if node.kind == "indexed":
            self._add(Code([node], self.values, [node.memory]).kernel()._replace(kind="indexed"), [node])
            return
        if (index := node.operands[0]) not in self.values:
            self._add_elementwise([index])
        reads, text = (
            (self.values.index(node.memory), self.values.index(index)),
            f"return gather(x0, {node.dims[0]}, x1)",
        )
        self._add(KernelSpec(node.name, reads, 0, False, (text,), (), "lookup", node.dims), [node])


def _with_matmul(region: Region, parts: MatmulParts) -> RegionSpec:
    before, result, has_bias, after = parts
    prologue, epilogue = (each and spec_of(each) for each in (before, after))
    kernels = tuple(each.in_turn[0] for each in (prologue, epilogue) if each)
    spec = MatmulSpec(
        prologue,
        [each.tensor.shape for each in before.inputs].index(before.shape) if before else 0,
        has_bias,
        epilogue,
        after.inputs.index(result) if after else 0,
        tuple(at for at, each in enumerate(after.inputs if after else ()) if each.meta and each.meta.shape),
        region.outputs[0].tensor.dtype,
        digest_of(bool(before), has_bias, [each.statements for each in kernels]),
    )
    return RegionSpec(len(region.inputs), kernels, (), None, None, spec)


def spec_of(region: Region) -> RegionSpec:
    if region.matmul:
        return _with_matmul(region, region.matmul)
    in_turn = _InTurn(region)
    outputs = tuple(map(in_turn.values.index, region.outputs))
    return RegionSpec(len(region.inputs), tuple(in_turn.kernels), outputs, *_at_once(region))
