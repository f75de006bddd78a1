"""The "torch" back end of `ferrule.matmul`: the default on the CPU, and the kernel's reference.

a and b are widened to fp32, which is exact, and multiplied by PyTorch's BLAS. The scales, the bias and the epilogue
follow on the fp32 accumulator, in the kernel's order. The result is written last, so it may be one of the operands.
A plain bf16 matmul is not widened where the CPU has bf16 instructions, which accumulate in fp32 several times as fast.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.codegen.definition import Elementwise
from ferrule.codegen.planner import Planner
from ferrule.codegen.schema import make_schema
from ferrule.errors import OperandError
from ferrule.gemm import epilogues
from ferrule.gemm.inference import FIXED_INPUTS
from ferrule.gemm.problems import Extra, GemmProblem
from ferrule.gemm.quantized import QuantizedWeight, dequantize_rows
from ferrule.gemm.tile_scheduler import DECREASING_OFFSETS
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.layout import Ints
from ferrule.quant.reference import unpack_fp4
from ferrule.torch_api.devices import cpu_has_bf16_instructions
from ferrule.torch_api.modes import fp32_precision
from ferrule.triton_api import JITFunction
from ferrule.triton_api.host_math import cdiv

_BLOCK_SCALES, _OFFSETS, _ZEROS, _SCALES_A = map(
    FIXED_INPUTS.index, ("block_scales", "offsets", "block_zeros", "block_scales_a")
)
# Elements of b that are widened at a time. With few rows, a whole fp32 copy would cost more than the matmul.
_PANEL = 1 << 19


@functools.lru_cache(maxsize=256)
def _as_operator(epilogue: JITFunction, passed: int) -> Elementwise:
    """The epilogue as a pointwise operator, typed as in the kernel: no promotion, and defaults are constexprs."""
    schema = make_schema(epilogue, None, None, None, None, [(0, "DEFAULT")], None)
    defaults = (dataclasses.replace(each, role="constant") for each in schema.inputs[passed:])
    schema = dataclasses.replace(schema, inputs=(*schema.inputs[:passed], *defaults))
    return Elementwise(Planner(epilogue, schema), None, name=None)  # a handle would renumber the user's operators


def exact_dtype() -> torch.dtype:
    """PyTorch cannot be told to keep fp32 for one call, where its settings allow TF32 or bf16."""
    return torch.float32 if fp32_precision("mkldnn", "matmul") in ("none", "ieee") else torch.float64


def _view(x: torch.Tensor, shape: Ints, strides: Ints, kept: int = 0) -> torch.Tensor:
    """Broadcast axes get the size 1, except the last `kept`, so that a conversion copies each element once."""
    return x.as_strided(
        [size if strides[at] or at >= len(shape) - kept else 1 for at, size in enumerate(shape)], strides
    )


class TorchPlan:
    def __init__(self, problem: GemmProblem) -> None:
        self._problem = problem
        self._operands = [extra for extra in problem.extras if extra.role == epilogues.OPERAND.value]
        self._scales_and_bias = [extra for extra in problem.extras if extra.role != epilogues.OPERAND.value]
        is_bf16 = problem.a.dtype == problem.b.dtype == problem.out.dtype == torch.bfloat16
        self._stays_bf16 = is_bf16 and not (problem.extras or problem.grouped) and cpu_has_bf16_instructions()

    def add(self, plan: LaunchPlan, epilogue: Value, prologue: Value, inputs: Sequence[Value], out: Value) -> None:
        plan.call(self._run, epilogue, tuple(inputs), out)

    def _run(self, epilogue: Any, inputs: tuple[Any, ...], out: torch.Tensor) -> None:
        problem = self._problem
        M, N, K, sizes = problem[:4]
        batch = (1,) if problem.grouped else sizes
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            a = _view(inputs[0], (*sizes, M, K), problem.a.strides, 2)
            result = out.as_strided((*batch, M, N), problem.out.strides)
            if self._stays_bf16 and epilogue is None:
                result.copy_(a @ _view(inputs[1], (*sizes, K, N), problem.b.strides, 2))
                return
            a = a.float().expand(*batch, M, K)
            if problem.has_block_scales_a:
                a = a * inputs[_SCALES_A][:, :M].T.repeat_interleave(128, 1)[:, :K]
            accumulator = a.new_empty((*batch, M, N))
            extras = [(extra.role, self._read(extra, inputs)) for extra in self._scales_and_bias]
            if problem.grouped:
                end = self._multiply_groups(accumulator[0], a[0], inputs, extras)
            else:
                self._multiply(accumulator, a, inputs)
                _scale_and_add(accumulator, extras)
            if epilogue is not None:
                operands = [self._read(extra, inputs) for extra in self._operands]
                operands += [inputs[position] for position in problem.constants]
                _as_operator(epilogue, 1 + len(operands))(accumulator, *operands, out0=accumulator)
                if problem.grouped:
                    accumulator[0, end:] = 0
            result.copy_(accumulator)

    def _read(self, extra: Extra, inputs: tuple[Any, ...]) -> Any:
        """An extra's value, in a shape that broadcasts to [*batch, M, N]."""
        problem, value = self._problem, inputs[extra.position]
        if isinstance(value, torch.Tensor):
            return _view(value, (*problem.sizes, problem.M, problem.N), extra.strides)
        if extra.role != epilogues.OPERAND.value:
            return inputs[0].new_tensor(float(value), dtype=torch.float32)
        if type(value) is int and -(2**31) <= value < 2**31:  # the generator would make it an int64
            return inputs[0].new_tensor(value, dtype=torch.int32)
        return value

    def _multiply(self, accumulator: torch.Tensor, a: torch.Tensor, inputs: tuple[Any, ...], group: int = 0) -> None:
        problem = self._problem
        if not problem.K:
            accumulator.zero_()
            return
        is_batched = not problem.grouped and any(problem.b.strides[:-2])
        is_ready = problem.b.dtype == torch.float32
        # Each panel reads all of a again, so a panel is at least as wide as a is tall.
        width = problem.N if is_batched or is_ready else cdiv(max(_PANEL, a.numel()), 16 * problem.K) * 16
        a = a.to(dtype := exact_dtype())
        for left in range(0, problem.N, width):
            b = self._batch_of_b(inputs) if is_batched else self._panel_of_b(inputs, group, left, width)
            if width >= problem.N and dtype == torch.float32:
                torch.matmul(a, b, out=accumulator)
            else:
                accumulator[..., left : left + width] = a @ b.to(dtype)

    def _unpacked(self, inputs: tuple[Any, ...], first: int, end: int | None) -> torch.Tensor:
        """Dequantizes rows of the FP4 weights, indexed across all their matrices, without the global scale."""
        assert self._problem.packing is not None
        block, tile_rows, width, start_row = self._problem.packing
        data = inputs[1].flatten(0, -2)[first:end]
        return unpack_fp4(data, inputs[_BLOCK_SCALES], self._problem.K, start_row + first, width, block, tile_rows)

    def _dequantized(self, inputs: tuple[Any, ...], matrix: int, first: int, end: int) -> torch.Tensor:
        assert self._problem.quantization
        weight = QuantizedWeight(self._problem.quantization, inputs[1], inputs[_BLOCK_SCALES], inputs[_ZEROS])
        return dequantize_rows(weight.matrix(matrix) if weight.data.ndim > 2 else weight, first, end)

    def _batch_of_b(self, inputs: tuple[Any, ...]) -> torch.Tensor:
        _, N, K, sizes = self._problem[:4]
        b, strides = inputs[1], self._problem.b.strides
        if self._problem.quantization:
            b = torch.stack([self._dequantized(inputs, matrix, 0, N) for matrix in range(len(b))])
            strides = (*(stride // inputs[1].stride(0) * N * K for stride in strides[:-2]), 1, K)
        elif self._problem.packing:
            b = self._unpacked(inputs, 0, None)
            strides = (*(stride // strides[-1] * b.stride(0) for stride in strides[:-2]), 1, b.stride(0))
        return _view(b, (*sizes, K, N), strides, 2).float()

    def _panel_of_b(self, inputs: tuple[Any, ...], group: int, left: int, width: int) -> torch.Tensor:
        _, N, K = self._problem[:3]
        b, strides, width = inputs[1], self._problem.b.strides, min(width, N - left)
        if self._problem.quantization:
            return self._dequantized(inputs, group, left, left + width).T
        if self._problem.packing:
            return self._unpacked(inputs, group * N + left, group * N + left + width).T
        start = b.storage_offset() + group * strides[0] + left * strides[-1]
        panel: torch.Tensor = b.as_strided((K, width), strides[-2:], start)
        return panel.float()

    def _multiply_groups(
        self, accumulator: torch.Tensor, a: torch.Tensor, inputs: tuple[Any, ...], extras: list[tuple[int, Any]]
    ) -> int:
        """Returns the first row that belongs to no group."""
        shape, start = (*self._problem.sizes, *accumulator.shape), 0
        if (inputs[_OFFSETS].diff() < 0).any():
            raise OperandError(f"{DECREASING_OFFSETS.value}.")
        accumulator.zero_()
        for group, end in enumerate(inputs[_OFFSETS].clamp(0, len(a)).tolist()):
            if end > start:
                rows = accumulator[start:end]
                self._multiply(rows, a[start:end], inputs, group)
                _scale_and_add(rows, [(role, x.expand(shape)[group, start:end]) for role, x in extras])
            start = end
        return start


def _scale_and_add(accumulator: torch.Tensor, extras: list[tuple[int, torch.Tensor]]) -> None:
    for role, x in extras:
        if role == epilogues.BIAS.value:
            accumulator += x
        else:
            accumulator *= x.reciprocal() if role == epilogues.DIVISOR.value else x
