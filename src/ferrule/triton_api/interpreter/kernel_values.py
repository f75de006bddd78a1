"""A launch's Python arguments as the values that the compiled kernel would see."""

from typing import Any

import torch
import triton.language as tl
from triton.compiler import code_generator
from triton.runtime.jit import JITFunction, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from ferrule.triton_api.interpreter import formats
from ferrule.triton_api.interpreter.faults import Fault
from ferrule.triton_api.interpreter.semantic import Semantic

# Later compilers turn a constant tuple into a tuple of constants.
_constant = getattr(code_generator, "normalize_value", tl.constexpr)


def convert(fn: JITFunction, arguments: dict[str, Any], semantic: Semantic) -> dict[str, Any]:
    values = {}
    for param in fn.params:
        value = arguments[param.name]
        try:
            if param.is_constexpr or value is None:
                values[param.name] = _constant(value)
            else:
                kind = param.annotation_type or mangle_type(value, not param.do_not_specialize)
                values[param.name] = _typed(value, kind, semantic)
        except Exception as error:
            error.add_note(f"at argument {param.name!r}")
            raise
    return values


def as_tuple(items: list[Any], like: Any) -> tl.tuple:
    """A kernel's tuple, with the field names of `like` if that is a named tuple."""
    fields = getattr(type(like), "_fields", None)
    return tl.tuple(items, tl.tuple_type([item.type for item in items], fields))


def _typed(value: Any, kind: Any, semantic: Semantic) -> Any:
    if kind == "constexpr":
        return _constant(value)
    if isinstance(value, tuple):
        return as_tuple([_typed(item, inner, semantic) for item, inner in zip(value, kind, strict=True)], value)
    if isinstance(value, TensorDescriptor):
        return _descriptor(value, semantic)
    dtype = tl.str_to_ty(kind, None)
    if dtype.is_ptr():
        value = _address(value, semantic)
    elif dtype.is_int() and not dtype.is_bool() and not _fits(value, dtype):
        raise Fault(f"{value!r} does not fit {dtype}. Change the value or the parameter's annotation.")
    return tl.tensor(formats.constant(value, dtype), dtype)


def _fits(value: Any, dtype: tl.dtype) -> bool:
    return isinstance(value, int) and bool(dtype.get_int_min_value() <= value <= dtype.get_int_max_value())


def _address(value: Any, semantic: Semantic) -> int:
    memory = semantic.builder.memory
    tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    if not isinstance(tensor, torch.Tensor):
        memory.checked = False
    elif tensor.device.type != "cpu":
        raise Fault(f"the tensor is on {tensor.device}, which the CPU interpreter cannot read. Move it to the CPU.")
    else:
        allocation = tensor.untyped_storage()
        memory.extents.append((allocation.data_ptr(), allocation.data_ptr() + allocation.nbytes()))
    return value if isinstance(value, int) else int(value.data_ptr())


def _descriptor(host: TensorDescriptor, semantic: Semantic) -> Any:
    descriptor = semantic.make_tensor_descriptor(
        _typed(host.base, mangle_type(host.base), semantic),
        [_typed(size, "i32", semantic) for size in host.shape],
        [tl.constexpr(stride) for stride in host.strides],
        [tl.constexpr(size) for size in host.block_shape],
        host.padding,
    )
    descriptor.handle.round_f32_to_tf32 = getattr(host, "round_f32_to_tf32", False)
    return descriptor
