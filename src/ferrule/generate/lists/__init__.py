"""Operators over lists of tensors of different sizes, in few launches."""
