"""PyTorch graphs, as generated kernels in one launch plan."""
