"""The result of an operator's checks and shape inference, which read no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ferrule.errors import OperandError
from ferrule.op.layout import contiguous_strides
from ferrule.symbolic.symbols import some


class New(NamedTuple):
    """An output to allocate."""

    shape: Sequence[int]
    dtype: torch.dtype
    strides: Sequence[int] | None = None  # by default contiguous

    def with_strides(self) -> "New":
        return self._replace(strides=contiguous_strides(self.shape)) if self.strides is None else self

    def allocate(self, device: torch.device) -> torch.Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass
class Inferred:
    """A checked call. An operator's subclass adds the fields that its planning needs."""

    operator: str
    names: Sequence[str]  # of the values
    values: tuple[Any, ...]  # the inputs, then the outputs that were given, with None for the others
    device: torch.device
    outputs: list[New]
    # Whether new outputs lie in memory as the inputs do, like those of PyTorch's elementwise operators.
    follows_inputs: bool = field(default=False, kw_only=True)

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self.values[: -len(self.outputs)]

    @property
    def given(self) -> tuple[Any, ...]:
        return self.values[-len(self.outputs) :]

    def has_work(self) -> bool:
        return self.device.type != "meta" and bool(some(math.prod(each.shape) != 0 for each in self.outputs))

    def complaint(self, position: int, problem: str) -> OperandError:
        return OperandError(f"{self.operator}: {self.names[position]!r} {problem}")
