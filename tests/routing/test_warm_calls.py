"""The part of a routed call that is in C: what it does without Python, and that it keeps nothing."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch

import ferrule
from ferrule.codegen.definition import Generated
from ferrule.errors import OperandError
from ferrule.launch.layers import native
from ferrule.ops.direct import direct_calls
from ferrule.ops.table import TABLE
from ferrule.routing import refusals, route
from ferrule.routing.original import Overload
from ferrule.summary import Counts
from tests.launch.helpers import library_calls, python_calls

X = torch.arange(6.0).view(2, 3)


def enable(include):
    return ferrule.enable(include, device="cpu")


def route_of(name, overload, function=None):
    """Called directly, it takes the stand-in's tensors, which the dispatcher knows to be on the CPU."""
    return route.Route(name, Overload(overload), "CPU", function or TABLE[name].overloads[overload])


def refuse(*args, **kwargs):
    raise OperandError("never")


@pytest.mark.parametrize(
    ("name", "overload", "others", "keywords"),
    [
        ("add", "add.Tensor", [0.5], {}),
        ("add", "add_.Tensor", [0.5], {}),
        ("mean", "mean.dim", [[-1], True], {}),
        ("_to_copy", "_to_copy.default", [], {"dtype": torch.bfloat16}),
    ],
)
def test_a_warm_call_launches_without_python(gpu, name, overload, others, keywords):
    kernel, x = route_of(name, overload), gpu.tensor(4, 64)
    TABLE[name].overloads[overload](x, *others, **keywords)
    [expected], version = gpu.take(), x._version
    kernel(x, *others, **keywords)
    with python_calls() as calls:
        kernel(x, *others, **keywords)
    assert not library_calls(calls)
    assert [launch.name for launch in gpu.take()] == [expected.name] * 2
    assert (kernel.take_counts(), x._version) == (Counts(2), version)


def test_a_known_refusal_falls_back_without_python():
    z = X.cfloat()
    with enable("mul") as routing:
        expected = z * z
        with python_calls() as calls:
            result = z * z
        assert torch.equal(X * X, X.square())
    assert not library_calls(calls) and torch.equal(result, expected)
    assert (routing.summary()["mul"].routed, routing.summary()["mul"].fell_back) == (1, 2)


def test_keywords_keep_a_call_from_the_direct_operator():
    def program():
        x = X.clone()
        options = {"dtype": torch.float64, "memory_format": torch.contiguous_format}
        return x.add_(X, alpha=2), X.div(2, rounding_mode="floor"), X.sum(0, dtype=torch.int32), X.t().to(**options)

    expected = program()
    with enable(["add", "div", "sum", "_to_copy"]) as routing:
        torch.testing.assert_close(program(), expected, rtol=0, atol=0, check_stride=True)
    assert [counts.fell_back for counts in routing.summary().values()] == [0] * 4


def test_direct_operators_are_generated_ones():
    functions = [function for entry in TABLE.values() for function in entry.overloads.values()]
    operators = [operator for function in functions for operator in direct_calls(function).operators.values()]
    assert len(operators) > 100 and all(isinstance(operator._definition, Generated) for operator in operators)


def test_an_outline_has_dtypes_and_options_but_no_sizes_or_numbers():
    outline = route_of("add", "add.Tensor").outline
    assert outline(X, 1.0, [X], mode="floor") == outline(X[0], 2.0, [X[1]], mode="floor")
    different = [
        outline(X, 1.0),
        outline(X, 1),
        outline(X.double(), 1.0),
        outline(X[0, 0], 1.0),
        outline(X.to("meta"), 1.0),
        outline(X, [X]),
        outline(X, [X, X]),
        outline(X, {}),
        outline(X, dtype=torch.int8),
        outline(X, dtype=torch.int16),
        outline(X, device=torch.device("cpu")),
    ]
    assert len(set(different)) == len(different)


def test_a_copy_to_another_kind_of_device_is_refused_for_any_layout():
    error = OperandError("never")
    assert refusals.holds_for_any_layout((X, torch.device("cuda")), error)
    assert not refusals.holds_for_any_layout((X, torch.device("cpu")), error)


def test_an_interrupt_is_raised_and_leaves_routing_as_it_was(replace):
    def interrupted(x):
        raise KeyboardInterrupt

    replace("neg", "neg.default", interrupted)
    with enable(["neg", "mul"]) as routing:
        with pytest.raises(KeyboardInterrupt):
            X.neg()
        X * X
    assert torch.is_grad_enabled() and routing.summary() == {"mul": Counts(1)}


def test_reference_counts_are_steady():
    x, z, number, dims = X.clone(), X.cfloat(), len(X) / 7, [1]

    def faulty(*args, **kwargs):
        raise ZeroDivisionError

    def writing(x, other, out):
        torch._C._increment_version([out])
        return out

    update, mean = route_of("add", "add_.Tensor"), route_of("mean", "mean.dim")
    refusing, failing = route_of("mul", "mul.Tensor", refuse), route_of("mul", "mul_.Tensor", faulty)
    into = route_of("mul", "mul.out", writing)

    def exercise():
        update(x, number), mean(x, dims), into(x, number, out=x), refusing(x, number), refusing(z, number)
        for bad in (lambda: failing(x, number), lambda: refusing(x, x[0, :2])):
            with contextlib.suppress(ZeroDivisionError, RuntimeError):
                bad()

    exercise()
    watched = [x, z, number, dims, update, refusing, route.wrapping.wrap(number), *refusing._fallbacks]

    def counts():
        gc.collect(1)
        return [sys.getrefcount(each) for each in watched]

    exercise()
    before = counts()
    for _ in range(5):
        exercise()
    assert counts() == before


@pytest.mark.parametrize("error", [OperandError, torch.OutOfMemoryError])
def test_a_failed_call_does_not_keep_its_tensor(error):
    def failing(x):
        raise error("never")

    kernel, tensor = route_of("neg", "neg.default", failing), X.clone()
    alive = weakref.ref(tensor)
    gc.disable()  # a cycle would hold GPU memory until the next collection
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            kernel(tensor)
        del tensor
        assert alive() is None
    finally:
        gc.enable()


def test_a_dropped_route_frees_its_function():
    def function(x):
        return x

    alive, kernel = weakref.ref(function), route_of("neg", "neg.default", function)
    del function, kernel
    assert alive() is None


def test_a_route_that_was_never_initialized_refuses_calls():
    with pytest.raises(TypeError, match="not initialized"):
        native.Route.__new__(native.Route)(X)
