"""The rewrites that prepare a graph for grouping, in their order."""

from ferrule.fusion import cheaper, frames, indexing, joins, views
from ferrule.fusion.graph import Graph


def simplify(graph: Graph) -> None:
    views.drop_redundant(graph)
    cheaper.substitute(graph)
    indexing.pick_early(graph)
    frames.align(graph)
    joins.split(graph)
    views.hoist(graph)
    views.drop_redundant(graph)
    indexing.repeat_ranges(graph)
    joins.lower(graph)
