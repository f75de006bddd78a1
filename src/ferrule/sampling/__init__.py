"""Drawing tokens from logits or probabilities, without a sort. docs/sampling.md describes it."""

from ferrule.sampling.samplers import sample, sample_from_probs, softmax

__all__ = ["sample", "sample_from_probs", "softmax"]
