"""Random numbers and dropout, as pure functions of a Philox key."""

import math
import numbers
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.errors import ArgumentError, OperandError, UnsupportedError
from ferrule.math import philox
from ferrule.op.random_keys import draw_key
from ferrule.op.sharding import is_dtensor
from ferrule.ops.checks import check_is_tensor
from ferrule.ops.elementwise import FLOATS, Function, as_new
from ferrule.ops.groups import Group
from ferrule.ops.table import Entry, register
from ferrule.symbolic.symbols import as_float, is_symbol

group = Group("Random numbers")
_OWN_STREAM = "A seed gives other numbers than it does in PyTorch, and the same ones whatever the strides."
_NO_DTENSORS = "DTensors are refused."


def _draw_key(name: str, like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    if like.dtype not in FLOATS:
        raise UnsupportedError(f"{name} is not implemented for {like.dtype}. Use a floating-point dtype.")
    if is_dtensor(like):  # its shards would repeat each other's numbers
        raise UnsupportedError(f"{name}: {_NO_DTENSORS} Use PyTorch's function.")
    return draw_key(name, like.device, generator)


@group.kernel("rand_like", "NO_OPMATH", apart="key", indexed=True, write_only=True)
def _uniform(input: tl.tensor, key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`input` gives the shape and the dtype. The compiler drops its load."""
    return philox.uniform(key, index, input.dtype)


@group.kernel("randn_like", apart="key", indexed=True, write_only=True)
def _normal(input: tl.tensor, key: tl.tensor, index: tl.tensor) -> tl.tensor:
    return philox.normal(key, index, input.dtype)


def _like(name: str, kernel: Function) -> Function:
    def draw(
        input: Tensor,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: Any = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> Tensor:
        check_is_tensor(name, "input", input)
        try:
            result = torch.empty_like(
                input, dtype=dtype, layout=layout, device=device, pin_memory=pin_memory, memory_format=memory_format
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # such as a format for another rank
            raise OperandError(f"{name}: {error}") from None
        as_new(kernel(result, _draw_key(name, result, generator), out=result))
        return result.requires_grad_() if requires_grad else result

    draw.__name__ = draw.__qualname__ = name
    draw.__code__ = draw.__code__.replace(co_name=name, co_qualname=name)  # for tracebacks and an export's errors
    return draw


rand_like, randn_like = _like("rand_like", _uniform), _like("randn_like", _normal)


@group.kernel("dropout", apart="key", numbers="threshold", indexed=True)
def drop(input: tl.tensor, key: tl.tensor, threshold: tl.tensor, scale: float, index: tl.tensor) -> tl.tensor:
    """It multiplies, as PyTorch does, so a dropped NaN stays a NaN."""
    return input * tl.where(philox.random_word(key, index) >= fm.cast(threshold, tl.uint32), scale, 0)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    check_is_tensor("dropout", "input", input)
    if not isinstance(p, (float, numbers.Real, torch.SymFloat)):
        raise ArgumentError(f"dropout: p must be a number, not {type(p).__name__}.")
    if not 0 <= p <= 1:
        raise OperandError(f"dropout probability has to be between 0 and 1, but got {p}.")
    if not training or (not is_symbol(p) and p == 0):  # an export must allocate alike for every p
        return input
    threshold, scale = (0, 0.0) if p == 1 else (math.floor(as_float(p) * 2**32), 1 / (1 - as_float(p)))
    key = _draw_key("dropout", input)
    return drop(input, key, threshold, scale, out=input) if inplace else drop(input, key, threshold, scale)


# No ATen overloads: a checkpoint that is recomputed after routing ends would get another mask, and wrong gradients.
for _function, _module in ((rand_like, "torch"), (randn_like, "torch"), (dropout, "torch.nn.functional")):
    _name = _function.__name__
    register(Entry(_name, group.title, f"{_module}.{_name}", _function, exceptions=[_OWN_STREAM, _NO_DTENSORS]))
