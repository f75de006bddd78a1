"""Plans the kernel for one row and repacked weights."""

import functools
from collections.abc import Sequence
from typing import Any

from ferrule.gemm import epilogues
from ferrule.gemm.inference import FIXED_INPUTS
from ferrule.gemm.planner import epilogue_arguments
from ferrule.gemm.problems import GemmProblem
from ferrule.gemm.repacked import TILE_ROWS
from ferrule.kernel.decorators import autotune
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.triton_api import Config
from ferrule.triton_api.gluon_probe import gluon_refusal
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_SCALES, _ZEROS = map(FIXED_INPUTS.index, ("block_scales", "block_zeros"))
# On longer rows, the GEMM kernels are faster.
LONGEST_ROW = 16384
_MOST_WARPS = 8
# So that two programs of several chunks share an SM. A smaller program would take more registers than it needs.
_REGISTERS = 128
# From here on, two row tiles share a program's inputs. Small programs leave the next kernel room to start early.
_MANY_COLUMNS = 8192


def takes(problem: GemmProblem) -> bool:
    quantization, prologue = problem.quantization, problem.prologue
    if not (quantization and quantization.is_repacked and quantization.K <= LONGEST_ROW and problem.M == 1):
        return False
    if prologue and not (prologue.is_norm and prologue.operands[0].strides in ((0,), (0, 1))):
        return False
    is_plain = not (problem.sizes or problem.has_foreign_epilogue or problem.split_k) and problem.a.strides[-1] == 1
    return is_plain and not gluon_refusal("ferrule.gemm.gemv")


@functools.cache
def kernel(warps: int, registers: int | None) -> Any:
    from ferrule.gemm.gemv import multiply_row  # Gluon is slow to import

    return autotune([Config({}, num_warps=warps, maxnreg=registers)], [])(multiply_row)


class GemvPlan:
    def __init__(self, problem: GemmProblem) -> None:
        self._problem = problem

    def add(self, plan: LaunchPlan, epilogue: Value, prologue: Value, inputs: Sequence[Value], out: Value) -> None:
        from ferrule.gemm.gemv import CHUNK

        problem, norm_weight, eps = self._problem, None, None
        assert problem.quantization
        format, N, K, _, group, _ = problem.quantization
        if problem.prologue:
            of_weight, of_eps = problem.prologue.operands
            norm_weight = None if of_weight.form == epilogues.BY_VALUE.value else inputs[of_weight.position]
            eps = inputs[of_eps.position]
        warps = min(next_power_of_2(cdiv(K, CHUNK.value)), _MOST_WARPS)
        is_one_chunk = warps * CHUNK.value >= K
        tiles = 2 if is_one_chunk and N >= _MANY_COLUMNS and format == "int4" else 1  # FP4's scales need the registers
        plan.launch(
            *(
                kernel(warps, None if is_one_chunk else _REGISTERS),
                (cdiv(N, tiles * TILE_ROWS),),
                *inputs[:2],
                inputs[_SCALES],
                inputs[_ZEROS],
                out,
                N,
            ),
            *(problem.out.strides, norm_weight, eps, *epilogue_arguments(plan, problem, epilogue, inputs)),
            *(format, group, K, tiles),
            launch_pdl=True,
            enable_fp_fusion=True,
        )
