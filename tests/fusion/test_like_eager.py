"""Where a captured graph could differ from eager: autograd's edges, writes after a call, and replaced functions."""

import gc
import os
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ferrule
from ferrule.fusion.backend import compile_graph
from tests.ops.selection import some


def chained(x, y, weight):
    total = x.sin() + y
    hidden = total * total
    return (hidden * weight).tanh() + total, total, y.exp(), hidden


def leaves(device):
    torch.manual_seed(0)
    return [torch.rand(3, 4, device=device, requires_grad=True) for _ in range(3)]


def an_unused_output_reaches_no_node(function, device):
    calls = []

    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            calls.append(grad)
            return grad * 2

    x, y, weight = leaves(device)
    outputs = function(Noted.apply(x), Noted.apply(y), weight)
    for each in (weight, *outputs):
        each.register_hook(calls.append)
    outputs[2].sum().backward()
    return calls, x.grad, y.grad, weight.grad


def hooks_see_and_change_the_whole_gradient(function, device):
    result, total, _, hidden = function(*(inputs := leaves(device)))
    seen = []
    total.register_hook(seen.append)
    hidden.register_hook(lambda grad: grad.clamp(max=0.3))
    (result.sum() + total.square().sum()).backward()
    return seen, [each.grad for each in inputs]


def a_gradient_is_retained(function, device):
    result, total, _, _ = function(*(inputs := leaves(device)))
    total.retain_grad()
    result.sum().backward()
    return total.grad, [each.grad for each in inputs]


def an_output_has_a_gradient_for_another(function, device):
    result, total, _, hidden = function(*(inputs := leaves(device)))
    loss = result.sum() + total.square().sum()
    requests = [hidden], [total, *inputs], inputs, inputs[2:]
    return [torch.autograd.grad(loss, each, retain_graph=True) for each in requests]


def outputs_that_share_nothing_have_a_pass_each(function, device):
    result, _, other, _ = function(*(inputs := leaves(device)))
    other.sum().backward()
    result.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        result.sum().backward()
    return [each.grad for each in inputs]


def a_checkpoint_is_read_in_parts(function, device):
    return a_gradient_is_retained(lambda *inputs: checkpoint(function, *inputs, use_reentrant=False), device)


def arguments_and_results_are_written_later(function, device):
    def block(x, y, weight):
        x, y = x + 1, y + 1
        result = function(x, y + 1, weight)[0]
        result += function(y + 2, y, weight)[0]
        y += result
        return y.sin().sum()

    found = []
    for run in [block] * 2 + [lambda *inputs: checkpoint(block, *inputs, use_reentrant=False)] * 2:
        found.append(torch.autograd.grad(run(*(inputs := leaves(device))), inputs))
    return found


USES = [
    an_unused_output_reaches_no_node,
    hooks_see_and_change_the_whole_gradient,
    a_gradient_is_retained,
    an_output_has_a_gradient_for_another,
    outputs_that_share_nothing_have_a_pass_each,
    a_checkpoint_is_read_in_parts,
    arguments_and_results_are_written_later,
]


@pytest.mark.parametrize("use", some(USES, 3, "uses"))
def test_autograd_has_eagers_edges(use):
    fused = ferrule.fuse(chained)
    assert_close(use(fused, "cpu"), use(chained, "cpu"))
    assert {step.kind for step in fused.explain(*leaves("cpu")).backward} == {"generated"}


def test_unwatched_outputs_share_one_backward_and_hold_no_cycle(captures):
    def function(x, y):
        return (total := x + y).sin(), total

    fused, (x, y, _) = ferrule.fuse(function), leaves("cpu")
    gc.disable()
    try:
        for run in (torch.autograd.backward, lambda *given: torch.autograd.grad(given[0], [x, y], given[1])):
            run(outputs := fused(x, y), [x, y])
        node = weakref.ref(outputs[1].grad_fn)
        del outputs
        assert node() is None
    finally:
        gc.enable()
    assert len(captures) <= 2
    assert_close(x.grad, (x + y).cos() * x + y)


@pytest.mark.parametrize(
    "function",
    [
        lambda count, x, y: (count.add_(1), x.sin(), y.cos()),
        lambda count, x, y: count.add_(1) * x * y.detach(),
        lambda count, x, y: (view := x.t(), view.sin()),
        lambda count, x, y: (*(halves := x.exp().chunk(2, -1)), halves[0].sin(), y.t()),
    ],
)
def test_a_graph_whose_node_would_have_other_edges_runs_eagerly(function):
    [step] = ferrule.fuse(function).explain(torch.zeros(()), *leaves("cpu")[:2]).forward
    assert step.kind == "torch" and "other edges than in eager" in step.reason


def test_views_that_are_only_returned_stay_out_of_the_graph():
    def function(x, y, weight):
        hidden = (x * weight).sin()
        return *hidden.chunk(2, -1), hidden.view(x.shape[0] * 2, -1).t(), y.t(), hidden.exp()

    def use(call):
        first, _, flat, _, last = call(*(inputs := leaves("cpu")))
        first.retain_grad()
        assert first._base is flat._base
        (first.square().sum() + flat.sum() + last.sum()).backward()
        return flat, first.grad, [each.grad for each in inputs]

    fused = ferrule.fuse(function)
    assert_close(use(fused), use(function))
    assert {step.kind for step in fused.explain(*leaves("cpu")).forward} == {"generated"}


def test_only_a_line_that_writes_keeps_getting_copies():
    fused = ferrule.fuse(lambda x: (x * 2).tanh() * 3)

    def saves_its_argument(writes):
        x = (leaf := torch.ones(4, requires_grad=True)) + 0
        if writes:
            x += (result := fused(x))
        else:
            result = fused(x)
        return result, x, leaf

    for writes, expected in [(False, False), (False, True), (True, False), (True, False), (False, True)]:
        result, x, leaf = saves_its_argument(writes)
        assert any(each.data_ptr() == x.data_ptr() for each in result.grad_fn.saved_tensors) == expected
        assert_close(torch.autograd.grad(result.sum(), leaf)[0], 6 / (2 * leaf).cosh() ** 2)


def test_a_weight_that_was_written_is_refused_as_in_eager():
    result = ferrule.fuse(lambda x: x.sin() * 2)(weight := torch.ones(2, requires_grad=True))
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"), [(torch.Tensor, "exp"), *some([(torch, "relu"), (F, "relu")], 1, "replaced")]
)
def test_a_replaced_function_is_applied_once(owner, name, is_captured):
    def function(x):
        return F.relu(x.exp())

    torch.compiler.reset()
    calls, x, original = (
        (ferrule.fuse(function), torch.compile(function, backend=compile_graph)),
        torch.ones(2),
        getattr(owner, name),
    )
    for call in calls * is_captured:
        call(x)
    with mock.patch.object(owner, name, lambda x: original(x) * 2):
        assert calls[0].explain(x).forward[0].reason.endswith(f".{name} has been replaced")
        assert_close(calls[0](x), function(x))
    assert calls[0].explain(x).forward[0].kind == "generated"
    with mock.patch.object(owner, name, lambda x: original(x) * 2):
        assert_close(calls[1](x), function(x))


def scaled(x, factor=2):
    return x * factor * float(os.environ.get("FUSED_FACTOR", "1"))


class Shift:
    def of(self, x):
        return x + 1


class Scaled(torch.nn.Tanh):
    def forward(self, x):
        return Shift().of(scaled(self.inner(x))) + super().forward(x)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_changed_method_hook_default_or_variable_takes_effect(is_compiled, monkeypatch):
    torch.compiler.reset()
    module, x = Scaled(), torch.ones(2)
    module.inner = type("Inherits", (torch.nn.Sigmoid,), {})()
    call = torch.compile(module, backend=compile_graph) if is_compiled else ferrule.fuse(module)
    for change in [
        lambda: None,
        lambda: monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: x * 3),
        lambda: monkeypatch.setattr(type(module.inner), "forward", lambda self, x: x * 5),
        lambda: monkeypatch.setattr(Shift, "of", lambda self, x: x - 1),
        lambda: monkeypatch.setenv("FUSED_FACTOR", "7"),
        lambda: module.inner.register_forward_hook(lambda module, inputs, output: -output),
        lambda: monkeypatch.setattr(scaled, "__defaults__", (4,)),
    ]:
        change()
        assert_close([call(x), call(x)], [module(x)] * 2)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_parameters_new_dtype_takes_effect(is_compiled):
    torch.compiler.reset()
    module, x = torch.nn.Linear(2, 2), torch.ones(2)

    def function(x):
        return module(x.to(module.weight.dtype))

    call = torch.compile(function, backend=compile_graph) if is_compiled else ferrule.fuse(function)
    for dtype in (torch.float32, torch.float64):
        module.to(dtype)
        assert_close([call(x), call(x)], [function(x)] * 2)
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_forward_mode_runs_eagerly():
    fused, x = ferrule.fuse(lambda x: x * x), torch.ones(2)
    fused(x)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(fused(forward_ad.make_dual(x, x))).tangent.tolist() == [2, 2]


@pytest.mark.parametrize("name", ["var", "std"])
def test_a_variance_with_no_degrees_of_freedom(name):
    def spread(x):
        return getattr(x, name)(-1, correction=2)

    fused = ferrule.fuse(spread)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for size in (3, 2, 4):
            x = torch.arange(2.0 * size).view(2, size).clone().requires_grad_()
            found = [(y := each(x), torch.autograd.grad(y.sum(), x)) for each in (fused, spread)]
            assert_close(*found, equal_nan=True)
