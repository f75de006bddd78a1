"""`ferrule.matmul`, as a definition for the operator layer."""

import functools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.codegen.dtypes import FP8
from ferrule.gemm import backend_choice, composition, functors, gradients
from ferrule.gemm.fallback import FallbackPlan, unmerged_strides
from ferrule.gemm.inference import FIRST_INPUT, FIXED_INPUTS, INPUTS, NAMES, GemmOptions, GemmResult, check
from ferrule.gemm.problems import GemmProblem, describe
from ferrule.gemm.sharding import axes_of
from ferrule.launch import signature
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op import autocast, registry
from ferrule.op.definition import Definition, Planning
from ferrule.op.inference import Inferred, New
from ferrule.op.packing import constant
from ferrule.op.sharding import Axes
from ferrule.settings import current
from ferrule.torch_api.modes import fp32_precision, is_any_autocast_enabled
from ferrule.triton_api import JITFunction

_BIAS = INPUTS.index("bias")
_ABSENT = (None,) * len(INPUTS)
_fp32_precision = functools.partial(fp32_precision, "cuda", "matmul")


@dataclass
class MatmulCall(Inferred):
    options: GemmOptions
    named: dict[str, Any]  # the inputs, without the epilogue's operands that were not passed
    result: GemmResult


def _under_autocast(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Casts a, b and the bias as autocast does for `torch.nn.functional.linear`."""
    a, b, *scales, bias = inputs[: _BIAS + 1]
    if not isinstance(a, torch.Tensor) or a.device.type not in ("cpu", "cuda") or a.dtype in FP8:
        return inputs
    a, b, bias = autocast.converted("lower", a.device.type, (a, b, bias))
    return a, b, *scales, bias, *inputs[_BIAS + 1 :]


def _problem(call: MatmulCall, spread: Any = None) -> GemmProblem:
    allows_tf32 = call.named["a"].dtype == torch.float32 and _fp32_precision() == "tf32"
    return describe(
        call.values[0],
        call.values[1],
        call.options,
        call.named,
        call.given[0],
        call.result,
        allows_tf32,
        current().batch_invariant,
        spread,
    )


def _fingerprint_plan() -> Any:
    """Plans ignore an epilogue's constants and code. Each call passes them on, and the kernel's key covers them.

    So a string has no key, and a jit function has its identity. As a plan, this runs with no Python.
    """
    plan = LaunchPlan(1)
    [value] = plan.operands
    other = plan.call({str: ((),)}.get, plan.call(type, value))
    plan.result = plan.call(
        operator.getitem, (other, ((plan.call(id, value),),)), plan.call(isinstance, value, JITFunction)
    )
    return plan.assemble()


class Matmul(Definition[MatmulCall]):
    name = "matmul"
    fingerprint = staticmethod(_fingerprint_plan())

    def __init__(self) -> None:
        self.handle = registry.register(self.name, self)
        kinds = bytes(signature.CONSTEXPR if name == "options" else signature.INFERRED for name in NAMES)
        super().__init__(NAMES, {}, kinds, (None,) * len(NAMES), len(NAMES) - 1)
        self.key_alignment()  # TMA descriptors need aligned addresses
        self.backward = gradients.backward_by(self._product)

    def held(self, call: MatmulCall) -> tuple[Any, ...]:
        return call.values[:2]

    def multiply(self, epilogue: Any, prologue: Any, options: Any, inputs: tuple[Any, ...], out: Any) -> Any:
        """Both functors are jit functions, and are fused."""
        if is_any_autocast_enabled() and out is None:  # PyTorch leaves calls with out= alone too
            inputs = _under_autocast(inputs)
        return native.run_operands(self, epilogue, prologue, options, *inputs, *_ABSENT[len(inputs) :], out)

    def _product(self, a: torch.Tensor, b: torch.Tensor, backend: str, dtype: torch.dtype, offsets: Any) -> Any:
        """For the backward, whose dtypes autocast must not change."""
        inputs = dict.fromkeys(INPUTS) | {"a": a, "b": b, "offsets": offsets}
        return native.run_operands(self, None, None, (backend, None, dtype, None, 0), *inputs.values(), None)

    def result_dtype(self, epilogue: Any, options: GemmOptions, inputs: tuple[Any, ...]) -> torch.dtype:
        """Makes every check of the fused call."""
        return self.infer((epilogue, None, options, *_under_autocast(inputs), None)).result.dtype

    def compose_in_graph(
        self, handles: Sequence[str | None], operands: Any, options: Any, inputs: Any, out: Any
    ) -> Any:
        epilogue, prologue = map(functors.named, handles)
        return composition.multiply(self, epilogue, prologue, operands, tuple(options), tuple(inputs), out)

    def fill(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        epilogue, prologue = map(functors.function_named, arguments[:2])
        return self.multiply(epilogue, prologue, tuple(arguments[2]), tuple(arguments[FIRST_INPUT:]), outputs[0])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return (*args, None)[: len(NAMES)]

    def infer(self, values: tuple[Any, ...]) -> MatmulCall:
        options = GemmOptions(*values[2])
        named = dict(zip(INPUTS[: len(FIXED_INPUTS) + options.operand_count], values[FIRST_INPUT:], strict=False))
        result = check(values[0], values[1], options, named, values[-1])
        backend_choice.check_backend(options.backend)
        outputs = [New(result.shape, result.dtype)]
        return MatmulCall(self.name, NAMES, values, named["a"].device, outputs, options, named, result)

    def aliasable(self, call: MatmulCall, output: int) -> Collection[int]:
        """The output may alias an input that the epilogue reads elementwise, such as a residual."""
        operands = range(FIRST_INPUT + len(FIXED_INPUTS), len(NAMES) - 1)
        return operands if call.named["offsets"] is not None else [*operands, FIRST_INPUT + _BIAS]

    def generalizes(self, call: MatmulCall) -> bool:
        return not backend_choice.prefers_torch(call.device, call.options.backend)

    def plan(self, call: MatmulCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        a, b, [out] = call.named["a"], call.named["b"], call.given
        if a.dtype == torch.float32:
            plan.conditions.append((_fp32_precision, _fp32_precision()))
        aligned = not (a.data_ptr() | b.data_ptr() | (0 if out is None else out.data_ptr())) % 16
        gemm = backend_choice.plan_for(_problem(call), aligned, call.device, call.options.backend)
        gemm.add(plan, operands[0], operands[1], operands[FIRST_INPUT:-1], operands[-1])

    def fallback_plans(self, call: MatmulCall) -> list[list[Planning]]:
        def add(smallest: bool, plan: LaunchPlan, operands: list[Value]) -> None:
            gemm = FallbackPlan(_problem(call, unmerged_strides), call.device, smallest=smallest)
            gemm.add(plan, operands[0], operands[1], operands[FIRST_INPUT:-1], operands[-1])

        return [[functools.partial(add, False), functools.partial(add, True)]]

    def graph_arguments(self, call: MatmulCall) -> list[Any]:
        """Python numbers become constants, so the graph specializes on their values."""
        inputs = (x if isinstance(x, torch.Tensor) else constant(x) for x in call.named.values())
        handles = map(functors.handle_of, call.values[:2])
        return [*handles, tuple(call.options._replace(out_dtype=call.result.dtype)), *inputs]

    def axes(self, call: MatmulCall) -> Axes:
        is_linear = call.values[0] is None and call.named["bias"] is None
        found = axes_of(call.options, call.named, call.result, is_linear=is_linear)
        return found._replace(inputs=[*[()] * FIRST_INPUT, *found.inputs])


MATMUL = Matmul()
HANDLE = MATMUL.handle  # a separate global, since Dynamo cannot read attributes of a native table
