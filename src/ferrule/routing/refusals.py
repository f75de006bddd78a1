"""Remembers the valid calls that an operator refused, so that the next like them goes straight to PyTorch.

A call that is wrongly taken for one of these still gets the right result.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.errors import CompileError

MOST = 512

Call = Sequence[Any]


def _tensors(values: Call) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list):
            yield from _tensors(value)


def details(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        frozen = value.is_inference() and not torch.is_inference_mode_enabled()
        return value.dtype, value.shape, value.stride(), value._is_zerotensor(), frozen
    return tuple(map(details, value)) if isinstance(value, list | tuple) else value


def holds_for_any_layout(values: Call, error: Exception) -> bool:
    tensors = list(_tensors(values))
    targets = {value.type for value in values if isinstance(value, torch.device)}
    return (
        isinstance(error, CompileError)
        or any(tensor.is_complex() or targets - {tensor.device.type} for tensor in tensors)
        or len({tensor.device for tensor in tensors if tensor.ndim}) > 1
    )


class Refusals:
    def __init__(self) -> None:
        # For each outline, which csrc/routes.c makes of the dtypes, devices and options: the reason, or one for each
        # layout that has been refused.
        self.known: dict[int, str | dict[Hashable, str]] = {}
        self._count = 0

    def remember(self, outline: int, layout: Hashable, reason: str) -> None:
        self._count += 1
        if self._count > MOST:
            self._count = 1
            self.known.clear()
        if layout is None:
            self.known[outline] = reason
        elif isinstance(layouts := self.known.setdefault(outline, {}), dict):
            layouts[layout] = reason
