"""From its third call on, a tuner's config leads straight to its binary. Nothing may be missed on that path."""

import ctypes
import weakref

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.launch import tensors
from ferrule.torch_api import abi

from .helpers import define, python_calls, scale, used_tritons_launcher

pytestmark = pytest.mark.versions


def grid(meta):
    return (-(-meta["count"] // meta["BLOCK"]),)


def tuned(library, function, **values):
    return library.autotune([library.Config(values)], key=[])(library.jit(function))


@pytest.mark.parametrize(
    ("values", "passed"),
    [
        ({"BLOCK": 32}, {"count": 4096, "factor": 0.5}),
        ({}, {"factor": 0.5, "count": 4096}),
        ({"BLOCK": 32, "count": 48}, {"factor": 0.25}),
        ({"count": 1}, {"factor": 0.25, "BLOCK": 64}),
        ({"factor": 2.0}, {"count": 4096}),
    ],
    ids=["a constant", "a default", "a parameter", "a one", "the last parameter"],
)
def test_what_the_config_supplies(standin, values, passed):
    ours, stock = (tuned(library, scale, **values) for library in (ferrule, triton))
    for step in range(5):
        x = standin.tensor(64)
        arguments = {name: value + 16 * step if name != "BLOCK" else value for name, value in passed.items()}
        ours[grid](x, **arguments)
        stock[grid](x, **arguments)
        got, expected = standin.take()
        assert got == expected


def warm(kernel, standin, *args):
    for _ in range(4):
        kernel[(1,)](*args)
    return standin.take()[-1]


def test_edits_beneath_a_warm_tuner(standin, x):
    scope = define("def put(x, BLOCK: tl.constexpr):\n    tl.store(x, VALUE)\n", {"VALUE": tl.constexpr(1)})
    kernel = tuned(ferrule, scope["put"], BLOCK=32)
    first = warm(kernel, standin, x)
    scope["VALUE"] = tl.constexpr(2)
    second = warm(kernel, standin, x)
    kernel.fn = ferrule.jit(define("def put(x, BLOCK: tl.constexpr):\n    tl.store(x, 3)\n", {})["put"])
    third = warm(kernel, standin, x)
    assert len({first.binary, second.binary, third.binary}) == 3

    kernel.fn.add_pre_run_hook(lambda *args, **kwargs: None)
    with python_calls() as calls:
        kernel[(1,)](x)
    assert used_tritons_launcher(calls)


def test_a_link_keeps_no_tensor_alive(standin):
    kernel, x = tuned(ferrule, scale, BLOCK=32), standin.tensor(64)
    for _ in range(4):
        kernel[lambda meta: (meta["x"].numel(),)](x=x, count=64, factor=0.5)
    watched = weakref.ref(x)
    del x
    assert watched() is None


def test_tensors_are_read_in_python_where_torch_offers_no_accessors(standin, twins, monkeypatch):
    class Unreadable(type(standin.tensor(1))):
        pass

    monkeypatch.setattr(tensors, "accessors", lambda cls: None)
    for x in (standin.tensor(64), standin.tensor(64)[1:], standin.tensor(64, dtype=torch.float16)):
        twins.check(x.as_subclass(Unreadable), 64, 0.5)


@pytest.mark.parametrize("where", ["instance", "class", "base class"])
def test_a_run_that_is_overridden_after_warm_calls(standin, x, where):
    class Base(type(ferrule.jit(scale))):
        pass

    class Derived(Base):
        pass

    inner = Derived(scale)
    kernel = ferrule.autotune([ferrule.Config({"BLOCK": 32})], key=[])(inner)
    warm(kernel, standin, x, 64, 0.5)
    {"instance": inner, "class": Derived, "base class": Base}[where].run = lambda *args, **kwargs: "overridden"
    assert kernel[(1,)](x, 64, 0.5) == inner[(1,)](x, 64, 0.5) == "overridden"


def test_torchs_stream_getter_is_called_without_python(standin, x, monkeypatch):
    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
    def current_stream(device, stream):
        stream[0] = answers[0]
        return answers[1]

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", standin.driver.get_current_stream, raising=False)
    tensors.accessors(torch.Tensor)
    monkeypatch.setattr(abi, "address_of", lambda name: ctypes.cast(current_stream, ctypes.c_void_p).value)
    kernel, standin.streams[0] = ferrule.jit(scale), 48
    for answers in [(16, 0), (32, 0), (64, 1)]:  # noqa: B007
        kernel[(1,)](x, 64, 0.5)
    assert [launch.stream for launch in standin.take()] == [16, 32, 48]  # after a failure, Python's getter


def test_best_config_is_set_again_after_the_program_changes_it(standin, x):
    kernel = ferrule.autotune([config := ferrule.Config({"BLOCK": 16})], key=[])(ferrule.jit(scale))
    for edit in (id, id, id, lambda tuner: setattr(tuner, "best_config", None), lambda x: delattr(x, "best_config")):
        edit(kernel)
        kernel[(1,)](x, 16, 2.0)
        assert kernel.best_config is config
