"""Remembers the valid calls that an operator refused, so that the next like them goes straight to PyTorch.

A call that is wrongly taken for one of these still gets the right result.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule.errors import CompileError
from ferrule.routing.wrapping import NUMBER_TYPES

MOST = 512

Call = Sequence[Any]


def _tensors(values: Call) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list):
            yield from _tensors(value)


def _outline(values: Call) -> Hashable:
    """What every call of an operator that has refused one must pay for."""
    facts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in NUMBER_TYPES:
            facts.append(kind)
        elif kind is Tensor or isinstance(value, Tensor):
            facts += value.dtype, value.get_device(), not value.ndim
        elif kind is list:
            facts += len(value), _outline(value[:1])
        else:
            facts.append(value)
    return tuple(facts)


def _details(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        frozen = value.is_inference() and not torch.is_inference_mode_enabled()
        return value.dtype, value.shape, value.stride(), value._is_zerotensor(), frozen
    return tuple(map(_details, value)) if isinstance(value, list | tuple) else value


def _holds_for_any_layout(values: Call, error: Exception) -> bool:
    tensors = list(_tensors(values))
    return (
        isinstance(error, CompileError)
        or any(tensor.is_complex() for tensor in tensors)
        or len({tensor.device for tensor in tensors if tensor.ndim}) > 1
    )


class Refusals:
    def __init__(self) -> None:
        # For each outline: the reason, or one for each layout that has been refused.
        self.known: dict[Hashable, str | dict[Hashable, str]] = {}
        self._count = 0

    def find(self, values: Call) -> str | None:
        found = self.known.get(_outline(values))
        return found.get(_details(values)) if isinstance(found, dict) else found

    def keys(self, values: Call, error: Exception) -> tuple[Hashable, Hashable]:
        """To be taken before PyTorch's kernel runs, since that may resize an output."""
        return _outline(values), None if _holds_for_any_layout(values, error) else _details(values)

    def remember(self, outline: Hashable, details: Hashable, reason: str) -> None:
        self._count += 1
        if self._count > MOST:
            self._count = 1
            self.known.clear()
        if details is None:
            self.known[outline] = reason
        elif isinstance(layouts := self.known.setdefault(outline, {}), dict):
            layouts[details] = reason
