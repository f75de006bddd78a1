"""`ferrule.Example`: something to export, with arguments to call it on."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from ferrule.bytecode import closure_of
from ferrule.codegen import operands
from ferrule.codegen.operator import Operator
from ferrule.errors import ExportError, FerruleError
from ferrule.launch.launcher import known_options
from ferrule.launch.layers import base_function
from ferrule.launch.signature import bind, check_keywords
from ferrule.op.buffers import StridedBuffer
from ferrule.symbolic.symbols import Unsigned, mapped
from ferrule.triton_api import KernelInterface, sources
from ferrule.triton_api.code import describe
from ferrule.workloads import grid_formulas

_GRID = ("grid_x", "grid_y", "grid_z")


class Source(NamedTuple):
    """An example, in the form that functions, kernels and operators share."""

    run: Callable[[dict[str, Any]], Any]  # takes the arguments by name
    arguments: dict[str, Any]
    identity: object  # equal for examples whose `run` does the same
    table: str = ""  # if it is valid only for its own sizes and integers, the reason
    unsigned: frozenset[str] = frozenset()
    options: tuple[str, ...] = ()  # arguments that are compiled in, unless other examples have other values
    formula: object = None  # equal for grid functions that compute the same


def _unwrapped(value: Any) -> Any:
    return mapped(lambda leaf: leaf.value if isinstance(leaf, sources.constexpr) else leaf, value)


def _with_real_bools(value: Any) -> Any:
    """Branches on each symbolic bool, since a symbol would fail `flag is True`."""
    if type(value) in (list, dict):
        is_list = type(value) is list
        return list(map(_with_real_bools, value)) if is_list else {k: _with_real_bools(v) for k, v in value.items()}
    if isinstance(value, tuple) and not isinstance(value, Unsigned):
        return mapped(_with_real_bools, value)
    return bool(value) if isinstance(value, bool) else value


def _spelling(code: Any) -> object:
    """A code object's contents, without its file and line numbers."""
    if not isinstance(code, CodeType):
        return code
    return code.co_code, code.co_names, code.co_freevars, tuple(map(_spelling, code.co_consts))


def _meaning(function: Any) -> object:
    """A key that is equal for callables that are sure to do the same."""
    if isinstance(function, functools.partial):
        return _meaning(function.func), describe((function.args, function.keywords))
    if isinstance(function, FunctionType):
        held = closure_of(function), function.__defaults__, function.__kwdefaults__
        return _spelling(function.__code__), function.__module__, describe(held)
    return function


def _as_pointer(value: Any) -> Any:
    """Replaces a StridedBuffer with a tensor of the same alignment, since a kernel sees only its address."""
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
    bound = None if table or sizes else grid_formulas.bindings(grid, declared)
    if isinstance(bound, str):
        bound, table = None, f"its grid function reads {bound}, which is not one of its arguments"

    def run(arguments: dict[str, Any]) -> None:
        given = {name: arguments[name] for name in declared} | {name: _unwrapped(arguments[name]) for name in options}
        given |= _with_real_bools({p.name: given[p.name] for p in fn.params if p.name in given and not p.is_constexpr})
        shape = tuple(arguments[name] for name in sizes) or (
            grid_formulas.rebound(grid, bound, given) if bound else grid
        )
        leading = [given.pop(name) for name in fn.arg_names[: len(args)]]
        kernel[shape](*leading, **given)

    formula = None if table or sizes else (_spelling(grid.__code__), str(bound))
    identity = id(kernel), object() if table else formula
    unsigned = frozenset(p.name for p in fn.params if p.annotation_type == "u64")
    return Source(run, {**declared, **options, **sizes}, identity, table, unsigned, tuple(options), formula)


def _function_source(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Source:
    if isinstance(function, Operator):
        schema = function._definition.schema
        values = operands.bind(schema, args, kwargs)
        count, names = len(schema.inputs), list(map(schema.operand_name, range(len(values))))
        given = {name: value for name, value in zip(names, values, strict=True) if value is not None}

        def call(arguments: dict[str, Any]) -> Any:
            return function(*map(arguments.get, names[:count]), **{name: arguments.get(name) for name in names[count:]})
    else:
        signature = inspect.signature(function)
        given = signature.bind(*args, **kwargs).arguments

        def call(arguments: dict[str, Any]) -> Any:
            bound = inspect.BoundArguments(signature, _with_real_bools(arguments))
            return function(*bound.args, **bound.kwargs)

    return Source(lambda arguments: call({k: _unwrapped(v) for k, v in arguments.items()}), given, id(function))


class Example:
    """A call to export: of a function that launches kernels, of a kernel, or of an operator.

    Tensors and numbers become parameters in C++. The rest is compiled in, as is a number inside `tl.constexpr(...)`.
    Only a tensor's dtype, sizes, strides and alignment count, so it may be on any device, "meta" too.
    A kernel takes `grid=`, a function. Without one, the C++ function takes the grid.
    """

    def __init__(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        is_tritons_launcher = getattr(function, "__qualname__", "").startswith("KernelInterface.")
        if is_tritons_launcher or type(function).__module__.startswith("ferrule.launch"):
            raise ExportError(
                "Example takes the kernel itself, as in Example(kernel, x, n, grid=grid), not kernel[grid]."
            )
        if not callable(function) and not isinstance(function, KernelInterface):
            raise ExportError(f"Example takes a function, a kernel or an operator first, not {function!r}.")
        named = base_function(function) if isinstance(function, KernelInterface) else function
        self._function = function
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


def _check_one_function(name: str, examples: list[Example]) -> None:
    """Refuses different functions under one name, where the first would serve calls meant for another."""
    first, *others = (each._function for each in examples)
    grids = {each._source.formula for each in examples} - {None}
    if len(grids) > 1 or any(each is not first and _meaning(each) != _meaning(first) for each in others):
        raise ExportError(
            f"The examples of {name!r} have different {'grid ' * (len(grids) > 1)}functions. Give each a name of its "
            "own, as in {'first': example, 'second': other}."
        )


def by_name(exports: Any) -> dict[str, list[Source]]:
    """Groups examples by export name. `exports` is an example, a list of them, or a mapping of names to either."""
    named: dict[str, list[Example]] = {}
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
            named.setdefault(example._name if name is None else name, []).append(example)
    if not named:
        raise ExportError("There are no examples, so there is nothing to export.")
    for name, examples in named.items():
        _check_one_function(name, examples)
    return {name: [each._source for each in examples] for name, examples in named.items()}
