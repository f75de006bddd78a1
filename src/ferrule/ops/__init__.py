"""PyTorch's operators, by the same names, on generated kernels. docs/reference/operators.md lists them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ferrule.ops import (  # noqa: F401  (each adds to the table)
    activations,
    arithmetic,
    backwards,
    bits,
    comparisons,
    copies,
    derivatives,
    elementary,
    extremes,
    foreach,
    group_norms,
    inline,
    joins,
    losses,
    norms,
    padding,
    powers,
    random,
    reductions,
    rounding,
    row_derivatives,
    scans,
    scatter_gather,
    second_derivatives,
    softmaxes,
    special,
    statistics,
)
from ferrule.ops.linear_losses import linear_cross_entropy
from ferrule.ops.sorting import sort_and_topk  # noqa: F401  (it adds to the table)
from ferrule.ops.table import TABLE

_FUNCTIONS: dict[str, Callable[..., Any]] = {"linear_cross_entropy": linear_cross_entropy}  # it mirrors nothing
for _entry in TABLE.values():
    _FUNCTIONS |= (_functions := _entry.functions())
    inline.declare_all(_entry, _functions)
globals().update(_FUNCTIONS)
__all__ = sorted(_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
