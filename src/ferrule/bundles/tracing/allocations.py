"""Torch's factory functions, on symbolic tensors."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ferrule.symbolic.proxies import SymbolicTensor, allocate, check_options, is_gpu, sizes_of, unsupported
from ferrule.symbolic.symbols import never, select, some
from ferrule.symbolic.trace import current, frame_outside, package_of


def _empty(*sizes: Any, size: Any = None, dtype: torch.dtype | None = None, **options: Any) -> SymbolicTensor:
    check_options(options)
    return allocate(sizes_of(sizes) if size is None else size, dtype or torch.get_default_dtype())


def _empty_like(
    input: SymbolicTensor, dtype: torch.dtype | None = None, memory_format: Any = torch.preserve_format, **options: Any
) -> SymbolicTensor:
    """As in PyTorch, the new tensor's axes lie in the same order as the input's."""
    if memory_format not in (None, torch.preserve_format) or input.ndim < 2:
        check_options({**options, "memory_format": None if input.ndim < 2 else memory_format})
        return allocate(input.shape, dtype or input.dtype)
    check_options(options)
    axes = list(enumerate(zip(input.shape, input.stride(), strict=True)))
    ordered = never(some((stride == 0) & (size > 1) for _, (size, stride) in axes))

    def is_inside(one: int, other: int) -> Any:
        a, b = input.stride(one), input.stride(other)
        return select(ordered, a <= b if one > other else a < b, one > other)

    strides = [math.prod(select(is_inside(j, i), size, 1) for j, (size, _) in axes if j != i) for i, _ in axes]
    made = allocate(input.shape, dtype or input.dtype, strides)
    made.as_in_python = input.as_in_python
    return made


def _full(size: Any, fill_value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    inferred = torch.bool if isinstance(fill_value, bool) else torch.int64 if isinstance(fill_value, int) else None
    return _empty(size, dtype=dtype or inferred, **options).fill_(fill_value)


_FACTORIES: dict[Any, Callable[..., Any]] = {
    torch.empty: _empty,
    torch.empty_like: _empty_like,
    torch.zeros: lambda *args, **kwargs: _empty(*args, **kwargs).zero_(),
    torch.zeros_like: lambda *args, **kwargs: _empty_like(*args, **kwargs).zero_(),
    torch.ones: lambda *args, **kwargs: _empty(*args, **kwargs).fill_(1),
    torch.ones_like: lambda *args, **kwargs: _empty_like(*args, **kwargs).fill_(1),
    torch.full: _full,
    torch.full_like: lambda input, fill_value, **kwargs: _empty_like(input, **kwargs).fill_(fill_value),
}
_MEASURES = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}


def _check_harmless(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
    """Refuses torch calls on a real GPU, which would run once at the export and be missing from the bundle."""
    user_frame = frame_outside(("torch",), caller)
    if user_frame is None or package_of(user_frame) in ("ferrule", "triton") or function.__name__ in _MEASURES:
        return
    on_gpu = (isinstance(each, torch.Tensor) and each.is_cuda for each in (*args, *kwargs.values()))
    if is_gpu(kwargs.get("device")) or any(on_gpu):
        raise unsupported(function)


class Allocating(TorchFunctionMode):
    """Turns torch's allocations on the GPU into symbolic tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, caller = kwargs or {}, sys._getframe(1)
        if function not in _FACTORIES or not (types or is_gpu(kwargs.get("device"))):
            _check_harmless(function, args, kwargs, caller)
            return function(*args, **kwargs)
        path = current()
        path.conversions = [each for each in path.conversions if each[:2] != (caller, caller.f_lasti)]
        return _FACTORIES[function](*args, **kwargs)
