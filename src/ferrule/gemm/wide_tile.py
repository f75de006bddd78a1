"""A GEMM in one wave of 64 x 160 or 64 x 192 tiles, for sizes that powers of two would spread badly over the SMs.

Triton's blocks have powers of two as sizes, so a tile is 128 columns and a tail, each with its own accumulator.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ferrule.gemm import descriptors
from ferrule.gemm.epilogues import apply_epilogue, read_extras, store
from ferrule.gemm.mainloop import load_tile
from ferrule.gemm.planner import epilogue_arguments
from ferrule.gemm.problems import GemmProblem
from ferrule.hardware import properties
from ferrule.kernel.decorators import autotune
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.triton_api import Config
from ferrule.triton_api.host_math import cdiv

_ROWS, _HEAD, _DEPTH = tl.constexpr(64), tl.constexpr(128), tl.constexpr(64)
_TAILS = 32, 64
# With less, the launch and the epilogue outweigh the idle SMs.
_LEAST_K = 2048


@triton.jit(do_not_specialize=["M"])
def multiply_wide_tiles(
    a: tl.tensor, b_head: tl.tensor, b_tail: tl.tensor, out: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    out_strides: tl.tuple, extras: tl.tuple, extra_strides: tl.tuple, constants: tl.tuple, ROLES: tl.constexpr,
    FORMS: tl.constexpr, EPILOGUE: tl.constexpr, A_ALONG_K: tl.constexpr, B_ALONG_K: tl.constexpr, TAIL: tl.constexpr,
) -> None:  # fmt: skip
    """The first three are descriptors. The two of b differ only in their block."""
    tiles_m, steps = tl.cdiv(M, _ROWS), tl.maximum(tl.cdiv(K, _DEPTH), 1)
    start_m, start_n = tl.program_id(0) % tiles_m * _ROWS, tl.program_id(0) // tiles_m * (_HEAD + TAIL)
    head, tail = tl.zeros((_ROWS, _HEAD), tl.float32), tl.zeros((_ROWS, TAIL), tl.float32)
    tl.assume(steps > 0)
    for step in range(steps):
        x = load_tile(a, 0, start_m, step * _DEPTH, _ROWS, _DEPTH, A_ALONG_K)
        w_head = load_tile(b_head, 0, start_n, step * _DEPTH, _HEAD, _DEPTH, B_ALONG_K)
        w_tail = load_tile(b_tail, 0, start_n + _HEAD, step * _DEPTH, TAIL, _DEPTH, B_ALONG_K)
        head, tail = tl.dot(x, w_head.trans(), head), tl.dot(x, w_tail.trans(), tail)
    accs, rows = (head, tail), start_m + tl.arange(0, _ROWS)[:, None]
    for part in tl.static_range(2):
        coords = (), 0, rows, start_n + part * _HEAD + tl.arange(0, accs[part].shape[1])[None, :], M, N
        values = read_extras(extras, extra_strides, coords, FORMS)
        store(out, out_strides, coords, apply_epilogue(accs[part], values, constants, ROLES, EPILOGUE))


multiply_wide_tiles._ferrule_outputs = frozenset({"out"})  # an epilogue may have inline assembly


@functools.cache
def kernel(stages: int) -> Any:
    return autotune([Config({}, num_warps=4, num_stages=stages)], [])(multiply_wide_tiles)


def _tile_count(problem: GemmProblem, tail: int) -> int:
    count: int = cdiv(problem.M, _ROWS.value) * cdiv(problem.N, _HEAD.value + tail)
    return count


def tail_for(problem: GemmProblem, device: torch.device) -> int:
    """The narrowest tail with which one wave covers a problem that suits TMA. It is 0 if none does, or is needed."""
    if problem.sizes or problem.prologue or problem.split_k or problem.a.dtype.itemsize != 2:
        return 0
    processors = properties.device(device).multiprocessors or 1
    # One row of tiles is bound by memory.
    gains = (_ROWS.value < problem.M) & (problem.K >= _LEAST_K) & (_tile_count(problem, 0) > processors)
    return next((tail for tail in _TAILS if gains & (_tile_count(problem, tail) <= processors)), 0)


class WideTilePlan:
    def __init__(self, problem: GemmProblem, device: torch.device, tail: int) -> None:
        self._problem, self._tail = problem, tail
        stage = (_ROWS.value + _HEAD.value + tail) * _DEPTH.value * problem.a.dtype.itemsize
        self._stages = ((properties.device(device).shared_memory or 0) - 1024) // stage

    def add(self, plan: LaunchPlan, epilogue: Value, prologue: Value, inputs: Sequence[Value], out: Value) -> None:
        problem, (of_a, of_b) = self._problem, descriptors.layouts_of_a_and_b(self._problem)
        assert of_a and of_b
        tiles = (of_a, inputs[0], _ROWS.value), (of_b, inputs[1], _HEAD.value), (of_b, inputs[1], self._tail)
        plan.launch(
            *(kernel(self._stages), (_tile_count(problem, self._tail),)),
            *(
                layout.of(plan, x, descriptors.block(rows, _DEPTH.value, layout.along_last))
                for layout, x, rows in tiles
            ),
            *(out, *problem[:3], problem.out.strides, *epilogue_arguments(plan, problem, epilogue, inputs)),
            *(of_a.along_last, of_b.along_last, self._tail),
            enable_fp_fusion=True,
        )
