"""Operators inside torch.compile, torch.export and dispatch modes."""

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import ferrule

from .layouts import assert_same
from .operators import add, eager_swiglu, sum_and_product, swiglu


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@ferrule.pointwise(promotion_methods=[(0, 1, "DEFAULT")])
@triton.jit
def shifted(x, amount, flip, MODE: tl.constexpr = "up"):
    x = x + amount if MODE == "up" else x - amount
    return tl.where(flip, -x, x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_graph_with_every_kind_of_argument(backend):
    def model(a, b, counter):
        total, product = sum_and_product(a.sin(), b, out1=torch.empty_like(a))
        add(counter, 2**40, out=counter)
        return shifted(add(total, product.t().contiguous().t()), 0.1, False, MODE="down") * 2

    a, b = torch.randn(2, 5, 6, dtype=torch.float64)
    counter = torch.zeros(2, dtype=torch.int64)
    expected = (a.sin() + b + a.sin() * b - 0.1) * 2
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for calls in (1, 2):
        torch.testing.assert_close(compiled(a, b, counter), expected, rtol=1e-12, atol=1e-12)
        assert counter.tolist() == [calls * 2**40] * 2


def test_dynamic_sizes_share_a_graph():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda a, b: add(add(a, b), a.shape[0]), backend=counter, fullgraph=True, dynamic=True)
    for rows, columns in [(4, 7), (9, 3), (6, 6)]:
        a, b = torch.randn(columns, rows).t(), torch.randn(columns)
        assert_same(compiled(a, b), a + b + rows)
        assert compiled(a, b).stride() == (a + b).stride()
    assert counter.frame_count == 1


def test_a_size_that_depends_on_the_data():
    x = torch.randn(20)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(lambda x: add(x[x > 0], 1), backend="aot_eager", fullgraph=True)
        assert_same(compiled(x), x[x > 0] + 1)


def test_forward_and_backward():
    a, b = torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    compiled = torch.compile(lambda a, b: swiglu(a * 2, b).sum(), backend="aot_eager", fullgraph=True)
    expected = torch.autograd.grad(eager_swiglu(a * 2, b).sum(), (a, b))
    torch.testing.assert_close(torch.autograd.grad(compiled(a, b), (a, b)), expected)


def test_operators_of_one_name_stay_apart():
    def make(amount):
        amount = tl.constexpr(amount)

        @ferrule.pointwise
        @triton.jit
        def raised(x):
            return x + amount

        return raised

    compiled = torch.compile(lambda operator, x: operator(x), backend="aot_eager", fullgraph=True)
    assert [compiled(make(amount), torch.zeros(1)).item() for amount in (1, 2)] == [1, 2]


def test_export_and_modes_see_the_call():
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return add(a, b)

    a, b = torch.randn(2, 3), torch.randn(3)
    add(a, b)
    for graph in (torch.export.export(Model(), (a, b)).module(), make_fx(Model())(a, b)):
        assert_same(graph(a * 2, b), a * 2 + b)
    with FakeTensorMode():
        assert add(torch.empty(4, 2).t(), torch.empty(4, dtype=torch.float64)).stride() == (1, 2)
    assert add(a.to("meta"), 1).is_meta


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_still_trains(strict):
    class Model(torch.nn.Module):
        def __init__(self, operator):
            super().__init__()
            self.weight, self.operator = torch.nn.Parameter(torch.linspace(-1, 1, 3)), operator

        def forward(self, x):
            return self.operator(x * self.weight, self.weight) + self.weight

    x = torch.randn(2, 3)
    exported, eager = torch.export.export(Model(swiglu), (x,), strict=strict).module(), Model(eager_swiglu)
    assert_same(*(torch.autograd.grad(model(x).sum(), model.weight)[0] for model in (exported, eager)))
    with pytest.raises(RuntimeError, match="has no backward"):
        make_fx(lambda x: add(x, 1))(x)(x.clone().requires_grad_()).sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_float_that_keeps_changing_shares_a_graph(backend):
    compiled = torch.compile(lambda x, rate: add(x, rate), backend=backend, fullgraph=True)
    x = torch.randn(3, dtype=torch.bfloat16)
    with torch._dynamo.config.patch(recompile_limit=3):
        for step in range(6):
            assert_same(compiled(x, step + 0.1), add(x, step + 0.1))


def test_constants_views_and_instances():
    @ferrule.pointwise
    @triton.jit
    def capped(handle, LIMIT: tl.constexpr):
        return tl.minimum(handle, LIMIT)

    def model(x, out, limit):
        capped(handle=x, LIMIT=limit, out=out[::2])
        capped.instantiate(1)(x, -torch.inf, out0=out[1::2])

    compiled, out = torch.compile(model, backend="aot_eager", fullgraph=True), torch.zeros(4)
    for limit in (2, 3, 4):
        compiled(torch.tensor([1.0, 9.0]), out, limit)
        assert out.tolist() == [1, -torch.inf, limit, -torch.inf]
    with pytest.raises(RuntimeError, match="'out0' would have to be resized"):
        torch.compile(lambda x: add(x, 1, out=x.new_empty(0)), backend="aot_eager", fullgraph=True)(out)
