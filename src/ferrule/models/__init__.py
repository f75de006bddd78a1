"""transformers models on fused kernels. Only `accelerating` can be imported without transformers."""
