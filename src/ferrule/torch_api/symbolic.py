"""Symbolic shapes. This imports SymPy, so import it only once a call is being traced."""

from torch._prims_common import compute_elementwise_output_strides
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

__all__ = ["compute_elementwise_output_strides", "guard_scalar", "has_static_value"]
