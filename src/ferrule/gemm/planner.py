"""Plans a GEMM's launches, fixing every kernel argument but the tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from ferrule.codegen.dtypes import FP8, as_bytes, short_name
from ferrule.gemm import descriptors, spaces
from ferrule.gemm.inference import FIXED_INPUTS
from ferrule.gemm.problems import GemmProblem, Matrices
from ferrule.gemm.template import merge_splits, multiply
from ferrule.gemm.tile_scheduler import check_offsets
from ferrule.hardware import properties
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.layout import contiguous_strides
from ferrule.quant.codes import MXFP4_BLOCK
from ferrule.symbolic.symbols import every, node_of, select, value_of
from ferrule.symbolic.trace import active
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_BLOCK_SCALES, _OFFSETS = FIXED_INPUTS.index("block_scales"), FIXED_INPUTS.index("offsets")
_MERGE_WIDTH = 512
# In a grouped GEMM, the tile is chosen for groups of this share of the mean row count.
_IMBALANCE_PERCENT = 130
_LEAST_CHUNK, _LONG_K = 1024, 8192
# Their tcgen05 tensor cores accumulate FP8 in full precision, in tensor memory that is slow to read in the mainloop.
_FULL_PRECISION_FP8 = ("sm_100", "sm_101", "sm_103", "sm_110")
# The GEMM kernel's epilogue arguments under split-K, where `merge_splits` runs the epilogue.
_NO_EPILOGUE = ((), (), (), (), (), None)
Target = torch.device | properties.Properties


def runs_natively(problem: GemmProblem, device: Target) -> bool:
    """Whether the tensor cores support the dtypes of a and b. If not, the kernel widens FP8 to fp16."""
    here, formats = properties.device(device), {problem.a.dtype, problem.b.dtype} & FP8
    unsigned_zero = here.architecture == "gfx942"
    usable = "fp8" in here.features or here.vendor == "cpu"
    return all(usable and short_name(each).endswith("fnuz") == unsigned_zero for each in formats)


def has_tf32(here: properties.Properties) -> bool:
    return here.vendor == "nvidia" or here.architecture == "gfx942"


def ptx_version(here: properties.Properties) -> int:
    """An NVIDIA GPU's compute capability, as in 90, or else 0."""
    return 10 * here.capability[0] + here.capability[1] if here.capability else 0


def token_tile(tokens: int, groups: int) -> int:
    return min(128, max(8, next_power_of_2(_IMBALANCE_PERCENT * tokens // (100 * groups))))


def split_length(problem: GemmProblem, multiprocessors: int) -> int:
    """The length of K in each split. By default, split-K is used only if the tiles leave most of the GPU idle."""
    splits = 1 if problem.prologue and problem.prologue.is_norm else problem.split_k  # the norm needs whole rows
    if splits is None and not (problem.invariant or problem.grouped):
        # Large tiles read less from L2. With a long K that pays for the merge.
        is_16_bit = problem.a.dtype.itemsize == 2 and not (problem.packing or problem.quantization)
        side = select((problem.M > 64) & (problem.K >= _LONG_K), 128, 64) if is_16_bit else 64
        tiles = math.prod(problem.sizes) * cdiv(next_power_of_2(problem.M), side) * cdiv(problem.N, side)
        splits = min(multiprocessors // tiles, problem.K // _LEAST_CHUNK) if 3 * tiles <= multiprocessors else 1
    step = spaces.longest_step(packed=problem.has_4_bits)
    return min(cdiv(cdiv(problem.K, splits or 1), step) * step, problem.K)


def epilogue_arguments(
    plan: LaunchPlan, problem: GemmProblem, epilogue: Value, inputs: Sequence[Value]
) -> tuple[Any, ...]:
    """A kernel's arguments from `extras` to `EPILOGUE`."""
    positions, roles, forms, strides = zip(*problem.extras, strict=True) if problem.extras else [()] * 4
    constants = tuple(plan.call(tl.constexpr, inputs[position]) for position in problem.constants)
    return tuple(inputs[position] for position in positions), strides, constants, roles, forms, epilogue


def add_merge(
    plan: LaunchPlan, problem: GemmProblem, parts: Value, out: Value, splits: int, of_epilogue: Any, *, pdl: bool,
    first_column: int = 0,
) -> None:  # fmt: skip
    """The second launch of split-K."""
    M, N, _, sizes = problem[:4]
    options = {"enable_fp_fusion": not problem.invariant, **({"launch_pdl": True} if pdl else {})}
    grid = (math.prod(sizes) * M * cdiv(N - first_column, _MERGE_WIDTH),)
    shape = M, N, first_column, splits, sizes, problem.out.strides
    plan.launch(merge_splits, grid, parts, out, *shape, *of_epilogue, pdl, _MERGE_WIDTH, **options)


class GemmPlan:
    """The launches for one problem. `FallbackPlan` overrides the parts that depend on known sizes."""

    def __init__(self, problem: GemmProblem, device: torch.device, *, with_descriptors: bool) -> None:
        self._problem, here = problem, properties.device(device)
        self._multiprocessors = here.multiprocessors or 1
        self._chunk = self._split_length()
        self._splits = cdiv(problem.K, self._chunk) if problem.K else 1
        self._batches = 1 if problem.grouped else math.prod(problem.sizes)
        self._device, self._widens = device, not runs_natively(problem, device)
        self._pdl = "pdl" in here.features and (self._splits > 1 or problem.quantization is not None)
        # FMA fusion may depend on the surrounding code, which can change with M.
        self._options: dict[str, Any] = {"enable_fp_fusion": not problem.invariant}
        # A decode step's products start early, and prefetch their weights.
        self._early = self._pdl and problem.quantization is not None
        self._options |= {"launch_pdl": True} if self._early else {}

        self._parts_shape = (*problem.sizes, self._splits, problem.M, problem.N)
        target = problem.out
        if self._splits > 1:
            *batch, _, row, column = contiguous_strides(self._parts_shape)
            target = Matrices(torch.float32, (*batch, row, column))
        self._layouts = self._descriptor_layouts() if with_descriptors else (None, None, None)
        strides = [
            layout.batch_steps[: len(problem.sizes)] if layout else matrices.strides
            for layout, matrices in zip(self._layouts, (problem.a, problem.b, target), strict=True)
        ]
        family = self._family(here, target.dtype)
        self._kernel = self._tuner(family)
        self._arguments = self._fixed_arguments(here, family, strides)
        self._tile = {"BM": family.rows} if problem.grouped else {}

    def _split_like(self) -> GemmProblem:
        return self._problem

    def _split_length(self) -> int:
        """An export branches only on whether K is split, and not on each comparison that decided it."""
        problem, multiprocessors = self._split_like(), self._multiprocessors
        if not (trace := active()):
            return split_length(problem, multiprocessors)
        length: int = value_of(
            trace.merged(lambda: node_of(split_length(problem, multiprocessors)), node_of(problem.K))
        )
        return length

    def _rows(self) -> int:
        problem = self._problem
        if problem.grouped and not problem.invariant:
            return token_tile(problem.M, problem.sizes[0])
        return spaces.rows_for(problem.M, packed=problem.has_4_bits, invariant=problem.invariant)

    def _sums_tokens(self) -> bool:
        """K is the outer axis of both factors."""
        return bool(every(stride > 1 for stride in (self._problem.a.strides[-1], self._problem.b.strides[-2])))

    def _tuner(self, family: spaces.TileFamily) -> Any:
        problem = self._problem
        is_few = family.rows <= 16 and not (family.grouped or family.invariant)
        if family.packed and problem.quantization and is_few and family.architecture == "sm_90":
            # Two programs on an SM have the shared memory for longer steps.
            return spaces.for_few_rows(family.rows, 256 if 64 * self._multiprocessors >= problem.N else 128)
        return spaces.tuned(family)

    def _specializations(self) -> dict[str, Any]:
        """The constexprs that specialize the kernel on sizes and strides."""
        problem, (a_layout, b_layout, _) = self._problem, self._layouts
        M, N, K = problem[:3]
        # Batch invariance needs one binary for every M.
        by_rows = not (problem.grouped or problem.invariant) and 1 in (problem.a.strides[-2], problem.out.strides[-2])
        return {
            "M_MULTIPLE": 16 if by_rows and M % 16 == 0 else 1,
            "N_MULTIPLE": 128 if not a_layout and N % 128 == 0 else 1,
            "K_MULTIPLE": next((step for step in (1024, 128) if not a_layout and K and K % step == 0), 1),
            "FEW_ROWS": not (problem.grouped or problem.invariant) and M <= 16,
            "A_ALONG_K": a_layout.along_last if a_layout else problem.a.strides[-1] == 1,
            "B_ALONG_K": b_layout.along_last if b_layout else problem.b.strides[-2] == 1,
        }

    def _descriptor_layouts(self) -> tuple[descriptors.DescriptorLayout | None, ...]:
        """The layouts of a, b and the kernel's output. The last is None if the output is stored through pointers."""
        problem = self._problem
        matrices, sizes = problem.out, problem.sizes
        if self._splits > 1:
            matrices, sizes = Matrices(torch.float32, contiguous_strides(self._parts_shape)), self._parts_shape[:-2]
        written = descriptors.layout_of(matrices, sizes, problem.M, problem.N)
        # TMA stores in units of 16 bytes, which must not reach past a row's end.
        whole = problem.N * matrices.dtype.itemsize % 16 == 0
        return *descriptors.layouts_of_a_and_b(problem), written if written and written.along_last and whole else None

    def _family(self, here: properties.Properties, written: torch.dtype) -> spaces.TileFamily:
        problem = self._problem
        exact = problem.a.dtype == torch.float32 and not (problem.allows_tf32 and has_tf32(here))
        rows = int(self._rows())
        if problem.a.dtype == torch.float16 and problem.packing and problem.packing.block == MXFP4_BLOCK.value:
            rows = min(rows, 64)  # the mainloop splits a into two bf16 tiles, and taller ones would spill
        return spaces.TileFamily(
            here.architecture,
            here.shared_memory,
            (problem.a.dtype, problem.b.dtype, written),
            rows,
            descriptors=self._layouts[0] is not None,
            packed=problem.has_4_bits,
            grouped=problem.grouped,
            exact=exact,
            invariant=problem.invariant,
            sums_tokens=self._sums_tokens(),
        )

    def _fixed_arguments(
        self, here: properties.Properties, family: spaces.TileFamily, strides: list[Any]
    ) -> tuple[Any, ...]:
        """The kernel's non-tensor arguments, by position because that launches faster than keywords."""
        problem = self._problem
        M, N, K = problem[:3]
        block, scale_tile, scale_width, start_row = problem.packing or (0, 0, 0, 0)
        format, _, _, block_rows, group, _ = problem.quantization or (None, 0, 0, 0, 0, False)
        native_fp8 = problem.a.dtype in FP8 and not self._widens
        named = {
            "M": M,
            "N": N,
            "K": K,
            "batches": self._batches,
            "splits": self._splits,
            "chunk": self._chunk,
            "sizes": problem.sizes,
            **dict(zip(("a_strides", "b_strides", "out_strides"), strides, strict=True)),
            "b_length": cdiv(K, 2) if block else K,
            "scale_width": scale_width,
            "start_row": start_row,
            "PRECISION": "tf32" if has_tf32(here) and not family.exact else "ieee",
            "PROMOTES": native_fp8 and here.vendor != "amd" and here.architecture not in _FULL_PRECISION_FP8,
            "A_FP8": short_name(problem.a.dtype) if self._widens and problem.a.dtype in FP8 else None,
            "B_FP8": short_name(problem.b.dtype) if self._widens else None,
            "FORMAT": format,
            "BLOCK_ROWS": block_rows,
            "GROUP": group,
            "FP4_BLOCK": block,
            "SCALE_TILE": scale_tile,
            "GROUP_SLOTS": next_power_of_2(problem.sizes[0] + 1) if problem.grouped else 0,
            **self._specializations(),
            "DESCRIPTORS": self._layouts[0] is not None,
            "SPLIT": self._splits > 1,
            "PDL": self._pdl,
            "STARTS_EARLY": self._early,
            "PTX": ptx_version(here) if problem.has_4_bits else 0,
        }
        return tuple(named[name] for name in multiply.arg_names if name in named)

    def _grid(self, meta: dict[str, Any]) -> tuple[int]:
        problem = self._problem
        tiles_m = cdiv(problem.M, meta["BM"])
        if problem.grouped:  # each group may end in a partial tile
            tiles_m += min(problem.sizes[0], problem.M)
        programs = tiles_m * cdiv(problem.N, meta["BN"]) * self._batches * self._splits
        resident = meta["RESIDENT"] * self._multiprocessors
        return (select((meta["RESIDENT"] > 0) & (resident < programs), resident, programs),)

    def add(self, plan: LaunchPlan, epilogue: Value, prologue: Value, inputs: Sequence[Value], out: Value) -> None:
        problem, (a, b) = self._problem, inputs[:2]
        block_scales = plan.call(as_bytes, inputs[_BLOCK_SCALES]) if problem.packing else inputs[_BLOCK_SCALES]
        if self._widens:
            a, b = (plan.call(as_bytes, x) if each.dtype in FP8 else x for x, each in ((a, problem.a), (b, problem.b)))
        if problem.grouped:
            # `debug`, which keeps the assertion, would also check every 32-bit sum.
            options = {"sanitize_overflow": False, "enable_fp_fusion": not problem.invariant}
            plan.launch(check_offsets, (1,), inputs[_OFFSETS], problem.sizes[0], **options)
        parts = None
        if self._splits > 1:
            parts = plan.allocate(self._parts_shape, contiguous_strides(self._parts_shape), torch.float32, self._device)
        tensors = [
            layout.of(plan, x) if layout else x for layout, x in zip(self._layouts, (a, b, parts or out), strict=True)
        ]
        of_epilogue = epilogue_arguments(plan, problem, epilogue, inputs)
        operands, is_norm = problem.prologue or ((), False)
        values = tuple(inputs[each.position] for each in operands)
        plan.launch(
            *(self._kernel, self._grid, *tensors, block_scales, *inputs[_OFFSETS : _OFFSETS + 3], *self._arguments),
            *(
                values,
                tuple(each.strides for each in operands),
                tuple(each.form for each in operands),
                prologue,
                is_norm,
            ),
            *(_NO_EPILOGUE if parts else of_epilogue),
            **self._tile,
            **self._options,
        )
        if parts:
            add_merge(plan, problem, parts, out, self._splits, of_epilogue, pdl=self._pdl)


class UntunedPlan(GemmPlan):
    def _tuner(self, family: spaces.TileFamily) -> Any:
        return spaces.untuned(multiply, family)
