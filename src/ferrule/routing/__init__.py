"""Routes PyTorch's operators to those of `ferrule.ops`."""
