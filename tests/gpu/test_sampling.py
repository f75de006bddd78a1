"""Sampling on a GPU: the distribution at real vocabularies, odd rows, seeds and CUDA graphs."""

import pytest
import torch

from ferrule.sampling import sample, sample_from_probs, softmax
from tests.sampling.distributions import OPTIONS, assert_follows, expected
from tests.sampling.test_sampling import check_filters, check_odd_rows, check_ties, logits_of

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
DRAWS = 10_000


@pytest.mark.parametrize(("vocabulary", "spread"), [(1000, 2.0), (50_257, 1.0), (128_256, 3.0), (262_144, 1.0)])
def test_each_row_follows_transformers(vocabulary, spread):
    """The rows of one batch take the options in turn. A top-k of 3,000 is more than there are groups."""
    logits, options = logits_of(vocabulary, spread=spread).to(DEVICE), [*OPTIONS, (1.0, 3000, 0.1, 0.0)]
    columns = [torch.tensor(each, device=DEVICE).repeat(DRAWS) for each in zip(*options, strict=True)]
    tokens = sample(logits.expand(DRAWS * len(options), -1), *columns, seed=0)
    for found, each in zip(tokens.view(DRAWS, -1).T, options, strict=True):
        assert_follows(found, expected(logits, *each))


def test_probabilities_follow_transformers():
    logits = logits_of(128_256, spread=3.0).to(DEVICE)
    for temperature, *filters in OPTIONS:
        probs = softmax(logits[None], temperature)
        torch.testing.assert_close(probs[0], (logits.double() / temperature).softmax(0).float(), rtol=5e-5, atol=0)
        assert_follows(
            sample_from_probs(probs.expand(DRAWS, -1), *filters, seed=1), expected(logits, temperature, *filters)
        )


def test_the_edges_of_filters():
    check_filters(DEVICE, "auto", 500)
    check_ties(DEVICE, "auto", 500)


def test_odd_rows_and_options_give_a_token():
    check_odd_rows(DEVICE, "auto")


def test_greedy_rows_past_2_to_the_31_elements():
    logits = torch.randn(8200, 262_144, device=DEVICE, dtype=torch.bfloat16)
    assert torch.equal(sample(logits, 0.0), logits.argmax(1))
    chosen = logits.gather(1, sample(logits, 1.0, 2)[:, None])[-64:]
    assert (chosen >= logits[-64:].topk(2).values[:, 1:]).all()


def test_replays_draw_what_eager_calls_would():
    logits, top_p = torch.randn(16, 128_256, device=DEVICE), torch.full((16,), 0.9, device=DEVICE)
    sample(logits, 0.8, 50, top_p)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = sample(logits, 0.8, 50, top_p)
    torch.manual_seed(3)
    wanted = [sample(logits, 0.8, 50, top_p) for _ in range(2)]
    assert not torch.equal(*wanted)
    torch.manual_seed(3)
    for each in wanted:
        graph.replay()
        assert torch.equal(tokens, each)
    top_p.zero_()
    graph.replay()
    assert torch.equal(tokens, logits.argmax(1))
