"""Reads and writes at the class that each row's target names. A target out of range never touches memory.

Tensors of classes are [batch, classes, positions], with any strides. Targets and values are contiguous, and have one
element for each row: [batch, 1, positions].
"""

import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.errors import DimensionError
from ferrule.kernel.decorators import jit
from ferrule.op.recording import is_exporting
from ferrule.quant.reference import runs_on_torch
from ferrule.triton_api.host_math import cdiv

_BLOCK = 128
_UNSPECIALIZED = ["batch_stride", "class_stride", "position_stride", "rows", "positions", "classes", "ignored", "first"]


@jit(do_not_specialize=_UNSPECIALIZED, debug=True)  # Without `debug`, Triton drops assertions.
def move_targets(
    values: tl.tensor, tensor: tl.tensor, target: tl.tensor,
    batch_stride: tl.int64, class_stride: tl.int64, position_stride: tl.int64,
    rows: tl.int64, positions: tl.int64, classes: tl.int64, ignored: tl.int64, first: tl.int64,
    PUT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(target + row, row < rows)
    counted = (row < rows) & (index != ignored)
    inside = counted & (index >= first) & (index < first + classes)
    place = tensor + row // positions * batch_stride + row % positions * position_stride
    place += (index - first) * class_stride
    if PUT:
        tl.store(place, fm.cast(tl.load(values + row, inside), tensor.dtype.element_ty), inside)
    else:
        tl.device_assert(inside | ~counted, "cross entropy: a target is neither a class nor ignore_index")
        tl.store(values + row, fm.cast(tl.load(place, inside, 0), values.dtype.element_ty), row < rows)


def _move(values: Tensor, tensor: Tensor, target: Tensor, ignored: int, first: int, *, put: bool) -> None:
    _, classes, positions = tensor.shape
    move_targets[(cdiv(target.numel(), _BLOCK),)](
        *(values, tensor, target, *tensor.stride(), target.numel(), positions, classes, ignored, first, put, _BLOCK),
        sanitize_overflow=False,  # `debug` would also check every 32-bit sum and product
        enable_fp_fusion=False,
    )


def _check_on_host(target: Tensor, classes: int, ignored: int) -> None:
    if (wrong := (target != ignored) & ((target < 0) | (target >= classes))).any():
        raise DimensionError(
            f"cross entropy: Target {int(target[wrong][0])} is out of bounds. "
            f"Each must be a class from 0 to {classes - 1}, or ignore_index, which is {ignored}."
        )


def take(out: Tensor, source: Tensor, target: Tensor, ignored: int) -> Tensor:
    """Gives 0 for an ignored row. A target out of range is an IndexError on the CPU, and fails a device assertion."""
    source = source.resolve_neg() if source.is_neg() else source
    if target.is_cpu:
        _check_on_host(target, source.shape[1], ignored)
    if runs_on_torch(out):
        skipped = target == ignored
        out.copy_(source.gather(1, target.masked_fill(skipped, 0)).masked_fill_(skipped, 0))
    elif is_exporting() or target.numel():  # a branch would double the paths after it, and an empty grid does no harm
        _move(out, source, target, ignored, 0, put=False)
    return out


def put(out: Tensor, values: Tensor, target: Tensor, ignored: int, first: int = 0) -> None:
    """`out` has the classes from `first` on. Rows whose target is ignored or elsewhere are left alone."""
    if runs_on_torch(out):
        inside = (target != ignored) & (target >= first) & (target < first + out.shape[1])
        batch, _, position = inside.nonzero(as_tuple=True)
        out[batch, target[inside] - first, position] = values[inside].to(out.dtype)
    elif target.numel():
        _move(values, out, target, ignored, first, put=True)
