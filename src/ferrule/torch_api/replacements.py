"""PyTorch's functions and tensor methods that a program has replaced.

Dynamo may apply a replaced method twice, or miss it, and decompositions call functions that eager does not.
"""

import functools
import inspect
import os
from typing import Any

import torch

from ferrule.bytecode import class_dict

# PyTorch's folder, and the module that wraps its deprecated functions.
_OWN_FILES = (os.path.dirname(torch.__file__) + os.sep, "typing_extensions.py")


@functools.cache
def places() -> list[tuple[str, dict[str, Any], list[str]]]:
    """Each namespace's name, its dict, and the names of the operators that it may hold."""
    functions = {*dir(torch._C._VariableFunctions), *torch.functional.__all__}
    reflected = (f"__r{name}__" for name in ("sub", "truediv", "floordiv", "mod", "pow", "matmul"))
    methods = {*vars(torch._C.TensorBase), *functions, *reflected}
    found = [("torch.Tensor", class_dict(torch.Tensor), methods & set(dir(torch.Tensor)))]
    found.append(("torch", vars(torch), functions & vars(torch).keys()))
    for module in (torch.nn.functional, torch.linalg, torch.special, torch.fft):
        found.append((module.__name__, vars(module), {name for name in vars(module) if name.islower()}))
    # What `empty` returns has no values that could differ.
    return [(*place, sorted(x for x in names if not x.startswith("empty"))) for *place, names in found]  # type: ignore[misc]


def _is_foreign(value: Any) -> bool:
    if inspect.isfunction(value):
        file, inner = value.__code__.co_filename, getattr(value, "__wrapped__", None)
        return not (file.startswith(_OWN_FILES[0]) or file.endswith(_OWN_FILES[1])) or _is_foreign(inner)
    home = type(value).__module__.partition(".")[0]
    is_method = callable(value) or isinstance(value, functools.partialmethod)
    return is_method and home not in ("builtins", "torch", "typing", "abc", "pybind11_builtins")


def first_replaced() -> str | None:
    found = (f"{owner}.{x}" for owner, values, names in places() for x in names if _is_foreign(values.get(x)))
    return next(found, None)
