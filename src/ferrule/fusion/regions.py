"""Groups fusible nodes into regions, each of which one kernel can compute, and orders the steps of a graph."""

import itertools
from collections.abc import Iterable, Sequence

from ferrule.codegen.schema import MAX_OPERANDS
from ferrule.fusion import matmuls
from ferrule.fusion.graph import Graph, Node, Region, Rows, Shape, Users, in_dependency_order, nodes_in

# Beyond this, a kernel's compile time and registers grow faster than its savings.
MOST_NODES = 96


def _rows(reductions: Sequence[Node], rank: int, is_read_inside: Iterable[bool]) -> Rows:
    """Reductions along the rows may feed other nodes. Sums down the columns are known only at the end."""
    ranks, batch_ranks, has_groups = set[int](), set[int](), False
    for node, is_read in zip(reductions, is_read_inside, strict=True):
        first, end = node.dims[0], node.dims[-1] + 1
        is_column_sum = node.name == "sum" and node.tensor.dtype.is_floating_point and not is_read
        if end - first != len(node.dims) or not (end == rank or is_column_sum):
            return Rows()
        if node.is_over_groups:
            has_groups = True
        else:
            ranks.add(rank - (first if end == rank else end))
            batch_ranks |= set() if end == rank else {first}
    if has_groups and ranks != {2}:
        ranks, has_groups = ranks | {1}, False
    return Rows(ranks.pop(), sum(batch_ranks), has_groups) if len(ranks) == 1 >= len(batch_ranks) else Rows()


def region_of(nodes: Sequence[Node], users: Users) -> Region | None:
    """None if the nodes should not share a kernel."""
    inside = set(nodes)
    inputs = tuple(dict.fromkeys(each for node in nodes for each in node.inputs() if each not in inside))
    outputs = tuple(node for node in nodes if not inside.issuperset(users[node]))
    reductions = [node for node in nodes if node.kind == "reduction"]
    shape = reductions[0].extent if reductions else outputs[0].tensor.shape
    if len(nodes) > MOST_NODES or len(inputs) + len(outputs) > MAX_OPERANDS:
        return None
    if not all(_fits(node.extent, shape) for node in nodes) or any(node.extent != shape for node in reductions):
        return None
    rows = _rows(reductions, len(shape), (not inside.isdisjoint(users[node]) for node in reductions))
    if not rows.rank and len({node.dims for node in reductions}) > 1:
        return None
    shapes = {shape, (*shape[: len(shape) - rows.rank], *[1] * rows.rank)}
    shapes |= {node.tensor.shape for node in reductions if not rows.rank or node.is_over_groups}
    if any(node.tensor.shape not in shapes for node in outputs if node.kind != "reduction"):
        return None
    return Region(tuple(nodes), inputs, outputs, shape, rows)


def _fits(shape: Shape, whole: Shape) -> bool:
    return len(shape) <= len(whole) and all(a in (1, b) for a, b in zip(shape[::-1], whole[::-1], strict=False))


def _is_large(node: Node, extent: Shape) -> bool:
    """Whether it is worth reading only once, unlike a vector or a value for each row."""
    shape = node.tensor.shape
    return shape == extent or (sum(size != 1 for size in shape) > 1 and shape[-1] != 1)


class _Grouping:
    """Each node starts as a group of its own. Groups merge while the graph of groups stays acyclic."""

    def __init__(self, graph: Graph) -> None:
        self.users = graph.users()
        self.position = {node: at for at, node in enumerate(self.users)}
        self.earlier = {later: earlier for earlier, later in itertools.pairwise(graph.effects)}
        self.members = {node: [node] for node in self.users}  # by a group's leader
        self.leader = {node: node for node in self.users}
        self.ancestors: dict[Node, int] = {}  # by leader, a bit for each leader that must run before
        for node in self.users:
            self.ancestors[node] = self._bits(self.needs(node))

    def needs(self, leader: Node) -> list[Node]:
        inputs = [each for node in self.members[leader] for each in node.inputs()]
        inputs += [self.earlier[leader]] if leader in self.earlier else []
        return [each for each in dict.fromkeys(map(self.leader.__getitem__, inputs)) if each is not leader]

    def _bits(self, leaders: Iterable[Node]) -> int:
        found = 0
        for each in leaders:
            found |= self.ancestors[each] | 1 << self.position[each]
        return found

    def _is_between(self, first: Node, second: Node) -> bool:
        return any(self.ancestors[each] >> self.position[first] & 1 for each in self.needs(second) if each is not first)

    def _costs_a_pass(self, merged: Region, *leaders: Node) -> bool:
        """Whether some small work would keep the rest from running in one pass."""
        large = [self.members[x] for x in leaders if any(node.extent == merged.shape for node in self.members[x])]
        if merged.rows.rank or len(large) != 1 or not (before := region_of(large[0], self.users)):
            return False
        return bool(before.rows.rank) and len(before.outputs) > 1

    def merge(self, one: Node, other: Node) -> bool:
        one, other = self.leader[one], self.leader[other]
        if one is other or one.tensor.device != other.tensor.device:
            return False
        nodes = sorted(self.members[one] + self.members[other], key=self.position.__getitem__)
        if self._is_between(one, other) or self._is_between(other, one):
            return False
        if not (region := region_of(nodes, self.users)) or self._costs_a_pass(region, one, other):
            return False
        self.leader |= dict.fromkeys(self.members.pop(other), one)
        self.members[one] = nodes
        del self.ancestors[other]
        self.ancestors[one] = self._bits(self.needs(one))
        either, both = 1 << self.position[one] | 1 << self.position[other], self._bits([one])
        for leader, bits in self.ancestors.items():
            if leader is not one and bits & either:
                self.ancestors[leader] = bits | both
        return True

    def candidates(self) -> list[tuple[Node, Node]]:
        """Producers with their consumers, the largest values first. Then nodes that read the same large tensor, and
        the parts of a `cat`."""
        fusible = {node: [x for x in users if x and x.is_fusible] for node, users in self.users.items() if node.meta}
        edges = [(node, user) for node, users in fusible.items() if node.is_fusible for user in users]
        edges.sort(key=lambda edge: -sum(size != 1 for size in edge[0].tensor.shape))
        readers = ([x for x in users if _is_large(node, x.extent)] for node, users in fusible.items())
        parts = ([x for x in node.inputs() if x.kind == "write"] for node in self.users)
        pairs = (pair for each in (*readers, *parts) for pair in itertools.combinations(each[:MOST_NODES], 2))
        return [*edges, *(pair for pair in pairs if pair[0].extent == pair[1].extent)]


def schedule(graph: Graph) -> list[Node | Region]:
    """The steps in an order in which they can run. A node among them is not fusible."""
    grouping = _Grouping(graph)
    candidates = grouping.candidates()
    # A small value may join a region only once all its users have.
    while sum(grouping.merge(*pair) for pair in candidates):
        pass
    roots = [grouping.leader[each] for each in (*graph.inputs, *graph.effects, *nodes_in(graph.outputs))]
    steps = [
        region_of(grouping.members[leader], grouping.users) or leader if leader.is_fusible else leader
        for leader in in_dependency_order(roots, grouping.needs)
    ]
    return matmuls.attach(steps, grouping.users)
