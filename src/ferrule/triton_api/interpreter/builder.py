"""Replaces the compiler's IR builder, and computes each operation instead of recording it.

Triton's numpy builder supplies types, reshaping, block pointers and descriptors. Whatever depends on a number format or
on signedness is replaced.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.extra import libdevice as portable_libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ferrule.triton_api.interpreter import builder_operations, formats, libdevice
from ferrule.triton_api.interpreter.faults import Divergent, Fault, Unsupported
from ferrule.triton_api.interpreter.memory import Memory, element_size


class Builder(InterpreterBuilder):
    """One per launch. Trailing `*hints` are cache policies and memory orders, which vary with Triton's version."""

    def __init__(self, debug: bool, sanitize_overflow: bool = True) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(
            self.options,
            debug=debug,
            sanitize_overflow=debug and sanitize_overflow,
            supported_fp8_dtypes=formats.FP8_NAMES,
        )
        self.module_map = {portable_libdevice.__name__: cuda_libdevice}
        self.memory = Memory()
        self.combined: Sequence[TensorHandle] = ()
        self.__dict__.update(builder_operations.OPERATIONS)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("create_"):
            raise Unsupported(f"the operation {name.removeprefix('create_')}")
        raise AttributeError(name)

    def _ignore(self, *arguments: Any) -> None:
        pass

    get_loc = set_loc = get_insertion_point = restore_insertion_point = _ignore
    create_grid_dependency_wait = create_grid_dependency_launch_dependents = _ignore

    def create_block_with_parent(self, region: Any, types: Any) -> Any:
        return region

    def create_reduce_ret(self, *results: TensorHandle) -> None:
        self.combined = results

    create_scan_ret = create_reduce_ret

    def create_splat(self, block: tl.block_type, value: TensorHandle) -> TensorHandle:
        if value.data.size != 1:
            raise Divergent
        return TensorHandle(np.full(block.shape, value.data.reshape(()), value.data.dtype), value.dtype)

    def create_unsplat(self, value: TensorHandle) -> TensorHandle:
        return TensorHandle(value.data.reshape(1), value.dtype)

    # numpy would widen a signed array that meets an unsigned one.
    def create_cat(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return super().create_cat(left, builder_operations.reinterpret(right, left.dtype))

    def create_join(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return super().create_join(left, builder_operations.reinterpret(right, left.dtype))

    def create_histogram(self, values: TensorHandle, bins: int, mask: TensorHandle | None) -> TensorHandle:
        data = formats.unsigned(values) if mask is None else formats.unsigned(values)[mask.data]
        return formats.from_integers(np.bincount(data[data < bins].astype(np.int64), minlength=bins), tl.int32)

    def create_addptr(self, pointer: TensorHandle, offset: TensorHandle) -> TensorHandle:
        distance = formats.signed(offset).astype(np.uint64) * np.uint64(element_size(pointer.dtype))
        return TensorHandle(pointer.data + distance, pointer.dtype)

    def create_int_to_ptr(self, value: TensorHandle, to: tl.dtype) -> TensorHandle:
        self.memory.checked = False
        return TensorHandle(formats.unsigned(value).astype(np.uint64), to.scalar)

    def create_load(self, pointer: TensorHandle, *hints: Any) -> TensorHandle:
        return self.memory.load(pointer)

    def create_masked_load(self, pointer: Any, mask: Any, other: Any, *hints: Any, **named_hints: Any) -> TensorHandle:
        return self.memory.load(pointer, mask, other)

    def create_store(self, pointer: TensorHandle, value: TensorHandle, *hints: Any) -> None:
        self.memory.store(pointer, value)

    def create_masked_store(self, pointer: TensorHandle, value: TensorHandle, mask: Any, *hints: Any) -> None:
        self.memory.store(pointer, value, mask)

    def create_atomic_rmw(self, operation: Any, pointer: Any, value: Any, mask: Any, *hints: Any) -> TensorHandle:
        return self.memory.update(operation.name, pointer, value, mask)

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *hints: Any) -> TensorHandle:
        return self.memory.swap_if(pointer, expected, value)

    def create_tensor_pointer_load(self, block: Any, boundary_check: Any, padding: Any, *hints: Any) -> TensorHandle:
        pointer, mask = block.materialize_pointers(boundary_check)
        return self._load_padded(pointer, mask, padding)

    def create_descriptor_load(self, descriptor: Any, offsets: Any, *hints: Any, **named_hints: Any) -> TensorHandle:
        if descriptor.base.dtype.element_ty.is_fp32():  # Triton's version knows the option to round to tf32.
            return super().create_descriptor_load(descriptor, offsets, *hints, **named_hints)
        pointer, mask = descriptor.materialize_pointers(offsets)
        return self._load_padded(pointer, mask, descriptor.padding)

    def create_descriptor_reduce(self, kind: Any, descriptor: Any, value: TensorHandle, offsets: Any) -> None:
        if kind.name not in ("ADD", "AND", "OR", "XOR"):
            raise Unsupported(f"atomic {kind.name.lower()} through a tensor descriptor")
        pointer, mask = descriptor.materialize_pointers(offsets)
        self.memory.update("FADD" if value.dtype.is_floating() else kind.name, pointer, value, mask)

    def _load_padded(self, pointer: TensorHandle, mask: Any, padding: Any) -> TensorHandle:
        fill = math.nan if padding == ir.PADDING_OPTION.PAD_NAN else 0
        return self.memory.load(pointer, mask, formats.constant(fill, pointer.dtype.element_ty))

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, values: Sequence[TensorHandle], result: tl.dtype, pure: bool
    ) -> TensorHandle:
        return libdevice.call(symbol, values, result.scalar)

    def create_inline_asm(self, assembly: str, *rest: Any) -> None:
        raise Unsupported(f"inline assembly ({' '.join(assembly.split())[:60]})")

    def create_print(self, prefix: str, as_hex: bool, values: Sequence[TensorHandle], signs: Sequence[bool]) -> None:
        shown = []
        for value, is_signed in zip(values, signs, strict=True):
            if as_hex:
                shown.append(np.array2string(formats.unsigned(value), formatter={"int": hex}))
            elif value.dtype.is_floating():
                shown.append(str(formats.floats(value)))
            else:
                shown.append(str(formats.signed(value) if is_signed else formats.unsigned(value)))
        print(f"pid {self.grid_idx} {prefix.strip()}", *shown)

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition.data.all():
            raise Fault(f"an assertion failed: {message or 'no message'}. Pass arguments that satisfy it.")

    def create_assume(self, condition: TensorHandle) -> None:
        if not condition.data.all():
            raise Fault("tl.assume was given a false condition, so a GPU's answer would be undefined. Remove it.")
