"""Indexing, `cat`, `stack` and `pad` on a GPU. test_ops.py runs their OpInfo samples."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ferrule
from ferrule import ops
from ferrule.ops.scatter_gather import add_rows
from tests.ops.indexing import CALLS, check_random_call, deterministic, with_gradients

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.float64, torch.uint8, torch.float16, torch.bool]


@pytest.mark.parametrize("name", CALLS)
def test_random_layouts_and_their_gradients(name):
    for seed in range(14):
        check_random_call(name, seed, DTYPES[seed % len(DTYPES)], DEVICE, ordered=seed % 2 == 0)


def _skewed(rows, count):
    """A few long segments and many short ones."""
    torch.manual_seed(0)
    return (rows ** torch.rand(count, device=DEVICE)).long().sub(1).clamp(max=rows - 1)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("width", [1, 24, 77, 1032])
def test_contended_sums_lose_no_term(width, ordered):
    index = _skewed(500, 20_000)
    input, source = (torch.randint(-9, 9, (rows, width), device=DEVICE).float() for rows in (500, len(index)))
    expected = input.index_add(0, index, source)
    with deterministic(ordered):
        assert torch.equal(ops.index_add(input, 0, index, source), expected)
        assert torch.equal(ops.scatter_add(input, 0, index[:, None].expand_as(source), source), expected)
        assert torch.equal(ops.index_put(input, (index - 500,), source, True), expected)


def test_deterministic_sums_repeat_and_the_last_store_wins():
    index = _skewed(500, 20_000)
    input, source = torch.zeros(500, 64, device=DEVICE), torch.randn(len(index), 64, device=DEVICE)
    with ferrule.settings(mode="deterministic"):
        first, *others = (ops.index_add(input, 0, index, source) for _ in range(5))
        stored = ops.index_put(input, (index,), source)
    assert all(torch.equal(first, each) for each in others)
    with deterministic():
        assert torch.equal(stored.cpu(), input.cpu().index_put((index.cpu(),), source.cpu()))


@pytest.mark.parametrize("by_frequency", [False, True])
def test_an_embeddings_gradient_is_summed_in_fp32(by_frequency):
    index, weight = _skewed(1000, 8192).view(8, -1), torch.randn(1000, 256, device=DEVICE).bfloat16()
    options = {"padding_idx": 1, "scale_grad_by_freq": by_frequency}
    expected = with_gradients(F.embedding, (index.cpu(), weight.cpu().double()), options)
    found = with_gradients(ops.embedding, (index, weight), options)
    assert_close([each.cpu().double() for each in found], expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "width", "count", "dtype"),
    [(2, 768, 20_001, torch.bfloat16), (5000, 77, 300_000, torch.float32), (70, 200, 13, torch.float64)],
)
def test_sums_of_wide_rows_lose_no_term_and_repeat(rows, width, count, dtype):
    index, terms = _skewed(rows, count), torch.randint(-9, 9, (count, width), device=DEVICE).float()
    add_rows(table := torch.ones(rows, width, device=DEVICE, dtype=dtype), index, terms.to(dtype))
    assert torch.equal(table, terms.new_ones(rows, width).index_add(0, index, terms).to(dtype))
    grad, embedded = torch.randn_like(terms, dtype=dtype), ops.embedding(index, table.requires_grad_())
    first, *others = (torch.autograd.grad(embedded, table, grad, retain_graph=True)[0] for _ in range(4))
    assert all(torch.equal(first, each) for each in others)
    exact = grad.new_zeros(rows, width, dtype=torch.float64).index_add(0, index, grad.double())
    assert_close(first.double(), exact, rtol=2**-8, atol=1e-3)


def test_many_tensors_at_every_alignment():
    whole = torch.randn(4000, device=DEVICE).bfloat16()
    for step in (8, 7):
        tensors = [whole[at * step : at * step + 8 * (at % 5)] for at in range(300)]
        assert torch.equal(ops.cat(tensors), torch.cat(tensors))
    matrices = [whole[at : at + 640].view(10, 64) for at in range(40)]
    assert torch.equal(ops.stack(matrices, 1), torch.stack(matrices, 1))


def test_a_cuda_graph_follows_its_indices():
    def step():
        rows = ops.cat([ops.embedding(index, weight), ops.pad(weight, (0, 0, 0, 200))], 1)
        return ops.index_put(weight.repeat(1, 2), (index,), rows, True)

    index, weight = _skewed(100, 300), torch.randn(100, 64, device=DEVICE)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    index.copy_(99 - index)
    graph.replay()
    assert torch.equal(captured, step())


def test_rows_past_2_to_the_31_elements():
    table = torch.zeros(2**21 + 3, 1024, dtype=torch.float16, device=DEVICE)
    index, rows = torch.tensor([2**21 + 2, 5, 2**21], device=DEVICE).int(), torch.rand(3, 1024, device=DEVICE).half()
    ops.index_put_(table, (index,), rows)
    ops.index_add_(table, 0, index, rows)
    ops.index_put_(table, (index,), 2 * rows, True)
    assert torch.equal(table[index], 4 * rows) and torch.equal(ops.embedding(index, table), 4 * rows)
    assert torch.equal(ops.cat([table, rows])[-4:], torch.cat([4 * rows[:1], rows]))
    assert torch.equal(ops.pad(table, (0, 0, 1, 0))[-1], 4 * rows[0])


@pytest.mark.parametrize(
    "call", ["embedding(index, x)", "index_add_(x, 0, index, x[:2] + 1)", "index_put_(x, (index,), x[:2] + 1, True)"]
)
def test_an_index_out_of_range_fails_a_device_assertion(call, run_python):
    source = f"""
        import torch
        from ferrule import ops

        x = torch.zeros(4, 8, device="cuda")
        for last in (3, 2**40):
            index = torch.tensor([0, last], device="cuda")
            ops.{call}
            torch.cuda.synchronize()
            print("passed", last, flush=True)
    """
    done = run_python(source, check=False)
    assert done.returncode and "device-side assert" in done.stderr
    assert "passed 3" in done.stdout and done.stdout.count("passed") == 1
    assert "an index is out of range" in done.stdout + done.stderr
