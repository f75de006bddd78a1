"""A bad call launches nothing, and its error names the kernel and the culprit."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton import knobs

import ferrule
from ferrule.errors import ArgumentError, DeviceError, GridError, LaunchError

from .helpers import scale

pytestmark = pytest.mark.versions


@pytest.fixture(params=["cold", "warm"])
def kernel(request, standin, x):
    kernel = ferrule.jit(scale)
    if request.param == "warm":
        kernel[(1,)](x, 64, 0.5)
        standin.take()
    return kernel


def refused(standin, error, launch, *words):
    """Twice, so that a refusal cannot leave behind an entry that serves the same call."""
    for _ in range(2):
        with pytest.raises(error) as caught:
            launch()
        assert [word for word in words if word not in str(caught.value)] == [], caught.value
    assert standin.take() == []


BAD_CALLS = {
    "missing": (lambda run, x: run(x, 64), "factor"),
    "unknown": (lambda run, x: run(x, 64, 0.5, BLOKC=16), "BLOKC"),
    "repeated": (lambda run, x: run(x, 64, 0.5, count=64), "count"),
    "too many": (lambda run, x: run(x, 64, 0.5, 16, 0), "5"),
    "string": (lambda run, x: run(x, "64", 0.5), "count"),
    "list": (lambda run, x: run(x, [64], 0.5), "count"),
    "numpy integer": (lambda run, x: run(x, np.int64(64), 0.5), "count"),
    "numpy array": (lambda run, x: run(x, 64, np.ones(2)), "factor"),
    "past 2^64": (lambda run, x: run(x, 2**64, 0.5), "count"),
    "below -2^63": (lambda run, x: run(x, -(2**63) - 1, 0.5), "count"),
    "complex tensor": (lambda run, x: run(x, 64, x.to(torch.complex64)), "factor"),
    "inside a tuple": (lambda run, x: run(x, (64, "a"), 0.5), "count"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_argument(standin, kernel, x, case):
    call, culprit = BAD_CALLS[case]
    refused(standin, ArgumentError, lambda: call(kernel[(1,)], x), "scale", culprit)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("count", value) for value in (2**31, -(2**31) - 1, 0.5, "a", (2, 3))),
        *(("factor", value) for value in (None, "a")),
        *(("target", value) for value in (0.5, -1, (2, 3))),
    ],
    ids=repr,
)
def test_value_does_not_fit_its_annotation(standin, x, name, value):
    @ferrule.jit
    def typed(target: tl.pointer_type(tl.float32), count: tl.int32, factor: float):
        pass

    good = {"target": x, "count": 16, "factor": 0.5}
    typed[(1,)](**good)
    standin.take()
    refused(standin, ArgumentError, lambda: typed[(1,)](**good | {name: value}), "typed", name)


def numbers(x, plain, pair, i32: tl.int32, u16: tl.uint16, u64: tl.uint64, real: float, at: tl.pointer_type(tl.int8)):
    pass


OVERFLOWS = {
    "2^64": ("plain", 2**64),
    "below -2^63": ("plain", -(2**63) - 1),
    "past floats": ("plain", 2**2000),
    "inside a tuple": ("pair", (2, 2**64)),
    "int32": ("i32", 2**31),
    "uint16": ("u16", 2**64),
    "uint64": ("u64", 2**64),
    "float": ("real", 2**1024),
    "address": ("at", 2**64),
    "negative address": ("at", -1),
}


@pytest.mark.parametrize("case", OVERFLOWS)
@pytest.mark.parametrize("path", ["interpreter", "cold", "warm", "observed", "tuned"])
def test_a_number_out_of_range_is_an_overflow_error_too(standin, x, path, case, monkeypatch):
    kernel, x = ferrule.jit(numbers), torch.zeros(1) if path == "interpreter" else x
    good = {"x": x, "plain": 2, "pair": (2, 3), "i32": 2, "u16": 2, "u64": 2, "real": 0.5, "at": 0}
    name, value = OVERFLOWS[case]
    if path == "tuned":
        kernel = ferrule.autotune([ferrule.Config({}, num_warps=n) for n in (1, 2)], [name])(kernel)
    if path == "observed":  # a launch hook sends the call through Triton's launcher
        monkeypatch.setattr(knobs.runtime, "launch_enter_hook", lambda metadata: None)
    if path == "warm":
        kernel[(1,)](**good)
        standin.take()
    for error in (ArgumentError, OverflowError):
        refused(standin, error, lambda: kernel[(1,)](**good | {name: value}), "numbers", f"argument '{name}")


def test_a_wrong_type_is_no_overflow_error(kernel, x):
    with pytest.raises(ArgumentError) as caught:
        kernel[(1,)](x, "64", 0.5)
    assert not isinstance(caught.value, OverflowError)


@pytest.mark.parametrize("place", ["cuda:1", "cpu", "meta"])
@pytest.mark.parametrize("in_tuple", [False, True])
def test_mixed_devices(standin, x, place, in_tuple):
    @ferrule.jit
    def copy(source, target):
        pass

    def wrap(tensor):
        return (tensor,) if in_tuple else tensor

    copy[(1,)](x, wrap(x))
    standin.take()
    other = standin.tensor(64, device=1) if place == "cuda:1" else torch.zeros(64, device=place)
    refused(standin, DeviceError, lambda: copy[(1,)](x, wrap(other)), "copy", "target", place)


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ((2**31,), ["2147483648", "2147483647"]),
        ((1, 65536), ["65536", "65535"]),
        ((1, 1, 65536), ["65536", "65535"]),
        ((2**70,), [str(2**70)]),
        (lambda meta: (1, 70000), ["70000", "65535"]),
        ((1.5,), ["1.5"]),
        ((1, 2, 3, 4), []),
        ((), []),
        (4, []),
    ],
)
def test_bad_grid(standin, kernel, x, grid, words):
    refused(standin, GridError, lambda: kernel[grid](x, 64, 0.5), "scale", *words)


def test_clusters_count_towards_the_grid_limit(standin, kernel, x):
    refused(standin, GridError, lambda: kernel[(2**30,)](x, 64, 0.5, 4096, num_ctas=2), "scale")


def test_error_in_a_grid_function_reaches_the_caller(standin, kernel, x):
    refused(standin, KeyError, lambda: kernel[lambda meta: (meta["TILE"],)](x, 64, 0.5), "TILE")


@pytest.mark.parametrize("device", [0, 1])
def test_driver_refuses(standin, kernel, device):
    x = standin.tensor(64, device=device)

    def launch():
        standin.fail_next_launch()
        kernel[(1,)](x, 64, 0.5)

    refused(standin, LaunchError, launch, "scale", "too many resources")
    assert standin.context_device() == 0
    kernel[(1,)](x, 64, 0.5)
    assert len(standin.take()) == 1
