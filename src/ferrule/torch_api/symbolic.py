"""Symbolic shapes. This imports SymPy, so import it only once a call is being traced."""

from torch._prims_common import compute_elementwise_output_strides
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, has_static_value, statically_known_true

__all__ = [
    "compute_elementwise_output_strides",
    "guard_or_false",
    "guard_scalar",
    "has_static_value",
    "statically_known_true",
]
