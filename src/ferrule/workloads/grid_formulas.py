"""Records a grid function as a formula of the kernel's arguments, so that it holds for other sizes too.

Most grid functions close over the caller's variables. A variable counts as an argument if it is that very tensor, or a
number with that parameter's name and value. Any other variable may or may not depend on the arguments.
"""

import inspect
import sys
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from ferrule.bytecode import closure_of, globals_of
from ferrule.triton_api import STOCK_PRUNE, Autotuner, JITFunction
from ferrule.workloads.decoding import Decoder
from ferrule.workloads.encoding import Encoder
from ferrule.workloads.tensor_specs import Layouts

_LIBRARIES = sys.stdlib_module_names | {"ferrule", "numpy", "torch", "triton"}


class Formulas(NamedTuple):
    grid: Any  # None if the grid was given as numbers
    bindings: dict[str, str]  # the kernel parameter for each variable of the grid function
    rules: list[dict[str, Callable[..., Any]]]  # each layer of heuristics beneath the tuner
    prune: Callable[..., Any] | None


def _defaults(function: FunctionType) -> dict[str, Any]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _captured(function: FunctionType) -> dict[str, Any]:
    return globals_of(function) | closure_of(function) | _defaults(function)


def _is_fixed(value: Any, within: tuple[Any, ...]) -> bool:
    """Whether the value is code that reads no outside state."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    in_library = callable(value) and str(getattr(value, "__module__", None)).partition(".")[0] in _LIBRARIES
    if in_library and not getattr(value, "__closure__", None) and not inspect.ismethod(value):
        return not hasattr(value, "func")  # a partial holds values
    if not isinstance(value, FunctionType):
        return value is None or isinstance(value, torch.dtype)
    return value in within or all(_is_fixed(each, (*within, value)) for each in _captured(value).values())


def bindings(grid: Any, arguments: dict[str, Any]) -> dict[str, str] | str:
    """The kernel parameter for each of the grid function's variables, or a description of a variable that has none."""
    if not isinstance(grid, FunctionType):
        return f"the {type(grid).__name__} object that it belongs to"
    found = {}
    for name, value in _captured(grid).items():
        same = [key for key, each in arguments.items() if each is value and isinstance(value, torch.Tensor)]
        if type(value) in (bool, int) and type(arguments.get(name)) is type(value) and arguments[name] == value:
            found[name] = name
        elif len(same) == 1 or name in same:
            found[name] = name if name in same else same[0]
        elif not _is_fixed(value, (grid,)):
            return repr(name)
    return found


def rebound(grid: FunctionType, bound: dict[str, str], arguments: dict[str, Any]) -> FunctionType:
    values, code = {name: arguments.get(parameter) for name, parameter in bound.items()}, grid.__code__
    cells = zip(code.co_freevars, grid.__closure__ or (), strict=True)
    closure = tuple(CellType(values[name]) if name in values else cell for name, cell in cells)
    defaults = {name: values.get(name, value) for name, value in _defaults(grid).items()}
    twin = FunctionType(code, grid.__globals__ | values, grid.__name__, None, closure)
    twin.__kwdefaults__ = {name: defaults.pop(name) for name in grid.__kwdefaults__ or ()} or None
    twin.__defaults__, twin.__module__ = tuple(defaults.values()) or None, grid.__module__
    return twin


def encode(fn: JITFunction, tuner: Autotuner | None, grid: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The formulas as JSON for a workload, or None if any of the functions is not a formula."""
    bound = bindings(grid, arguments) if callable(grid) else {}
    if isinstance(bound, str) or not (tuner or callable(grid)):
        return None
    layer, rules = tuner.fn if tuner else fn, []
    while layer is not fn:
        rules.append(dict(layer.values))
        layer = layer.fn
    method = tuner and tuner.prune_configs
    if tuner and getattr(method, "__wrapped__", getattr(method, "__func__", None)) is not STOCK_PRUNE:
        return None
    encoder = Encoder(Layouts())
    found = Formulas(
        rebound(grid, bound, {}) if callable(grid) else None, bound, rules, tuner and tuner.early_config_prune
    )
    try:
        return {"parts": encoder.value(list(found)), "objects": encoder.objects}
    except Exception:
        return None


def decode(encoded: dict[str, Any]) -> Formulas:
    return Formulas(*Decoder(encoded["objects"]).value(encoded["parts"]))
