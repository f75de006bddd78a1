"""`ferrule.load_bundle`: a bundle's functions in Python, on the same runtime as in C++. Nothing is compiled."""

import array
import ctypes
import functools
import importlib.util
import numbers
import os
from ctypes import CFUNCTYPE, c_bool, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from ferrule.bundles import foreign, manifest, native
from ferrule.bundles.parameters import RUNTIME_INPUTS, Parameter
from ferrule.errors import ArgumentError, ArgumentOverflowError, DeviceError, ExportError, LaunchError, suggest
from ferrule.store.json_files import FormatError
from ferrule.symbolic.expressions import word_of

_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t, c_void_p)
_LAUNCH = 0  # of `ferrule::Mode`
# By `ferrule_status`.
_ERRORS = {1: DeviceError, 2: DeviceError, 3: FormatError, 4: ArgumentError}
_RANGES = {"int": range(-(2**63), 2**63), "uint": range(2**64)}
# Modules stay loaded for the graphs that captured them, so each bundle is opened once.
_opened: dict[str, Any] = {}


class _Queue(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("allocate", _Allocate),
        ("release", c_void_p),
        ("user", ctypes.py_object),
        ("has_device", c_bool),
        ("device", c_int),
    )


def _allocate_from_torch(user: int, size: int, alignment: int, stream: int) -> int:
    """Torch's memory is aligned enough, and may be freed as soon as the launches are queued."""
    device, held = ctypes.cast(user, ctypes.py_object).value
    try:
        held.append(foreign.allocate(size, device))
    except BaseException as error:
        held.append(error)
        return 0
    return int(held[-1].data_ptr())


_allocate = _Allocate(_allocate_from_torch)


@functools.cache
def _runtime() -> ctypes.CDLL:
    found = importlib.util.find_spec("ferrule.bundles._runtime")
    if found is None:
        raise ExportError(
            "ferrule was installed without a C++ compiler, so it cannot load bundles. Install it with one."
        )
    library = ctypes.CDLL(found.origin)
    library.ferrule_run.argtypes = [c_void_p, c_int, c_void_p, c_void_p, c_int]
    library.ferrule_preload.argtypes = [c_void_p, c_void_p]
    library.ferrule_last_error.restype = ctypes.c_char_p
    return library


def _check(status: int, held: list[Any]) -> None:
    if status and held and isinstance(held[-1], BaseException):
        raise held[-1]
    if status:
        raise _ERRORS.get(status, LaunchError)(_runtime().ferrule_last_error().decode(errors="replace"))


class LoadedFunction:
    """Takes the C++ function's arguments, by position or by name, and launches on torch's current stream."""

    def __init__(self, address: int, number: int, described: dict[str, Any]) -> None:
        self._address, self._number, self._name = address, number, described["name"]
        self._parameters = [Parameter(**each) for each in described["parameters"]]
        self._dtypes = [getattr(torch, each.type) if each.is_tensor else None for each in self._parameters]

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(map(str, self._parameters))})"

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        remaining = [each.name for each in self._parameters[len(args) :]]
        if len(args) > len(self._parameters) or sorted(remaining) != sorted(kwargs):
            raise ArgumentError(f"{self!r} got {len(args)} arguments by position, and {sorted(kwargs)} by name.")
        return *args, *map(kwargs.__getitem__, remaining)

    def _refusal(self, parameter: Parameter, value: Any) -> ArgumentError:
        shown = f"a {value.ndim}-d {value.dtype} tensor" if isinstance(value, torch.Tensor) else repr(value)
        overflows = isinstance(value, numbers.Integral) and not parameter.is_tensor and parameter.type in _RANGES
        error = ArgumentOverflowError if overflows else ArgumentError
        return error(f"{self._name} takes {parameter}, which cannot be {shown}.")

    def _word(self, parameter: Parameter, value: Any) -> int:
        if parameter.type == "float" and isinstance(value, numbers.Real):
            return word_of(float(value))
        if parameter.type == "bool" and isinstance(value, bool):
            return value
        if isinstance(value, numbers.Integral) and int(value) in _RANGES.get(parameter.type, ()):
            return word_of(int(value))
        raise self._refusal(parameter, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if kwargs or len(args) != len(self._parameters):
            args = self._bound(args, kwargs)
        words, device = [0] * RUNTIME_INPUTS, None
        for parameter, dtype, value in zip(self._parameters, self._dtypes, args, strict=True):
            if dtype is None:
                words.append(self._word(parameter, value))
                continue
            if (
                not isinstance(value, torch.Tensor)
                or value.dtype != dtype
                or value.is_neg()
                or (parameter.is_measured and value.ndim != parameter.rank)
            ):
                raise self._refusal(parameter, value)
            if not value.is_cuda or device not in (None, device := value.get_device()):
                raise DeviceError(
                    f"{self._name}: {parameter.name!r} is on {value.device}, but all tensors must be on one GPU."
                )
            words.append(value.data_ptr())
            words += (*value.shape, *value.stride()) if parameter.is_measured else [0] * 2 * parameter.rank
        device = torch.cuda.current_device() if device is None else device
        held: list[Any] = []
        queue = _Queue(foreign.current_stream(device), _allocate, None, (device, held), True, device)
        inputs = array.array("q", words)
        first_input = inputs.buffer_info()[0]
        _check(_runtime().ferrule_run(self._address, self._number, ctypes.byref(queue), first_input, _LAUNCH), held)


class Bundle:
    """Has each function as an attribute and as an item."""

    def __init__(self, structure: Any, described: dict[str, Any]) -> None:
        self._address, self._name = ctypes.addressof(structure), described["name"]
        self._functions = {
            each["name"]: LoadedFunction(self._address, at, each) for at, each in enumerate(described["functions"])
        }

    def __getitem__(self, name: str) -> LoadedFunction:
        if name not in self._functions:
            raise _UnknownNameError(
                f"The bundle {self._name} has no function {name!r}. {suggest(str(name), self._functions)}"
            )
        return self._functions[name]

    def __getattr__(self, name: str) -> LoadedFunction:
        return self[name] if "_functions" in vars(self) else object.__getattribute__(self, name)

    def __iter__(self) -> Any:
        return iter(self._functions)

    def __repr__(self) -> str:
        return f"<bundle {self._name}: {', '.join(map(repr, self._functions.values()))}>"

    def preload(self, device: int | None = None) -> None:
        """Load every binary on this GPU, or on the current one. Otherwise a call loads the binaries that it needs."""
        queue = _Queue(has_device=True, device=torch.cuda.current_device() if device is None else device)
        _check(_runtime().ferrule_preload(self._address, ctypes.byref(queue)), [])


class _UnknownNameError(ExportError, AttributeError):
    pass


def load_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """Open and check a bundle that `ferrule.export` wrote. A bundle is code: trust it as you would a library."""
    described, images = manifest.read(Path(folder))
    _runtime()
    if (checksum := described["checksum"]) not in _opened:
        _opened.setdefault(checksum, native.bundle_of(described["name"], described, images))
    return Bundle(_opened[checksum], described)
