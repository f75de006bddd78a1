"""How a captured graph runs: its node in autograd, its first call and its second shape."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointError, checkpoint

import ferrule
from benchmarks import fusion_cases
from ferrule.fusion import backend, precompiling, schedules
from ferrule.hardware.runtime import parse_target
from ferrule.launch.launcher import Launcher, make_request
from ferrule.op.plan_cache import PlanCache
from tests.launch.helpers import python_calls
from tests.ops.selection import some
from tests.targets import collecting


def with_a_metric(x, y):
    return (x * y).sum(), (x * 0).sqrt() + y.floor(), x.exp()


def in_pieces(x, y):
    first, second = (x.t() @ y).tanh().split([1, x.shape[1] - 1])
    return first * 2, second.log(), y.floor()


def with_views(x, y):
    hidden = x.sin()
    return hidden[0], hidden.t(), (y * 0).sqrt()


def with_a_write(x, y):
    torch.ops.aten.add_(COUNT, 1)
    return x.cos(), (y * 0).sqrt(), x + y


COUNT = torch.zeros(())
SEVERAL_OUTPUTS = [with_a_metric, in_pieces, with_views, with_a_write]


def gradients(function, used, rows=3):
    torch.manual_seed(0)
    inputs = [torch.rand(rows, 4, requires_grad=True) for _ in range(2)]
    outputs = function(*inputs)
    return torch.autograd.grad(sum(outputs[at].sum() for at in used), inputs, allow_unused=True)


@pytest.mark.parametrize("function", SEVERAL_OUTPUTS)
def test_an_unused_output_gives_no_gradient(function, captures):
    fused = ferrule.fuse(function)
    subsets = [each for count in (1, 2) for each in itertools.combinations(range(3), count)]
    for used in dict.fromkeys([(0,), *some(subsets, 1, function.__name__)]):
        assert_close(gradients(fused, used), gradients(function, used), equal_nan=True)
        count = len(captures)
        assert_close(gradients(fused, used, 5), gradients(function, used, 5), equal_nan=True)
        assert len(captures) == count


def test_a_subclass_gets_no_gradient_from_an_unused_output():
    x, y = (TwoTensor(torch.ones(2), torch.ones(2), requires_grad=True) for _ in range(2))
    ferrule.fuse(lambda x, y: (x * 2, y * 3))(x, y)[0].sum().backward()
    assert x.grad.a.tolist() == [2, 2] and y.grad is None
    assert ferrule.fuse(lambda x: x * 2).explain(x).forward[0].kind == "generated"


def test_an_effect_in_the_backward_keeps_its_gradient(capfd):
    class Loud(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            torch.ops.aten._print("backward")
            return grad * 2

    ferrule.fuse(Loud.apply)(x := torch.ones(2, requires_grad=True)).sum().backward()
    assert x.grad.tolist() == [2, 2] and capfd.readouterr().out == "backward\n"


def test_an_input_without_a_gradient_ends_the_backward():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    (made := y.exp()).sum().backward()  # which frees its graph
    ferrule.fuse(lambda a, b: a * b.detach())(x, made).sum().backward()
    assert_close(x.grad, made.detach())


def test_a_second_derivative_raises_even_if_no_input_is_saved():
    x, weight = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = ferrule.fuse(lambda x: (x @ weight).sin().sum())(x)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_close(slope, (x @ weight).cos() @ weight)
    with pytest.raises(ferrule.FerruleError, match="no second derivative"):
        torch.autograd.grad(x.sum() + slope.sum(), x)


def test_a_second_derivative_raises_for_a_graph_that_returns_a_view():
    x, weight = torch.ones(3, 2, requires_grad=True), torch.ones(2, 2)
    result, _ = ferrule.fuse(lambda x: ((x @ weight).sin(), x.t()))(x)
    with pytest.raises(ferrule.FerruleError, match="no second derivative"):
        torch.autograd.grad(result.sum(), x, create_graph=True)


@pytest.mark.parametrize("count", [1, 2])  # with the view, the node is AOTAutograd's
def test_hooks_may_change_the_strides_of_saved_tensors(count):
    def function(x, scale):
        return (x.t().view(-1).sin().cumsum(0) * scale, x[0])[:count]

    x, scale = torch.rand(3, 4).t().requires_grad_(), torch.rand(1).expand(12)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        results = [each(x, scale)[0].sum() for each in (ferrule.fuse(function), function)]
    assert_close(*(torch.autograd.grad(each, x) for each in results))


def test_a_checkpoint_is_not_recomputed_by_a_graph_that_saves_other_tensors():
    def function(x, weight):
        return (x @ weight).tanh() * x

    fused, weight = ferrule.fuse(function), torch.rand(3, 3, requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):  # which makes the checkpoint's inputs contiguous
        result = checkpoint(fused, torch.rand(3, 3).t().requires_grad_(), weight, use_reentrant=False)
    with pytest.raises(CheckpointError):
        result.sum().backward()


def test_a_checkpoint_may_be_recomputed_by_a_graph_for_other_sizes(captures):
    fused, x = ferrule.fuse(lambda x: x.exp().cumsum(0).sin()), torch.rand(3, 4, requires_grad=True)
    torch._dynamo.mark_static(x)
    result = checkpoint(fused, x, use_reentrant=False)
    torch.compiler.reset()
    fused(torch.rand(5, 6, requires_grad=True))
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (result, x.exp().cumsum(0).sin())))
    assert len(captures) >= 4


def test_inference_mode_with_grad_enabled_tracks_nothing():
    x = torch.ones(2, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        assert ferrule.fuse(lambda x: x * 2)(x).tolist() == [2, 2] and torch.is_grad_enabled()


def test_outputs_track_gradients_as_in_eager():
    def mixed(x):
        with torch.no_grad():
            frozen = x @ x
        return x.exp(), frozen, x > 0, x.shape[0] + 1

    x = torch.ones(2, 2, requires_grad=True)
    ours, theirs = ferrule.fuse(mixed)(x), mixed(x)
    assert [each.requires_grad for each in ours[:3]] == [True, False, False] and ours[3] == 3
    assert_close(*(torch.autograd.grad(each[0].sgn().sum(), x) for each in (ours, theirs)))  # a tangent with no memory
    assert not ferrule.fuse(torch.no_grad()(lambda x: x @ x))(x).requires_grad and torch.is_grad_enabled()
    with torch.no_grad():
        assert ferrule.fuse(torch.enable_grad()(lambda x: x @ x))(x).requires_grad


def test_a_transform_runs_eagerly_and_later_calls_are_still_fused():
    fused, x = ferrule.fuse(lambda x: (x * x).sum()), torch.ones(2)
    assert torch.func.grad(fused)(x).tolist() == [2, 2] and fused.explain(x).forward[0].kind == "generated"


def test_the_sign_of_a_zero_is_kept():
    def signed(x, zero, zeros):
        return torch.full_like(x, zero).cumprod(0), torch.full_like(x, 0.0).cumprod(0), 1 / (x * zeros[0])

    fused, x = ferrule.fuse(signed), torch.ones(1, requires_grad=True)
    for zeros in [(0.0, (0.0,)), (-0.0, (0.0,)), (0.0, (-0.0,))]:
        assert str(torch.cat(fused(x, *zeros)).tolist()) == str(torch.cat(signed(x, *zeros)).tolist())


def test_writes_that_a_graph_cannot_hold_run_eagerly():
    def first_row(x):
        x[0] += 1
        return x * 2

    for function, make in [
        (first_row, lambda: torch.ones(3).expand(2, 3)),
        (lambda x: x.t_() + 1, lambda: torch.eye(2, 3)),
    ]:
        ours, theirs = make(), make()
        assert_close((ferrule.fuse(function)(ours), ours), (function(theirs), theirs), check_stride=True)


def test_a_backward_that_pytorch_cannot_trace_runs_eagerly():
    fused, x = ferrule.fuse(lambda x, power: x**power), torch.full((2,), 2.0, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch says where its trace failed
        assert [torch.autograd.grad(fused(x, power).sum(), x)[0][0] for power in (3, 4, 0)] == [12, 32, 0]


def test_a_second_shape_plans_nothing_and_passes_none_of_aot_autograds_wrappers(monkeypatch):
    def scaled(x, weight):
        return F.softmax(x * weight, -1) @ weight[:, None].exp()

    fused = ferrule.fuse(scaled)

    def step(rows):
        fused(torch.ones(rows, 112, requires_grad=True), torch.ones(112, requires_grad=True)).sum().backward()

    step(112)  # as many as the columns, which must not become a condition
    monkeypatch.setattr(PlanCache, "generalize", lambda *_: pytest.fail("it was planned again"))
    with python_calls() as calls:
        step(104)
    assert not [each for each in calls if "runtime_wrappers" in each.co_filename or each.co_name == "compile_wrapper"]


@pytest.mark.parametrize("function", some(fusion_cases.CASES, 1, "rehearsed"))
def test_every_binary_is_requested_before_the_first_launch(function, monkeypatch):
    def key(launch):
        return make_request(*launch, parse_target("sm_90")).disk_key

    torch.compiler.reset()
    empty = torch.empty_strided  # no kernel runs to fill it
    inputs, requested = fusion_cases.inputs_of(function, 24, 256, torch.bfloat16), []
    monkeypatch.setattr(precompiling, "_is_wanted", lambda values: True)
    monkeypatch.setattr(precompiling, "start_workers", lambda inputs: None)
    monkeypatch.setattr(precompiling, "_compile", lambda launch: requested.append((len(launches), key(launch))))
    monkeypatch.setattr(torch, "empty_strided", lambda *args, **kwargs: empty(*args, **kwargs).zero_())  # for indices
    with collecting("sm_90") as launches:
        fusion_cases.values_and_gradients(ferrule.fuse(function), inputs)
    assert requested == [(0, key(each)) for each in launches] != []


def test_a_launch_finds_the_binary_that_a_worker_compiled(gpu, monkeypatch):
    x = torch.ones(3, 80)
    schedule = backend.fused_schedule(make_fx(lambda x: [(x * 7.25).sin() + 3], tracing_mode="fake")(x))
    precompiling.start(schedule, [x := gpu.to_gpu(x)])
    monkeypatch.setattr(Launcher, "check_frozen", lambda *_: pytest.fail("this process compiled it"))
    monkeypatch.setattr(torch, "empty_strided", lambda *args, dtype, **_: gpu.to_gpu(torch.empty(args[0], dtype=dtype)))
    schedules.plan_for(schedule)([x])
    assert len(gpu.take()) == 1
