"""`ferrule.moe_route`, against `torch.topk` in float64."""

import itertools
import math

import pytest
import torch

import ferrule
from ferrule import FerruleError

BACKENDS = ["torch", "triton"]


def check_routes(shape, top_k, device, backend):
    generator = torch.Generator().manual_seed(0)
    logits, biases = (torch.randn(each, generator=generator).to(device) for each in (shape[::-1], shape[1:]))
    for scoring, renormalize, bias in itertools.product(("softmax", "sigmoid"), (False, True), (None, biases / 8)):
        scores = logits.T.double().softmax(1) if scoring == "softmax" else logits.T.double().sigmoid()
        best = (scores if bias is None else scores + bias).topk(top_k).indices
        wanted = scores.gather(1, best)
        wanted = wanted / wanted.sum(1, keepdim=True) if renormalize else wanted
        found = ferrule.moe_route(logits.T, top_k, scoring=scoring, renormalize=renormalize, bias=bias, backend=backend)
        torch.testing.assert_close(found, (best.int(), wanted.float()))


def check_odd_rows(device, backend):
    """The ids stay distinct and in range. A NaN is chosen first, so that it shows in the weights."""
    inf, nan = math.inf, math.nan
    logits = torch.tensor([[1, 2, 2, 1, 1], [-inf, -inf, -inf, 0, -inf], [0, 1, 2, 3, nan], [-inf] * 5], device=device)
    ids, weights = ferrule.moe_route(logits, 3, scoring="sigmoid", renormalize=True, backend=backend)
    assert ids.tolist() == [[1, 2, 0], [3, 0, 1], [4, 3, 2], [0, 1, 2]]
    assert weights[[1, 3]].tolist() == [[1, 0, 0], [0, 0, 0]] and weights[2].isnan().all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("shape", "top_k"), [((5, 60), 4), ((2, 3), 3), ((0, 4), 1)])
def test_routes(shape, top_k, backend):
    check_routes(shape, top_k, "cpu", backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_masks_and_nan(backend):
    check_odd_rows("cpu", backend)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.zeros(4)}, r"must be \[tokens, E\]"),
        ({"top_k": 5}, "from 1 to 4"),
        ({"scoring": "tanh"}, "no scoring 'tanh'"),
        ({"bias": torch.zeros(3)}, r"not \[E\] = \[4\]"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(FerruleError, match=message):
        ferrule.moe_route(**{"logits": torch.zeros(2, 4), "top_k": 2} | changes)
