"""Inspects a launch's arguments: which are tensors, their devices, and the cache key tokens of the rest."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ferrule.errors import ArgumentError, DeviceError
from ferrule.hardware.runtime import CPU, Device, default_device, gpu
from ferrule.launch.tensors import has_memory
from ferrule.symbolic import trace
from ferrule.triton_api import TensorWrapper
from ferrule.triton_api.code import MAX_NESTING, describe

MOST_TOKENS = 65536

_tokens: dict[Any, int] = {}
_next_token = itertools.count()
known_tokens: dict[str | torch.dtype, int] = {}  # the C extension reads this directly


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The values inside nested tuples, each with a name such as `pair[1]`."""
    if not isinstance(value, tuple):
        yield name, value
    elif depth == MAX_NESTING:
        raise ArgumentError(f"The argument {name.partition('[')[0]!r} nests tuples more than {MAX_NESTING} deep.")
    else:
        for index, item in enumerate(value):
            yield from leaves(f"{name}[{index}]", item, depth + 1)


def pointers(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every argument that points at memory. A descriptor or a reinterpreted tensor gives its base."""
    for parameter, argument in arguments.items():
        for name, value in leaves(parameter, argument):
            if isinstance(value, torch.Tensor):
                yield name, value
            elif hasattr(value, "data_ptr") or is_descriptor(value):
                base = getattr(value, "base", None)
                yield name, base if hasattr(base, "data_ptr") else value


def with_tensors(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of the argument with each tensor converted, also inside tuples, descriptors and wrappers."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if is_descriptor(value):
        value = copy.copy(value)
        value.base, value.block_shape = with_tensors(value.base, convert), list(value.block_shape)
    elif isinstance(value, tuple) and not isinstance(value, torch.Size):
        items = [with_tensors(item, convert) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    elif hasattr(value, "data_ptr") and isinstance(getattr(value, "base", None), torch.Tensor):
        if isinstance(value, TensorWrapper):  # it holds the data a second time
            return type(value)(convert(value.base), value.dtype)
        value = copy.copy(value)
        value.base = convert(value.base)
    return value


def check_memory(kernel: str, arguments: dict[str, Any]) -> None:
    """Refuses tensors without storage, which would crash the process. `device_of` refuses meta tensors."""
    for name, value in pointers(arguments):
        if isinstance(value, torch.Tensor) and not value.is_meta and not has_memory(value):
            kind = type(value).__name__ if value.layout == torch.strided else f"{value.layout} tensor"
            raise DeviceError(
                f"{kernel}: {name!r} is a {kind} with no memory of its own to launch on. Pass the plain tensor inside "
                "it, as from .to_local() or .wait(). To trace a launch, use torch.library.wrap_triton."
            )


def device_of(kernel: str, arguments: dict[str, Any], *, compile_only: bool = False) -> Device:
    """The device of the tensors, or the current one if none names a device."""
    found = list(pointers(arguments))
    placed = [(name, value) for name, value in found if isinstance(getattr(value, "device", None), torch.device)]
    on_gpu = [(name, value) for name, value in placed if value.device.type not in ("cpu", "meta")]
    if compile_only and not on_gpu:
        return default_device()
    first, place = next(((name, value.device) for name, value in on_gpu or placed), ("", None))
    for name, value in placed:
        if value.device.type == "meta" and not compile_only:
            raise DeviceError(f"{kernel}: {name!r} is a meta tensor, which has no data to launch on.")
        if value.device != place and not (compile_only or _reachable_from_any_gpu(value)):
            raise DeviceError(
                f"{kernel}: {name!r} is on {value.device}, but {first!r} is on {place}. "
                "Move the tensors of one launch to one device."
            )
    device = default_device() if place is None else CPU if place.type == "cpu" else gpu(place.index or 0)
    if device is CPU and len(placed) < len(found):
        name = next(name for name, _ in found if name not in dict(placed))
        raise DeviceError(f"{kernel}: {name!r} is a pointer that names no device. On the CPU, pass a tensor.")
    return device


def _reachable_from_any_gpu(tensor: Any) -> bool:
    return bool(tensor.data_ptr() == 0 or (tensor.device.type == "cpu" and tensor.is_pinned()))


def has_foreign_tensor(arguments: dict[str, Any]) -> bool:
    """Whether an argument is pinned host memory, which needs the address translation in Triton's launcher."""
    return any(
        getattr(getattr(value, "device", None), "type", None) == "cpu" and value.data_ptr()
        for _, value in pointers(arguments)
    )


def _token(identity: Any) -> int:
    if (token := _tokens.get(identity)) is not None:
        return token
    if len(_tokens) >= MOST_TOKENS:  # no number is given twice, so a forgotten value only misses once more
        _tokens.clear()
        known_tokens.clear()
    return _tokens.setdefault(identity, next(_next_token))


def _refuse_symbols() -> None:
    """A traced call must have no cache key, so that it misses and reaches the trace."""
    if trace.active():
        raise TypeError("a trace is active")


def constant_token(value: Any) -> int:
    """An integer id that is unique to this constant's type and value."""
    _refuse_symbols()
    token = _token((type(value), describe(value)))
    if type(value) in (str, torch.dtype):
        known_tokens[value] = token
    return token


def read_object(value: Any) -> tuple[int, int | None, bool, bool]:
    """For an argument that C cannot read: (token, address, whether it has a device, whether it is a descriptor)."""
    _refuse_symbols()
    if is_descriptor(value):
        layout = describe(getattr(value, "layout", None))
        identity: Any = type(value), type(value.base), value.base.dtype, tuple(value.block_shape), layout
        device, address = getattr(value.base, "device", None), None
    elif isinstance(value, torch.Tensor) and not has_memory(value):
        return _token((type(value), "no memory")), 0, True, False  # a separate key, under which no launch succeeds
    elif hasattr(value, "data_ptr"):
        identity = "pointer", str(value.dtype)
        device, address = getattr(value, "device", None), value.data_ptr()
    else:
        return constant_token(value), None, False, False
    placed = isinstance(device, torch.device)
    return _token((identity, device if placed else None, address == 0)), address, placed, address is None
