"""`sort` and `topk` on a GPU, at sizes that OpInfo's samples do not reach."""

import pytest
import torch
from torch.testing import assert_close

import ferrule
from ferrule import ops
from tests.ops import orders, samples

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
FLOATS = [torch.bfloat16, torch.float32, torch.float64]  # one for each form of a record


@pytest.mark.parametrize("dtype", samples.DTYPES, ids=str)
def test_every_dtype(dtype):
    for shape, k in [((301, 100), 8), ((37, 7), None), ((3, 5001), 50), ((3, 5001), None)]:
        x = orders.awkward(shape, dtype).to(DEVICE)
        for descending in (False, True):
            orders.check(x, k, descending=descending)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("length", "k"), [(128_256, 1), (151_936, 50), (50_257, 1000), (262_144, 20_000), (262_145, None), (2048, None)]
)
def test_long_rows(length, k, dtype):
    x = torch.cat([orders.adverse_rows(length, dtype), torch.randn(2, length).to(dtype)]).to(DEVICE)
    for descending in (False, True):
        orders.check(x, k, descending=descending)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.int32], ids=str)
def test_sorts_that_pytorchs_radix_sort_takes(dtype):
    """NaNs of both signs, and both zeros, keep their order and their bits."""
    for shape, dim in [((600_000,), 0), ((9, 70_001), 1), ((3000, 200), 0)]:
        x = orders.awkward(shape, dtype).to(DEVICE)
        for descending in (False, True):
            orders.check(x, None, dim, descending)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_any_dim_and_strides(dim):
    for x in orders.strided_views(orders.awkward((5, 3, 2500), torch.float32).to(DEVICE)):
        orders.check(x, min(2, x.shape[dim]), dim)
        orders.check(x, None, dim)


def test_rows_past_2_to_the_31_elements():
    x = torch.zeros(16_400, 131_072, device=DEVICE, dtype=torch.bfloat16)
    places = torch.arange(len(x), device=DEVICE)[:, None] * 7 + 1
    x.scatter_(1, places, 1)
    assert torch.equal(ops.topk(x, 2).indices, torch.cat([places, places * 0], 1))


def test_a_cuda_graph_follows_its_input():
    x, graph = torch.randn(4, 128_256, device=DEVICE), torch.cuda.CUDAGraph()
    ops.topk(x, 50), ops.sort(x)
    with torch.cuda.graph(graph):
        best, ordered = ops.topk(x, 50), ops.sort(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(best.indices, x.argsort(descending=True, stable=True)[:, :50])
        assert_close(ordered, x.sort(stable=True), rtol=0, atol=0)


def test_gradients_under_inductor():
    def route(library, x):
        return library.topk(x.softmax(1), 8).values * library.sort(x, 0).values[:, :8]

    x = torch.randn(64, 128, device=DEVICE, requires_grad=True)
    ours, theirs = torch.compile(lambda x: route(ops, x), fullgraph=True)(x), route(torch, x)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, theirs)))


def test_routing():
    x = torch.randn(16, 5000, device=DEVICE)
    expected = x.argsort(stable=True), x.topk(5).values
    with ferrule.enable("sorting", device=DEVICE) as routed:
        assert_close((x.argsort(stable=True), x.topk(5).values), expected, rtol=0, atol=0)
    assert {name: each.routed for name, each in routed.summary().items()} == {"sort": 1, "topk": 1}
