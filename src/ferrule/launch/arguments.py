"""Looks into a launch's arguments: which are tensors, where they live, and what stands for the rest in a key."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ferrule.errors import ArgumentError, DeviceError
from ferrule.hardware.devices import CPU, Device, default_device, gpu
from ferrule.triton_api.code import MAX_NESTING, describe

_tokens: dict[Any, int] = {}
_next_token = itertools.count()
string_tokens: dict[str, int] = {}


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
    """Everything that points at memory. A descriptor or a reinterpreted tensor gives its base."""
    for parameter, argument in arguments.items():
        for name, value in leaves(parameter, argument):
            if isinstance(value, torch.Tensor):
                yield name, value
            elif hasattr(value, "data_ptr") or is_descriptor(value):
                base = getattr(value, "base", None)
                yield name, base if hasattr(base, "data_ptr") else value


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
    """Pinned host memory needs the address translation in Triton's launcher."""
    return any(
        getattr(getattr(value, "device", None), "type", None) == "cpu" and value.data_ptr()
        for _, value in pointers(arguments)
    )


def _token(identity: Any) -> int:
    return _tokens[identity] if identity in _tokens else _tokens.setdefault(identity, next(_next_token))


def constant_token(value: Any) -> int:
    """A number that only constants of this type and value get."""
    token = _token((type(value), describe(value)))
    if type(value) is str:
        string_tokens[value] = token
    return token


def read_object(value: Any) -> tuple[int, int | None, bool, bool]:
    """For an argument that C cannot read: its token, its address, whether it names a device or is a descriptor."""
    if is_descriptor(value):
        layout = describe(getattr(value, "layout", None))
        identity: Any = type(value), value.base.dtype, tuple(value.block_shape), layout
        device, address = getattr(value.base, "device", None), None
    elif hasattr(value, "data_ptr"):
        identity = "pointer", str(value.dtype)
        device, address = getattr(value, "device", None), value.data_ptr()
    else:
        return constant_token(value), None, False, False
    placed = isinstance(device, torch.device)
    return _token((identity, device if placed else None, address == 0)), address, placed, address is None
