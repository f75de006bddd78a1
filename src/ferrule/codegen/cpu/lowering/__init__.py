"""From a kernel's description to an object file. Only this package imports Halide."""
