"""PyTorch's `_foreach_` operators, in the interpreter."""

import math

import pytest
import torch

import ferrule
from ferrule import FerruleError, ops
from ferrule.ops.table import TABLE

from .lists import NAMES, compare_norms, compare_samples, compare_training, dtypes_of
from .selection import some


@pytest.mark.parametrize("name", NAMES)
def test_samples(name):
    for dtype in dict.fromkeys([torch.float32, *some(dtypes_of(name), 1, name)]):
        compare_samples(name, dtype, "cpu", lengths=[3], count=1)


@pytest.mark.parametrize("options", [{}, {"capturable": True, "amsgrad": True, "maximize": True}])
def test_adamw_and_clipping_need_no_others(options):
    compare_training("cpu", steps=2 if options else 1, **options)


@pytest.mark.parametrize("name", NAMES)
def test_every_form_that_aten_has_is_in_the_table(name):
    forms = {
        f"{function}.{schema.overload_name or 'default'}"
        for function in TABLE[name].functions()
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{function}")
        if not any(argument.is_out for argument in schema.arguments)
    }
    assert set(TABLE[name].overloads) == forms


def test_forms_that_the_samples_lack():
    a, b = [torch.rand(3), torch.rand(5)], [torch.rand(3), torch.rand(5)]
    calls = {
        "_foreach_pow": (0.9, a),
        "_foreach_addcmul": (a, b, b, torch.tensor([2.0, 3.0])),
        "_foreach_lerp": (a, b, torch.tensor(0.25)),
        "_foreach_sub": ([torch.arange(3)], torch.tensor(0.5, dtype=torch.float64)),
    }
    for name, args in calls.items():
        torch.testing.assert_close(getattr(ops, name)(*args), getattr(torch, name)(*args))


def test_empty_items_and_mixed_dtypes():
    items = [torch.randn(3), torch.ones(0, 2), torch.arange(4), torch.randn(2).half()]
    torch.testing.assert_close(ops._foreach_mul(items, 0.5), torch._foreach_mul(items, 0.5))


@pytest.mark.parametrize("ord", [0, 1, 2.0, 3.5, -1, math.inf, -math.inf])
def test_norms_of_every_order(ord):
    compare_norms(ord, "cpu", length=50)


@pytest.mark.parametrize("name", ["_foreach_norm", "_foreach_max"])
def test_gradients_of_reductions(name):
    leaves = [torch.tensor(values, requires_grad=True) for values in ([1.0, 3.0, 3.0], [math.nan, 2.0])]
    ours, theirs = (torch.autograd.grad(sum(getattr(module, name)(leaves)), leaves) for module in (ops, torch))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_clipping_is_wholly_routed():
    param = torch.zeros(2, requires_grad=True)
    param.grad = torch.tensor([3.0, 4.0])
    with ferrule.enable("all", device="cpu") as routing:
        norm = torch.nn.utils.clip_grad_norm_([param], 1.0, foreach=True)
    torch.testing.assert_close([norm, param.grad], [torch.tensor(5.0), torch.tensor([0.6, 0.8])])
    summary = routing.summary()
    assert all(summary[name].routed == 1 for name in ("_foreach_norm", "vector_norm", "_foreach_mul")), str(summary)


@pytest.mark.parametrize("name", ["_foreach_mul", "_foreach_mul_"])
def test_gradients(name):
    leaves = [torch.randn(size, requires_grad=True) for size in (3, 5, 3, 5)]

    def gradients(function):
        return torch.autograd.grad(torch.cat(function([x * 2 for x in leaves[:2]], leaves[2:])).sum(), leaves)

    torch.testing.assert_close(gradients(getattr(ops, name)), gradients(getattr(torch, name)))


WHOLE = [torch.ones(2), torch.ones(2, dtype=torch.int8)]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("_foreach_neg_", ([],)),
        ("_foreach_add_", (WHOLE, [1])),
        ("_foreach_add_", (WHOLE, 0.5)),
        ("_foreach_mul_", (WHOLE, torch.ones(2, dtype=torch.int8))),
        ("_foreach_sub_", (WHOLE, [1, True])),
        ("_foreach_pow_", (WHOLE, [2, -3])),
        ("_foreach_clamp_min_", (WHOLE, 1000)),
        ("_foreach_norm", (WHOLE,)),
        ("_foreach_norm", (WHOLE[:1], 2, torch.float16)),
        ("_foreach_norm", ([torch.ones(2), torch.ones(0)], math.inf)),
        ("_foreach_max", ([torch.ones(2), torch.ones(0)],)),
    ],
)
def test_what_pytorch_refuses_writes_nothing(name, args):
    with pytest.raises(RuntimeError):
        getattr(torch, name)([x.clone() for x in args[0]], *args[1:])
    with pytest.raises(FerruleError):
        getattr(ops, name)(*args)
    assert [x._version for x in WHOLE] == [0, 0]
