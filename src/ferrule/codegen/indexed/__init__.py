"""Loads and stores through index tensors, with elementwise work between them."""
