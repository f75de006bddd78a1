"""Shows a product to `torch.compile`, `torch.export` and dispatch modes as one opaque call, `ferrule::matmul`."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ferrule.generate import handles
from ferrule.generate.pointwise import Pointwise, pointwise
from ferrule.products.arguments import Options, Result
from ferrule.products.calls import CALLS

_library = torch.library.Library("ferrule", "FRAGMENT")
_library.define("matmul(str form, Tensor[] tensors, Tensor(a!) out) -> ()")

_run_outside_the_graph = torch.compiler.disable(
    CALLS.run, reason="A graph can hold the epilogue of ferrule.matmul only if it is a ferrule.pointwise operator."
)


@torch.compiler.allow_in_graph
def _call(handle: str | None, options: Sequence[Any], inputs: Sequence[Any], out: Any) -> torch.Tensor:
    """Dynamo leaves this whole. The stages after it run it on their own kinds of tensor, which lead to `record`."""
    epilogue = None if handle is None else handles.find(handle).functions[0]
    if epilogue is not None:
        epilogue._ferrule_handle = handle
    return CALLS.run(epilogue, tuple(options), tuple(inputs), out)


def under_dynamo(epilogue: Any, options: Sequence[Any], inputs: Sequence[Any], out: Any) -> torch.Tensor:
    """Dynamo gives no way to name a bare jit function, so one breaks the graph."""
    result: torch.Tensor
    if epilogue is None or isinstance(epilogue, Pointwise):
        result = _call(None if epilogue is None else epilogue._handle, options, inputs, out)
    else:
        result = _run_outside_the_graph(epilogue, options, inputs, out)
    return result


def _handle_of(epilogue: Any) -> str | None:
    """That of a pointwise operator for the function, which the graph keeps alive."""
    if epilogue is not None and not hasattr(epilogue, "_ferrule_handle"):
        operator = pointwise(epilogue)
        epilogue._ferrule_handle = handles.find(operator._handle).handle
    return None if epilogue is None else str(epilogue._ferrule_handle)


def _fixed(value: Any) -> Any:
    """A graph is tied to the values of numbers. An empty list stands for a tensor."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return guard_scalar(value)
    if isinstance(value, tuple):
        return tuple(map(_fixed, value))
    return [] if isinstance(value, torch.Tensor) else value


def record(epilogue: Any, options: Options, inputs: tuple[Any, ...], out: Any, result: Result) -> Any:
    out = inputs[0].new_empty(result.shape, dtype=result.dtype) if out is None else out
    form = json.dumps(_fixed((_handle_of(epilogue), options._replace(out_dtype=None), inputs)))
    torch.ops.ferrule.matmul.default(form, [x for x in inputs if isinstance(x, torch.Tensor)], out)
    return out


def _run(form: str, tensors: list[torch.Tensor], out: torch.Tensor) -> None:
    handle, options, values = json.loads(form)
    remaining = iter(tensors)
    options = [tuple(each) if isinstance(each, list) else each for each in options]
    _call(handle, options, [next(remaining) if value == [] else value for value in values], out)


_library.impl("matmul", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ferrule::matmul", lambda *arguments: None, lib=_library)
