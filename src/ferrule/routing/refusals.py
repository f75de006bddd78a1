"""Caches the valid calls that an operator refused, so that similar calls go straight to PyTorch.

A false match still gets the right result.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.errors import CompileError
from ferrule.torch_api.tensor_kinds import is_zero_tensor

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
        return value.dtype, value.shape, value.stride(), is_zero_tensor(value), frozen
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
        # Keyed by outline, csrc/routes.c's hash of the dtypes, devices and options. The value is the reason, or a dict
        # with a reason for each refused layout.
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
