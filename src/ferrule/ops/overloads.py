"""Derives an operator's in-place form and its ATen overloads from the one function that takes `out=`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ferrule.ops.direct import declare, direct_calls
from ferrule.torch_api.operators import has_kernel, has_kernel_for, schemas_of

Function = Callable[..., Any]


def in_place(name: str, function: Function) -> Function:
    def update(input: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return function(input, *args, out=input, **kwargs)

    update.__name__ = update.__qualname__ = name
    first, *others = inspect.signature(function).parameters.values()
    first = first.replace(name="input", kind=first.POSITIONAL_ONLY)
    vars(update)["__signature__"] = inspect.Signature([first, *(each for each in others if each.name != "out")])
    declare(update, direct_calls(function)._replace(in_place=True))
    return update


def _adapted(function: Function, keywords: list[str], count: int, outputs: list[str]) -> Function:
    """ATen passes `keywords` by position, after the first `count` arguments, and uses other names for `out`."""

    def adapted(*args: Any, **kwargs: Any) -> Any:
        if outputs:
            given = tuple(map(kwargs.pop, outputs))
            kwargs["out"] = given if len(given) > 1 else given[0]
        return function(*args[:count], **dict(zip(keywords, args[count:], strict=False)), **kwargs)

    return adapted if keywords or outputs not in ([], ["out"]) else function


def _has_kernels(schema: torch.FunctionSchema) -> bool:
    """False for TorchScript's overloads, and for composites, which would lose their gradients if given a kernel."""
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    has = functools.partial(has_kernel_for, name)
    return has_kernel(name) and (has("CPU") or not has("CompositeImplicitAutograd"))


class Overloads(Mapping[str, Function]):
    """The overloads of `aten::NAME` and `aten::NAME_` whose arguments the function takes, found on first use."""

    def __init__(self, name: str, function: Function, inplace: Function | None = None) -> None:
        self._name, self._function, self._inplace = name, function, inplace

    def _serve(self, schema: torch.FunctionSchema, function: Function) -> Function | None:
        parameters = inspect.signature(self._function).parameters
        count = sum(each.kind is not each.KEYWORD_ONLY for each in parameters.values())
        inputs = [each for each in schema.arguments if not each.is_out]
        outputs = [each.name for each in schema.arguments if each.is_out]
        keywords = [each.name for each in inputs[count:] if not each.kwarg_only]
        needed = {*keywords, *(each.name for each in inputs if each.kwarg_only), *["out"] * bool(outputs)}
        return _adapted(function, keywords, count, outputs) if needed <= parameters.keys() else None

    @functools.cached_property
    def _found(self) -> dict[str, Function]:
        found = {}
        for name, function in ((self._name, self._function), (f"{self._name}_", self._inplace)):
            for schema in schemas_of(f"aten::{name}"):
                if function and _has_kernels(schema) and (served := self._serve(schema, function)):
                    found[f"{name}.{schema.overload_name or 'default'}"] = served
        return found

    def __getitem__(self, name: str) -> Function:
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)
