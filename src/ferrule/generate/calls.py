"""An operator's cold call: check it, plan it, run it, and leave a recipe for the calls that follow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ferrule.errors import CompileError, OperandError, SettingError, summarize
from ferrule.generate import emit, gradients, handles, writes
from ferrule.generate.cpu.choice import Choice, Patience
from ferrule.generate.cpu.jobs import Job, PointwiseJob
from ferrule.generate.dtypes import short_name
from ferrule.generate.operands import (
    Operand,
    Strided,
    bind,
    complaint,
    describe,
    fingerprint,
    keyword_positions,
    spread_outputs,
    tensor_behind,
)
from ferrule.generate.planner import Planner
from ferrule.generate.results import Results, infer
from ferrule.generate.schema import Schema
from ferrule.launch import plans, signature, tensors
from ferrule.launch.layers import Table, native
from ferrule.launch.plans import Condition, Recipe
from ferrule.settings import current, guard
from ferrule.triton_api import CompilationError, JITFunction, knobs
from ferrule.triton_api.code import code_of
from ferrule.triton_api.guards import watch

_NO_LAUNCH = Recipe(None, (), (), (), (), ())


def _as_now(function: Callable[[], Any]) -> Condition:
    return function, function()


class BaseCalls(Table):
    """The recipes of one operator, by the layouts of its operands. A subclass says what comes of a call, and how."""

    fingerprint = staticmethod(fingerprint)
    rank: int | None = None

    def __init__(
        self, schema: Schema, functions: Sequence[JITFunction], backward: gradients.Backward | None, handle: str = ""
    ) -> None:
        self.schema, self.functions, self.backward = schema, functions, backward
        name = "+".join(f"{function.__module__}.{function.__qualname__}" for function in functions)
        self._patience = Patience()
        self.handle = handle or handles.register(name, self)
        inputs, outputs = self.schema.inputs, self.schema.outputs
        kinds = [signature.CONSTEXPR if each.role == "constant" else signature.INFERRED for each in inputs]
        super().__init__(
            self,
            tuple(map(self.schema.operand_name, range(len(inputs) + len(outputs)))),
            keyword_positions(self.schema),
            bytes(kinds + [signature.INFERRED] * len(outputs)),
            (*(each.default for each in inputs), *(None for _ in outputs)),
            len(inputs),
            (),
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return native.run_planned(self, args, kwargs)

    def of_rank(self, rank: int | None) -> "BaseCalls":
        return self

    def infer(self, values: tuple[Any, ...], operands: tuple[Operand, ...], default: torch.dtype) -> Results:
        raise NotImplementedError

    def launching(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Recipe:
        """Without allocators. The operands end with the final outputs."""
        raise NotImplementedError

    def listing(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> str:
        """The code that `launching` would run."""
        raise NotImplementedError

    def job(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Job:
        """The same work, for the CPU back end."""
        raise NotImplementedError

    def cpu_choice(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Choice:
        interpreted = functools.partial(self.launching, values, operands, results)
        return Choice(self.schema.name, self.job(values, operands, results), interpreted, self._patience)

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = self.schema
        if "out" in kwargs and (len(schema.outputs) > 1 or isinstance(kwargs["out"], tuple | list)):
            return self(*args, **spread_outputs(schema, kwargs))
        dual_level = watch(vars(forward_ad), "_current_level")
        code = (each for function in self.functions for each in code_of(function).guards)
        guards = (guard(current()), dual_level, *code)
        values = bind(schema, args, kwargs)
        present = {at: tensor for at, tensor in enumerate(map(tensor_behind, values)) if tensor is not None}
        self.refuse_transforms(present, dual=dual_level[2] >= 0)
        operands = describe(schema, values)
        conditions = [_as_now(torch.get_default_dtype)]
        results = self.infer(values, operands, conditions[0][1])

        traced = torch._C._len_torch_dispatch_stack() or any(map(tensors.is_intercepted, present.values()))
        key = None if dual_level[2] >= 0 else key  # the key does not tell dual tensors from others
        tracked = [position for position, tensor in present.items() if tensor.requires_grad]
        if tracked and torch.is_grad_enabled() and gradients.needs_graph(schema, values, tracked, results):
            backward = gradients.required(schema, self.backward, tracked[0])
            if not traced:
                apply = functools.partial(gradients.PointwiseFunction.apply, self, backward)
                recipe = Recipe(apply, (), (), (None,) * len(schema.inputs), (), tuple(conditions))
                self.remember(key, native.Entry(recipe, guards))
                return native.run_recipe(recipe, values)
        resized = writes.check_outputs(schema, values, results)
        if traced:
            return self._trace(values, operands, results, resized)
        if any(tensor.is_inference() for position, tensor in present.items() if position >= len(schema.inputs)):
            conditions.append(_as_now(torch.is_inference_mode_enabled))

        outputs = writes.final_outputs(schema, operands, results)
        recipe = self._recipe(values, (*operands[: len(schema.inputs)], *outputs), results, conditions)
        for position in resized:
            writes.resize(schema, position, values[position], outputs[position - len(schema.inputs)].view)
        try:
            outcome = native.run_recipe(recipe, values)
        except CompilationError as error:
            dtypes = ", ".join(short_name(each.dtype) for each in operands[: len(schema.inputs)] if each)
            raise CompileError(f"{schema.name} does not compile for {dtypes}: {summarize(error)}") from error
        self.remember(None if resized else key, native.Entry(recipe, guards))
        return outcome

    def _recipe(
        self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results, conditions: list[Condition]
    ) -> Recipe:
        """The operands end with the final outputs."""
        recipe, count = _NO_LAUNCH, len(self.schema.inputs)
        if results.device.type != "meta" and any(0 not in shape for shape in results.output_shapes()):
            if knobs.runtime.interpret:
                raise SettingError(
                    f"{self.schema.name} cannot run under TRITON_INTERPRET. Unset it: CPU tensors do not need it."
                )
            writes.check_memory(self.schema, values, operands, results)
            if results.device.type == "cpu" and current().cpu_backend != "interpreter":
                recipe = self.cpu_choice(values, operands, results).recipe()
            else:
                recipe = self.launching(values, operands, results)
        allocators: list[Callable[[], torch.Tensor] | None] = []
        for given, output in zip(values[count:], operands[count:], strict=True):
            allocate = None
            if given is None and isinstance(output, Strided):
                allocate, needs = plans.allocator(*output.view, output.dtype, output.device)
                conditions = conditions + needs
            allocators.append(allocate)
        distinct = dict.fromkeys((*recipe.conditions, *conditions))
        return recipe._replace(allocators=tuple(allocators), conditions=tuple(distinct))

    def refuse_transforms(self, present: dict[int, torch.Tensor], dual: bool) -> None:
        if torch._C._is_tracing():
            raise OperandError(f"{self.schema.name}: torch.jit.trace cannot record it. Use torch.compile or export.")
        for position, tensor in present.items():
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                raise complaint(self.schema, position, "is under a torch.func transform, which is not supported.")
            if dual and forward_ad.unpack_dual(tensor).tangent is not None:
                raise complaint(self.schema, position, "is a dual tensor, but forward mode is not supported.")

    def _trace(
        self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results, resized: list[int]
    ) -> Any:
        from ferrule.generate import tracing

        if resized:
            shape = results.output_shapes()[resized[0] - len(self.schema.inputs)]
            problem = f"would have to be resized to {shape}, which cannot be traced. Allocate it in that shape."
            raise complaint(self.schema, resized[0], problem)
        return tracing.record(self, values, operands, results)


class Calls(BaseCalls):
    """Those of an elementwise operator. `rank` is that of `instantiate`."""

    def __init__(
        self, planner: Planner, backward: gradients.Backward | None, rank: int | None = None, handle: str = ""
    ) -> None:
        self.planner, self.rank = planner, rank
        self._instances: dict[int, Calls] = {}
        super().__init__(planner.schema, [planner.function], backward, handle)

    def of_rank(self, rank: int | None) -> "Calls":
        if rank is None:
            return self
        return self._instances.get(rank) or self._instances.setdefault(
            rank, Calls(self.planner, None, rank, self.handle)
        )

    def infer(self, values: tuple[Any, ...], operands: tuple[Operand, ...], default: torch.dtype) -> Results:
        return infer(self.schema, operands, default, self.rank)

    def launching(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Recipe:
        plan = self.planner.plan(operands, results, exact=self.rank is None)
        return self.planner.recipe(plan, operands, current().tune_generated)

    def job(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> Job:
        return PointwiseJob(self.planner.function, self.planner.plan(operands, results, self.rank is None), values)

    def listing(self, values: tuple[Any, ...], operands: tuple[Operand, ...], results: Results) -> str:
        plan = self.planner.plan(operands, results, exact=self.rank is None)
        return emit.listing(self.planner.function, plan.blueprint, plan.traversal.tiles[0])
