"""Sizes as expressions, for launch plans and exports: the expressions, and numbers and tensors that build them."""
