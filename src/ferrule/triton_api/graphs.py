"""A scalar function as plain data: the operations that Triton's front end chose for it, with their types."""

from typing import NamedTuple


class Node(NamedTuple):
    """`operation` is "input", "constant", "extern", or a method of Triton's IR builder without its `create_`."""

    operation: str
    dtype: str  # as in "i1", "i64", "bf16" or "fp32": an integer has no sign, and each operation says how to read it
    operands: tuple[int, ...] = ()  # earlier nodes
    detail: int | str = ""  # an input's name, a constant's bits, an external symbol, or an option


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[tuple[str, int], ...]  # each one's name and node

    def input_names(self) -> set[str]:
        return {str(node.detail) for node in self.nodes if node.operation == "input"}

    def depth(self) -> int:
        """The length of the longest dependency chain."""
        depths: list[int] = []
        for node in self.nodes:
            depths.append(max((depths[at] + 1 for at in node.operands), default=0))
        return max(depths, default=0)

    def output_types(self) -> dict[str, str]:
        return {name: self.nodes[at].dtype for name, at in self.outputs}


class UntranslatableError(Exception):
    """A valid function does something that a graph or its lowering cannot express. The message names it."""


def bits_of(dtype: str) -> int:
    return int(dtype.lstrip("ibfp"))
