"""The library's backward formulas give PyTorch's gradients, and launch none of its kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ferrule import ops
from ferrule.ops.table import TABLE
from tests.op.cases import case

from .gradient_cases import CALLS, check_edges, compare
from .selection import some


@pytest.mark.parametrize("name", some(CALLS, 24, "edges"))
def test_at_the_edges(name):
    check_edges(name)


@pytest.mark.parametrize("name", some(CALLS, 12, "second order"))
def test_to_the_second_order(name):
    x, y = torch.rand(2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + (name == "acosh")
    compare(name, x, y, 2)


def test_digammas_gradient_has_every_digit():
    x = torch.linspace(0.05, 30, 200, dtype=torch.float64, requires_grad=True)
    [found] = torch.autograd.grad(ops.digamma(x).sum(), x)
    torch.testing.assert_close(found, torch.special.zeta(2, x.detach()), rtol=1e-14, atol=0)


# Besides views, these launch nothing, or only fill with zeros.
_FREE = {"promote_types", "empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros"}
# PyTorch has no derivative for the first six. The others are second derivatives of the norms.
_WITHOUT_RULES = """floor_divide heaviside silu_backward mish_backward logit_backward hardsigmoid_backward
    native_layer_norm_backward _fused_rms_norm_backward"""


class _Kernels(TorchDispatchMode):
    """Lists ATen's kernels. The work of ferrule's custom op, even in PyTorch on the CPU, is beneath this mode."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "aten" and not function.is_view:
            self.seen.add(function._opname)
        return function(*args, **kwargs or {})


def pytorchs_kernels(function, inputs):
    """Those of the backward, but for the sum by which autograd itself reduces the gradient of a broadcast input."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = [x for x in tree_leaves(function(*leaves)) if x is not None and x.requires_grad]
    grads = list(map(torch.ones_like, outputs))
    with _Kernels() as kernels:
        if outputs:
            torch.autograd.grad(outputs, [x for x in leaves if x.requires_grad], grads, allow_unused=True)
    return kernels.seen - _FREE - ({"sum"} if len({x.shape for x in inputs}) > 1 else set())


@pytest.mark.parametrize("name", [x for x in TABLE if not x.endswith("_") and x not in _WITHOUT_RULES.split()])
def test_no_backward_launches_a_kernel_of_pytorchs(name):
    accumulated = {"add"} if name == "glu_backward" else set()  # by autograd, since two kernels read the gate
    assert pytorchs_kernels(case(name).function, case(name).inputs) == accumulated


@pytest.mark.parametrize("order", [0, 1, 2, 3, -1, float("inf"), -float("inf")])
def test_nor_does_that_of_any_norm(order):
    assert not pytorchs_kernels(lambda x: ops.vector_norm(x, order), [torch.ones(3)])


def test_a_kernel_of_pytorchs_is_found():
    assert pytorchs_kernels(torch.sin, [torch.ones(3)]) == {"cos", "mul"}
