"""A transformers decoder's prefill and decode step on ferrule's kernels, over the model's own parameters."""
