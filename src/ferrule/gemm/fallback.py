"""A GEMM plan that holds for any sizes and strides. An export takes it for calls that are unlike its examples."""

import math
from typing import Any

import torch

from ferrule.gemm import spaces
from ferrule.gemm.planner import GemmPlan
from ferrule.gemm.problems import GemmProblem
from ferrule.gemm.template import multiply
from ferrule.op.layout import Ints, View, spread_strides
from ferrule.symbolic.symbols import is_symbol, require

# The tile height: a compromise between the tiles for one token and for a batch.
_ROWS = 64


def unmerged_strides(view: View, shape: Ints, kept: bool) -> Ints:
    strides = spread_strides(view, len(shape))
    return (*strides[: len(shape) - len(view.shape)], *view.strides) if kept else strides


class FallbackPlan(GemmPlan):
    """A plan with one config: the default of its search space, or the last if `smallest`."""

    def __init__(self, problem: GemmProblem, device: torch.device, *, smallest: bool) -> None:
        for size in (problem.M, problem.N, *problem.sizes):
            require(size > 0)
        self._smallest = smallest
        super().__init__(problem, device, with_descriptors=False)

    def _split_like(self) -> GemmProblem:
        """Split K as an eager call does, which folds a batch that shares b into M. The sums then round alike."""
        problem = self._problem
        if any(is_symbol(stride) or stride for stride in problem.b.strides[:-2]):
            return problem
        return problem._replace(M=problem.M * math.prod(problem.sizes), sizes=())

    def _rows(self) -> int:
        return _ROWS

    def _sums_tokens(self) -> bool:
        return False

    def _tuner(self, family: spaces.TileFamily) -> Any:
        return spaces.untuned(multiply, family, -1 if self._smallest else 0)

    def _specializations(self) -> dict[str, Any]:
        multiples = dict.fromkeys(("M_MULTIPLE", "N_MULTIPLE", "K_MULTIPLE"), 1)
        return {**multiples, "FEW_ROWS": False, "A_ALONG_K": False, "B_ALONG_K": False}
