"""What OpInfo's samples do not reach in the reductions, scans and norms."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ferrule import FerruleError, ops
from ferrule.errors import CompileError
from ferrule.ops.table import TABLE
from tests.codegen.rows.conftest import tiny_tiles  # noqa: F401
from tests.launch.helpers import library_calls, python_calls
from tests.op.test_cuda_graphs import Runtime
from tests.routing.scenarios import both

from . import rows, samples
from .harness import Trial
from .samples import Call
from .selection import some

aten = torch.ops.aten


@pytest.mark.parametrize("name", rows.FORWARDS)
def test_nan_infinities_and_ties(name):
    rows.check_awkward_rows(name, 20, "cpu")


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "logcumsumexp"])
def test_exponentials_of_every_order_of_extremes(name):
    values = [math.nan, math.inf, -math.inf, 0, 3e38, -3e38]
    for dtype in some([torch.float32, torch.float64], 1, name):
        x = torch.tensor(list(itertools.product(values, repeat=3)), dtype=dtype)
        assert_close(getattr(ops, name)(x, 1), getattr(torch, name)(x, 1), equal_nan=True)


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("name", some(rows.FORWARDS, 1, "long"))
def test_they_survive_a_row_that_is_cut_into_blocks(name):
    for dim in some((0, 1), 1, name):
        rows.check_awkward_rows(name, 150, "cpu", dim)


@pytest.mark.parametrize("name", some(rows.FORWARDS, 5, "degenerate"))
def test_empty_and_0_dim_tensors_and_bad_dims(name):
    trial = Trial(TABLE[name])
    for x in torch.ones(0, 3), torch.ones(3, 0), torch.ones(0, 0), torch.tensor([[math.inf]]):
        for call in some(rows.along_rows(name, x), 2, name):
            trial.forms(call)
    for dim in () if name.endswith("_norm") else (0, -1, 1, (), (0,), (0, 0)):
        for x in (torch.tensor(2.5), torch.ones(0), torch.arange(3.0))[: 3 if dim == () else 1]:
            trial.forms(Call((x, dim), {}))
    trial.report()


@pytest.mark.parametrize("name", some([name for name in rows.FORWARDS if name != "var_mean"], 5, "outputs"))
def test_an_output_of_another_dtype(name):
    trial = Trial(TABLE[name])
    for source, target in (torch.float32, torch.float64), (torch.float32, torch.int64), (torch.int32, torch.float32):
        call = rows.along_rows(name, (torch.arange(6).view(2, 3) * 0.75).to(source))[-1]
        if trial._takes_out():
            indices = (torch.empty(0, dtype=torch.int64),) * (name.removeprefix("cum") in ("max", "min"))
            out = (torch.empty(0, dtype=target), *indices) if indices else torch.empty(0, dtype=target)
            trial.compare(f"{name}.out", Call(call.args, {"out": out}), trial.entry.function, trial.eager)
    trial.report()


def test_integers_at_the_ends_of_their_range():
    for x in torch.full((2, 3), -(2**63)), torch.full((2, 3), 255, dtype=torch.uint8), torch.zeros(2, 3).bool():
        for name in some(["max", "min", "cummax", "cummin", "amax", "amin", "any"], 2, x.dtype):
            assert_close(getattr(ops, name)(x, 1), getattr(torch, name)(x, 1))


def test_a_variance_does_not_cancel_or_overflow():
    x = torch.stack([torch.arange(64.0) + 2**20, torch.full((64,), 1e30)])
    rows.close(ops.var(x, 1), x.double().var(1))


def test_max_gives_pytorchs_named_tuple_and_takes_two_tensors():
    x, y = torch.randn(2, 4, 5)
    found = ops.max(x, dim=1, keepdim=True)
    assert type(found) is torch.return_types.max and found.indices.dtype == torch.int64
    assert_close((found, ops.max(x, y), ops.min(x, other=y)), (x.max(1, True), x.max(y), x.min(y)))
    with pytest.raises(FerruleError, match="with dim and keepdim"):
        ops.max(x, keepdim=True)


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [("softmax", (3, 9), 0), ("log_softmax", (3, 9), 0), ("layer_norm", (2, 3, 9), 2), ("rms_norm", (9,), 1)],
)
def test_first_derivatives_run_ferrules_backwards(name, shape, parameters, monkeypatch):
    monkeypatch.setattr("ferrule.ops.norms.functional", None)
    monkeypatch.setattr(torch, "softmax", None), monkeypatch.setattr(torch, "log_softmax", None)
    for dtype in some([torch.float32, torch.bfloat16, torch.float64], 1, name):
        rows.check_gradients(name, shape, dtype, "cpu", parameters)


@pytest.mark.parametrize("name", some(["softmax", "log_softmax", "layer_norm", "rms_norm", "var"], 2, "twice"))
def test_second_derivatives(name):
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    [call] = rows.along_rows(name, x)

    def twice(function):
        [first] = torch.autograd.grad(call(function).sin().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    assert_close(twice(TABLE[name].function), twice(Trial(TABLE[name]).eager))


def test_only_the_wanted_gradients_and_each_in_its_dtype():
    x, weight, bias = torch.randn(4, 6).bfloat16(), torch.randn(6), torch.randn(6, requires_grad=True)
    [found] = torch.autograd.grad(ops.layer_norm(x, (6,), weight, bias), bias, x)
    assert_close(found, x.float().sum(0))
    x.requires_grad_()
    grad = torch.randn(4, 6)
    assert_close(*(torch.autograd.grad(each(x, 1, torch.float32), x, grad) for each in (ops.softmax, torch.softmax)))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_the_result_of_a_norm_may_be_overwritten(name):
    x, grad = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    assert_close(*(torch.autograd.grad(getattr(each, name)(x, (4,)).relu_(), x, grad) for each in (ops, F)))


def test_half_to_float():
    x, grad = torch.randn(3, 7).half(), torch.randn(3, 7)
    y = TABLE["softmax"].overloads["_softmax.default"](x, 1, True)
    assert_close(y, x.float().softmax(1))
    expected = aten._softmax_backward_data(grad, y, 1, torch.float32).half()
    assert_close(ops._softmax_backward_data(grad, y, 1, torch.float16), expected)
    with pytest.raises(FerruleError, match="half_to_float is for float16"):
        TABLE["softmax"].overloads["_softmax.default"](grad, 1, True)


def test_a_scan_in_place_keeps_its_gradient():
    x = torch.randn(3, 4, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x * 2, 1).sum(), x) for each in (ops.cumprod_, torch.Tensor.cumprod_)))


def test_routed():
    rows.check_routing("cpu")


def test_a_routed_layer_norm_feeds_pytorchs_backward():
    x = torch.tensor([[1.0, -1.0], [-4.0, 4.0]], dtype=torch.bfloat16, requires_grad=True)
    summary = both(lambda: torch.autograd.grad(F.layer_norm(x, (2,), eps=0), x, x), "cpu", "layer_norm")
    assert summary["layer_norm"].routed == 1


@pytest.mark.parametrize("dynamic", some([False, True], 1, "dynamic"))
def test_under_torch_compile(dynamic):
    rows.check_compiled("cpu", "aot_eager", dynamic)


@pytest.mark.parametrize("name", some(rows.FORWARDS, 2, "tracing"))
def test_each_traces_whole(name):
    function = TABLE[name].function
    for call in some(rows.along_rows(name, torch.randn(3, 4)), 1, name):
        torch._dynamo.reset()
        compiled = torch.compile(lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, backend="aot_eager")
        assert_close(call(compiled), call(function))


@pytest.mark.versions
@pytest.mark.parametrize("name", some(rows.NAMES, 1, "compile"))
def test_it_compiles_for_a_gpu(gpu, name):
    entry, launches = TABLE[name], 0
    for dtype in some([torch.bfloat16, torch.float64, torch.int64, torch.bool], 4, name):
        calls = samples.made_up(entry, dtype)[:1] if "backward" in name else []
        for call in calls or some(rows.along_rows(name, torch.ones(3, 512, dtype=dtype)), 1, name):
            try:
                with Runtime(gpu):
                    call.map(gpu.to_gpu)(entry.function)
            except CompileError:
                raise
            except FerruleError:
                continue
            launches += len(gpu.take())
    assert launches >= 2


def test_the_common_calls_run_one_python_frame(gpu):
    x = gpu.tensor(8, 4)
    calls = [
        (TABLE["mean"].overloads["mean.dim"], (x, [-1], True), {}),
        (TABLE["softmax"].overloads["_softmax.default"], (x, -1, False), {}),
        (ops.sum, (x, 1), {}),
        (ops.softmax, (x, -1), {"dtype": x.dtype}),
    ]
    for function, args, kwargs in calls:
        function(*args, **kwargs)
        with python_calls() as seen:
            function(*args, **kwargs)
        assert len(library_calls(seen)) == 1, function
        assert len(gpu.take()) == 2


def test_a_list_of_dimensions_is_read_at_each_call():
    x, dims = torch.arange(6.0).view(2, 3), [0]
    assert ops.sum(x, dims).tolist() == [3, 5, 7]
    dims[0] = 1
    assert ops.sum(x, dims).tolist() == [3, 12]
    for _ in range(2):
        dims[0] = 1
        total = ops.sum(x.requires_grad_(), dims)
        dims[0] = 0
        assert torch.autograd.grad(total, x, torch.tensor([1.0, 2.0]))[0].tolist() == [[1] * 3, [2] * 3]
