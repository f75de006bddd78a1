"""Sampling, against transformers' processors. tests/gpu/test_sampling.py runs these on a GPU, with many more draws."""

import itertools
import math

import pytest
import torch
import triton.language as tl

import ferrule
from ferrule import FerruleError
from ferrule.sampling import drawing, sample, sample_from_probs, softmax
from tests import targets
from tests.ops.selection import WHOLE, some
from tests.sampling.distributions import OPTIONS, assert_follows, expected

BACKENDS = ["torch", "triton"]
NAN, INF = math.nan, math.inf
ROWS = {
    "random": lambda x: x,
    "sorted": lambda x: x.sort().values,
    "tied": torch.round,
    "negative": lambda x: -x.exp(),
    "mostly masked": lambda x: x.where(x > 4, -INF),
}


def logits_of(vocabulary, seed=0, spread=2.0):
    return torch.randn(vocabulary, generator=torch.Generator().manual_seed(seed)) * spread


def drawn(function, row, count, *options, **keywords):
    return set(function(row.expand(count, -1), *options, seed=1, **keywords).tolist())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_pytorchs_back_end_follows_transformers(options):
    logits = logits_of(70)
    wanted, rows = expected(logits, *options), logits.expand(8000, -1)
    assert_follows(sample(rows, *options, seed=0, backend="torch"), wanted)
    probs = softmax(rows, options[0], backend="torch")
    assert_follows(sample_from_probs(3 * probs, *options[1:], seed=1, backend="torch"), wanted)


@pytest.mark.parametrize("options", some(OPTIONS, 1, "kernels"), ids=str)
def test_the_kernels_follow_transformers(options):
    logits = logits_of(200)
    assert_follows(sample(logits.expand(150 if WHOLE else 40, -1), *options, seed=0), expected(logits, *options), 4)


def check_filters(device, backend, count):
    """Each filter's edge falls between tokens of nearly equal probability, in one group and in several."""
    probs = torch.full((150,), 1e-4)
    probs[[149, 3, 4, 70, 100]] = torch.tensor([0.21, 0.20, 0.19, 0.18, 0.17])
    probs = probs.to(device)
    for options, joint, kept in [
        ((3,), False, {149, 3, 4}),
        ((0, 0.4), False, {149, 3}),
        ((0, 1.0, 0.93), False, {149, 3}),
        ((4, 0.5), False, {149, 3}),
        ((4, 0.5), True, {149, 3, 4}),
        ((0, 0.0), False, {149}),
        ((1,), False, {149}),
        ((0, 1.0, 1.0), False, {149}),
    ]:
        keywords = {"joint": joint, "backend": backend}
        draws = count if len(kept) > 1 else 2
        for function, *scores in some([(sample_from_probs, probs), (sample, probs.log(), 1.0)], 1, options):
            assert drawn(function, scores[0], draws, *scores[1:], *options, **keywords) == kept, (options, joint)


def check_ties(device, backend, count):
    logits = torch.full((100,), -3.0, device=device, dtype=torch.bfloat16)
    logits[[7, 40, 99]] = torch.tensor([-0.0, 0.0, 0.0], device=device, dtype=torch.bfloat16)
    assert drawn(sample, logits, count, 1.0, 2, 0.1, backend=backend) == {7, 40, 99}
    assert drawn(sample, logits, 2, 0.0, backend=backend) == {7}


def check_odd_rows(device, backend):
    rows = torch.tensor([NAN, -INF, NAN, -INF, 0.0, -1.0])[:, None].repeat(1, 67)
    rows[2, 66], rows[3, 35], rows[4, 50], rows[5, 9], rows[5, :9] = 1.0, 1e-30, INF, 3e38, -3e38
    rows = rows.to(device)
    for options in [(0, 1.0, 0.0), (5, 0.5, 0.1)]:
        for temperature in (0.0, 1e-45, 1.0):
            assert sample(rows, temperature, *options, backend=backend).tolist() == [0, 0, 66, 35, 50, 9]
        assert sample_from_probs(rows, *options, backend=backend).tolist() == [0, 0, 66, 35, 50, 9]
    odd = torch.tensor([NAN, INF, -INF, -1.0, 2.0, 0.0], device=device)
    for options in [(odd, 0, 1.0, 0.0), (1.0, odd.nan_to_num(0, 2**30, -5).int(), odd, odd.flip(0))]:
        assert sample(rows[2].expand(6, -1), *options, backend=backend).tolist() == [66] * 6
    wanted = torch.zeros_like(rows)
    wanted[[2, 3, 4, 5], [66, 35, 50, 9]] = 1
    torch.testing.assert_close(softmax(rows, backend=backend), wanted)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_edges_of_filters(backend):
    check_filters("cpu", backend, 12)
    check_ties("cpu", backend, 12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_odd_rows_and_options_give_a_token(backend):
    check_odd_rows("cpu", backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_row_has_its_own_options(backend):
    logits = logits_of(5 * 90, spread=0.01).view(90, 5).T
    temperature, top_k = torch.tensor([0, 1, 1, 1, 1.0]), torch.tensor([0, 1, 0, -1, 0])
    top_p, min_p = torch.tensor([1, 1, 0.001, 1, 1]), torch.tensor([0, 0, 0, 1, 0.0]).half()
    tokens = sample(logits, temperature, top_k, top_p, min_p, seed=0, dtype=torch.int32, backend=backend)
    assert tokens.dtype == torch.int32 and (tokens == logits.argmax(1)).tolist() == [True] * 4 + [False]
    indices = torch.tensor([4, 4, 1])
    assert torch.equal(sample(logits, torch.zeros(3), indices=indices, backend=backend), logits.argmax(1)[indices])


@ferrule.jit
def floor_of_top_k(out, logits, listed, k):
    """For 64 groups of 16 logits, read in tiles of 8 groups."""
    maxima = tl.max(tl.load(logits + tl.arange(0, 1024).reshape(64, 16)), 1)
    bounds = drawing._ordinal(tl.full((), -math.inf, tl.float32)), drawing._ordinal(tl.max(maxima))
    source = (logits, 0, 1), 0, 1024, listed, listed
    tl.store(out, drawing._score(drawing._top_k_floor(source, maxima, *bounds, k, False, 16, 128)))


@pytest.mark.parametrize(("k", "kind"), some(itertools.product((1, 5, 30, 200), ROWS), 5, "top-k"))
def test_top_k_is_exact(k, kind):
    logits, floor = ROWS[kind](logits_of(1024)), torch.empty(())
    floor_of_top_k[(1,)](floor, logits, torch.empty(64, dtype=torch.int32), k)
    assert torch.equal(logits > floor, (logits >= logits.topk(k).values[-1]) & (logits > -INF))


@pytest.mark.parametrize("backend", BACKENDS)
def test_softmax(backend):
    for vocabulary, dtype in [(1, torch.float32), (9001, torch.bfloat16)]:
        logits, temperature = logits_of(2 * vocabulary).view(2, -1).to(dtype), torch.tensor([0.5, 2.0])
        wanted = (logits.double() / temperature[:, None]).softmax(1).float()
        torch.testing.assert_close(softmax(logits, temperature, backend=backend), wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_seeds(backend):
    def tokens(**randomness):
        return tuple(sample(torch.zeros(3, 500), backend=backend, **randomness).tolist())

    with torch.random.fork_rng():
        torch.manual_seed(5)
        first, second = tokens(), tokens()
    assert tokens(generator=torch.Generator().manual_seed(5)) == first
    fixed = tokens(seed=2**63 + 1, offset=4)
    assert tokens(seed=torch.tensor([2**63 + 1], dtype=torch.uint64), offset=torch.tensor(4)) == fixed
    assert len({first, second, fixed, tokens(seed=2**63 + 1, offset=5), tokens(seed=2, offset=4)}) == 5


def test_no_rows():
    assert sample(torch.empty(0, 9)).shape == (0,) and softmax(torch.empty(0, 9)).shape == (0, 9)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"logits": torch.zeros(4)}, r"must be \[rows, vocabulary\]"),
        ({"logits": torch.zeros(2, 0)}, "vocabulary of 1 to"),
        ({"logits": torch.zeros(2, 4).double()}, "float64"),
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"top_p": NAN}, "top_p must be a number from 0 to 1"),
        ({"min_p": torch.zeros(3)}, "each of the 2 rows"),
        ({"top_k": 0.5}, "top_k must be a whole number"),
        ({"top_k": torch.ones(2)}, "'top_k' is float32"),
        ({"top_p": torch.ones(2, device="meta")}, "is on meta"),
        ({"offset": 1}, "either a generator, or a seed"),
        ({"generator": 3}, "must be a torch.Generator"),
        ({"seed": 1.5}, "seed must be a whole number or a tensor"),
        ({"dtype": torch.int8}, "int8"),
        ({"backend": "tritn"}, "Did you mean 'triton'"),
    ],
)
def test_a_refused_call_leaves_the_generator_alone(keywords, message):
    state = torch.get_rng_state()
    with pytest.raises(FerruleError, match=message):
        sample(**{"logits": torch.zeros(2, 4), **keywords})
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("target", some(targets.TARGETS, 1, "sampling"))
def test_the_kernels_compile(target):
    with targets.collecting(target) as launches:
        logits = torch.empty(2, 128_256, dtype=torch.bfloat16)
        sample(logits, torch.ones(2), 50, 0.9)
        softmax(logits)
    assert len(launches) == 4 and all(targets.fits(each.compile(target), target) for each in launches)
