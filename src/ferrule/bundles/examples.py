"""`ferrule.Example`: something to export, with arguments to call it on."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ferrule.bundles.tracing.launches import mapped
from ferrule.errors import ExportError, FerruleError
from ferrule.fleet import formulas
from ferrule.generate import operands
from ferrule.generate.buffers import StridedBuffer
from ferrule.generate.operator import Operator
from ferrule.launch.launcher import known_options
from ferrule.launch.layers import base_function
from ferrule.launch.signature import bind, check_keywords
from ferrule.triton_api import KernelInterface, sources

_GRID = ("grid_x", "grid_y", "grid_z")


class Source(NamedTuple):
    """An example in the terms that all kinds have in common."""

    run: Callable[[dict[str, Any]], Any]  # takes the arguments by name
    arguments: dict[str, Any]
    identity: object  # equal for those whose `run` does the same
    table: str = ""  # why it holds for its own sizes and integers alone, if it does
    unsigned: frozenset[str] = frozenset()
    options: tuple[str, ...] = ()  # arguments that are compiled in, unless other examples have other values


def _unwrapped(value: Any) -> Any:
    return mapped(lambda leaf: leaf.value if isinstance(leaf, sources.constexpr) else leaf, value)


def _as_pointer(value: Any) -> Any:
    """A kernel sees only where a buffer starts."""
    if not isinstance(value, StridedBuffer):
        return value
    return torch.empty(16, dtype=value.dtype, device="meta")[value.data_ptr() % 16 // value.element_size()]


def kernel_source(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, table: str = "") -> Source:
    """A grid that is not a function becomes three more parameters."""
    fn = base_function(kernel)
    check_keywords(fn, kwargs, known_options(None))
    passed = {*fn.arg_names[: len(args)], *kwargs}
    declared = {name: value for name, value in bind(fn, args, kwargs, partial=True).items() if name in passed}
    declared = {name: mapped(_as_pointer, value) for name, value in declared.items()}
    options = {name: value for name, value in kwargs.items() if name not in declared}
    sizes = {} if callable(grid) else dict(zip(_GRID, [*(grid or ()), 1, 1, 1], strict=False))
    if clash := sizes.keys() & declared.keys():
        raise ExportError(f"{fn.__name__} has a parameter {clash.pop()!r}. Give its grid as a function")
    bound = None if table or sizes else formulas.bindings(grid, declared)
    if isinstance(bound, str):
        bound, table = None, f"its grid function reads {bound}, which is not one of its arguments"

    def run(arguments: dict[str, Any]) -> None:
        given = {name: arguments[name] for name in declared} | {name: _unwrapped(arguments[name]) for name in options}
        shape = tuple(arguments[name] for name in sizes) or (formulas.rebound(grid, bound, given) if bound else grid)
        leading = [given.pop(name) for name in fn.arg_names[: len(args)]]
        kernel[shape](*leading, **given)

    identity = id(kernel), object() if table else None if sizes else (grid.__code__, str(bound))
    unsigned = frozenset(p.name for p in fn.params if p.annotation_type == "u64")
    return Source(run, {**declared, **options, **sizes}, identity, table, unsigned, tuple(options))


def _function_source(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Source:
    if isinstance(function, Operator):
        schema = function._calls.schema
        values = operands.bind(schema, args, kwargs)
        count, names = len(schema.inputs), list(map(schema.operand_name, range(len(values))))
        given = {name: value for name, value in zip(names, values, strict=True) if value is not None}

        def call(arguments: dict[str, Any]) -> Any:
            return function(*map(arguments.get, names[:count]), **{name: arguments.get(name) for name in names[count:]})
    else:
        signature = inspect.signature(function)
        given = signature.bind(*args, **kwargs).arguments

        def call(arguments: dict[str, Any]) -> Any:
            bound = inspect.BoundArguments(signature, arguments)
            return function(*bound.args, **bound.kwargs)

    return Source(lambda arguments: call({k: _unwrapped(v) for k, v in arguments.items()}), given, id(function))


class Example:
    """A call to export: of a function that launches kernels, of a kernel, of an elementwise operator or of `matmul`.

    Tensors and numbers become parameters in C++. The rest is compiled in, as is a number inside `tl.constexpr(...)`.
    Only a tensor's dtype, sizes, strides and alignment count, so it may be on any device, "meta" too.
    A kernel takes `grid=`, a function. Without one, the C++ function takes the grid.
    """

    def __init__(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        if type(function).__module__.startswith("ferrule.launch") or getattr(function, "__qualname__", "").startswith(
            "KernelInterface."
        ):
            raise ExportError(
                "Example takes the kernel itself, as in Example(kernel, x, n, grid=grid), not kernel[grid]."
            )
        if not callable(function) and not isinstance(function, KernelInterface):
            raise ExportError(f"Example takes a function, a kernel or an operator first, not {function!r}.")
        named = base_function(function) if isinstance(function, KernelInterface) else function
        self._name: str = getattr(named.func if isinstance(named, functools.partial) else named, "__name__", "")
        try:
            if isinstance(function, KernelInterface):
                grid = kwargs.pop("grid", None)
                self._source = kernel_source(function, args, kwargs, grid)
            else:
                self._source = _function_source(function, args, kwargs)
        except (TypeError, ValueError) as error:
            if isinstance(error, FerruleError):
                raise
            raise ExportError(f"{self._name or function!r} cannot take this example: {error}.") from None

    def __repr__(self) -> str:
        return f"<example of {self._name}>"


def by_name(exports: Any) -> dict[str, list[Source]]:
    """From an example, a list of them, or a mapping of names to either."""
    named: dict[str, list[Source]] = {}
    for name, given in exports.items() if isinstance(exports, Mapping) else [(None, exports)]:
        examples = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
        if not examples:
            raise ExportError(
                f"There are no examples{'' if name is None else f' for {name!r}'}, so there is nothing to export."
            )
        for example in examples:
            if not isinstance(example, Example):
                raise ExportError(
                    f"An export is a ferrule.Example(function, *arguments), not a {type(example).__name__}."
                )
            named.setdefault(example._name if name is None else name, []).append(example._source)
    if not named:
        raise ExportError("There are no examples, so there is nothing to export.")
    return named
