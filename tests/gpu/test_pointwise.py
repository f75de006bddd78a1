import pytest
import torch

import ferrule
from ferrule.codegen.dtypes import FP8
from tests.codegen.layouts import assert_same, compare_with_eager
from tests.codegen.operators import add, copy, eager_swiglu, greater, mul, plus, sum_and_product, swiglu, where
from tests.codegen.test_buffers import flipped

pytestmark = pytest.mark.gpu


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


@pytest.mark.parametrize("batch", range(12))
def test_random_calls_equal_eager(batch):
    for seed in range(1000 + 12 * batch, 1012 + 12 * batch):
        compare_with_eager(seed, "cuda", most_elements=3_000_000, sizes=[1, 2, 3, 8, 17, 24, 64, 96, 256, 1001])


@pytest.mark.parametrize("shape", [(6000, 6016), (6004, 6000), (6001, 5999)], ids=str)
def test_a_large_transposed_operand(shape):
    a, b = normal(*shape, dtype=torch.bfloat16), normal(*reversed(shape), dtype=torch.bfloat16).t()
    assert torch.equal(add(a, b), a + b)


def test_every_row_past_2_to_the_31_elements():
    x = torch.zeros(4194305, 512, device="cuda", dtype=torch.float16)
    row = torch.arange(512, device="cuda", dtype=torch.float16)
    add(x, 1, out=x)
    result = add(x, row)
    assert torch.equal(result.amin(0), row + 1) and torch.equal(result.amax(0), row + 1)
    x[-1] = row
    result = add(result, x.view(512, -1).t(), out=result)
    assert torch.equal(result, x.view(512, -1).t() + (row + 1))


def test_a_small_view_whose_offsets_pass_2_to_the_31():
    memory = torch.zeros(2**32 + 2**20, device="cuda", dtype=torch.uint8)
    for shape, strides in [((3, 40), (2**31, 1)), ((40, 3), (1, 2**31))]:
        x, y = memory.as_strided(shape, strides), torch.arange(120, device="cuda", dtype=torch.uint8).view(shape)
        assert_same(add(y, 5, out=x), y + 5)
        assert_same(add(y, x), 2 * y + 5)


def test_scalars():
    x = normal(1000, dtype=torch.float64)
    for factor in (3.1415926, torch.tensor(3.1415926, dtype=torch.float64), torch.tensor(2**40), True):
        for _ in range(2):
            assert torch.equal(mul(x, factor), x * factor)
    assert torch.equal(add(x.long(), 2**62 + 1), x.long() + (2**62 + 1))
    assert greater(torch.tensor([2**64 - 1, 5], dtype=torch.uint64).cuda(), 2**63 + 1).tolist() == [True, False]


def test_storage_types():
    for dtype in FP8:
        codes = torch.arange(256, device="cuda", dtype=torch.uint8).view(dtype)
        assert_same(mul(codes, 1.7).float(), (codes.float() * 1.7).to(dtype).float())
    truth = normal(3000) > 0
    assert torch.equal(add(truth, truth.flip(0)), truth | truth.flip(0))
    x = normal(3000, dtype=torch.bfloat16)
    assert torch.equal(where(truth, x, 2), torch.where(truth, x, 2))
    assert torch.equal(add(torch._neg_view(x), 1), 1 - x)


def test_flip():
    x = normal(64, 72, 80)
    for axes in ([0], [2], [0, 1, 2]):
        assert torch.equal(copy(flipped(x, axes)), x.flip(axes))
        assert torch.equal(copy(flipped(x.mT, axes), out=torch.empty(64, 80, 72, device="cuda")), x.mT.flip(axes))


def test_a_bounded_grid_loops_and_small_tiles_write_in_place():
    operator, a = ferrule.pointwise(plus, config={"max_grid_size": 50, "max_tile_size": 16}), normal(200, 200)
    for b in (a + 1, a.t(), a[0]):
        x = a.clone()
        assert torch.equal(operator(x, b, out=x), a + b)


def test_tuned_tiles_leave_the_effect_of_one_call(warnings_logged):
    x, b = normal(2048, 2048), normal(2048, 2048).t()
    expected = x + b + 1
    with ferrule.settings(tune_generated=True):
        operator = ferrule.pointwise(plus)
        operator(operator(x, b, out=x), 1, out=x)
    assert torch.equal(x, expected)
    assert not warnings_logged()


def test_a_cuda_graph_and_a_side_stream():
    operator, a, b, graph = ferrule.pointwise(plus), normal(64, 100), normal(100), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # The first call compiles inside the capture, and the second is warm.
        result = operator(operator(a, b), b)
    a.normal_()
    graph.replay()
    assert torch.equal(result, a + b + b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        result = operator(a.fill_(1), b)
    torch.cuda.synchronize()
    assert torch.equal(result, b.expand(64, 100) + 1)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile_forward_and_backward(mode):
    def model(a, b, swiglu, pair):
        total, product = pair(a.detach(), b.detach())
        return (swiglu(a * 2, b) * total + product).sum()

    a, b = normal(32, 64).requires_grad_(), normal(64).requires_grad_()
    expected = torch.autograd.grad(model(a, b, eager_swiglu, lambda a, b: (a + b, a * b)), (a, b))
    torch._dynamo.reset()
    compiled = torch.compile(lambda a, b: model(a, b, swiglu, sum_and_product), fullgraph=True, mode=mode)
    for _ in range(4):
        torch.testing.assert_close(torch.autograd.grad(compiled(a, b), (a, b)), expected, rtol=1e-4, atol=1e-4)
