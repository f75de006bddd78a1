import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ferrule
from ferrule.routing import route
from ferrule.summary import Counts
from tests.routing import scenarios
from tests.routing.scenarios import both, routed

X = torch.linspace(-1, 1, 6).view(2, 3)


def function(x):
    return torch.relu(x * x - 0.25) * x


def test_first_and_second_derivatives():
    scenarios.gradients("cpu")


def test_autocast():
    scenarios.autocast("cpu")


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x[0].mul_(X[1]),
        lambda x: torch.mul(X, X, out=x),
        lambda x: torch.mul(X, X, out=x.resize_(0)),
        lambda x: x.copy_(X),
        lambda x: x.zero_(),
        lambda x: torch.ops.aten.add_.Scalar(x, 2),
        lambda x: torch._foreach_add_([x], 1.0),
        lambda x: torch.abs(X, out=x),
        lambda x: x.clone(),
        lambda x: x + 1,
    ],
)
def test_versions_advance_as_without_routing(write):
    def program():
        x = torch.tensor(X.tolist())
        results = [write(x) for _ in range(2)]
        return x, x._version, [each._version for each in results if isinstance(each, torch.Tensor)]

    assert routed(both(program, "cpu"))


def test_each_of_several_outputs_advances_once(replace):
    def extremes(x, *, dim, min, max):
        return ferrule.ops.minimum(*x.unbind(dim), out=min), ferrule.ops.maximum(*x.unbind(dim), out=max)

    def program():
        outputs = torch.aminmax(X, dim=0, out=(torch.empty(3), torch.empty(0)))
        return tuple(outputs), [each._version for each in outputs]

    replace("add", "aminmax.out", extremes)
    assert both(program, "cpu", "add") == {"add": Counts(1)}


def test_overwriting_a_saved_tensor_is_still_caught():
    x = X.clone().requires_grad_()
    with ferrule.enable("all", device="cpu"):
        y = x * 2
        z = y * y
        y.add_(1)
        with pytest.raises(RuntimeError, match="is at version 1; expected version 0"):
            z.backward(X)


def test_inference_mode():
    def program():
        normal = X.clone()
        with torch.inference_mode():
            made = torch.mul(X, 2, out=(X + 1).add_(X))
            normal.add_(made)
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor outside InferenceMode"):
            made.add_(X)
        with torch.inference_mode():
            made.add_(X)
        return normal, normal._version, made.is_inference()

    assert both(program, "cpu", "add")["add"].routed == 4


@pytest.mark.parametrize(
    "transform", [torch.vmap, torch.func.jacrev, torch.func.functionalize, lambda f: torch.vmap(torch.func.jacrev(f))]
)
def test_function_transforms(transform):
    summary = both(lambda: transform(function)(X), "cpu")
    assert summary["mul"].routed and not summary["mul"].fell_back


def test_forward_mode_goes_to_pytorch():
    def program():
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(X.clone(), X.clone())).mul_(2)))

    assert list(both(program, "cpu")["mul"].fallbacks) == [route.DUAL]


def test_checkpointing():
    x = X.clone().requires_grad_()
    summary = both(lambda: torch.autograd.grad(checkpoint(function, x, use_reentrant=False), x, X), "cpu")
    assert summary["relu"] == Counts(2)


def test_a_dispatch_mode_sees_only_the_programs_operators():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    seen, z = [], X.cfloat()
    with ferrule.enable("all", device="cpu") as routing, Listing():
        X * 2, z * 0.375
    assert seen == ["aten.mul.Tensor"] * 2
    assert (routing.summary()["mul"].routed, routing.summary()["mul"].fell_back) == (1, 1)


def test_a_bypassed_dispatch_mode():
    def program():
        with TorchDispatchMode(), torch._C._DisableTorchDispatch():
            return (X * 2).mul_(X)

    assert both(program, "cpu")["mul"] == Counts(0, {route.BYPASSED: 2})


def test_a_default_device_does_not_reach_into_an_operator():
    z = X.cfloat()

    def program():
        with torch.device("meta"):
            return X * 2, z * 0.625

    assert both(program, "cpu")["mul"].routed == 1


def test_torch_compile_traces_no_kernel():
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    def skipped(x):
        return x * 3

    def broken(x):
        return torch.sin(torch.compiler.disable(skipped, recursive=False)(torch.cos(x)))

    def program():
        torch._dynamo.reset()
        return torch.compile(broken, backend=backend)(X)

    assert both(program, "cpu", "mul") == {"mul": Counts(1)}
    assert graphs == [[torch.cos], [torch.sin]] * 2


def test_a_compiled_backward():
    x = X.clone().requires_grad_()

    def program():
        torch._dynamo.reset()
        return torch.autograd.grad(torch.compile(function, backend="aot_eager", fullgraph=True)(x), x, X)

    assert {"mul", "relu"} <= routed(both(program, "cpu"))


def test_ferrules_own_entry_points_work_while_routed():
    @ferrule.autotune([ferrule.Config({"BLOCK": 8}), ferrule.Config({"BLOCK": 16})], ["n"])
    @triton.jit
    def double(x, n, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, at < n) * 2, at < n)

    def program():
        x = X.clone()
        double[(1,)](x, x.numel())
        return ferrule.ops.add(x, X), x

    with ferrule.enable("all", device="cpu"):
        actual = program()
    torch.testing.assert_close(actual, (X * 3, X * 2))
