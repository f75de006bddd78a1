"""Triton's typing rules, with the operations that take a scalar function carried out on whole arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle

from ferrule.bytecode import closure_of
from ferrule.triton_api.interpreter import formats
from ferrule.triton_api.interpreter.faults import Divergent

Handles = Sequence[TensorHandle]
ScalarFunction = Callable[[Handles], Handles]

# Triton's own combine functions, and the ufuncs that replace each on floats and on integers.
_UFUNCS: dict[str, tuple[np.ufunc, np.ufunc]] = {
    "_sum_combine": (np.add, np.add),
    "_prod_combine": (np.multiply, np.multiply),
    "_elementwise_max": (np.fmax, np.maximum),
    "_elementwise_min": (np.fmin, np.minimum),
    "_xor_combine": (np.bitwise_xor, np.bitwise_xor),
}


class _Region:
    """Mocks an IR operation, its region and its block, to pass a combine function its operands."""

    def __init__(self, operands: Handles) -> None:
        self.arg = operands.__getitem__

    def get_region(self, index: int) -> "_Region":
        return self


class Semantic(TritonSemantic):
    def _hint(self, value: tl.tensor, promise: Any) -> tl.tensor:
        return value

    multiple_of = max_contiguous = max_constancy = _hint

    def reduction(self, inputs: Sequence[tl.tensor], axis: int | None, body: Any) -> tuple[tl.tensor, ...]:
        rows = _axis_first(inputs, axis)
        shape = list(rows[0].data.shape[1:])
        if (folded := _with_ufunc("reduce", body, inputs[0].dtype, rows[0])) is not None:
            rows = [folded]
        else:
            # Pairing neighbours keeps the operands in order. Every block's length is a power of two.
            while len(rows[0].data) > 1:
                rows = self._combine(body, _cut(rows, slice(0, None, 2)), _cut(rows, slice(1, None, 2)))
        return tuple(
            self.wrap_tensor(TensorHandle(row.data.reshape(shape or 1), row.dtype), source.dtype, shape)
            for row, source in zip(rows, inputs, strict=True)
        )

    def associative_scan(
        self, inputs: Sequence[tl.tensor], axis: int, body: Any, reverse: bool
    ) -> tuple[tl.tensor, ...]:
        order = slice(None, None, -1 if reverse else 1)
        rows = _cut(_axis_first(inputs, axis), order)
        if (folded := _with_ufunc("accumulate", body, inputs[0].dtype, rows[0])) is not None:
            rows = [folded]
        else:
            rows = [row.clone() for row in rows]
            for level in range(len(rows[0].data).bit_length() - 1):
                reach = 1 << level
                tails = self._combine(body, _cut(rows, slice(-reach)), _cut(rows, slice(reach, None)))
                for row, tail in zip(rows, tails, strict=True):
                    row.data[reach:] = tail.data.view(row.data.dtype)
        return tuple(
            tl.tensor(TensorHandle(np.moveaxis(row.data[order], 0, axis), row.dtype), source.type)
            for row, source in zip(rows, inputs, strict=True)
        )

    def map_scalars(self, function: Callable[[list[tl.tensor]], Any], inputs: Sequence[tl.tensor], pack: int) -> Any:
        """tl.map_elementwise. The function takes `pack` neighbours of each input and returns as many of each output."""
        lead = inputs[0]
        for value in inputs:
            lead, _ = self.broadcast_impl_value(lead, value)
        blocks = [self.broadcast_impl_value(value, lead)[0] for value in inputs for _ in range(pack)]
        dtypes: list[tl.dtype] = []

        def call(operands: Handles) -> Handles:
            result = function([tl.tensor(x, block.dtype) for x, block in zip(operands, blocks, strict=True)])
            results = [result] if isinstance(result, tl.tensor) else list(result)
            dtypes[:] = [value.dtype for value in results]
            return [value.handle for value in results]

        lanes = [TensorHandle(x.handle.data.ravel()[i % pack :: pack], x.handle.dtype) for i, x in enumerate(blocks)]
        mapped = _each_element(call, lanes)
        outputs = []
        for first in range(0, len(mapped), pack):
            held = formats.storage(dtypes[first])
            data = np.stack([x.data.view(held) for x in mapped[first : first + pack]], -1)
            handle = TensorHandle(data.reshape(lead.handle.data.shape), dtypes[first])
            outputs.append(self.wrap_tensor(handle, dtypes[first], list(map(int, lead.shape))))
        return outputs[0] if len(outputs) == 1 else tl.tuple(outputs)

    def _combine(self, body: Any, left: Handles, right: Handles) -> list[TensorHandle]:
        def call(operands: Handles) -> Handles:
            body(_Region(operands))
            results: Handles = self.builder.combined
            if [x.data.itemsize for x in results] != [x.data.itemsize for x in left]:
                raise TypeError("a combine function must return the types that it is given")
            return results

        return _each_element(call, [*left, *right])


def _axis_first(inputs: Sequence[tl.tensor], axis: int | None) -> list[TensorHandle]:
    if any(value.shape != inputs[0].shape for value in inputs):
        raise ValueError("the inputs of a reduction or scan must have one shape")
    handles = [value.handle for value in inputs]
    return [TensorHandle(x.data.ravel() if axis is None else np.moveaxis(x.data, axis, 0), x.dtype) for x in handles]


def _cut(rows: Handles, part: slice) -> list[TensorHandle]:
    return [TensorHandle(row.data[part], row.dtype) for row in rows]


def _with_ufunc(method: str, body: Any, dtype: tl.dtype, row: TensorHandle) -> TensorHandle | None:
    """Fold with numpy if the combine function, which Triton hands over only inside a closure, is one of its own."""
    combine = tl.core._unwrap_if_constexpr(closure_of(body).get("combine_fn"))
    name = getattr(combine, "__name__", "")
    if name not in _UFUNCS or combine is not getattr(tl.standard, name, None):
        return None
    on_floats, on_integers = (getattr(ufunc, method) for ufunc in _UFUNCS[name])
    if dtype.is_floating():
        return formats.from_floats(np.atleast_1d(on_floats(formats.floats(row), axis=0)), dtype)
    data = formats.signed(row) if dtype.is_int_signed() else formats.unsigned(row)
    return formats.from_integers(np.atleast_1d(on_integers(data, axis=0)), dtype)


def _each_element(function: ScalarFunction, operands: Handles) -> list[TensorHandle]:
    """Apply a scalar function to all elements at once, or one by one if it branches on their values."""
    shape, size = operands[0].data.shape, operands[0].data.size
    flat = [TensorHandle(x.data.ravel(), x.dtype) for x in operands]
    try:
        return [TensorHandle(np.resize(x.data, shape), x.dtype) for x in function(flat)]
    except Divergent:
        outputs = zip(*(function(_cut(flat, slice(i, i + 1))) for i in range(size)), strict=True)
        return [
            TensorHandle(np.concatenate([x.data.view(xs[0].data.dtype) for x in xs]).reshape(shape), xs[0].dtype)
            for xs in outputs
        ]
