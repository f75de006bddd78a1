"""The rewrites that prepare a graph for grouping, in their order."""

from ferrule.fusion import cheaper, concatenation, frames, indexing, view_motion
from ferrule.fusion.graph import Graph


def simplify(graph: Graph) -> None:
    view_motion.drop_redundant(graph)
    cheaper.substitute(graph)
    indexing.pick_early(graph)
    frames.align(graph)
    concatenation.split(graph)
    view_motion.hoist(graph)
    view_motion.drop_redundant(graph)
    indexing.repeat_ranges(graph)
    concatenation.lower(graph)
