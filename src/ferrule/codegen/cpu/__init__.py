"""Generated operators on CPU tensors, compiled by Halide."""
