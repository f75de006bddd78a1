"""Matmul's backward: its values on both CPU back ends, what it keeps, and what it refuses."""

import random

import pytest
import torch
import triton

import ferrule
from ferrule import FerruleError, matmul, ops, quant
from tests.launch.helpers import python_calls
from tests.targets import pretending

from . import gradients
from .cases import BF16, Bench, silu


@pytest.fixture(autouse=True)
def on_torch():
    with ferrule.settings(cpu_backend="auto", mode="deterministic"):
        yield


@pytest.mark.parametrize("case", gradients.ALL)
def test_on_torch(case):
    case(Bench("cpu"))


@pytest.mark.parametrize("case", [gradients.a_linear_layer, gradients.groups])
def test_in_the_interpreter(case):
    with ferrule.settings(cpu_backend="interpreter"):
        case(Bench("cpu"))


def leaves(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("a_axes", "b_axes"), [("MK", "KN"), ("BMK", "KN"), ("K", "KN"), ("MK", "K"), ("BMK", "BKN"), ("MK", "BKN")]
)
def test_a_recorded_backward_is_right_for_new_sizes_and_layouts(a_axes, b_axes):
    rng = random.Random(0)
    for _ in range(25):
        sizes = {axis: rng.choice([1, 3, 4, 8]) for axis in "BMNK"}
        a, b, bias = leaves([sizes[axis] for axis in a_axes], [sizes[axis] for axis in b_axes], ())
        a, b = (x.mT.contiguous().mT if x.ndim > 1 and rng.random() < 0.5 else x for x in (a, b))
        a, b = rng.choice([(a, b), (a, b), (a.detach(), b), (a, b.detach())])
        wanted, grad = [x for x in (a, b, bias) if x.requires_grad], torch.randn_like(a @ b)
        for _ in range(3):
            found, expected = (torch.autograd.grad(y, wanted, grad) for y in (matmul(a, b, bias=bias), a @ b + bias))
            torch.testing.assert_close(found, expected)


def test_a_warm_backward_neither_runs_its_rule_nor_plans():
    x, weight = leaves((2, 4, 8), (6, 8))
    with ferrule.settings(cpu_backend="interpreter"):
        for _ in range(3):
            y = matmul(x, weight.T)
            with python_calls() as calls:
                y.backward(torch.ones_like(y))
        assert not [each for each in calls if each.co_filename.endswith(("gemm/gradients.py", "gemm/problems.py"))]
        with pytest.raises(FerruleError, match="epilogue that was fused"):
            matmul(x, weight.T, epilogue=silu).backward(torch.ones_like(y))


def test_a_frozen_weight_keeps_no_activations():
    kept, (x, weight) = [], leaves((4, 8), (6, 8))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        matmul(x, weight.detach().T)
        assert kept == [(8, 6)]
        matmul(x.detach(), weight.T)
        assert kept[1:] == [(4, 8)]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_weights_gradient_is_laid_out_as_the_weight(transposed):
    x, weight, experts = leaves((4, 8), (8, 8), (2, 8, 8))
    for b, offsets in ((weight, None), (experts, torch.tensor([1, 4]))):
        y = matmul(x, b.mT if transposed else b, offsets=offsets)
        assert torch.autograd.grad(y.sum(), b)[0].is_contiguous()


def test_numbers_and_tensors_stand_for_each_other_as_in_a_kernel():
    a, b = leaves((3, 8), (8, 4))
    found = matmul(a, b, epilogue=ops.maximum, operands=(0.25,))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), a) for y in (found, (a @ b).clamp(min=0.25))))
    level = torch.zeros(4)
    torch.testing.assert_close(matmul(a, b, epilogue=ops.threshold, operands=(level, level)), (a @ b).relu())
    with pytest.raises(FerruleError, match=r"relu takes 0 operand\(s\), not 1"):
        matmul(a, b, prologue=ops.relu, prologue_operands=(1.0,))


def test_rows_of_no_group_reach_no_gradient():
    a, b, gain, scale = leaves((6, 8), (2, 8, 4), (8,), ())
    padded = a.detach().index_fill(0, torch.tensor([4, 5]), torch.nan)
    for options, leaf in [({"scale_a": scale}, scale), ({"prologue": ops.mul, "prologue_operands": (gain,)}, gain)]:
        results = (matmul(x, b, offsets=torch.tensor([1, 4]), **options) for x in (padded, a[:4]))
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in results))


def test_a_graph_with_a_prologue_or_a_norms_backward_serves_any_number_of_rows():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return matmul(x, b.detach(), prologue=ops.neg)

    def of_some_rows(x):
        return ops.rms_norm(x[x[:, 0] > 0], (8,), gain).sum()

    x, b, gain = leaves((20, 8), (8, 4), (8,))
    with ferrule.settings(cpu_backend="interpreter"):
        program = torch.export.export(
            Layer(), (torch.ones(3, 8),), dynamic_shapes=[{0: torch.export.Dim("rows", max=99)}]
        )
        torch.testing.assert_close(program.module()(x.detach()), -x @ b)
        compiled = torch.compile(of_some_rows, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), (x, gain)) for f in (compiled, of_some_rows)))


def test_second_derivatives():
    def penalty(function):
        a, b = leaves((3, 8), (8, 4))
        [slope] = torch.autograd.grad(function(a, b).sum(), a, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (a, b))

    found = penalty(lambda a, b: matmul(a, b, epilogue=ops.tanh))
    torch.testing.assert_close(found, penalty(lambda a, b: (a @ b).tanh()), rtol=1e-4, atol=1e-4)


def test_autocast_gives_fp32_gradients_of_a_bf16_product():
    found = []
    for layer in (lambda x, w: matmul(x, w.T, epilogue=ops.softplus), lambda x, w: ops.softplus(x @ w.T).to(BF16)):
        x, weight = leaves((4, 8), (6, 8))
        with torch.autocast("cpu", BF16):
            y = layer(x, weight)
        found.append((y, *torch.autograd.grad(y.sum(), (x, weight))))
    torch.testing.assert_close(*found, rtol=0.02, atol=0.03)


def test_compiled_gradients_are_eagers():
    def experts(x, norm, weights, bias):
        options = {"prologue": ops.rms_norm, "prologue_operands": (norm, 1e-6), "epilogue": ops.silu}
        return matmul(x, weights.mT, bias=bias, offsets=offsets, **options) @ weights[0]

    compiled, offsets = torch.compile(experts, backend="aot_eager", fullgraph=True, dynamic=True), torch.tensor([2, 3])
    for rows in (3, 5):
        inputs = leaves((rows, 8), (8,), (2, 6, 8), (2, 6))
        torch.testing.assert_close(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled, experts)))


@ferrule.pointwise
@triton.jit
def doubled(x):
    return 2 * x


def test_what_has_no_backward_says_so():
    (x, b), scale = leaves((2, 32), (32, 4), dtype=BF16), torch.tensor(2.0, requires_grad=True)
    packed = quant.FP4Tensor(*quant.fp4_quantize(b.detach().T.contiguous(), 2.0), scale)
    for result, subject in [
        (matmul(x, b, epilogue=silu), "epilogue that was fused into matmul has no backward"),
        (matmul(x, b, epilogue=doubled), "epilogue that was fused into matmul has no backward"),
        (matmul(x, b, prologue=doubled), "doubled has no backward"),
        (matmul(x, packed.T), "FP4Tensor's scale in matmul has no backward"),
        (matmul(x, b, out=torch.empty(2, 4)), "matmul has no backward for a tensor that it writes"),
    ]:
        with pytest.raises(FerruleError, match=subject):
            result.sum().backward()


def test_a_new_number_of_tokens_starts_no_tuning_of_the_weights_gradient():
    x, weight = leaves((1000, 256), (512, 256), dtype=BF16)
    with ferrule.settings(cpu_backend="interpreter"), pretending("sm_90") as launches:
        y = matmul(x, weight.T)
        torch.autograd.grad(y, weight, torch.empty_like(y))
    forward, *_, backward = (each.kernel._ferrule_options.buckets for each in launches if "K" in each.arguments)
    assert backward["K"].apply(1000) == 1024 and "K" not in forward
