"""Finds the functions of torch's stable C interface by which the extension reads tensors and the current stream.

DLPack's exchange interface would also do, but it copies the tensor's handle, which costs several times as much.
"""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import torch

# While one of these is true, operators must go through PyTorch's dispatcher, or cannot run at all.
INTERCEPTORS = (torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active, torch._C._is_tracing)
# Torch's `TensorImpl` ends with the dispatch keys, and torch asserts that it is no larger than this.
_IMPLEMENTATION_BYTES = 208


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
def address_of(name: str) -> int:
    """0 if this torch lacks the function."""
    function = getattr(ctypes.CDLL(torch._C.__file__), f"aoti_torch_{name}", None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0 if function else 0


def _find_keys(sample: torch.Tensor) -> tuple[int, int, int]:
    """The offset of a tensor's dispatch keys or 0, the bit of lazy negation, and one that inference tensors lack."""
    keys, key = torch._C._dispatch_keys(sample).raw_repr(), torch._C.DispatchKey
    words = range(8, _IMPLEMENTATION_BYTES, 8)
    offset = next((at for at in words if ctypes.c_uint64.from_address(sample._cdata + at).value == keys), 0)
    negative, versioned = (torch._C.DispatchKeySet(each).raw_repr() for each in (key.Negative, key.ADInplaceOrView))
    return offset, negative, versioned


@functools.cache
def _find_accessors() -> Accessors | None:
    """A handle is the address of the field that points to the tensor's implementation."""
    sample = torch.empty(0, device="cpu")
    fields = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, ctypes.sizeof(ctypes.c_void_p))
    offset = next((at for at in fields if ctypes.c_void_p.from_address(id(sample) + at).value == sample._cdata), None)
    names = [*(f"get_{name}" for name in Accessors._fields[1:-4]), "dtype_element_size"]
    addresses = list(map(address_of, names))
    return Accessors._make((offset, *addresses, *_find_keys(sample))) if offset is not None and all(addresses) else None


def stream_function(getter: object) -> int:
    """The address of a C function that answers as this getter of the current stream does, or 0."""
    return address_of("get_current_cuda_stream") if getter is getattr(torch._C, "_cuda_getCurrentRawStream", 0) else 0


def advance_versions(written: tuple[Any, ...]) -> None:
    """Each is a tensor, or stands for its `base`."""
    torch._C._increment_version([each if isinstance(each, torch.Tensor) else each.base for each in written])


def is_intercepted(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper, such as a fake or distributed tensor, that only PyTorch's dispatcher can see into."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch._is_functional_tensor(tensor)


def _is_plain(cls: type) -> bool:
    """Whether this is a class of tensors that are what they seem."""
    return (
        issubclass(cls, torch.Tensor)
        and cls.data_ptr is torch.Tensor.data_ptr
        and cls.dtype is torch.Tensor.dtype
        and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def accessors(cls: type) -> Accessors | None:
    return _find_accessors() if _is_plain(cls) else None


def packed_accessors(cls: type) -> bytes | None:
    """None sends instances through Python, which is slower and as right."""
    found = accessors(cls)
    return struct.pack(f"{len(found)}P", *found) if found else None
