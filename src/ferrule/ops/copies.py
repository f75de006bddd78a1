"""Copies, casts, fills and selections."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.codegen.dtypes import STORABLE
from ferrule.codegen.rows.axes import axis_of
from ferrule.errors import ArgumentError, OperandError, UnsupportedError
from ferrule.ops.checks import check_fits
from ferrule.ops.direct import passes_to
from ferrule.ops.elementwise import Function, as_new
from ferrule.ops.groups import Group
from ferrule.ops.table import Entry, register

group = Group("Copies and selections")
_ONE_DEVICE = "Copies between devices are refused."
_PRESERVE, _CONTIGUOUS = torch.preserve_format, torch.contiguous_format


def _check_copy(input: Tensor, src: Any) -> None:
    if isinstance(src, Tensor) and src.device != input.device:
        raise UnsupportedError(f"copy_ from {src.device} to {input.device}: {_ONE_DEVICE}")


@group.kernel(
    "copy_",
    "NO_OPMATH",
    dtypes=STORABLE,
    either="src",
    apart="src",
    check=_check_copy,
    like=lambda input, src: input.clone().copy_(src),
)
def overwrite(input: tl.tensor, src: tl.tensor) -> tl.tensor:
    """`input` gives the shape and the dtype. The compiler drops its load."""
    return src


def copy_(input: Tensor, src: Any, non_blocking: bool = False) -> Any:
    return overwrite(input, src, out=input)


register(Entry("copy_", group.title, "torch.Tensor.copy_", copy_, {"copy_.default": copy_}, [_ONE_DEVICE]))


def _same(input: tl.tensor) -> tl.tensor:
    return input


def _converter(dtype: torch.dtype | None) -> Function:
    def like(input: Tensor) -> Tensor:
        return input.to(dtype or input.dtype, copy=True)

    return group.kernel("_to_copy", "NO_OPMATH", dtypes=STORABLE, result=dtype, layout=_PRESERVE, like=like)(_same)


_CONVERTERS = {dtype: _converter(dtype) for dtype in (None, *sorted(STORABLE, key=str))}


def _is_at(input: Tensor, device: torch.device) -> bool:
    current = torch.cuda.current_device() if input.is_cuda else None
    return (device.type, current if device.index is None else device.index) == (input.device.type, input.device.index)


@group.function(module="torch.ops.aten", exceptions=[_ONE_DEVICE, "Only strided results that are not pinned."])
@passes_to(_CONVERTERS, "dtype")
def _to_copy(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Any = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Any:
    if device is not None and device != input.device and not _is_at(input, torch.device(device)):
        raise UnsupportedError(f"_to_copy from {input.device} to {device}: {_ONE_DEVICE}")
    if pin_memory or (layout is not None and layout is not torch.strided):
        raise UnsupportedError("_to_copy: Only strided results that are not pinned.")
    if dtype not in _CONVERTERS:
        raise UnsupportedError(f"_to_copy is not implemented for {dtype}.")
    if memory_format is None or memory_format is _PRESERVE:
        return _CONVERTERS[dtype](input)
    try:
        result = torch.empty_like(input, dtype=dtype, memory_format=memory_format)
    except RuntimeError as error:  # the format is for another rank
        raise OperandError(f"_to_copy: {error}") from None
    return as_new(overwrite(result, input, out=result))


@group.function()
def clone(input: Tensor, *, memory_format: torch.memory_format | None = None) -> Any:
    return _to_copy(input, memory_format=memory_format)


def _check_fill(input: Tensor, value: Any) -> None:
    if isinstance(value, Tensor) and value.ndim:
        raise OperandError(f"The value must be a number or a 0-dim tensor, but has {value.ndim} dimension(s).")


@group.kernel(
    "fill",
    "NO_OPMATH",
    dtypes=STORABLE,
    either="value",
    apart="value",
    check=_check_fill,
    layout=_PRESERVE,
    write_only=True,
)
def filled(input: tl.tensor, value: tl.tensor) -> tl.tensor:
    return value


def _fill(input: Tensor, value: Any, *, out: Tensor | None = None) -> Any:
    check_fits("fill", value, input)
    return filled(input, value, out=out)


_EXPANDED = "A tensor whose elements share memory, such as an expanded one, is refused in place."


@group.function(core=_fill, exceptions=[_EXPANDED])
def fill(input: Tensor, value: Any) -> Any:
    return _fill(input, value)


def zero_(input: Tensor) -> Any:
    return filled(input, 0, out=input)


register(Entry("zero_", group.title, "torch.Tensor.zero_", zero_, {"zero_.default": zero_}, [_EXPANDED]))


def _check_mask(mask: Tensor) -> None:
    if mask.dtype != torch.bool:
        raise OperandError(f"The mask or condition must be a bool tensor, not {mask.dtype}.")


def _check_masked_fill(input: Tensor, mask: Tensor, value: Any) -> None:
    _check_mask(mask)
    _check_fill(input, value)


@group.kernel(
    "masked_fill", "NO_OPMATH", either="value", apart="mask value", check=_check_masked_fill, layout=_CONTIGUOUS
)
def _masked(input: tl.tensor, mask: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(mask, fm.cast(value, input.dtype), input)


def _masked_fill(input: Tensor, mask: Tensor, value: Any, *, out: Tensor | None = None) -> Any:
    check_fits("masked_fill", value, input)
    return _masked(input, mask, value, out=out)


@group.function(core=_masked_fill, exceptions=[_EXPANDED, "A value in a tensor is not checked for overflow."])
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Any:
    return _masked_fill(input, mask, value)


@group.operator(
    "NO_OPMATH",
    either="input other",
    apart="condition",
    casts=False,
    check=lambda condition, input, other: _check_mask(condition),
    exceptions=["It takes three arguments, and the condition must be bool."],
)
def where(condition: tl.tensor, input: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where(condition, input, other)


def _axes(input: Tensor, dims: Sequence[int]) -> tuple[int, ...]:
    axes = tuple(axis_of("flip", dim, input.ndim) for dim in dims)
    if len(set(axes)) != len(axes):
        raise OperandError(f"flip: a dimension appears multiple times in {dims}.")
    return axes


@group.kernel("flip", "NO_OPMATH", dtypes=STORABLE, check=_axes, row_axes=_axes, flips=True, layout=_PRESERVE)
def _flipped(input: tl.tensor, dims: tl.constexpr) -> tl.tensor:
    return input


@group.function()
def flip(input: Tensor, dims: Sequence[int]) -> Any:
    if not isinstance(dims, list | tuple):
        raise ArgumentError(f"flip: dims must be a list or a tuple of ints, not {dims!r}.")
    return _flipped(input, tuple(dims))
