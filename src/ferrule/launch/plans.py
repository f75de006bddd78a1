"""What a generated operator hands to the C extension, which then serves calls with the same layouts by itself."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

Condition = tuple[Callable[[], Any], Any]
# What turns an operand into its argument. With None it is passed as it is, and with False not at all.
Slot = Callable[[Any], Any] | Literal[False] | None


class Recipe(NamedTuple):
    """`enum Field` in csrc/plans.c has the same order. The kernel takes the operands first: inputs, then outputs.

    A recipe with no allocators hands over the whole call: its `launch` takes the inputs, and returns the result.
    """

    launch: Callable[..., Any] | None  # None when there are no elements
    arguments: tuple[Any, ...]  # with a placeholder for each operand, and the keywords' values last
    keywords: tuple[str, ...]
    slots: tuple[Slot, ...]
    allocators: tuple[Callable[[], torch.Tensor] | None, ...]  # None for an output that the caller passes
    conditions: tuple[Condition, ...]  # the recipe holds while each function returns the value beside it


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Callable[[], torch.Tensor], list[Condition]]:
    """Inductor's allocator skips the dispatcher and so takes half the time, but it knows only the current GPU."""
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if direct and device.type == "cuda" and torch._C._cuda_getDevice() == device.index:
        conditions: list[Condition] = (
            [(torch._C._cuda_getDevice, device.index)] if torch.cuda.device_count() > 1 else []
        )
        return functools.partial(direct, shape, strides, dtype), conditions
    if device.type == "cpu" and (direct := getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)):
        return functools.partial(direct, shape, strides, dtype), []
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device), []
