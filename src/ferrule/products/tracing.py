"""Shows a product to `torch.compile`, `torch.export` and dispatch modes as one opaque call, `ferrule::matmul`."""

import json
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ferrule.generate import handles
from ferrule.hardware.tracing import constant_when_traced
from ferrule.products.arguments import Options, Result
from ferrule.products.calls import CALLS

_library = torch.library.Library("ferrule", "FRAGMENT")
_library.define("matmul(str form, Tensor[] tensors, Tensor(a!) out) -> ()")


@constant_when_traced
def handle_of(epilogue: Any) -> str | None:
    if epilogue is not None and "_ferrule_handle" not in vars(epilogue):
        epilogue._ferrule_handle = handles.register(f"{epilogue.__module__}.{epilogue.__name__}", epilogue)
        handles.find(epilogue._ferrule_handle)
    return epilogue and epilogue._ferrule_handle  # type: ignore[no-any-return]


@torch.compiler.allow_in_graph
def call(handle: str | None, options: tuple[Any, ...], inputs: tuple[Any, ...], out: Any) -> torch.Tensor:
    """Dynamo leaves this whole. The stages after it run it on their own kinds of tensor, which lead to `record`."""
    return CALLS.run(handle and handles.find(handle), tuple(options), tuple(inputs), out)


def _fixed(value: Any) -> Any:
    """A graph is tied to the values of numbers. An empty list stands for a tensor."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return guard_scalar(value)
    if isinstance(value, tuple):
        return tuple(map(_fixed, value))
    return [] if isinstance(value, torch.Tensor) else value


def record(epilogue: Any, options: Options, inputs: tuple[Any, ...], out: Any, result: Result) -> Any:
    out = inputs[0].new_empty(result.shape, dtype=result.dtype) if out is None else out
    form = json.dumps(_fixed((handle_of(epilogue), options._replace(out_dtype=None), inputs)))
    torch.ops.ferrule.matmul.default(form, [x for x in inputs if isinstance(x, torch.Tensor)], out)
    return out


def _run(form: str, tensors: list[torch.Tensor], out: torch.Tensor) -> None:
    handle, options, values = json.loads(form)
    remaining = iter(tensors)
    options = [tuple(each) if isinstance(each, list) else each for each in options]
    call(handle, options, [next(remaining) if value == [] else value for value in values], out)


_library.impl("matmul", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ferrule::matmul", lambda *arguments: None, lib=_library)
