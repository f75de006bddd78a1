"""The callable that each generator returns."""

import functools
import pkgutil
import sys
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ferrule.backends.dispatcher import Explanation
from ferrule.errors import OperandError
from ferrule.generate import writes
from ferrule.generate.calls import BaseCalls
from ferrule.generate.operands import Operand, bind, describe
from ferrule.generate.results import Results
from ferrule.launch.layers import native


def traced(handle: str, rank: int | None, /, *args: Any, **kwargs: Any) -> Any:
    from ferrule.generate import tracing

    return tracing.call(handle, rank, args, kwargs)


def traced_lists(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from ferrule.generate.lists import tracing

    return tracing.call(handle, args, kwargs)


@native.call_natively
class Operator:
    """Takes the scalar function's inputs, and outputs as `out0=`, `out1=`, ... or `out=`."""

    _kind = "pointwise"

    def __init__(self, calls: BaseCalls) -> None:
        self._calls, self._handle, self._rank = calls, calls.handle, calls.rank
        functools.update_wrapper(self, calls.functions[0].fn, updated=())
        del vars(self)["__wrapped__"]  # its signature has no outputs, and it cannot be called from Python

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return traced(self._handle, self._rank, *args, **kwargs)
        return self._calls(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self._kind} operator {self._calls.schema.name}>"

    def __deepcopy__(self, memo: object) -> "Operator":
        return self  # as for a function, so that a module that holds one can be copied

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name, again as for a function. One that was assigned rather than decorated has a name of its own."""
        modules = dict(sys.modules)
        for home in (self.__module__, *modules):
            namespace = vars(modules[home]) if type(modules.get(home)) is type(sys) else {}
            if name := next((name for name, value in list(namespace.items()) if value is self), None):
                return pkgutil.resolve_name, (f"{home}:{name}",)
        return str(self._calls.functions[0].__qualname__)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The Triton code that a call with these arguments would run. Nothing is compiled or launched."""
        return self._calls.listing(*self._described(args, kwargs))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The back end that a call with these arguments would take, and why. Nothing is compiled or launched."""
        values, operands, results = self._described(args, kwargs)
        if results.device.type == "cpu":
            return self._calls.cpu_choice(values, operands, results).explain()
        return Explanation("triton", f"the only one for tensors on {results.device}", ("triton",), {})

    def _described(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], tuple[Operand, ...], Results]:
        calls, schema = self._calls, self._calls.schema
        values = bind(schema, args, kwargs)
        operands = describe(schema, values)
        results = calls.infer(values, operands, torch.get_default_dtype())
        if all(0 in shape for shape in results.output_shapes()):
            shape = results.output_shapes()[0]
            raise OperandError(f"{schema.name}: the result has the shape {shape}, so nothing would run.")
        operands = (*operands[: len(schema.inputs)], *writes.final_outputs(schema, operands, results))
        return values, operands, results
