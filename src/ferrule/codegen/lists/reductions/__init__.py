"""Reductions of each whole tensor of some lists, in two launches."""
