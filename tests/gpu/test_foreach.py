from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ferrule
from examples.adamw import AdamW
from tests.codegen.lists import compare_with_eager
from tests.codegen.operators import add, mul, plus, where
from tests.codegen.rows.lists import check_lists, check_random_lists
from tests.codegen.rows.operators import peak, total
from tests.ops.lists import NAMES, compare_norms, compare_samples, compare_training, dtypes_of

pytestmark = pytest.mark.gpu


def normal(*sizes, dtype=torch.float32):
    return [torch.randn(size, device="cuda", dtype=dtype) for size in sizes]


def all_equal(got, expected):
    return len(got) == len(expected) and all(map(torch.equal, got, expected))


@pytest.mark.parametrize("batch", range(8))
def test_random_calls_equal_eager(batch):
    for seed in range(1000 + 3 * batch, 1003 + 3 * batch):
        compare_with_eager(seed, "cuda", most_elements=300_000, most_items=8)


@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_samples_in_every_dtype(name):
    for dtype in dtypes_of(name):
        compare_samples(name, dtype, "cuda", lengths=[4, 16], count=2)


@pytest.mark.parametrize("options", [{}, {"capturable": True, "amsgrad": True, "maximize": True}])
def test_pytorchs_adamw_and_clipping(options):
    compare_training("cuda", steps=3, **options)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_thousands_of_views_at_every_alignment_leave_the_gaps_alone(dtype):
    sizes = torch.randint(0, 10_000, (3000,), generator=torch.Generator().manual_seed(0)).tolist()
    memory, expected = (torch.zeros(sum(sizes), device="cuda", dtype=dtype) for _ in range(2))
    views, twins = ([part[:-3] for part in each.split(sizes)] for each in (memory, expected))
    numbers = [index % 50 for index in range(len(sizes))]
    for _ in range(2):
        add.foreach(views, numbers, out=views)
        torch._foreach_add_(twins, numbers)
    assert torch.equal(memory, expected)


def test_an_item_past_2_to_the_31_elements():
    tensors = [torch.zeros(size, device="cuda", dtype=torch.uint8) for size in (5, 2**31 + 2**20 + 3, 4099)]
    tensors[1][-1] = 7
    add.foreach(tensors, [1, 2, 3], out=tensors)
    assert [tuple(map(int, x[:-1].aminmax())) for x in tensors] == [(1, 1), (2, 2), (3, 3)]
    assert [int(x[-1]) for x in tensors] == [1, 9, 3]


def test_storage_types_and_a_bounded_grid():
    x = normal(5000, 3, 4096)
    masks, codes = [each > 0 for each in x], [each.to(torch.float8_e4m3fn) for each in x]
    assert all_equal(where.foreach(masks, x, 2.0), [each.where(each > 0, 2.0) for each in x])
    assert all_equal([each.float() for each in mul.foreach(codes, -1.0)], [-each.float() for each in codes])
    bounded = ferrule.pointwise(plus, config={"max_grid_size": 5, "max_tile_size": 16})
    expected = [1 - each for each in x]
    assert all_equal(bounded.foreach([torch._neg_view(each) for each in x], 1.0), expected)


def test_adamw_with_gradients_at_new_addresses_at_every_step():
    ours = [x.requires_grad_() for x in normal((300, 700), 700, (), 1, (64, 3, 3, 3), 100_003)]
    theirs = [x.detach().clone().requires_grad_() for x in ours]
    optimizers, kept = [AdamW(ours, lr=0.01), torch.optim.AdamW(theirs, lr=0.01, fused=True)], []
    for _ in range(10):
        torch.cuda._sleep(10_000_000)  # so that the host runs ahead of the tables that it has uploaded
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
            kept.append(a.grad)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_threads_on_side_streams_share_a_plan():
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = [torch.empty(size, device="cuda") for size in (5, 70_000, 1024)]
            torch.cuda._sleep(20_000_000)
            torch._foreach_zero_(tensors)
            for step in range(20):
                tensors = add.foreach(tensors, [float(number), float(step), 1.0])
            return [x.unique().tolist() for x in tensors]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[[20 * number], [190], [20]] for number in range(8)]


def test_a_cuda_graph_outlives_the_tables_of_later_calls():
    operator, graph = ferrule.pointwise(plus), torch.cuda.CUDAGraph()
    sizes = range(1, 3000, 10)
    tensors, [step] = normal(*sizes), normal(())
    with torch.cuda.graph(graph):  # The first call compiles inside the capture.
        operator.foreach(tensors, step, out=tensors)
        results = operator.foreach(tensors, [float(size) for size in sizes])
    for _ in range(3):
        step.normal_()
        expected = [x + step for x in tensors]
        others = normal(*sizes)
        operator.foreach(others, step, out=others)
        graph.replay()
        assert all_equal(tensors, expected)
        assert all_equal(results, [x + size for x, size in zip(expected, sizes, strict=True)])


@pytest.mark.parametrize("ord", [2, 1.5])
def test_norms_of_several_chunks(ord):
    compare_norms(ord, "cuda", length=20_003)


def test_reductions_of_random_lists_equal_eager():
    for seed in range(2):
        check_random_lists(seed, "cuda", [torch.bfloat16], most_elements=300_000, most_items=3)
    check_lists(normal(1, 4096, 16_385, 100_003, (700, 300), 0, 2**25 + 2**20))


def test_reductions_of_thousands_of_views_are_exact_and_repeat():
    sizes = torch.randint(0, 40_000, (3000,), generator=torch.Generator().manual_seed(0))
    whole = torch.randint(-3, 4, (int(sizes.sum()),), device="cuda")
    running = torch.cat([whole.new_zeros(1), whole.cumsum(0)])
    expected = running[sizes.cumsum(0)] - running[sizes.cumsum(0) - sizes]
    assert torch.equal(torch.stack(total.foreach(whole.float().split(sizes.tolist()))).long(), expected)
    views = torch.randn(whole.shape, device="cuda").split(sizes.tolist())
    assert torch.equal(torch.stack(total.foreach(views)), torch.stack(total.foreach(views)))


def test_a_reduction_of_an_item_past_2_to_the_31_elements():
    tensors = [torch.zeros(size, device="cuda", dtype=torch.int8) for size in (5, 2**31 + 2**20 + 3)]
    tensors[0][3], tensors[1][9], tensors[1][-2] = 1, 6, 7
    assert [torch.stack(each).tolist() for each in peak.foreach(tensors)] == [[1, 7], [3, 2**31 + 2**20 + 1]]


def test_reductions_on_side_streams_and_in_a_graph():
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            found = [total.foreach([x * (number + step) for x in ones]) for step in range(5)]
            return [torch.stack(each).tolist() for each in found]

    sizes, graph = (5, 70_000, 1024), torch.cuda.CUDAGraph()
    ones = [torch.ones(size, device="cuda") for size in sizes]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        for number, found in enumerate(pool.map(work, range(4))):
            assert found == [[size * (number + step) for size in sizes] for step in range(5)]
    with torch.cuda.graph(graph):
        results = total.foreach(ones)
    for factor in (2, 3):
        torch._foreach_add_(ones, 1)
        total.foreach(normal(*sizes))
        graph.replay()
        assert torch.stack(results).tolist() == [size * factor for size in sizes]
