"""Generated operators, as definitions for the operator layer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ferrule.codegen import emit, fallbacks
from ferrule.codegen.cpu.backend_choice import Choice, Patience
from ferrule.codegen.cpu.jobs import CpuJob, PointwiseJob
from ferrule.codegen.list_binding import bind_lists, in_turn
from ferrule.codegen.operands import (
    Number,
    Operand,
    Strided,
    bind,
    describe,
    fingerprint,
    keyword_positions,
    python_number,
    spread_outputs,
)
from ferrule.codegen.planner import Planner, PointwisePlan
from ferrule.codegen.results import Results, final_outputs, infer, is_symbolic
from ferrule.codegen.schema import Schema
from ferrule.errors import SettingError
from ferrule.launch import signature
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op import registry
from ferrule.op.backward_rules import Backward
from ferrule.op.buffers import StridedBuffer
from ferrule.op.definition import Definition, Planning
from ferrule.op.inference import Inferred, New
from ferrule.op.packing import constant
from ferrule.op.sharding import Axes, broadcast_labels
from ferrule.settings import current
from ferrule.triton_api import JITFunction, knobs
from ferrule.triton_api.code import code_of


@dataclass
class GeneratedCall(Inferred):
    described: tuple[Operand, ...]  # the values, with None for an output that is not given
    results: Results
    operands: tuple[Operand, ...] = ()  # see `Generated.operands`


class Generated(Definition[GeneratedCall]):
    """The base of elementwise operators, reductions and scans."""

    fingerprint = staticmethod(fingerprint)
    shrinks = (1, 4, 64)
    rank: int | None = None
    adds_rows = False  # whether the results for a row's shards sum to the row's result

    def __init__(
        self, schema: Schema, functions: Sequence[JITFunction], backward: Backward | None, name: str | None = ""
    ) -> None:
        """Graphs know ferrule's operators by `name`, and a user's by its functions. With None there is no handle."""
        self.schema, self.functions, self.backward, self.name = schema, functions, backward, schema.name
        self._patience = Patience()
        if name is not None:
            self.handle = registry.register(name, self) if name else registry.register_users(functions, self)
        inputs, outputs = schema.inputs, schema.outputs
        kinds = [signature.CONSTEXPR if each.role == "constant" else signature.INFERRED for each in inputs]
        super().__init__(
            list(map(schema.operand_name, range(len(inputs) + len(outputs)))),
            keyword_positions(schema),
            bytes(kinds + [signature.INFERRED] * len(outputs)),
            (*(each.default for each in inputs), *(None for _ in outputs)),
            len(inputs),
        )

    def results(self, values: tuple[Any, ...], described: tuple[Operand, ...]) -> Results:
        raise NotImplementedError

    def launches(self, call: GeneratedCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        """Adds the Triton kernels' launches to the plan."""
        raise NotImplementedError

    def job(self, call: GeneratedCall) -> CpuJob:
        """The call's work, for the CPU back end."""
        raise NotImplementedError

    def listing(self, call: GeneratedCall) -> str:
        """The code that `launches` would run."""
        raise NotImplementedError

    def row_axes(self, call: GeneratedCall) -> tuple[int, ...]:
        """The axes along which elements depend on each other."""
        return ()

    def of_rank(self, rank: int | None) -> "Generated":
        return self

    def call_at_rank(self, rank: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.of_rank(rank)(*args, **kwargs)

    def call_on_each(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return in_turn(self, self.schema, bind_lists(self.schema, args, kwargs))

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "out" in kwargs and (len(self.schema.outputs) > 1 or isinstance(kwargs["out"], tuple | list)):
            return self(*args, **spread_outputs(self.schema, kwargs))  # that spelling has a cache key
        return super().resolve(key, args, kwargs)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return bind(self.schema, args, kwargs)

    def infer(self, values: tuple[Any, ...]) -> GeneratedCall:
        results = self.results(values, described := describe(self.schema, values))
        outputs = [
            New(shape, each.result) for shape, each in zip(results.output_shapes(), results.typings, strict=True)
        ]
        facts = self.name, self.operand_names, values, results.device, outputs, described, results
        return GeneratedCall(*facts, follows_inputs=results.shapes is None)

    def final_outputs(self, call: GeneratedCall) -> list[Strided]:
        return final_outputs(self.schema, call.described, call.results)

    def operands(self, call: GeneratedCall) -> tuple[Operand, ...]:
        """The inputs, and each output as it will be once it has been allocated or resized."""
        call.operands = call.operands or (*call.described[: len(call.inputs)], *self.final_outputs(call))
        return call.operands

    def layouts(self, call: GeneratedCall) -> list[New]:
        outputs = (each for each in self.operands(call)[len(call.inputs) :] if isinstance(each, Strided))
        return [New(each.view.shape, each.dtype, each.view.strides) for each in outputs]

    def aliasable(self, call: GeneratedCall, output: int) -> Collection[int]:
        """Only a full-shaped output may alias an input. A reduced one would overwrite elements still to be read."""
        return range(len(call.inputs)) if call.outputs[output].shape == call.results.shape else ()

    def guards(self) -> tuple[Any, ...]:
        return tuple(each for function in self.functions for each in code_of(function).guards)

    def generalizes(self, call: GeneratedCall) -> bool:
        if call.device.type != "cpu" or current().cpu_backend == "interpreter":
            return True
        return call.has_work() and self.cpu_choice(call).generalizes()

    def cpu_choice(self, call: GeneratedCall) -> Choice:
        return Choice(self.name, self.job(call), partial(self.launches, call, 1), self._patience)

    def plan(self, call: GeneratedCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        if knobs.runtime.interpret:
            raise SettingError(f"{self.name} cannot run under TRITON_INTERPRET. Unset it: CPU tensors do not need it.")
        if call.device.type == "cpu" and current().cpu_backend != "interpreter":
            self.cpu_choice(call).planning()(plan, operands)
        else:
            self.launches(call, shrink, plan, operands)

    def check_tracked_write(self, call: GeneratedCall, tracked: Sequence[int]) -> None:
        problem = "requires grad, but calls with out= do not support automatic differentiation."
        raise call.complaint(tracked[0], f"{problem} Let the operator allocate, or use torch.no_grad().")

    def graph_arguments(self, call: GeneratedCall) -> list[Any]:
        """The graph specializes on constants, which are compiled in. The rank of `instantiate`, if any, comes last."""
        for position, value in enumerate(call.values):
            if isinstance(value, StridedBuffer):
                raise call.complaint(position, "is a StridedBuffer, which cannot be traced.")
        found = []
        for position, (value, each) in enumerate(zip(call.inputs, call.described, strict=False)):
            try:
                found.append(python_number(value) if isinstance(each, Number) else value if each else constant(value))
            except TypeError as error:
                raise call.complaint(position, f"is a {type(value).__name__}. {error}") from None
        return found if self.rank is None else [*found, self.rank]

    def graph_layouts(self, call: GeneratedCall) -> list[New]:
        """PyTorch's traced rule does not branch on sizes, but may differ from eager along axes of size 1."""
        tensors, shape = [each for each in call.inputs if isinstance(each, torch.Tensor)], call.results.shape
        if not call.follows_inputs:
            return call.outputs
        if not is_symbolic(call.described) or not tensors:
            outputs = final_outputs(self.schema, call.described, call.results)
            return [new._replace(strides=each.view.strides) for new, each in zip(call.outputs, outputs, strict=True)]
        from ferrule.torch_api.symbolic import compute_elementwise_output_strides

        strides = compute_elementwise_output_strides(
            *(x.detach().expand(shape) for x in tensors if x.ndim or not shape)
        )
        return [each._replace(strides=tuple(strides)) for each in call.outputs]

    def axes(self, call: GeneratedCall) -> Axes:
        """The sharding rule: each axis of the inputs' broadcast shape is labelled with its index."""
        whole, shapes, rows = call.results.shape, call.results.output_shapes(), self.row_axes(call)
        labels = tuple(None if axis in rows and not self.adds_rows else axis for axis in range(len(whole)))
        kept = tuple(None if axis in rows else axis for axis in range(len(whole)))
        inputs = self.graph_arguments(call)
        return Axes(
            [broadcast_labels(x.shape, whole, labels) if isinstance(x, torch.Tensor) else () for x in inputs],
            [kept if len(shape) == len(whole) else tuple(x for x in kept if x is not None) for shape in shapes],
            shapes,
            rows if self.adds_rows else (),
        )

    def fill(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        count = len(self.schema.inputs)
        definition = self.of_rank(arguments[count]) if len(arguments) > count else self
        return definition(*arguments[:count], **{f"out{index}": output for index, output in enumerate(outputs)})


class Elementwise(Generated):
    def __init__(self, planner: Planner, backward: Backward | None, name: str | None = "") -> None:
        self.planner = planner
        self._instances: dict[int, Elementwise] = {}
        super().__init__(planner.schema, [planner.function], backward, name)

    def of_rank(self, rank: int | None) -> "Elementwise":
        """The definition behind `instantiate(rank)`. Graphs know it by this operator's handle."""
        if rank is not None and rank not in self._instances:
            instance = Elementwise(self.planner, None, None)
            instance.rank, instance.handle = rank, self.handle
            self._instances.setdefault(rank, instance)
        return self if rank is None else self._instances[rank]

    def results(self, values: tuple[Any, ...], described: tuple[Operand, ...]) -> Results:
        return infer(self.schema, described, torch.get_default_dtype(), self.rank)

    def _planned(self, call: GeneratedCall, shrink: int = 1) -> PointwisePlan:
        return self.planner.plan(self.operands(call), call.results, self.rank is None, shrink)

    def launches(self, call: GeneratedCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        self.planner.add(self._planned(call, shrink), self.operands(call), plan, operands, current().tune_generated)

    def fallback_plans(self, call: GeneratedCall) -> list[list[Planning]]:
        def add(make: Any, plan: LaunchPlan, operands: list[Value]) -> None:
            planned = make(self.planner, call.described, call.results, self.rank is None)
            self.planner.add(planned, call.described, plan, operands)

        makers = [fallbacks.contiguous, fallbacks.strided] if call.results.shape else [fallbacks.strided]
        return [[partial(add, make)] for make in makers]

    def job(self, call: GeneratedCall) -> CpuJob:
        return PointwiseJob(self.planner.function, self._planned(call), call.values)

    def listing(self, call: GeneratedCall) -> str:
        spec, traversal = self._planned(call)
        return emit.listing(self.planner.function, spec, traversal.tiles[0])
