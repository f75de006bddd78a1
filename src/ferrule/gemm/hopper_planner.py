"""Plans the warp-specialized kernel. A cost model picks its tile and splits, so a first call compiles one binary."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ferrule.codegen.dtypes import FP8
from ferrule.gemm import descriptors
from ferrule.gemm.inference import FIXED_INPUTS
from ferrule.gemm.planner import add_merge, epilogue_arguments
from ferrule.gemm.problems import GemmProblem
from ferrule.gemm.repacked import STEP, TILE_ROWS
from ferrule.hardware import properties
from ferrule.kernel.decorators import autotune
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.symbolic.symbols import pinned, select
from ferrule.triton_api import Config
from ferrule.triton_api.gluon_probe import gluon_refusal
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_SCALES, _ZEROS, _SCALES_A = map(FIXED_INPUTS.index, ("block_scales", "block_zeros", "block_scales_a"))
_PAIRS = {1: torch.int16, 2: torch.int32, 4: torch.int64}
_SCALE_TYPES: dict[Any, Any] = {
    torch.uint8: tl.uint8,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
}
# By the programs that share an SM: the registers of a thread at the launch, and those of a consumer afterwards.
_REGISTERS = {1: (168, 240), 2: (80, 104)}
# Past this, the last wave of tiles no longer matters.
_MANY_ROWS = 4096
# With few rows, the portable kernel splits K among its warps, and saves a launch. It loses on large 4-bit weights, and
# on long rows of FP8 blocks, whose scales it does not prefetch.
FEW_ROWS, _MANY_WEIGHTS = 16, 80 << 20
_MOST_SPLITS, _MOST_STAGES = 16, 8
# The second launch of split-K: its own nanoseconds, and those for each partial sum.
_MERGE_NS, _PARTIAL_NS = 2800, 1.2e-3
_BYTES_PER_NS = 3700


class Tile(NamedTuple):
    """The times were measured on an H200."""

    rows: int
    columns: int
    resident: int  # programs on each SM
    step_ns: float  # what an SM takes for one step of one program
    epilogue_ns: float
    bits: int = 4  # of a weight


class Schedule(NamedTuple):
    tile: Tile
    splits: int
    unsplit: int  # the leading tiles along N that split-K leaves whole

    def items(self, M: int, N: int) -> Any:
        return cdiv(M, self.tile.rows) * (self.unsplit + (cdiv(N, self.tile.columns) - self.unsplit) * self.splits)


_REPACKED_TILES = (
    *(Tile(16, 256, 2, 640, 2000), Tile(16, 128, 2, 380, 1200), Tile(32, 128, 2, 430, 300), Tile(64, 128, 2, 540, 500)),
    *(Tile(64, 256, 1, 1000, 1000), Tile(128, 128, 1, 720, 1500), Tile(256, 128, 1, 1300, 3000)),
)
_FP8_TILES = (
    *(Tile(64, 128, 1, 360, 600, 8), Tile(64, 256, 1, 700, 1000, 8)),
    *(Tile(128, 128, 1, 410, 1200, 8), Tile(256, 128, 1, 770, 2500, 8)),
)


def drawback(problem: GemmProblem) -> str | None:
    _, N, K = problem[:3]
    if problem.M <= FEW_ROWS and not (N * K >= _MANY_WEIGHTS if problem.has_4_bits else problem.scale_dtype and K > N):
        return "few rows are served faster without split-K, by the portable kernel"
    return None


def refusal(problem: GemmProblem) -> str | None:
    """Why the kernel cannot take a problem whose tensors are aligned."""
    quantization, (a_layout, b_layout) = problem.quantization, descriptors.layouts_of_a_and_b(problem)
    if problem.sizes or problem.prologue or problem.has_foreign_epilogue:
        return "with such weights it has no batches and no prologue, and only the library's epilogues"
    if not (a_layout and a_layout.along_last and problem.K):
        return "a must be contiguous along K, with rows that are multiples of 16 bytes apart"
    if quantization and quantization.is_repacked:
        if problem.a.dtype == torch.float16 and quantization.format == "mxfp4":
            return "MXFP4 needs bf16 activations"
    elif problem.a.dtype not in FP8 or problem.b.dtype not in FP8 or not (b_layout and b_layout.along_last):
        return "8-bit weights must be FP8 like a, with rows that are multiples of 16 bytes apart"
    elif problem.scale_dtype and not (problem.has_block_scales_a and quantization and quantization.block_rows == 128):
        return "its blocks have 128 rows, and need a's scales to be in groups too"
    return gluon_refusal("ferrule.gemm.warp_specialized") or None


@functools.lru_cache(maxsize=4096)
def choose(M: int, N: int, steps: int, tiles: tuple[Tile, ...], processors: int, splits: int | None) -> Schedule:
    """The schedule with the least estimated time."""
    estimate = functools.partial(estimated_ns, M, N, steps, processors)
    if splits:
        return min((Schedule(tile, min(splits, steps), 0) for tile in tiles), key=estimate)
    return min((each for tile in tiles for each in schedules(M, N, steps, processors, tile)), key=estimate)


def schedules(M: int, N: int, steps: int, processors: int, tile: Tile) -> Iterator[Schedule]:
    """Split-K covers no columns, all of them, or those of the last wave."""
    tiles_m, tiles_n, wave = cdiv(M, tile.rows), cdiv(N, tile.columns), tile.resident * processors
    in_full_waves = (tiles_m * tiles_n - 1) // wave * wave // tiles_m if M < _MANY_ROWS else 0
    yield Schedule(tile, 1, 0)
    for unsplit in sorted({0, in_full_waves}):
        yield from (Schedule(tile, count, unsplit) for count in range(2, min(_MOST_SPLITS, steps) + 1))


def estimated_ns(M: int, N: int, steps: int, processors: int, schedule: Schedule) -> float:
    tile, splits, unsplit = schedule
    waves, unsplit_waves = cdiv(schedule.items(M, N), processors), cdiv(cdiv(M, tile.rows) * unsplit, processors)
    all_steps = unsplit_waves * steps + (waves - unsplit_waves) * cdiv(steps, splits)
    merging = _MERGE_NS + splits * M * (N - unsplit * tile.columns) * _PARTIAL_NS if splits > 1 else 0
    reading = N * steps * STEP * tile.bits / 8 / _BYTES_PER_NS
    return float(max(all_steps * tile.step_ns, reading) + waves * tile.epilogue_ns + merging)


@functools.cache
def kernel(registers: int) -> Any:
    from ferrule.gemm.warp_specialized import multiply_on_hopper  # Gluon is slow to import

    return autotune([Config({}, num_warps=4, maxnreg=registers)], [])(multiply_on_hopper)


def _rounded_rows(M: Any) -> int:
    """The rows that the choice is made for. A general plan then serves every M that rounds alike."""
    if M >= _MANY_ROWS:
        return _MANY_ROWS
    rows: int = pinned("M", next_power_of_2(max(M, 16)) if M <= 128 else cdiv(M, 128) * 128)
    return rows


class HopperPlan:
    def __init__(self, problem: GemmProblem, device: torch.device, *, one_tile: bool = False) -> None:
        self._problem, self._device, self._here = problem, device, properties.device(device)
        self._steps, self._processors = cdiv(problem.K, STEP), self._here.multiprocessors or 1
        self._repacked = problem.quantization if problem.a.dtype not in FP8 else None
        tiles = _REPACKED_TILES if self._repacked else _FP8_TILES
        if one_tile:
            self._schedule = Schedule(next(each for each in tiles if each.rows == 128), 1, 0)
        else:
            sizes = _rounded_rows(problem.M), *pinned("N and K", (problem.N, self._steps))
            self._schedule = choose(*sizes, tiles, self._processors, problem.split_k)
        self._tile = self._schedule.tile

    def _blocks(self) -> list[tuple[Any, Any, tuple[int, int], torch.dtype] | None]:
        """For the descriptors of a, b, the scales and the zeros: shape, row stride, block and dtype."""
        problem, (rows, columns), steps = self._problem, self._tile[:2], self._steps
        M, N, K = problem[:3]
        a_layout, b_layout = descriptors.layouts_of_a_and_b(problem)
        assert a_layout
        a = (M, K), a_layout.strides[1], (rows, STEP), problem.a.dtype
        if not self._repacked:
            assert b_layout
            scales = ((steps, M), cdiv(M, 4) * 4, (1, rows), torch.float32) if problem.scale_dtype else None
            return [a, ((N, K), b_layout.strides[1], (columns, STEP), problem.b.dtype), scales, None]

        def by_row_tile(width: int, dtype: torch.dtype) -> Any:
            return (cdiv(N, TILE_ROWS), steps * width), steps * width, (columns // TILE_ROWS, width), dtype

        assert problem.scale_dtype
        pairs = 8 * STEP // self._repacked.group
        scales = by_row_tile(pairs, _PAIRS[problem.scale_dtype.itemsize])
        return [
            a,
            by_row_tile(256, torch.int32),
            scales,
            by_row_tile(pairs, torch.int16) if problem.has_zeros else None,
        ]

    def _stages(self, blocks: list[Any]) -> int:
        stage = sum(rows * columns * dtype.itemsize for _, _, (rows, columns), dtype in filter(None, blocks))
        # Each consumer changes the layout of its results in shared memory.
        scratch = 2 * (4096 if self._repacked else 8192) * (2 if self._problem.out.dtype == torch.float32 else 1)
        room = ((self._here.shared_memory or 0) + 1024) // self._tile.resident - 2048 - scratch
        return min(room // stage, _MOST_STAGES)

    def add(self, plan: LaunchPlan, epilogue: Value, prologue: Value, inputs: Sequence[Value], out: Value) -> None:
        from ferrule.gemm.warp_specialized import layout_for
        from ferrule.triton_api.gluon_descriptor import Descriptor

        problem, (tile, splits, unsplit), blocks = self._problem, self._schedule, self._blocks()
        M, N, _ = problem[:3]
        bases = inputs[0], inputs[1], inputs[_SCALES if self._repacked else _SCALES_A], inputs[_ZEROS]
        matrices: list[Value | None] = []
        for at, (base, described) in enumerate(zip(bases, blocks, strict=True)):
            if described is None:
                matrices.append(None)
                continue
            shape, stride, block, dtype = described
            base = plan.call(torch.Tensor.view, base, dtype) if self._repacked and at > 1 else base
            fields = {"shape": shape, "strides": (stride, 1), "block_shape": block, "layout": layout_for(dtype)}
            matrices.append(plan.call(native.descriptor, Descriptor, base=base, **fields))
        of_epilogue, parts = epilogue_arguments(plan, problem, epilogue, inputs), None
        if splits > 1:
            width = N - unsplit * tile.columns
            parts = plan.allocate((splits, M, width), (M * width, width, 1), torch.float32, self._device)
        items, resident = self._schedule.items(M, N), tile.resident * self._processors
        at_launch, of_consumer = _REGISTERS[tile.resident]
        plan.launch(
            *(kernel(at_launch), (select(items < resident, items, resident),), *matrices),
            *(None if self._repacked else inputs[_SCALES], parts, out, M, N, self._steps, splits, unsplit),
            *(problem.out.strides, *of_epilogue),
            *((self._repacked.format, _SCALE_TYPES[problem.scale_dtype]) if self._repacked else ("fp8", None)),
            *(tile.columns, self._stages(blocks), of_consumer),
            launch_pdl=True,
            enable_fp_fusion=True,
        )
        if parts:
            add_merge(plan, problem, parts, out, splits, of_epilogue, pdl=True, first_column=unsplit * tile.columns)
