"""Foreach operators (multi-tensor apply): lists of tensors of different sizes, in few launches."""
