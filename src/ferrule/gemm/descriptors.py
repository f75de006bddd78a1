"""A batch of matrices as one 3-D TMA descriptor, with the axes (batch, strided axis, contiguous axis)."""

import functools
from typing import Any, NamedTuple

from ferrule.codegen.dtypes import FP8
from ferrule.gemm.mainloop import PROMOTION_INTERVAL
from ferrule.gemm.problems import GemmProblem, Matrices
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.layout import Ints
from ferrule.triton_api import TensorDescriptor

_ALIGNMENT = 16


class DescriptorLayout(NamedTuple):
    shape: Ints
    strides: Ints
    batch_steps: Ints  # the stride of each batch axis, in units of the descriptor's first axis
    along_last: bool  # whether the matrices' last axis is the contiguous one

    def of(self, plan: LaunchPlan, tensor: Value, block: Ints = (1, 1, _ALIGNMENT)) -> Value:
        """Adds a step that builds the descriptor. For a tuned kernel, `shape_blocks` sets the block later."""
        return plan.call(native.descriptor, base=tensor, shape=self.shape, strides=self.strides, block_shape=block)


def _gcd(a: int, b: int) -> int:
    """`math.gcd` would tie a general plan to the values of its symbols."""
    return _gcd(b, a % b) if b else a


def layout_of(matrices: Matrices, sizes: Ints, rows: int, columns: int) -> DescriptorLayout | None:
    """The descriptor layout of the matrices, or None if TMA cannot describe them."""
    *batch, row_stride, column_stride = matrices.strides
    along_last = column_stride == 1 or columns == 1
    if not along_last:
        rows, columns, row_stride, column_stride = columns, rows, column_stride, row_stride
    vector = _ALIGNMENT // matrices.dtype.itemsize
    row_stride = row_stride if rows > 1 else columns + -columns % vector
    # Every matrix starts at a multiple of `unit`, so one descriptor axis covers all batch axes.
    unit = functools.reduce(_gcd, batch, 0) or rows * row_stride
    steps = tuple(stride // max(unit, 1) for stride in batch)
    count = 1 + sum(step * (size - 1) for step, size in zip(steps, sizes, strict=True))
    if (columns > 1 and column_stride != 1) or not row_stride or row_stride % vector or unit % vector:
        return None
    return DescriptorLayout((count, rows, columns), (unit, row_stride, 1), steps, along_last)


def layouts_of_a_and_b(problem: GemmProblem) -> tuple[DescriptorLayout | None, DescriptorLayout | None]:
    """The layouts of a and of b's transpose, so that K is the last axis of both."""
    *batch, along_k, along_n = problem.b.strides
    transposed = Matrices(problem.b.dtype, (*batch, along_n, along_k))
    return layout_of(problem.a, problem.sizes, problem.M, problem.K), layout_of(
        transposed, problem.sizes, problem.N, problem.K
    )


def block(rows: int, depth: int, along_k: bool) -> Ints:
    return (1, rows, depth) if along_k else (1, depth, rows)


def shape_blocks(arguments: dict[str, Any]) -> None:
    """Sets the descriptors' block shapes to the tile. The `pre_hook` of every TMA config."""
    height, width, depth = arguments["BM"], arguments["BN"], arguments["BK"]
    if arguments["a"].base.dtype in FP8:
        depth = min(depth, PROMOTION_INTERVAL.value)
    arguments["a"].block_shape = block(height, depth, arguments["A_ALONG_K"])
    arguments["b"].block_shape = block(width, depth, arguments["B_ALONG_K"])
    if isinstance(arguments["out"], TensorDescriptor):
        arguments["out"].block_shape = (1, height, width // arguments["PIECES"])
