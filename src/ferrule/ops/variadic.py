"""Operators that take any number of tensors. A table of plans has a fixed signature, so each count gets its own."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.codegen import operands
from ferrule.codegen.operands import Operand, Strided
from ferrule.codegen.schema import Input, Limits, Output, Promotion, Schema
from ferrule.errors import ArgumentError, OperandError, SettingError
from ferrule.launch import signature
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op import registry
from ferrule.op.backward_rules import Backward
from ferrule.op.buffers import StridedBuffer
from ferrule.op.definition import Definition, Planning
from ferrule.op.inference import Inferred, New
from ferrule.op.layout import View
from ferrule.ops.checks import check_is_tensor
from ferrule.settings import current
from ferrule.symbolic.symbols import some
from ferrule.triton_api import knobs


@dataclasses.dataclass
class DescribedCall(Inferred):
    described: tuple[Operand, ...]


_Call = TypeVar("_Call", bound=DescribedCall)


class Variadic:
    """Takes the `leading` inputs, then the list's items one by one, and perhaps `out=`."""

    def __init__(
        self,
        name: str,
        handle: str,
        define: Callable[["Variadic", Schema], Any],
        leading: Sequence[Input],
        listed: Input,
        backward: Backward,
    ) -> None:
        """`listed` declares each item of the list. Its name is a format, for the item's position."""
        self.name, self.backward, self.handle = name, backward, registry.register(handle, self)
        self._define, self._leading, self._listed = define, tuple(leading), listed
        self._definitions: dict[int, Any] = {}

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if is_dynamo_compiling():
            from ferrule.op.dynamo_node import call_method

            return call_method(self.handle, "fill", inputs, (out,))
        if (definition := self._definitions.get(len(inputs))) is None:
            names = map(self._listed.name.format, range(len(inputs) - len(self._leading)))
            listed = (dataclasses.replace(self._listed, name=name) for name in names)
            schema = Schema(self.name, (*self._leading, *listed), (Output(0, (), Promotion.NO_OPMATH),), 1, Limits())
            definition = self._definitions.setdefault(len(inputs), self._define(self, schema))
        return definition(*inputs, out=out)

    def fill(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        return self(*arguments, out=outputs[0])


class FixedArity(Definition[_Call]):
    """A variadic operator, for one count of tensors. On the CPU it calls PyTorch, unless the interpreter is forced."""

    fingerprint = staticmethod(operands.fingerprint)

    def __init__(self, family: Variadic, schema: Schema) -> None:
        self.name, self.handle, self.backward, self.schema = family.name, family.handle, family.backward, schema
        names = [*(each.name for each in schema.inputs), "out"]
        kinds = [signature.CONSTEXPR if each.role == "constant" else signature.INFERRED for each in schema.inputs]
        super().__init__(
            names, {"out": len(kinds)}, bytes([*kinds, signature.INFERRED]), [None] * len(names), len(kinds)
        )

    def launches(self, call: _Call, plan: LaunchPlan, values: list[Value], any_sizes: bool = False) -> None:
        raise NotImplementedError

    def in_pytorch(self, call: _Call, *values: Any) -> None:
        """Computes the output, which is the last of `values`. `call.values` is empty here."""
        raise NotImplementedError

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return *args, kwargs.get("out")

    def describe(self, values: tuple[Any, ...]) -> tuple[tuple[Operand, ...], torch.device]:
        """Each value's description, and the device of all the tensors."""
        for each, value in zip(self.schema.inputs, values, strict=False):
            if each.role != "constant" and value is not each.default and isinstance(value, StridedBuffer | str | None):
                raise ArgumentError(f"{self.name}: {each.name!r} cannot be {value!r}.")
        if values[-1] is not None:
            check_is_tensor(self.name, "out", values[-1])
        described = operands.describe(self.schema, values)
        (first, device), *others = (
            (name, each.device)
            for name, each in zip(self.operand_names, described, strict=True)
            if isinstance(each, Strided)
        )
        for name, other in others:
            if other != device:
                raise OperandError(
                    f"{self.name}: {name!r} is on {other}, but {first!r} is on {device}. Move them to the same device."
                )
        # As in PyTorch, even if it would be resized.
        if isinstance(out := described[-1], Strided) and some(
            (n > 1) & (x == 0) for n, x in zip(*out.view, strict=True)
        ):
            raise OperandError(f"{self.name}: elements of the output share a single memory location. Clone it.")
        return described, device

    def output(self, call: _Call) -> Strided:
        """The output, as it will be once it has been allocated or resized."""
        given, new = call.described[-1], call.outputs[0]
        if isinstance(given, Strided) and given.view.shape == tuple(new.shape):
            return given
        view = View(tuple(new.shape), tuple(self.layouts(call)[0].strides or ()))
        return Strided(view, new.dtype, call.device, isinstance(given, Strided) and given.negated)

    def generalizes(self, call: _Call) -> bool:
        return call.device.type != "cpu" or current().cpu_backend == "interpreter"

    def plan(self, call: _Call, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        if not self.generalizes(call):
            facts = dataclasses.replace(call, values=())  # a plan must not keep the tensors alive
            plan.call(partial(self.in_pytorch, facts), *operands)
        elif knobs.runtime.interpret:
            raise SettingError(f"{self.name} cannot run under TRITON_INTERPRET. Unset it: CPU tensors do not need it.")
        else:
            self.launches(call, plan, operands)

    def fallback_plans(self, call: _Call) -> list[list[Planning]]:
        return [[partial(self.launches, call, any_sizes=True)]]

    def graph_layouts(self, call: _Call) -> list[New]:
        return self.layouts(call)

    def check_tracked_write(self, call: _Call, tracked: Sequence[int]) -> None:
        problem = "requires grad, but calls with out= do not support automatic differentiation."
        raise call.complaint(tracked[0], f"{problem} Let the operator allocate, or use torch.no_grad().")

    def fill(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        return self(*arguments, out=outputs[0])
