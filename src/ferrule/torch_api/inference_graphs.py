"""A function's functional ATen graph for tensors that need not exist, as on a machine without a GPU."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

from ferrule.torch_api.aot import faking


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def data_dependence_errors() -> tuple[type[Exception], ...]:
    from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode


def _evaluated(expression: Any, symbols: dict[Any, Any]) -> Any:
    """A SymPy expression of sizes, in Python's arithmetic on any kind of number."""
    from torch.utils._sympy import functions

    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return symbols[expression]
    operands = [_evaluated(each, symbols) for each in expression.args]
    if expression.is_Pow:
        return functools.reduce(operator.mul, operands[:1] * operands[1])
    if expression.is_Add or expression.is_Mul:
        return functools.reduce(operator.add if expression.is_Add else operator.mul, operands)
    by_class: Any = {functions.FloorDiv: operator.floordiv, functions.CleanDiv: operator.floordiv, functions.Max: max}
    by_class |= {functions.Min: min, functions.Mod: operator.mod, functions.PythonMod: operator.mod}
    return functools.reduce(by_class[type(expression)], operands)


class InferenceGraph:
    """Sizes other than 0 and 1 are dynamic. `function` takes the tensors, and returns any structure of tensors."""

    def __init__(
        self,
        function: Callable[..., Any],
        layouts: Sequence[Layout],
        decompositions: dict[Any, Callable[..., Any]],
    ) -> None:
        from torch._dynamo.source import LocalSource
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        def flat(*inputs: Any) -> list[Any]:
            leaves, self._structure = _pytree.tree_flatten(function(*inputs))
            checks = [getattr(torch, f"_functionalize_has_{kind}_mutation") for kind in ("data", "metadata")]
            self.writes_inputs = any(check(each.elem) for each in inputs for check in checks)
            return list(leaves)

        self._sizes: Any = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)
        # A build without CUDA cannot index even a fake tensor on a GPU.
        self._device = device = torch.device("cuda", 0) if torch.backends.cuda.is_built() else torch.device("cpu")
        self._sources = [LocalSource(f"t{at}") for at in range(len(layouts))]
        self.inputs, self._symbols = list[torch.Tensor](), dict[Any, tuple[int, str, int]]()
        for at, (shape, strides, dtype) in enumerate(layouts):
            sample = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            symbolic: Any = self._sizes.create_symbolic_sizes_strides_storage_offset(sample, self._sources[at])
            with self._mode:
                self.inputs.append(torch.empty_strided(*symbolic[:2], dtype=dtype, device=device))
            for method, numbers in zip(("size", "stride"), symbolic, strict=False):
                found = ((axis, x.node.expr) for axis, x in enumerate(numbers) if isinstance(x, torch.SymInt))
                self._symbols = {x: (at, method, axis) for axis, x in found if x.is_Symbol} | self._symbols
        with torch.no_grad():
            functional = dispatch_functionalize(flat, FunctionalTensorMode())
            self.module = make_fx(functional, decompositions, tracing_mode="symbolic")(*self.inputs)
        self.module.graph.eliminate_dead_code()

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with faking(self._mode):
            return function(*args, **kwargs)

    def empty(self, meta: Any) -> torch.Tensor:
        """A fake tensor for the fuser's description: sizes as SymPy expressions, and the axes innermost first."""
        symbols = {x: getattr(self.inputs[at], method)(axis) for x, (at, method, axis) in self._symbols.items()}
        with faking(self._mode):
            shape = [_evaluated(each, symbols) for each in meta.shape]
            return torch.empty_permuted(shape, meta.order[::-1], dtype=meta.dtype, device=self._device)

    def restructured(self, leaves: Sequence[Any]) -> Any:
        return _pytree.tree_unflatten(leaves, self._structure)

    def reader(self, tensors: Sequence[Any]) -> Callable[[Any], Any]:
        """Gives any of the graph's sizes for these tensors, which may have another kind of symbols."""
        symbols = {x: getattr(tensors[at], method)(axis) for x, (at, method, axis) in self._symbols.items()}
        return lambda size: _evaluated(size.node.expr, symbols) if isinstance(size, torch.SymInt) else size

    def conditions(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """The outcome of each guard for these tensors, by its text."""
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        # Outside ferrule's own modules, an export's symbols would branch on each comparison.
        scope = {**SYMPY_INTERP, "__name__": __name__, "L": {f"t{at}": each for at, each in enumerate(tensors)}}
        guards = self._sizes.produce_guards(self.inputs, self._sources, ignore_static=False)
        return {
            re.sub(r"L\['t(\d+)'\]", r"tensors[\1]", each): eval(each, scope)
            for each in guards
            if "storage_offset" not in each
        }
