"""Common operators as programs call them, for timing routed against PyTorch's own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks import model_cases

LARGE = (8192, 4096)
SMALL = (32, 32)
aten = torch.ops.aten


class Operands(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    mask: torch.Tensor  # laid out like b
    target: torch.Tensor  # laid out like a, to be overwritten
    weight: torch.Tensor  # one row


def _operands(shape: tuple[int, int], first: Callable, second: Callable) -> Operands:
    """`first` and `second` take a tensor twice as wide as the shape, and give an operand. All values are positive."""
    wide = torch.rand(shape[0], 2 * shape[1], device=model_cases.DEVICE, dtype=torch.bfloat16) + 0.5
    other = wide.flip(0)
    return Operands(first(wide), second(other), second(other > 1), first(wide.clone()), wide[0, : shape[1]])


def _left(wide: torch.Tensor) -> torch.Tensor:
    return wide.chunk(2, 1)[0]


def _right(wide: torch.Tensor) -> torch.Tensor:
    return wide.chunk(2, 1)[1]


def _dense(wide: torch.Tensor) -> torch.Tensor:
    return _left(wide).contiguous()


def _transposed(wide: torch.Tensor) -> torch.Tensor:
    return _left(wide).t().contiguous().t()


def layouts() -> dict[str, Operands]:
    return {
        "contiguous": _operands(LARGE, _dense, _dense),
        "broadcast": _operands(LARGE, _dense, lambda wide: _left(wide)[0]),
        "transposed": _operands(LARGE, _transposed, _dense),
        "halves": _operands(LARGE, _left, _right),
        "small": _operands(SMALL, _dense, _dense),
    }


Call = Callable[[Operands], torch.Tensor]

# Their second layout is "broadcast".
_BINARY: dict[str, Call] = {
    "add": lambda x: x.a + x.b,
    "sub": lambda x: x.a - x.b,
    "mul": lambda x: x.a * x.b,
    "div": lambda x: x.a / x.b,
    "maximum": lambda x: torch.maximum(x.a, x.b),
    "lerp": lambda x: torch.lerp(x.a, x.b, 0.25),
    "addcmul": lambda x: torch.addcmul(x.a, x.a, x.b, value=0.5),
    "gt": lambda x: x.a > x.b,
    "where": lambda x: torch.where(x.mask, x.a, x.b),
    "masked_fill": lambda x: x.a.masked_fill(x.mask, 0.0),
}
# Theirs is "transposed". For the last of them, that means along the strided axis.
_OTHERS: dict[str, Call] = {
    "neg": lambda x: -x.a,
    "pow": lambda x: x.a**2,
    "rsqrt": lambda x: x.a.rsqrt(),
    "exp": lambda x: x.a.exp(),
    "tanh": lambda x: x.a.tanh(),
    "sigmoid": lambda x: x.a.sigmoid(),
    "relu": lambda x: x.a.relu(),
    "silu": lambda x: F.silu(x.a),
    "gelu": lambda x: F.gelu(x.a),
    "clamp": lambda x: x.a.clamp(0.75, 1.25),
    "threshold_backward": lambda x: aten.threshold_backward.default(x.a, x.b, 1.0),
    "gelu_backward": lambda x: aten.gelu_backward.default(x.a, x.b),
    "to float32": lambda x: x.a.float(),
    "copy_": lambda x: x.target.copy_(x.b),
    "fill_": lambda x: x.target.fill_(2.0),
    "sum": lambda x: x.a.sum(1),
    "mean": lambda x: x.a.mean(1),
    "amax": lambda x: x.a.amax(1),
    "argmax": lambda x: x.a.argmax(1),
    "cumsum": lambda x: x.a.cumsum(1, dtype=torch.float32),
    "softmax": lambda x: x.a.softmax(1),
    "layer_norm": lambda x: F.layer_norm(x.a, x.weight.shape, x.weight, x.weight),
}

CASES: dict[str, tuple[Call, tuple[str, ...]]] = {
    **{name: (call, ("contiguous", "broadcast", "halves", "small")) for name, call in _BINARY.items()},
    **{name: (call, ("contiguous", "transposed", "halves", "small")) for name, call in _OTHERS.items()},
}
