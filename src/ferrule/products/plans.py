"""A problem's launches, with every argument but the tensors worked out."""

import math
from typing import Any

import torch
import triton.language as tl

from ferrule.generate.dtypes import FP8, short_name
from ferrule.hardware import properties
from ferrule.products import descriptors, spaces
from ferrule.products.arguments import FIXED_INPUTS
from ferrule.products.problems import Matrices, Problem, new_strides
from ferrule.products.template import merge_splits, multiply
from ferrule.triton_api.host_math import cdiv, next_power_of_2

_BLOCK_SCALES, _OFFSETS = FIXED_INPUTS.index("block_scales"), FIXED_INPUTS.index("offsets")
_MERGE_WIDTH = 512
# The rows of a group are this many times their mean, for the choice of a tile.
_IMBALANCE = 1.3
_LEAST_CHUNK = 1024
# The last arguments of the template, when `merge_splits` finishes the result.
_UNFINISHED = ((), (), (), (), (), None)
Place = torch.device | properties.Properties


def runs_natively(problem: Problem, device: Place) -> bool:
    """Whether the matrix units take the factors' formats. Other FP8 is widened to fp16 in the kernel."""
    here, formats = properties.device(device), {problem.a.dtype, problem.b.dtype} & FP8
    unsigned_zero = here.architecture == "gfx942"
    usable = "fp8" in here.features or here.vendor == "cpu"
    return all(usable and short_name(each).endswith("fnuz") == unsigned_zero for each in formats)


def token_tile(tokens: int, groups: int) -> int:
    return min(128, max(8, next_power_of_2(math.floor(_IMBALANCE * tokens / groups))))


def chunk_length(problem: Problem, multiprocessors: int) -> int:
    """The part of K that one program sums. By default K is split only where the tiles leave most of the GPU idle."""
    splits = problem.split_k
    if splits is None and not (problem.invariant or problem.grouped):
        tiles = math.prod(problem.sizes) * cdiv(next_power_of_2(problem.M), 64) * cdiv(problem.N, 64)
        splits = min(multiprocessors // tiles, problem.K // _LEAST_CHUNK) if 3 * tiles <= multiprocessors else 1
    step = spaces.longest_step(packed=problem.packing is not None)
    return min(cdiv(cdiv(problem.K, splits or 1), step) * step, problem.K)


class Plan:
    """An export has a subclass for sizes that are not known, which takes none of the shortcuts."""

    def __init__(self, problem: Problem, device: Place, *, with_descriptors: bool) -> None:
        self._problem, here = problem, properties.device(device)
        self._multiprocessors = here.multiprocessors or 1
        self._chunk = self._chunk_length()
        self._splits = cdiv(problem.K, self._chunk) if problem.K else 1
        self._batches = 1 if problem.grouped else math.prod(problem.sizes)
        self._widens = not runs_natively(problem, device)
        self._pdl = "pdl" in here.features and self._splits > 1
        # Whether two operations fuse may depend on the code around them, which the number of rows can change.
        self._options: dict[str, Any] = {"enable_fp_fusion": False} if problem.invariant else {}
        self._finishing = tuple(extra.role for extra in problem.extras), tuple(extra.form for extra in problem.extras)
        self._extra_strides = tuple(extra.strides for extra in problem.extras)

        self._parts_shape = (*problem.sizes, self._splits, problem.M, problem.N)
        target = problem.out
        if self._splits > 1:
            *batch, _, row, column = new_strides(self._parts_shape)
            target = Matrices(torch.float32, (*batch, row, column))
        self._forms = self._descriptor_forms() if with_descriptors else (None, None, None)
        strides = [
            form.batch_steps[: len(problem.sizes)] if form else matrices.strides
            for form, matrices in zip(self._forms, (problem.a, problem.b, target), strict=True)
        ]
        family = self._family(here, target.dtype)
        self._launch = self._tuner(family)[self._grid]
        self._arguments = self._fixed_arguments(here, family, strides)
        self._tile = {"BM": family.rows} if problem.grouped else {}

    def _chunk_length(self) -> int:
        return chunk_length(self._problem, self._multiprocessors)

    def _rows(self) -> int:
        problem = self._problem
        if problem.grouped and not problem.invariant:
            return token_tile(problem.M, problem.sizes[0])
        return spaces.rows_for(problem.M, packed=problem.packing is not None, invariant=problem.invariant)

    def _tuner(self, family: spaces.Family) -> Any:
        return spaces.tuned(family)

    def _shortcuts(self) -> dict[str, Any]:
        """What the compiler is told of the sizes and strides."""
        problem, (a_form, b_form, _) = self._problem, self._forms
        M, N, K = problem[:3]
        # One binary for every M is part of batch invariance.
        by_rows = not (problem.grouped or problem.invariant) and 1 in (problem.a.strides[-2], problem.out.strides[-2])
        return {
            "M_MULTIPLE": 16 if by_rows and M % 16 == 0 else 1,
            "N_MULTIPLE": 128 if not a_form and N % 128 == 0 else 1,
            "K_MULTIPLE": next((step for step in (1024, 128) if not a_form and K and K % step == 0), 1),
            "FEW_ROWS": not (problem.grouped or problem.invariant) and M <= 16,
            "A_ALONG_K": a_form.along_last if a_form else problem.a.strides[-1] == 1,
            "B_ALONG_K": b_form.along_last if b_form else problem.b.strides[-2] == 1,
        }

    def _descriptor_forms(self) -> tuple[descriptors.Form | None, ...]:
        """Those of a, b and what the kernel writes. The last is None if it is written through pointers."""
        problem = self._problem
        matrices, sizes = problem.out, problem.sizes
        if self._splits > 1:
            matrices, sizes = Matrices(torch.float32, new_strides(self._parts_shape)), self._parts_shape[:-2]
        written = descriptors.form_of(matrices, sizes, problem.M, problem.N)
        # TMA writes whole 16 bytes, which must not reach past a row's end.
        whole = problem.N * matrices.dtype.itemsize % 16 == 0
        return *descriptors.of_factors(problem), written if written and written.along_last and whole else None

    def _family(self, here: properties.Properties, written: torch.dtype) -> spaces.Family:
        problem = self._problem
        has_tf32 = here.vendor == "nvidia" or here.architecture == "gfx942"
        exact = problem.a.dtype == torch.float32 and not (problem.allows_tf32 and has_tf32)
        return spaces.Family(
            here.architecture,
            here.shared_memory,
            (problem.a.dtype, problem.b.dtype, written),
            int(self._rows()),
            descriptors=self._forms[0] is not None,
            packed=problem.packing is not None,
            grouped=problem.grouped,
            exact=exact,
            invariant=problem.invariant,
        )

    def _fixed_arguments(
        self, here: properties.Properties, family: spaces.Family, strides: list[Any]
    ) -> tuple[Any, ...]:
        """The template's, which are passed by position since that costs less."""
        problem = self._problem
        M, N, K = problem[:3]
        block, scale_tile, scale_width, start_row = problem.packing or (0, 0, 0, 0)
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
            "PRECISION": "ieee" if family.exact else "tf32",
            "A_FP8": short_name(problem.a.dtype) if self._widens else None,
            "B_FP8": short_name(problem.b.dtype) if self._widens else None,
            "FP4_BLOCK": block,
            "SCALE_TILE": scale_tile,
            "GROUP_SLOTS": next_power_of_2(problem.sizes[0] + 1) if problem.grouped else 0,
            **self._shortcuts(),
            "DESCRIPTORS": self._forms[0] is not None,
            "SPLIT": self._splits > 1,
            "PDL": self._pdl,
            "PTX": 10 * here.capability[0] + here.capability[1] if here.capability and block else 0,
        }
        return tuple(named[name] for name in multiply.arg_names if name in named)

    def _grid(self, meta: dict[str, Any]) -> tuple[int]:
        problem = self._problem
        down = cdiv(problem.M, meta["BM"])
        if problem.grouped:  # each group may end in a partial tile
            down += min(problem.sizes[0], problem.M)
        programs = down * cdiv(problem.N, meta["BN"]) * self._batches * self._splits
        return (min(programs, meta["RESIDENT"] * self._multiprocessors) if meta["RESIDENT"] else programs,)

    def run(self, epilogue: Any, inputs: tuple[Any, ...], out: torch.Tensor) -> None:
        a, b, block_scales = inputs[0], inputs[1], inputs[_BLOCK_SCALES]
        extras = tuple([inputs[extra.position] for extra in self._problem.extras])
        constants = tuple([tl.constexpr(inputs[position]) for position in self._problem.constants])
        if block_scales is not None:
            block_scales = block_scales.view(torch.uint8)
        if self._widens:
            a, b = a.view(torch.uint8), b.view(torch.uint8)
        parts = out.new_empty(self._parts_shape, dtype=torch.float32) if self._splits > 1 else None
        tensors = [
            form.of(x) if form else x
            for form, x in zip(self._forms, (a, b, out if parts is None else parts), strict=True)
        ]
        finishing = (extras, self._extra_strides, constants, *self._finishing, epilogue)
        self._launch(
            *tensors,
            block_scales,
            inputs[_OFFSETS],
            *self._arguments,
            *(finishing if parts is None else _UNFINISHED),
            **self._tile,
            **self._options,
        )
        if parts is not None:
            M, N, _, sizes = self._problem[:4]
            shape = M, N, self._splits, sizes, self._problem.out.strides
            options = {**self._options, "launch_pdl": True} if self._pdl else self._options
            grid = (self._batches * M * cdiv(N, _MERGE_WIDTH),)
            merge_splits[grid](parts, out, *shape, *finishing, self._pdl, _MERGE_WIDTH, **options)
