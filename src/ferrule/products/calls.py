"""A product's cold call: check it, and leave a recipe by which the C extension finds it again from the layouts."""

import functools
from typing import Any

import torch
from torch.autograd import forward_ad

from ferrule.errors import CompileError, OperandError, summarize
from ferrule.generate.layout import View
from ferrule.generate.overlap import Region, check_overlap
from ferrule.launch import plans, signature, tensors
from ferrule.launch.layers import Table, native
from ferrule.products import choice
from ferrule.products.arguments import INPUTS, Options, Result, check
from ferrule.products.plans import Plan
from ferrule.products.problems import Problem, describe, new_strides
from ferrule.quant.checks import chosen
from ferrule.settings import current, guard
from ferrule.triton_api import CompilationError, JITFunction
from ferrule.triton_api.guards import watch

_NAMES = ("epilogue", "options", *INPUTS, "out")
_fp32_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and _fp32_precision() == "tf32"


class _Product:
    """The calls with one set of layouts. Which addresses are aligned is not among those, and decides the back end."""

    def __init__(self, problem: Problem | None, backend: str, allocate: Any) -> None:
        self._problem, self._backend, self._allocate = problem, backend, allocate
        self._plans: dict[bool, Plan] = {}

    def __call__(self, epilogue: Any, _options: Any, *inputs: Any) -> torch.Tensor:
        given: torch.Tensor | None = inputs[-1]
        out: torch.Tensor = self._allocate() if given is None else given
        if self._problem is not None:
            aligned = not (inputs[0].data_ptr() | inputs[1].data_ptr() | out.data_ptr()) % 16
            if aligned not in self._plans:
                self._plans[aligned] = choice.matmul(self._problem, aligned, out.device, backend=self._backend)
            self._plans[aligned].run(epilogue, inputs, out)
        if given is not None:
            torch._C._increment_version((given,))
        return out


def _check_out(out: torch.Tensor, inputs: dict[str, Any]) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise OperandError("matmul: 'out' is an inference tensor, which only inference mode may write. Clone it.")
    regions = {
        name: Region(name, x.data_ptr(), x.element_size(), View(tuple(x.shape), x.stride()))
        for name, x in {**inputs, "out": out}.items()
        if isinstance(x, torch.Tensor) and x.numel()
    }
    if written := regions.pop("out", None):
        # What is read element for element, such as a residual, may be the output itself.
        per_element = ("operands", "bias") if inputs["offsets"] is None else ("operands",)
        for name, region in regions.items():
            check_overlap("matmul", [region], [written], written.view.shape if name.startswith(per_element) else (-1,))


class Calls(Table):
    def __init__(self) -> None:
        kinds = bytes(signature.CONSTEXPR if name == "options" else signature.INFERRED for name in _NAMES)
        last = len(_NAMES) - 1
        super().__init__(self, _NAMES, {"out": last}, kinds, (None,) * len(_NAMES), last, ())

    @staticmethod
    def fingerprint(value: Any) -> tuple[tuple[Any, ...], int, int] | None:
        """An epilogue and its constants are passed on with each call, where the kernel's own key follows them."""
        if type(value) is str:
            return (), 0, 0
        return ((id(value),), 0, 0) if isinstance(value, JITFunction) else None

    def run(self, epilogue: Any, options: tuple[Any, ...], inputs: tuple[Any, ...], out: Any) -> torch.Tensor:
        result: torch.Tensor = native.run_planned(self, (epilogue, options, *inputs), {"out": out})
        return result

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        epilogue, options, out = args[0], Options(*args[1]), kwargs["out"]
        inputs = dict(zip(INPUTS, args[2:], strict=False))
        dual_level = watch(vars(forward_ad), "_current_level")
        guards = guard(current()), dual_level
        result = check(epilogue, options, inputs, out)
        present = [x for x in (*inputs.values(), out) if isinstance(x, torch.Tensor)]
        dual = dual_level[2] >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in present)
        if dual or torch._C._is_tracing() or any(map(torch._C._functorch.is_functorch_wrapped_tensor, present)):
            raise OperandError("matmul: forward mode, torch.func transforms and torch.jit.trace are not supported.")
        if torch._C._len_torch_dispatch_stack() or any(map(tensors.is_intercepted, present)):
            from ferrule.products import tracing

            return tracing.record(epilogue, options, args[2:], out, result)
        recipe = self._recipe(options, inputs, out, result)
        try:
            outcome = native.run_recipe(recipe, (*args, *[None] * (len(_NAMES) - len(args) - 1), out))
        except CompilationError as error:
            raise CompileError(f"matmul does not compile: {summarize(error)}") from error
        entry = native.Entry(recipe, guards, values=(epilogue,))  # holds the epilogue, whose id is in the key
        self.remember(key if dual_level[2] < 0 else None, entry)
        return outcome

    @staticmethod
    def _recipe(options: Options, inputs: dict[str, Any], out: Any, result: Result) -> plans.Recipe:
        a, allocate, problem = inputs["a"], None, None
        conditions: list[plans.Condition] = []
        for name, x in {**inputs, "out": out}.items():
            if isinstance(x, torch.Tensor) and x.numel() and not x.is_meta and not x.untyped_storage().nbytes():
                raise OperandError(f"matmul: {name!r} has elements but no memory. Its storage was freed.")
        if out is None:
            allocate, conditions = plans.allocator(result.shape, new_strides(result.shape), result.dtype, a.device)
        elif a.device.type != "meta":
            _check_out(out, inputs)
            if out.is_inference():
                conditions.append((torch.is_inference_mode_enabled, True))
        if a.dtype == torch.float32:
            conditions.append((_fp32_precision, _fp32_precision()))
        if 0 not in result.shape and a.device.type != "meta":
            problem = describe(options, inputs, out, result, allows_tf32(a.dtype), current().batch_invariant)
        else:  # nothing runs, so any back end will do
            chosen("matmul", "back end", options.backend, dict.fromkeys(("auto", *choice.matmul.backends)))
        product = _Product(problem, options.backend, allocate)
        return plans.Recipe(product, (), (), (None,) * len(_NAMES), (), tuple(conditions))


CALLS = Calls()
