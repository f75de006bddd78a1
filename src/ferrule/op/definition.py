"""The base class of operators. Each supplies inference, a launch plan and a backward rule; this does the rest."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, TypeVar

import torch

from ferrule.errors import CompileError, summarize
from ferrule.launch import signature
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op import bridge, eager_autograd, sharding, torch_states, writes
from ferrule.op.backward_rules import Backward
from ferrule.op.buffers import tensor_behind
from ferrule.op.inference import Inferred, New
from ferrule.op.packing import dtype_name
from ferrule.op.plan_cache import PlanCache, new_plan, state_guards
from ferrule.op.recording import Recording
from ferrule.torch_api.autograd import in_forward_mode
from ferrule.triton_api import CompilationError, OutOfResources

_Call = TypeVar("_Call", bound=Inferred)
# Adds a call's launches to a plan. It is given the plan's values for the inputs and the outputs.
Planning = Callable[[LaunchPlan, list[Value]], None]

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Definition(PlanCache, Generic[_Call]):
    """A subclass supplies `bind`, `infer`, `plan` and `backward`. These must not look at addresses or data.

    They also run on symbols, for a general plan or an export, and on fake tensors.
    """

    name: str  # for errors
    handle: str  # its name in graphs
    backward: Backward | None = None
    # The divisors of the tile, tried in turn until the binary fits the GPU.
    shrinks: Sequence[int] = (1,)

    def __init__(self, *signature: Any) -> None:
        super().__init__(*signature)
        self.autograd_functions: dict[Any, Callable[..., Any]] = {}  # keyed by the saved and wanted inputs

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The inputs, then the outputs, with None for each that is to be allocated."""
        raise NotImplementedError

    def infer(self, values: tuple[Any, ...]) -> _Call:
        """Checks the arguments, and finds the outputs' shapes and dtypes."""
        raise NotImplementedError

    def plan(self, call: _Call, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        """Adds the launches for a call that has elements. Only the last may write an output."""
        raise NotImplementedError

    def layouts(self, call: _Call) -> list[New]:
        """The outputs with the strides that new ones get. Separate from `infer`, because it may branch a lot."""
        return [each.with_strides() for each in call.outputs]

    def aliasable(self, call: _Call, output: int) -> Collection[int]:
        """The inputs that this output may alias, element for element."""
        return ()

    def guards(self) -> tuple[Any, ...]:
        """Guards on anything that the plans depend on besides the operands and the settings."""
        return ()

    def generalizes(self, call: _Call) -> bool:
        """Whether `plan` can run on symbols for this call."""
        return True

    def fallback_plans(self, call: _Call) -> list[list[Planning]]:
        """Plans for an export's sizes that match no example, in order. From each list, the first that fits is used."""
        return []

    def graph_arguments(self, call: _Call) -> list[Any]:
        """The inputs as the custom op holds them, and as `fill` takes them."""
        return list(call.inputs)

    def graph_layouts(self, call: _Call) -> list[New]:
        """As `layouts`, where the sizes may be PyTorch's symbols."""
        return call.outputs

    def axes(self, call: _Call) -> sharding.Axes:
        """The sharding rule, for DTensors."""
        raise NotImplementedError

    def fill(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Calls the operator with its `graph_arguments`. An output may be None."""
        raise NotImplementedError

    def check_tracked_write(self, call: _Call, tracked: Sequence[int]) -> None:
        """May refuse a call that is given outputs, while the operands at these positions require grad."""

    # The methods below are the same for every operator.

    def checked(self, values: tuple[Any, ...], infer: Callable[[Any], _Call] | None = None) -> tuple[_Call, bool]:
        """The inferred call, and whether autograd records it. `infer` may be a faster equivalent of `self.infer`."""
        tensors = {at: tensor for at, tensor in enumerate(map(tensor_behind, values)) if tensor is not None}
        torch_states.refuse_transforms(self.name, {repr(self.operand_names[at]): each for at, each in tensors.items()})
        call = (infer or self.infer)(values)
        tracked = [at for at, each in tensors.items() if each.requires_grad] if torch.is_grad_enabled() else []
        if not tracked or not (tracked[-1] >= len(call.inputs) or any(x.dtype.is_floating_point for x in call.outputs)):
            return call, False
        for position in tracked:
            if tensors[position] is not values[position]:
                raise call.complaint(position, "is a StridedBuffer of a tensor that requires grad. Detach its base.")
        if any(each is not None for each in call.given):
            self.check_tracked_write(call, tracked)
        return call, True

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guards, key = (*state_guards(), *self.guards()), None if in_forward_mode() else key
        call, is_tracked = self.checked(values := self.bind(args, kwargs))
        is_traced = torch_states.is_intercepted_call(each for each in map(tensor_behind, values) if each is not None)
        if is_traced or (is_tracked and any(each is not None for each in call.given)):
            return self._dispatch(call)
        if is_tracked:
            return self._differentiate(key, call, guards)

        resized, layouts = writes.check_outputs(call), self.layouts(call)
        plan = self._checked_plan(call, layouts, self.shrinks[0])
        for position in resized:
            writes.resize(call, position, layouts[position - len(call.inputs)])
        for shrink in self.shrinks:
            assembled = (plan if shrink == self.shrinks[0] else self._checked_plan(call, layouts, shrink)).assemble()
            try:
                result = assembled(*values)
                break
            except OutOfResources:  # raised as a binary loads, so no output has been written
                if shrink == self.shrinks[-1]:
                    raise
            except CompilationError as error:
                problem = f"{self.name} does not compile for {self._dtypes(call)}: {summarize(error)}"
                raise CompileError(problem) from error
        if key is not None and not resized:
            is_new = not self.has(key)  # or else its plan was dropped, as by a change of settings
            self.remember(key, native.Entry(assembled, guards, values=self.held(call)))
            if is_new and shrink == self.shrinks[0] and self.generalizes(call):
                self.generalize(key, lambda: native.Entry(self._record(values), guards, values=self.held(call)))
        return result

    def _dtypes(self, call: _Call) -> str:
        operands = (each for each, kind in zip(call.inputs, self.kinds, strict=False) if kind != signature.CONSTEXPR)
        dtypes = (_NUMBER_DTYPES.get(type(each)) or getattr(each, "dtype", None) for each in operands)
        return ", ".join(dtype_name(each) for each in dtypes if each is not None)

    def held(self, call: _Call) -> tuple[Any, ...]:
        """The objects whose `id` is in the call's key. The entry keeps them alive, so that no other takes that id."""
        return ()

    def _checked_plan(self, call: _Call, layouts: list[New], shrink: int) -> LaunchPlan:
        if not call.has_work():
            return self.whole_plan(call, layouts, None)
        writes.check_memory(call, layouts, lambda output: self.aliasable(call, output))
        return self.whole_plan(call, layouts, lambda plan, operands: self.plan(call, shrink, plan, operands))

    def whole_plan(self, call: _Call, layouts: list[New], planning: Planning | None) -> LaunchPlan:
        """A plan that allocates the outputs and then runs the launches."""
        plan = new_plan(len(call.values))
        operands = list(plan.operands)
        for position, (given, new) in enumerate(zip(call.given, layouts, strict=True), len(call.inputs)):
            if given is None:
                operands[position] = plan.allocate(new.shape, new.strides or (), new.dtype, call.device)
            else:
                plan.written.append(position)
                if (tensor := tensor_behind(given)) is not None and tensor.is_inference():
                    plan.conditions.append((torch.is_inference_mode_enabled, True))
        if planning:
            planning(plan, operands)
        plan.result = tuple(operands[len(call.inputs) :]) if len(layouts) > 1 else operands[-1]
        return plan

    def _record(self, values: tuple[Any, ...]) -> native.Plan:
        # The extension gives a program an address for every operand, even for an output that `bind` has dropped.
        dropped = [None] * (len(self.operand_names) - len(values))
        with (recording := Recording((*values, *dropped))).activated():
            call = self.infer(recording.values[: len(values)])
            writes.check_outputs(call)  # for the condition that no output needs resizing
            plan = self._checked_plan(call, self.layouts(call), self.shrinks[0])
            return plan.assemble(recording.program, (OutOfResources, CompilationError))

    def _differentiate(self, key: bytes | None, call: _Call, guards: tuple[Any, ...]) -> Any:
        """The plan has autograd call the operator again, with grad mode off. That call checks the sizes."""
        plan = new_plan(len(call.values))
        apply = eager_autograd.function_for(self, bridge.backward_of(self), call.inputs, len(call.outputs))
        plan.result = plan.call(apply, *plan.operands[: len(call.inputs)])
        assembled = plan.assemble()
        if key is not None:
            self.remember(key, native.Entry(assembled, guards, values=self.held(call)))
            self.remember_for_kind(key, native.Entry(assembled, guards, values=self.held(call)))
        return assembled(*call.values)

    def _dispatch(self, call: _Call) -> Any:
        """Calls through the custom op: for a traced call, for tensor wrappers, or for a write under autograd."""
        for position in writes.check_outputs(call):
            shape = tuple(call.outputs[position - len(call.inputs)].shape)
            problem = f"would have to be resized to {shape}, which cannot be traced. Allocate it in that shape."
            raise call.complaint(position, problem)
        arguments = self.graph_arguments(call)
        if any(map(sharding.is_dtensor, call.values)):

            def fill(parts: list[Any], outputs: list[Any]) -> Any:
                return self.fill(parts, outputs) if len(outputs) > 1 else (self.fill(parts, outputs),)

            outputs = sharding.call_on_shards(self.name, fill, arguments, call.given, self.axes(call))
        else:
            layouts = zip(call.given, self.graph_layouts(call), strict=True)
            outputs = bridge.record(self, arguments, [new if x is None else x for x, new in layouts], call.device)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]
