"""Kernels for C++: `ferrule.export`, the bundles that it writes, and the lazy host."""
