"""Finds the functions of torch's stable C interface by which the extension reads tensors and the current stream.

DLPack's exchange interface would also do, but it copies the tensor's handle, which costs several times as much.
"""

import functools
import struct
from typing import Any, NamedTuple

import torch

from ferrule.symbolic import trace
from ferrule.torch_api import abi, autograd, devices, modes
from ferrule.torch_api.tensor_kinds import is_functional

# While one of these is true, an operator's call must reach Python, and not run from a plan.
INTERCEPTORS = (modes.dispatch_mode_count, modes.are_transforms_active, modes.is_jit_tracing, trace.active)


class Accessors(NamedTuple):
    """`Accessors` in csrc/native.h: an offset, the addresses of torch's functions, and where its flags are."""

    offset: int
    data_ptr: int
    dtype: int
    device_type: int
    device_index: int
    dim: int
    sizes: int
    strides: int
    storage_offset: int
    storage_size: int
    element_size: int
    keys_offset: int
    negative_key: int
    versioned_key: int


@functools.cache
def _find_accessors() -> Accessors | None:
    """A handle is the address of the field that points to the tensor's implementation."""
    sample = torch.empty(0, device="cpu")
    offset = abi.find_handle(sample)
    names = [*(f"get_{name}" for name in Accessors._fields[1:-4]), "dtype_element_size"]
    addresses = list(map(abi.address_of, names))
    if offset is None or not all(addresses):
        return None
    return Accessors._make((offset, *addresses, *abi.find_keys(sample)))


def stream_function(getter: object) -> int:
    """The address of a C function that returns the same stream as `getter`, or 0."""
    return abi.address_of("get_current_cuda_stream") if devices.is_stream_getter(getter) else 0


def advance_versions(written: tuple[Any, ...]) -> None:
    """Each item is a tensor, or a wrapper whose `base` is one."""
    autograd.increment_versions([each if isinstance(each, torch.Tensor) else each.base for each in written])


def is_intercepted(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper, such as a fake or distributed tensor, that only PyTorch's dispatcher can see into."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or is_functional(tensor)


def has_memory(tensor: torch.Tensor) -> bool:
    """False for fake, meta and sparse tensors, and for wrappers such as a DTensor or a pending collective."""
    try:
        storage = tensor.untyped_storage()
        return storage.device.type != "meta" and storage.data_ptr() >= 0 and not is_functional(tensor)
    except RuntimeError:
        return False


def _is_plain(cls: type) -> bool:
    """Whether instances of this tensor class can be read directly, with no overridden behaviour."""
    return (
        issubclass(cls, torch.Tensor)
        and cls.data_ptr is torch.Tensor.data_ptr
        and cls.dtype is torch.Tensor.dtype
        and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def accessors(cls: type) -> Accessors | None:
    return _find_accessors() if _is_plain(cls) else None


def packed_accessors(cls: type) -> bytes | None:
    """With None, the extension reads instances through Python, which is slower but equally correct."""
    found = accessors(cls)
    return struct.pack(f"{len(found)}P", *found) if found else None
