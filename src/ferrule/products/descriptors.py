"""A batch of matrices as one tensor descriptor, whose axes are the batch and the matrices' strided and dense ones."""

import math
from typing import Any, NamedTuple

import torch

from ferrule.generate.layout import Ints
from ferrule.products.problems import Matrices, Problem
from ferrule.triton_api import TensorDescriptor

_ALIGNMENT = 16


class Form(NamedTuple):
    shape: Ints
    strides: Ints
    batch_steps: Ints  # what each of the batch's axes adds to the first index
    along_last: bool  # whether the dense axis is the matrices' last

    def of(self, tensor: torch.Tensor) -> TensorDescriptor:
        """Skips the constructor's checks, which cost more than the launch. `shape_blocks` sets the block."""
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(base=tensor, shape=self.shape, strides=self.strides, block_shape=(1, 1, _ALIGNMENT))
        return descriptor


def form_of(matrices: Matrices, sizes: Ints, rows: int, columns: int) -> Form | None:
    """None if TMA cannot describe them."""
    *batch, row_stride, column_stride = matrices.strides
    along_last = column_stride == 1 or columns == 1
    if not along_last:
        rows, columns, row_stride, column_stride = columns, rows, column_stride, row_stride
    vector = _ALIGNMENT // matrices.dtype.itemsize
    row_stride = row_stride if rows > 1 else columns + -columns % vector
    # Every matrix starts at a multiple of this, so one axis reaches them all.
    unit = math.gcd(*batch) or rows * row_stride
    steps = tuple(stride // max(unit, 1) for stride in batch)
    count = 1 + sum(step * (size - 1) for step, size in zip(steps, sizes, strict=True))
    if (columns > 1 and column_stride != 1) or not row_stride or row_stride % vector or unit % vector:
        return None
    return Form((count, rows, columns), (unit, row_stride, 1), steps, along_last)


def of_factors(problem: Problem) -> tuple[Form | None, Form | None]:
    """Those of a and of b's transpose, so that K is the last axis of both."""
    *batch, along_k, along_n = problem.b.strides
    transposed = Matrices(problem.b.dtype, (*batch, along_n, along_k))
    return form_of(problem.a, problem.sizes, problem.M, problem.K), form_of(
        transposed, problem.sizes, problem.N, problem.K
    )


def shape_blocks(arguments: dict[str, Any]) -> None:
    """The hook of every config that takes descriptors."""
    height, width, depth = arguments["BM"], arguments["BN"], arguments["BK"]
    arguments["a"].block_shape = (1, height, depth) if arguments["A_ALONG_K"] else (1, depth, height)
    arguments["b"].block_shape = (1, width, depth) if arguments["B_ALONG_K"] else (1, depth, width)
    if isinstance(arguments["out"], TensorDescriptor):
        arguments["out"].block_shape = (1, height, width // arguments["PIECES"])
