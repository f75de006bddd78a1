"""An operator from a function that launches hand-written kernels."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.errors import OperandError
from ferrule.launch.layers import native
from ferrule.op import bridge, registry, writes
from ferrule.op.backward_rules import Backward, is_tracked
from ferrule.op.inference import Inferred, New
from ferrule.op.plan_cache import RecordedFunction
from ferrule.op.sharding import is_dtensor
from ferrule.op.torch_states import is_intercepted_call, is_plain_call, refuse_transforms
from ferrule.symbolic.proxies import allocate
from ferrule.symbolic.trace import active
from ferrule.torch_api.autograd import increment_versions

Aliasable = Callable[[int], Collection[int]]


class _Launcher(RecordedFunction):
    """Takes the arguments and then the outputs, and refuses outputs that overlap either."""

    def __init__(self, name: str, launch: Callable[..., Any], count: int, outputs: int, aliasable: Aliasable) -> None:
        super().__init__(name, lambda *values: launch(*values[count:], *values[:count]), count + outputs, None, outputs)
        named = [*inspect.getfullargspec(launch).args, *["an argument"] * (count + outputs)]
        self._names = [*named[outputs : outputs + count], *named[:outputs]]
        self._count, self._aliasable = count, aliasable

    def check(self, operands: Sequence[Any]) -> None:
        layouts = [New(each.shape, each.dtype) for each in operands[self._count :]]
        call = Inferred(self.name, self._names, tuple(operands), operands[-1].device, layouts)
        writes.check_memory(call, layouts, self._aliasable)


class Handwritten:
    """`launch` takes the outputs, then the arguments: tensors, numbers, strings, None, dtypes and tuples of constants.

    Its steps are recorded as a launch plan, so it may depend only on its arguments and the settings. A `stateful`
    operator also reads other state. It is never recorded, has no backward, and checks its own outputs. For any other,
    `aliasable` gives the arguments that an output may alias element for element.
    """

    def __init__(
        self,
        name: str,
        launch: Callable[..., Any],
        backward: Backward | None = None,
        *,
        stateful: bool = False,
        aliasable: Aliasable = lambda output: (),
    ) -> None:
        self.name, self.backward, self._launch, self._stateful = name, backward, launch, stateful
        self._aliasable = aliasable
        self._launchers: dict[tuple[int, int], _Launcher] = {}  # by the numbers of arguments and outputs
        self.handle = registry.register(name, self)

    def __call__(self, outputs: Sequence[torch.Tensor | New], *arguments: Any) -> list[torch.Tensor]:
        """Returns the outputs. New ones go on the first argument's device. The caller has checked every argument."""
        if is_dynamo_compiling():
            from ferrule.op.dynamo_node import call_method

            plain = [each if isinstance(each, torch.Tensor) else tuple(each) for each in outputs]
            return list(call_method(self.handle, "run", plain, arguments))
        return self.run(outputs, arguments)

    def run(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
        given = [each for each in outputs if isinstance(each, torch.Tensor)]
        outputs = [New(*each) if type(each) is tuple else each for each in outputs]  # as Dynamo passes them
        device = arguments[0].device
        if tracing := active():
            results = [allocate(*each, device) if type(each) is New else each for each in outputs]
            tracing.aside(lambda: self._launch(*results, *arguments))
            return results
        if self.needs_dispatcher([*arguments, *given]):
            return bridge.record(self, arguments, outputs, device, self._stateful)
        results = [each.allocate(device) if type(each) is New else each for each in outputs]
        if device.type != "meta":
            self._launch_natively(results, arguments)
        increment_versions(given)
        return results

    def _launch_natively(self, outputs: Sequence[torch.Tensor], arguments: Sequence[Any]) -> None:
        if self._stateful:
            self._launch(*outputs, *arguments)
            return
        if (counts := (len(arguments), len(outputs))) not in self._launchers:
            self._launchers[counts] = _Launcher(self.name, self._launch, *counts, self._aliasable)
        native.run_operands(self._launchers[counts], *arguments, *outputs)

    def needs_dispatcher(self, values: Sequence[Any]) -> bool:
        """Whether the call must go through the custom op. Raises for a call that can run neither way."""
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        if is_plain_call(tensors):
            return is_tracked(tensors)
        for tensor in tensors:
            refuse_transforms(self.name, {"an argument": tensor})
            if is_dtensor(tensor):
                raise OperandError(f"{self.name} takes no DTensor. Pass each rank's part, from .to_local().")
        return is_intercepted_call(tensors) or is_tracked(tensors)

    def fill(self, arguments: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        self._launch_natively(outputs, arguments)
        increment_versions(outputs)


class Eager:
    """A function that calls hand-written operators with new outputs. A plain call replays it, allocations included.

    It takes `count` arguments, of the kinds that `Handwritten` takes. Any other call simply runs the function.
    """

    def __init__(self, name: str, function: Callable[..., Any], count: int) -> None:
        self._function, self._recorded = function, RecordedFunction(name, function, count)

    def __call__(self, tensors: Sequence[Any], *arguments: Any) -> Any:
        """`tensors` has every argument that is or should be a tensor."""
        if is_dynamo_compiling() or not is_plain_call(tensors):
            return self._function(*arguments)
        for each in tensors:
            if each.requires_grad or each.is_meta:
                return self._function(*arguments)
        return self._recorded(*arguments)
