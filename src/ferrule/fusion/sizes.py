"""A graph's dynamic sizes: which are equal, and the nodes that compute them at run time."""

import functools
import operator
from typing import Any

import torch

from ferrule.fusion.graph import Node
from ferrule.torch_api.capture import example_of, expression_of

# By the name of SymPy's class.
_FUNCTIONS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "CleanDiv": operator.floordiv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Sizes:
    def __init__(self) -> None:
        self._parents: dict[Any, Any] = {}
        self._nodes: dict[Any, Node] = {}
        self._measured: dict[Any, Node] = {}  # the last resort, since it keeps a tensor alive

    def canonical(self, size: Any) -> Any:
        """One expression for all the sizes that are known to be equal."""
        while size in self._parents:
            size = self._parents[size]
        return size

    def unite(self, *pair: Any) -> None:
        """For two sizes that the graph's guards keep equal if they are in the captured call."""
        one, other = sorted((self.canonical(expression_of(each)) for each in pair), key=lambda x: type(x) is int)
        if one != other and example_of(pair[0]) == example_of(pair[1]) is not None:
            self._parents[one] = other

    def add_input(self, node: Node) -> None:
        if node.size is not None:
            self._nodes[node.size] = node
        for axis, size in enumerate(node.meta.shape if node.meta else ()):
            measured = Node("free", "sym_size", None, torch.ops.aten.sym_size.int, (node, axis), size=size)
            self._measured.setdefault(size, measured)

    def at_run_time(self, size: Any) -> Any:
        """An int, or a node that depends only on the graph's inputs. None if they do not give this size."""
        known = self.canonical(size)
        if type(known) is int or known.is_Integer:
            return int(known)
        return self._nodes.get(known) or self._computed(size) or self._measured.get(known)

    def _computed(self, size: Any) -> Any:
        function = _FUNCTIONS.get(type(size).__name__)
        if function is None or (size.is_Pow and not size.args[1].is_positive):
            return None
        if None in (terms := list(map(self.at_run_time, size.args))):
            return None
        node = functools.reduce(lambda *pair: Node("free", function.__name__, None, function, pair), terms)
        node.size = self.canonical(size)
        return self._nodes.setdefault(node.size, node)
