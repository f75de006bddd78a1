"""The addresses of torch's functions and the offsets of its fields, by which C code reads tensors."""

import ctypes
import functools

import torch

# Torch's `TensorImpl` ends with the dispatch keys, and torch asserts that it is no larger than this.
_IMPLEMENTATION_BYTES = 208


def library() -> ctypes.CDLL:
    """Finds the functions of torch's stable C interface."""
    return ctypes.CDLL(torch._C.__file__)


@functools.cache
def address_of(name: str) -> int:
    """The address of `aoti_torch_{name}`, or 0 if this torch lacks it."""
    function = getattr(library(), f"aoti_torch_{name}", None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0 if function else 0


def find_keys(sample: torch.Tensor) -> tuple[int, int, int]:
    """The offset of a tensor's dispatch keys or 0, the bit of lazy negation, and one that inference tensors lack."""
    keys, key = torch._C._dispatch_keys(sample).raw_repr(), torch._C.DispatchKey
    words = range(8, _IMPLEMENTATION_BYTES, 8)
    offset = next((at for at in words if ctypes.c_uint64.from_address(sample._cdata + at).value == keys), 0)
    negative, versioned = (torch._C.DispatchKeySet(each).raw_repr() for each in (key.Negative, key.ADInplaceOrView))
    return offset, negative, versioned


def find_handle(sample: torch.Tensor) -> int | None:
    """The offset, within a tensor's Python object, of the field that points to its implementation."""
    fields = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, ctypes.sizeof(ctypes.c_void_p))
    return next((at for at in fields if ctypes.c_void_p.from_address(id(sample) + at).value == sample._cdata), None)
