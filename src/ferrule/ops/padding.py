"""`pad`: a load whose indices are the result's own coordinates, shifted and brought into range."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from ferrule.errors import ArgumentError, OperandError, UnsupportedError, suggest
from ferrule.op.layout import channels_last_strides
from ferrule.op.recording import is_exporting
from ferrule.ops import addressing
from ferrule.ops.checks import check_fits
from ferrule.ops.indexed import Indexing
from ferrule.ops.scatter_gather import group

_MODES = ("constant", "reflect", "replicate", "circular")
# With fewer elements, atomics for all of them cost less than a launch for each border.
FEWEST_TO_FOLD = 1 << 22


def _folded(mode: str, shape: Sequence[int], grad: Tensor, amounts: list[int]) -> Any:
    """Copies the middle of the gradient, so that only its borders take atomics."""
    result = _PAD.load("constant", grad, None, *(-each for each in amounts))
    for at in range(0, len(amounts), 2):
        dim, (before, after), others = -1 - at // 2, amounts[at : at + 2], amounts[at + 2 :]
        size = shape[dim]
        # Each border is a pad that crops all of the input.
        for start, length, pair in ((0, before, (before, -size)), (before + size, after, (-size, after))):
            if length:
                border = grad.narrow(dim, start, length)
                _PAD.store(mode, result, border, None, True, "in place", *[0] * at, *pair, *others, out=result)
        grad = grad.narrow(dim, before, size)
    return result


def _backward(mode: str, shape: Sequence[int], grad: Tensor, *amounts: Any) -> Any:
    if mode == "constant":
        return _PAD.load(mode, grad, None, *(-each for each in amounts))
    is_plain = not (is_exporting() or torch.is_grad_enabled() or isinstance(grad.numel(), SymInt))
    if is_plain and all(type(each) is int and each >= 0 for each in amounts) and grad.numel() >= FEWEST_TO_FOLD:
        return _folded(mode, shape, grad, list(amounts))
    return _PAD.summed(mode, shape, grad, *amounts)


_PAD = Indexing("pad", addressing.padded, strides=channels_last_strides, load_backward=_backward, takes_amounts=True)


def _amounts(pad: Sequence[int]) -> tuple[int, ...]:
    """`operator.index` would specialize a graph on a symbol's value."""
    try:
        return tuple([each if type(each) in (int, SymInt) else operator.index(each) for each in pad])
    except TypeError:
        raise ArgumentError(f"pad: 'pad' must be a sequence of whole numbers, not {pad!r}.") from None


def _constant(input: Tensor, pad: Sequence[int], value: Any = 0) -> Any:
    check_fits("pad", value, input)
    return _PAD.load("constant", input, value, *_amounts(pad))


def _by_mode(mode: str, input: Tensor, padding: Sequence[int]) -> Any:
    return _PAD.load(mode, input, None, *_amounts(padding))


def _cropped(input: Tensor, amounts: tuple[int, ...]) -> tuple[Tensor, list[int]]:
    """Circular padding wraps around what negative amounts leave."""
    for at, amount in enumerate(amounts[: 2 * input.ndim]):
        if amount < 0:
            if (length := input.shape[dim := -1 - at // 2] + amount) < 0:
                raise OperandError(f"pad: {amounts} removes more than dimension {dim} has.")
            input = input.narrow(dim, 0 if at % 2 else -amount, length)
    return input, [max(each, 0) for each in amounts]


@group.function(
    module="torch.nn.functional",
    overloads={
        "constant_pad_nd.default": _constant,
        **{f"reflection_pad{rank}d.default": functools.partial(_by_mode, "reflect") for rank in (1, 2, 3)},
        **{f"replication_pad{rank}d.default": functools.partial(_by_mode, "replicate") for rank in (1, 2, 3)},
    },
    exceptions=["Under autocast on the CPU it keeps the input's dtype."],
)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode == "constant":
        return _constant(input, pad, 0 if value is None else value)
    if mode not in _MODES:
        raise UnsupportedError(f"pad: there is no mode {mode!r}. {suggest(str(mode), _MODES)}")
    if value:
        raise OperandError(f"pad: the mode {mode!r} takes no value, but got {value}.")
    if mode == "circular" and isinstance(input, Tensor):
        input, pad = _cropped(input, _amounts(pad))
    return _by_mode(mode, input, pad)
