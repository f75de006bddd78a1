"""The distribution that transformers' processors give, and a chi-square test against it."""

import pytest
import torch

# Temperature, top-k, top-p and min-p.
OPTIONS = [
    (1.0, 0, 1.0, 0.0),
    (0.7, 5, 1.0, 0.0),
    (1.0, 0, 0.6, 0.0),
    (1.5, 0, 1.0, 0.2),
    (1.3, 12, 0.7, 0.0),
    (2.0, 40, 0.8, 0.3),
]


def expected(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    library = pytest.importorskip("transformers")
    processors = [library.TemperatureLogitsWarper(float(temperature))]
    processors += [library.TopKLogitsWarper(top_k)] if top_k else []
    processors += [library.TopPLogitsWarper(top_p), library.MinPLogitsWarper(min_p)]
    return library.LogitsProcessorList(processors)(None, logits.double().cpu()[None])[0].softmax(0)


def assert_follows(tokens, probs, bins=16):
    """Tokens are binned by rank and again by id. A correct sampler fails for one seed in 50,000."""
    counts = torch.bincount(tokens.cpu(), minlength=len(probs)).double()
    assert len(counts) == len(probs) and not counts[probs == 0].any(), "a filtered token was drawn"
    for order in (probs.argsort(descending=True), torch.arange(len(probs))):
        place = ((probs[order].cumsum(0) - probs[order] / 2) * bins).long().clamp(max=bins - 1)
        seen, wanted = (torch.bincount(place, each[order]) for each in (counts, probs * len(tokens)))
        seen, wanted = seen[wanted > 0], wanted[wanted > 0]
        statistic = ((seen - wanted) ** 2 / wanted).sum()
        freedom = statistic.new_tensor(max(len(seen) - 1, 1))
        assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-5, (seen, wanted)
