import math
import sys
import threading
import time

import pytest
import torch
import triton

import ferrule
from ferrule.errors import CompileError, OperandError
from ferrule.routing import refusals, route
from ferrule.summary import Counts
from ferrule.torch_api import operators
from tests.routing import scenarios

X = torch.arange(4.0)


def enable(include):
    return ferrule.enable(include, device="cpu")


class Refusing:
    def __init__(self, error=OperandError):
        self.error, self.calls = error, 0

    def __call__(self, x, *args, **kwargs):
        self.calls += 1
        raise self.error(f"not for {getattr(x, 'shape', None)}")


def test_complex_lazy_zero_and_sparse_tensors():
    scenarios.fallbacks("cpu")


@pytest.mark.parametrize("number", [True, 3, 2**40, 2**63 + 1, 0.1, 0.0, -0.0, math.nan, 1e300, 2j])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_number_keeps_its_meaning(replace, number):
    """A 0-dim tensor of the number's own dtype would widen most of these."""
    dtypes = torch.bool, torch.uint8, torch.int32, torch.float16, torch.float64
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in [(), (2,)]]
    tensors = tensors[2:] if number == 2**63 + 1 else tensors  # bool and uint64 have no common dtype

    def program():
        return [repr((each.dtype, each.tolist())) for x in tensors for each in (x * number, torch.mul(number, x))]

    expected = program()
    replace("mul", "mul.Tensor", Refusing())
    with enable("mul") as routing:
        assert program() == expected
    assert routing.summary()["mul"].fell_back == len(expected)


def test_a_number_that_only_cpp_wraps(replace):
    replace("remainder", "remainder.Tensor", Refusing())
    x = torch.tensor(-7, dtype=torch.int8)
    with torch.inference_mode(), enable("remainder") as routing:
        result = x % 3
    assert (result.dtype, result.item(), routing.summary()["remainder"].fell_back) == (torch.int8, 2, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.long().add_(0.5),
        lambda x: x[:1].expand(4).mul_(x),
        lambda x: torch.add(x[:3], 1, out=x[1:]),
        lambda x: x.bool() - x.bool(),
        lambda x: torch.div(x, x, rounding_mode="up"),
        lambda x: x.flip(2),
    ],
)
def test_errors_are_pytorchs(call):
    x = X.clone()
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(x)
    with enable("all") as routing, pytest.raises(expected.type) as actual:
        call(x)
    assert (actual.type, str(actual.value), actual.value.__context__) == (expected.type, str(expected.value), None)
    assert torch.equal(x, X) and torch.is_grad_enabled()
    assert [reason for counts in routing.summary().values() for reason in counts.fallbacks] == [route.INVALID]


def test_an_invalid_call_does_not_divert_the_valid_ones_like_it():
    x = X.clone()
    with enable("add") as routing:
        with pytest.raises(RuntimeError):
            torch.add(x[:3], 1, out=x[1:])
        torch.add(X[:3], 1, out=x[1:])
    assert routing.summary() == {"add": Counts(1, {route.INVALID: 1})}


@pytest.mark.parametrize(("error", "attempts"), [(OperandError, 3), (CompileError, 2)])
def test_a_refusal_is_remembered(replace, error, attempts):
    """One that may depend on the layout holds for that layout, and a failed compile for the dtypes."""
    replace("neg", "neg.default", refusing := Refusing(error))
    with enable("neg") as routing:
        for x in [X, X[:2], X.long()] * 3:
            assert x.neg().tolist() == [-each for each in x.tolist()]
    assert (refusing.calls, routing.summary()["neg"].fell_back) == (attempts, 9)


def test_refusals_and_reasons_are_bounded(replace, monkeypatch):
    monkeypatch.setattr(refusals, "MOST", 20)
    replace("neg", "neg.default", refusing := Refusing())
    with enable("neg") as routing:
        for size in [*range(30), 0]:
            torch.empty(size).neg()
    counts = routing.summary()["neg"]
    assert (refusing.calls, counts.fell_back, len(counts.fallbacks)) == (31, 31, route.MOST_REASONS + 1)


def test_a_kernel_that_fails_to_compile(replace):
    @ferrule.pointwise
    @triton.jit
    def broken(x):
        return x << x  # not for floats

    replace("neg", "neg.default", broken)
    with enable("neg") as routing:
        assert X.neg().tolist() == [0, -1, -2, -3]
    [reason] = routing.summary()["neg"].fallbacks
    assert "broken" in reason


def test_an_operators_own_fault_is_reported_and_never_repeats_a_write(replace, warnings_logged):
    replace("neg", "neg.default", Refusing(ZeroDivisionError))
    replace("abs", "abs.out", Refusing(ZeroDivisionError))
    replace("relu", "relu.default", Refusing(torch.OutOfMemoryError))
    with enable(["neg", "abs", "relu"]):
        assert X.neg().tolist() == [0, -1, -2, -3]
        with pytest.raises(ZeroDivisionError):
            torch.abs(X, out=torch.empty(4))
        with pytest.raises(torch.OutOfMemoryError):
            X.relu()
    [warning] = warnings_logged()
    assert "neg failed" in warning and "ZeroDivisionError" in warning


def test_what_an_operator_calls_is_pytorchs(replace):
    replace("mul", "mul.Tensor", lambda a, b: a * b + 1)
    with enable(["mul", "add"]) as routing:
        assert (X * 2).tolist() == [1, 3, 5, 7]
    assert routing.summary() == {"mul": Counts(1)}


def test_an_overload_that_decomposes_or_does_not_exist_is_left_alone(replace):
    replace("mul", "square.default", refusing := Refusing())
    replace("add", "add.from_the_future", refusing)
    x = X.clone().requires_grad_()
    with enable(["mul", "add"]):
        assert torch.autograd.grad(x.square(), x, X)[0].tolist() == [0, 2, 8, 18]
    assert not refusing.calls


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="this PyTorch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_names_are_never_lost_in_silence():
    named = torch.ones(4, names=["rows"])
    with enable("all"):
        with pytest.raises(RuntimeError, match="Named tensors"):
            X * named
        with ferrule.enable(exclude="mul", device="cpu"):
            assert (X * named).names == ("rows",)


@pytest.mark.parametrize(
    ("overload", "call"),
    [
        ("max.dim_max", lambda: torch.max(X.view(2, 2), 1, out=(torch.empty(0), torch.empty(0, dtype=torch.int64)))),
        ("sum.dim_IntList", lambda: X.view(2, 2).sum([0], dtype=torch.float64)),
        ("native_layer_norm.default", lambda: torch.native_layer_norm(X, [4], None, X, 1e-5)),
        ("_foreach_addcmul.ScalarList", lambda: torch._foreach_addcmul([X, X], [X, X], [X, X], [2, 0.5])),
        ("_to_copy.default", lambda: X.to("cpu", torch.float64, memory_format=torch.contiguous_format)),
    ],
)
def test_any_kind_of_argument_and_result_passes_through(replace, overload, call):
    expected = call()
    replace("add", overload, refusing := Refusing())
    with enable("add") as routing:
        results = call(), call()
    torch.testing.assert_close(results, (expected, expected), rtol=0, atol=0)
    assert (refusing.calls, routing.summary()["add"].fell_back) == (1, 2)


def test_other_threads_run_while_a_copy_falls_back():
    x, me, seen = torch.ones(1 << 22, dtype=torch.complex64), threading.get_ident(), threading.Event()
    deadline, interval = time.monotonic() + 20, sys.getswitchinterval()

    def watch():
        while sys._current_frames()[me].f_code.co_filename != operators.__file__ and time.monotonic() < deadline:
            time.sleep(0.001)
        seen.set()

    with enable("_to_copy") as routing:
        sys.setswitchinterval(60)  # so that the other thread runs only where this one lets go
        try:
            threading.Thread(target=watch).start()
            while not seen.is_set():
                x.to(torch.complex128)
        finally:
            sys.setswitchinterval(interval)
    assert routing.summary()["_to_copy"].fell_back and time.monotonic() < deadline
