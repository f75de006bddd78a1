"""The callable that each generator returns."""

import functools
import pkgutil
import sys
from typing import Any

from torch.compiler import is_dynamo_compiling

from ferrule.backends.dispatcher import Explanation
from ferrule.codegen.definition import Generated, GeneratedCall
from ferrule.errors import OperandError
from ferrule.launch.layers import native


def traced(handle: str, rank: int | None, /, *args: Any, **kwargs: Any) -> Any:
    from ferrule.op.dynamo_node import call_method

    return call_method(handle, "call_at_rank", rank, args, kwargs)


def traced_lists(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from ferrule.op.dynamo_node import call_method

    return call_method(handle, "call_on_each", args, kwargs)


@native.call_natively
class Operator:
    """Takes the scalar function's inputs, and outputs as `out0=`, `out1=`, ... or `out=`."""

    _kind = "pointwise"

    def __init__(self, definition: Generated) -> None:
        self._definition, self._graph_handle, self._rank = definition, definition.handle, definition.rank
        functools.update_wrapper(self, definition.functions[0].fn, updated=())
        del vars(self)["__wrapped__"]  # its signature has no outputs, and it cannot be called from Python

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return traced(self._graph_handle, self._rank, *args, **kwargs)
        return self._definition(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self._kind} operator {self._definition.schema.name}>"

    def __deepcopy__(self, memo: object) -> "Operator":
        return self  # as for a function, so that a module that holds one can be copied

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name, as a function does. An assigned operator's name may differ from its function's."""
        modules = dict(sys.modules)
        for home in (self.__module__, *modules):
            namespace = vars(modules[home]) if type(modules.get(home)) is type(sys) else {}
            if name := next((name for name, value in list(namespace.items()) if value is self), None):
                return pkgutil.resolve_name, (f"{home}:{name}",)
        return str(self._definition.functions[0].__qualname__)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The Triton code that a call with these arguments would run. Nothing is compiled or launched."""
        return self._definition.listing(self._inferred(args, kwargs))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The back end that a call with these arguments would take, and why. Nothing is compiled or launched."""
        call = self._inferred(args, kwargs)
        if call.device.type == "cpu":
            return self._definition.cpu_choice(call).explain()
        return Explanation("triton", f"the only one for tensors on {call.device}", ("triton",), {})

    def _inferred(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GeneratedCall:
        call = self._definition.infer(self._definition.bind(args, kwargs))
        if all(0 in each.shape for each in call.outputs):
            shape = call.outputs[0].shape
            raise OperandError(f"{call.operator}: the result has the shape {shape}, so nothing would run.")
        return call
