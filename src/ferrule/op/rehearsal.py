"""Finds the launches that operators would make, with no memory and no GPU, so that they can compile together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ferrule.launch import layers, plans
from ferrule.op.recording import Recording
from ferrule.symbolic.proxies import SymbolicTensor, allocate
from ferrule.symbolic.symbols import is_symbol, mapped

# Tensors lie this far apart, so that none overlaps another.
_SPACING = 1 << 44


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def replay(plan: plans.LaunchPlan, operands: Sequence[Any]) -> Any:
    """Runs a plan's steps on symbolic tensors."""
    known = dict(zip(plan.operands, operands, strict=True))

    def found(argument: Any) -> Any:
        return mapped(lambda each: known[each] if isinstance(each, plans.Value) else each, argument)

    for step in plan.steps:
        if isinstance(step, plans.Allocate):
            tensor = allocate(step.shape, step.dtype, step.strides, step.device)
            known[step] = tensor.zero_() if step.zeroed else tensor
            continue
        args, kwargs = found(step.arguments), {name: found(each) for name, each in step.keywords.items()}
        if isinstance(step, plans.Launch):
            step.kernel[step.grid](*args, **kwargs)
        elif step.function in (bool, int, float) and is_symbol(args[0]):  # the launch converts it
            known[step] = args[0]
        else:
            known[step] = step.function(*args, **kwargs)
    return found(plan.result)


class Rehearsal(Recording):
    """While it is active, operators take its symbolic tensors, whose sizes are plain numbers."""

    def __init__(self) -> None:
        super().__init__(())
        self.launches: list[Launch] = []
        self._address = 0

    def allocate(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device, offset: int = 0
    ) -> Any:
        self._address += _SPACING
        return SymbolicTensor(self._address + offset * dtype.itemsize, shape, strides, dtype, device)

    def fill(self, tensor: Any, value: Any) -> Any:
        return tensor

    def intercept(self, table: Any, *call: Any) -> Any:
        if isinstance(table, layers.Node):
            kernel, _, args, kwargs, *_ = call
            return self.launches.append(Launch(kernel, args, kwargs))
        _, args, kwargs = call
        if not hasattr(table, "infer"):
            return table.function(*args)
        inferred = table.infer(values := table.bind(args, kwargs))

        def planning(plan: plans.LaunchPlan, operands: list[plans.Value]) -> None:
            table.plan(inferred, table.shrinks[0], plan, operands)

        return replay(table.whole_plan(inferred, table.layouts(inferred), inferred.has_work() and planning), values)
