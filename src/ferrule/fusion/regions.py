"""Groups fusible nodes into regions, each of which one kernel can compute, and orders the steps of a graph."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ferrule.codegen.schema import MAX_OPERANDS
from ferrule.fusion.graph import Graph, Node, Shape, broadcast_shape, in_dependency_order, nodes_in

# Beyond this, a kernel's compile time and registers grow faster than its savings.
MOST_NODES = 64
Users = dict[Node, list[Node | None]]


class Region(NamedTuple):
    nodes: tuple[Node, ...]  # each after its inputs
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    shape: Shape  # the iteration space
    # How many trailing axes a row has, if one pass over whole rows can compute everything. Otherwise 0.
    row_rank: int


def _extent(node: Node) -> Shape:
    return (node.operands[0] if node.kind == "reduction" else node).tensor.shape


def _row_rank(reductions: Sequence[Node], rank: int, is_read_inside: Iterable[bool]) -> int:
    """Reductions along the rows may feed other nodes. Sums down the columns are known only at the end."""
    ranks = set()
    for node, is_read in zip(reductions, is_read_inside, strict=True):
        if node.dims == tuple(range(rank - len(node.dims), rank)):
            ranks.add(len(node.dims))
        elif node.dims == tuple(range(len(node.dims))) and node.name == "sum" and not is_read:
            ranks.add(rank - len(node.dims) if node.tensor.dtype.is_floating_point else 0)
        else:
            return 0
    return ranks.pop() if len(ranks) == 1 else 0


def region_of(nodes: Sequence[Node], users: Users) -> Region | None:
    """None if the nodes should not share a kernel."""
    inside = set(nodes)
    inputs = tuple(dict.fromkeys(each for node in nodes for each in node.inputs() if each not in inside))
    outputs = tuple(node for node in nodes if not inside.issuperset(users[node]))
    reductions = [node for node in nodes if node.kind == "reduction"]
    shape = _extent(reductions[0]) if reductions else outputs[0].tensor.shape
    if len(nodes) > MOST_NODES or len(inputs) + len(outputs) > MAX_OPERANDS:
        return None
    if broadcast_shape([*nodes, *inputs]) != shape or any(_extent(node) != shape for node in reductions):
        return None
    row_rank = _row_rank(reductions, len(shape), (not inside.isdisjoint(users[node]) for node in reductions))
    if not row_rank and len({node.dims for node in reductions}) > 1:
        return None
    shapes = {shape, (*shape[: len(shape) - row_rank], *[1] * row_rank)}
    shapes |= set() if row_rank else {node.tensor.shape for node in reductions}
    if any(node.tensor.shape not in shapes for node in outputs if node.kind == "pointwise"):
        return None
    return Region(tuple(nodes), inputs, outputs, shape, row_rank)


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

    def merge(self, one: Node, other: Node) -> bool:
        one, other = self.leader[one], self.leader[other]
        if one is other or one.tensor.device != other.tensor.device:
            return False
        nodes = sorted(self.members[one] + self.members[other], key=self.position.__getitem__)
        if self._is_between(one, other) or self._is_between(other, one) or not region_of(nodes, self.users):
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
        """Producers with their consumers, the largest values first. Then nodes that read the same whole tensor."""
        fusible = {node: [x for x in users if x and x.is_fusible] for node, users in self.users.items() if node.meta}
        edges = [(node, user) for node, users in fusible.items() if node.is_fusible for user in users]
        edges.sort(key=lambda edge: -sum(size != 1 for size in edge[0].tensor.shape))
        readers = ([x for x in users if _extent(x) == node.tensor.shape] for node, users in fusible.items())
        return [*edges, *(pair for each in readers for pair in itertools.combinations(each[:MOST_NODES], 2))]


def schedule(graph: Graph) -> list[Node | Region]:
    """The steps in an order in which they can run. A node among them is not fusible."""
    grouping = _Grouping(graph)
    candidates = grouping.candidates()
    # A small value may join a region only once all its users have.
    while sum(grouping.merge(*pair) for pair in candidates):
        pass
    roots = [grouping.leader[each] for each in (*graph.inputs, *graph.effects, *nodes_in(graph.outputs))]
    return [
        region_of(grouping.members[leader], grouping.users) or leader if leader.is_fusible else leader
        for leader in in_dependency_order(roots, grouping.needs)
    ]
