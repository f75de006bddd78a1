"""Runs Python on symbols for one call's sizes, to get a general plan and the conditions under which it holds.

Every branch is the one that the call itself takes, and becomes a condition. Code that needs a symbol's value gets the
call's, which is a condition too. So the plan is right for all the sizes that meet them.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ferrule.launch import layers
from ferrule.launch.plans import Launch, LaunchPlan, Program, Value, formula_of
from ferrule.symbolic.expressions import Node, Values, apply, constant, evaluate, negation, variable
from ferrule.symbolic.proxies import SymbolicTensor, unsupported
from ferrule.symbolic.symbols import Symbol, is_symbol, mapped
from ferrule.symbolic.trace import Inexpressible, Trace, active
from ferrule.torch_api.tensor_kinds import reinterpret


class Recording(Trace):
    """`values` is the call's operands, with a symbolic tensor for each tensor, and a symbol for each of the `sizes`."""

    def __init__(self, operands: Sequence[Any], sizes: Collection[int] = ()) -> None:
        super().__init__()
        self._known: Values = {}
        self._conditions: dict[Node, None] = {}
        addresses = [variable(f"address {position}") for position in range(len(operands))]
        self.program = Program([], self._conditions)
        self.values: tuple[Any, ...] = tuple(
            self._input(each) if at in sizes else self._proxy(addresses[at], each) for at, each in enumerate(operands)
        )
        self.program.inputs += addresses
        for address, operand in zip(addresses, operands, strict=True):
            if isinstance(operand, torch.Tensor):
                self._known[address] = operand.data_ptr()

    def _input(self, value: int) -> Symbol:
        self.program.inputs.append(node := variable(f"size {len(self.program.inputs)}"))
        self._known[node] = value
        return Symbol(node)

    def _proxy(self, address: Node, operand: Any) -> Any:
        if not isinstance(operand, torch.Tensor):
            return operand
        axes = [self._input(each) for axis in zip(operand.shape, operand.stride(), strict=True) for each in axis]
        proxy = SymbolicTensor(Symbol(address), axes[::2], axes[1::2], operand.dtype, operand.device)
        proxy.negated, proxy.inference = operand.is_neg(), operand.is_inference()
        return proxy

    def _value(self, node: Node) -> Any:
        if (value := evaluate(node, self._known)) is None:
            raise Inexpressible(f"{node.text()} is no 64-bit function of the sizes")
        return value

    def holds(self, condition: Node) -> bool:
        outcome = bool(self._value(condition))
        self._conditions[condition if outcome else negation(condition)] = None
        return outcome

    def require(self, condition: Node, why: str = "", shown: Node | None = None) -> None:
        if not self.holds(condition):
            raise Inexpressible(why)

    def listed(self, node: Node) -> list[Any]:
        return [self._value(node)]

    def pin(self, node: Node, name: str) -> Any:
        value = node.kind(self._value(node))
        self.holds(apply("equal", node, constant(value)))
        return value


def is_exporting() -> bool:
    """Whether the thread's trace is an export's, which follows every branch, and so must meet few."""
    return not isinstance(active(), Recording | None)


class _WithoutTensors(TorchFunctionMode):
    """Refuses real tensors made during a recording, which every run of the plan would share."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
            raise unsupported(function)
        return result


class FunctionRecording(Recording):
    """For a function that allocates, launches kernels and calls operators. Each of those becomes a step.

    The plan's cache key has neither addresses nor the values of the `numbers`, so the function can only pass them on.
    """

    def __init__(self, operands: Sequence[Any], numbers: Collection[int], sizes: Collection[int] = ()) -> None:
        super().__init__(operands, sizes)
        self.values = tuple(
            Symbol(variable(f"number {at}", type(each))) if at in numbers else each
            for at, each in enumerate(self.values)
        )
        self._plan, self._names = LaunchPlan(len(operands)), itertools.count()
        # By a number's or an address's node: its value in the plan, and the whole tensor at that address.
        self._sources: dict[Node, tuple[Value, Any]] = {
            each.node if is_symbol(each) else each.data_ptr().node: (source, each)
            for each, source in zip(self.values, self._plan.operands, strict=True)
            if is_symbol(each) or isinstance(each, SymbolicTensor)
        }

    def record(self, function: Callable[..., Any]) -> LaunchPlan:
        """From here on addresses are unknown, so that a branch on one fails the recording."""
        self._known = {node: self._known[node] for node in self.program.inputs[: -len(self.values)]}
        with _WithoutTensors():
            result = function(*self.values)
        self._plan.result = self._referenced(result)
        return self._plan

    def _new(self, source: Value, *layout: Any) -> Any:
        address = variable(f"new {next(self._names)}")
        self._sources[address] = source, (tensor := SymbolicTensor(Symbol(address), *layout))
        return tensor

    def _referenced(self, value: Any, *, as_pointer: bool = False) -> Any:
        """Replaces tensors and floats with the plan's values. A kernel reads only a tensor's address and dtype."""

        def reference(leaf: Any) -> Any:
            if is_symbol(leaf):
                return self._sources[leaf.node][0] if leaf.node in self._sources else leaf
            if not isinstance(leaf, torch.Tensor):
                if isinstance(leaf, list | dict) or hasattr(leaf, "base"):
                    raise Inexpressible(f"it passes a {type(leaf).__name__}, which may hold tensors")
                return leaf
            if not isinstance(leaf, SymbolicTensor) or leaf.data_ptr().node not in self._sources:
                raise Inexpressible("it uses a tensor from elsewhere, or a view with an offset")
            source, whole = self._sources[leaf.data_ptr().node]
            if leaf.dtype != whole.dtype:
                source = self._plan.call(torch.Tensor.view, source, leaf.dtype)
            if leaf is whole or as_pointer:
                return source
            return self._plan.call(torch.Tensor.as_strided, source, tuple(leaf.shape), leaf.stride())

        if isinstance(value, dict):
            return {name: mapped(reference, each) for name, each in value.items()}
        return mapped(reference, value)

    def shifted(self, view: Any, base: Any, offset: Any) -> Any:
        """Stands for a view that starts `offset` elements into `base`. It does not share the base's version counter."""
        layout = tuple(view.shape), view.stride()
        source = self._plan.call(reinterpret, self._referenced(base, as_pointer=True), *layout, offset)
        tensor = self._new(source, *layout, view.dtype, view.device)
        tensor.negated = view.negated
        return tensor

    def allocate(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        return self._new(self._plan.allocate(shape, strides, dtype, device), shape, strides, dtype, device)

    def intercept(self, table: Any, *call: Any) -> Any:
        if isinstance(table, layers.Node):
            kernel, _, args, kwargs, grid, warmup = call
            if warmup:
                raise Inexpressible("it compiles a kernel ahead")
            grid = tuple(grid) if isinstance(grid, list) else formula_of(Launch(kernel, grid, args, kwargs))
            grid, args, kwargs = (self._referenced(each, as_pointer=True) for each in (grid, args, kwargs))
            return self._plan.launch(kernel, grid, *args, **kwargs)
        _, args, kwargs = call
        inferred = table.infer(table.bind(args, kwargs))
        # A plain call that passes outputs by position would have no cache key.
        callee = (
            (layers.native.run_operands, table) if len(args) == len(table.operand_names) and not kwargs else (table,)
        )
        result = self._plan.call(*callee, *self._referenced(args), **self._referenced(kwargs))
        outputs = list(inferred.given)
        for at, new in enumerate(table.layouts(inferred)):
            if outputs[at] is None:
                source = self._plan.call(tuple.__getitem__, result, at) if len(outputs) > 1 else result
                outputs[at] = self._new(source, new.shape, new.strides, new.dtype, inferred.device)
            elif outputs[at].shape != tuple(new.shape):
                raise Inexpressible("it resizes an output")
        return tuple(outputs) if len(outputs) > 1 else outputs[0]
