"""`ferrule.fuse`."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from ferrule.errors import ArgumentError
from ferrule.fusion import explanations, precompiling
from ferrule.fusion.backend import compile_graph
from ferrule.fusion.explanations import FusionExplanation, Step
from ferrule.fusion.extra_guards import refusal
from ferrule.fusion.matmul_race import watching
from ferrule.symbolic.trace import active
from ferrule.torch_api.capture import captured

# Past this many captures of one function, as for a number that changes with every call, it runs eagerly.
MOST_GRAPHS = 64


class Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._compiled = captured(function, compile_graph, MOST_GRAPHS, precompiling.prepare)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or refusal():
            return self.function(*args, **kwargs)
        if export := active():
            return export.intercept(self, None, args, kwargs)
        return self._compiled(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is fused again, so that a copied module runs on its own parameters."""
        return Fused, (self.function,)

    def explain(self, /, *args: Any, **kwargs: Any) -> FusionExplanation:
        """Calls the function once, and tells which steps ran and which its backward would run."""
        (ran := explanations.recent.graphs).clear()
        with watching() as choices:
            self(*args, **kwargs)
        uncaptured = [Step("torch", ("Python",), reason=refusal() or "no graph was captured")] * (not ran)
        forward = [each for graph in ran for step in graph.forward for each in explanations.decided(step, choices)]
        return FusionExplanation(forward + uncaptured, [step for graph in reversed(ran) for step in graph.backward])


class FusedModule(torch.nn.Module):
    """A module too, so that a parent that holds it finds the parameters, and passes on `to` and `eval`."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module, self.training, self._fused = module, module.training, Fused(module)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fused(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> FusionExplanation:
        return self._fused.explain(*args, **kwargs)


def fuse(function: Callable[..., Any]) -> Any:
    """A callable with the results and gradients of this function or module, on fused kernels. Also a decorator."""
    if not callable(function) or isinstance(function, type):
        raise ArgumentError(f"ferrule.fuse takes a function or an instance of a module, not {function!r}.")
    if isinstance(function, torch.nn.Module):
        return FusedModule(function)
    fused = Fused(function)
    if not isinstance(function, types.FunctionType):
        return fused

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        """A real function, so that it can be a method, and pickles by name."""
        return fused(*args, **kwargs)

    vars(call)["explain"] = fused.explain
    return call
