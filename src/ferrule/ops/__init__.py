"""PyTorch's operators, by the same names, on generated kernels. docs/operators.md lists them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ferrule.ops import (  # noqa: F401  (each adds its entries to the table)
    activations,
    arithmetic,
    backwards,
    bits,
    comparisons,
    copies,
    elementary,
    extremes,
    foreach,
    norms,
    powers,
    reductions,
    rounding,
    scans,
    softmaxes,
    special,
    statistics,
)
from ferrule.ops.table import TABLE

_FUNCTIONS = {name: function for entry in TABLE.values() for name, function in entry.functions().items()}
globals().update(_FUNCTIONS)
__all__ = sorted(_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
