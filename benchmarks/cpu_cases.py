"""The operators of the `cpu` suite, each beside the same work in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import ferrule
from ferrule import math as fm
from ferrule import ops

FUSED, SINGLE, ROWS, OTHER = "fused operators", "single operators", "row reductions", "other cases"


class Case(NamedTuple):
    """`inputs` has a word for each: `x` is contiguous, `t` transposed, `row` and `column` are broadcast."""

    kind: str
    name: str
    ours: Callable
    eager: Callable
    inputs: str
    shape: tuple[int, int]
    dtype: torch.dtype = torch.float32

    @property
    def title(self) -> str:
        return f"{self.name}, {self.shape[0]} x {self.shape[1]}, {str(self.dtype).removeprefix('torch.')}"

    def operands(self) -> list[torch.Tensor]:
        rows, columns = self.shape
        shapes = {"x": (rows, columns), "t": (columns, rows), "row": (columns,), "column": (rows, 1)}
        made = [(word, torch.randn(shapes[word]).to(self.dtype)) for word in self.inputs.split()]
        return [tensor.t() if word == "t" else tensor for word, tensor in made]


@ferrule.pointwise
@triton.jit
def gated(a, b):
    return a * tl.sigmoid(a) * b


@ferrule.pointwise
@triton.jit
def bias_gelu(x, bias):
    y = x + bias
    return 0.5 * y * (1 + fm.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


@ferrule.pointwise
@triton.jit
def affine_relu(x, scale, shift):
    return fm.maximum(x * scale + shift, 0)


@ferrule.pointwise
@triton.jit
def distance(a, b):
    return fm.sqrt(a * a + b * b)


def eager_gated(a, b):
    return a * torch.sigmoid(a) * b


def eager_bias_gelu(x, bias):
    y = x + bias
    return 0.5 * y * (1 + torch.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


def eager_affine_relu(x, scale, shift):
    return torch.relu(x * scale + shift)


def eager_distance(a, b):
    return torch.sqrt(a * a + b * b)


def _same(
    kind: str, name: str, inputs: str, shape: tuple[int, int], dtype=torch.float32, *, label="", **options
) -> Case:
    """An operator of `ferrule.ops`, and PyTorch's of that name."""
    ours, eager = getattr(ops, name), getattr(torch, name, None) or getattr(F, name)
    calls = (lambda *tensors: ours(*tensors, **options)), (lambda *tensors: eager(*tensors, **options))
    return Case(kind, f"{name}{label}", *calls, inputs, shape, dtype)


def _norm(name: str, inputs: str, shape: tuple[int, int], dtype=torch.float32) -> Case:
    calls = (lambda x, *weights, of=of: getattr(of, name)(x, x.shape[-1:], *weights, eps=1e-5) for of in (ops, F))
    return Case(ROWS, name, *calls, inputs, shape, dtype)


BF16 = torch.bfloat16
SQUARE, WIDE, ODD, TALL, CACHED = (2048, 2048), (512, 4096), (1531, 1999), (30011, 100), (300, 700)
# The schedules were worked out on those. These were added afterwards, as a check.
FRESH_WIDE, FRESH_TALL = (97, 28001), (9000, 384)

CASES = [
    Case(FUSED, "a * sigmoid(a) * b", gated, eager_gated, "x x", SQUARE),
    Case(FUSED, "a * sigmoid(a) * b", gated, eager_gated, "x x", SQUARE, BF16),
    Case(FUSED, "a * sigmoid(a) * b", gated, eager_gated, "x x", CACHED),
    Case(FUSED, "a * sigmoid(a) * b, transposed b", gated, eager_gated, "x t", SQUARE),
    Case(FUSED, "bias and tanh GELU", bias_gelu, eager_bias_gelu, "x row", WIDE),
    Case(FUSED, "bias and tanh GELU", bias_gelu, eager_bias_gelu, "x row", ODD, BF16),
    Case(FUSED, "scale, shift and ReLU, broadcast", affine_relu, eager_affine_relu, "x column row", SQUARE),
    Case(FUSED, "scale, shift and ReLU, broadcast", affine_relu, eager_affine_relu, "x row row", TALL, BF16),
    Case(FUSED, "sqrt(a * a + b * b), transposed b", distance, eager_distance, "x t", ODD),
    Case(FUSED, "sqrt(a * a + b * b), transposed b", distance, eager_distance, "x t", SQUARE, BF16),
    Case(FUSED, "a * sigmoid(a) * b, transposed b", gated, eager_gated, "x t", FRESH_TALL, BF16),
    Case(FUSED, "scale, shift and ReLU, broadcast", affine_relu, eager_affine_relu, "x row column", FRESH_WIDE),
    _same(SINGLE, "add", "x x", SQUARE),
    _same(SINGLE, "add", "x x", CACHED),
    _same(SINGLE, "add", "x x", ODD, BF16),
    _same(SINGLE, "add", "x t", SQUARE, label=", transposed b"),
    _same(SINGLE, "mul", "x row", TALL, label=", broadcast"),
    _same(SINGLE, "mul", "x column", WIDE, torch.float16, label=", broadcast"),
    _same(SINGLE, "gt", "x x", ODD),
    _same(SINGLE, "exp", "x", SQUARE),
    _same(SINGLE, "tanh", "x", ODD),
    _same(SINGLE, "sigmoid", "x", WIDE, BF16),
    _same(SINGLE, "gelu", "x", WIDE),
    _same(SINGLE, "sin", "x", ODD),
    _same(SINGLE, "div", "x column", FRESH_TALL, label=", broadcast"),
    _same(SINGLE, "silu", "x", FRESH_WIDE, BF16),
    _same(ROWS, "sum", "x", SQUARE, dim=1),
    _same(ROWS, "sum", "x", TALL, dim=1),
    _same(ROWS, "sum", "x", ODD, BF16, dim=1),
    _same(ROWS, "sum", "t", SQUARE, label=", transposed", dim=1),
    _same(ROWS, "sum", "x", ODD, label=" of all"),
    _same(ROWS, "amax", "x", WIDE, dim=1),
    _same(ROWS, "argmax", "x", ODD, dim=1),
    _same(ROWS, "var", "x", WIDE, dim=1),
    _same(ROWS, "softmax", "x", WIDE, dim=1),
    _same(ROWS, "softmax", "x", ODD, BF16, dim=1),
    _norm("rms_norm", "x row", ODD, BF16),
    _norm("layer_norm", "x row row", WIDE),
    _same(ROWS, "mean", "x", FRESH_TALL, dim=1),
    _same(ROWS, "logsumexp", "x", FRESH_WIDE, dim=1),
    _same(OTHER, "cumsum", "x", WIDE, dim=1),
    _same(OTHER, "add", "x x", (32, 256)),
]
