"""The contract of every operator under CUDA graph capture, on the stand-in driver."""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import ferrule
from ferrule import ops
from ferrule.launch.launcher import Launcher
from ferrule.ops.table import TABLE
from ferrule.tune.call import Call
from tests.bundles.pretending import pretend
from tests.ops.selection import some

from .cases import OTHERS
from .forms import ALL, self_contained, tensors_in

STREAM = 0xCA97
# These wait for the GPU: for its data, or for the size of their result.
_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_READS |= {"nonzero", "masked_select", "unique", "unique_consecutive", "bincount"}


def _is_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class Runtime(TorchFunctionMode):
    """Allocates on the stand-in as PyTorch would on a GPU, and lists the calls that a capture does not permit."""

    def __init__(self, standin):
        super().__init__()
        self.standin, self.illegal = standin, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        values = [*args, *kwargs.values()]
        to_gpu, tensors = any(map(_is_gpu, values)), tensors_in(values)
        from_gpu = any(each.is_cuda for each in tensors)
        to_host = from_gpu and name == "to" and any(str(each) == "cpu" for each in values if not torch.is_tensor(each))
        # A replay would copy from host memory that has since been freed.
        from_host = to_gpu and name in ("to", "tensor", "as_tensor") and not from_gpu
        across = name == "copy_" and args[0].is_cuda != args[1].is_cuda
        pins = name == "pin_memory" or kwargs.get("pin_memory")
        if self.standin.capturing and ((from_gpu and name in _READS) or to_host or from_host or across or pins):
            self.illegal.append(name)
        if not to_gpu or function is torch.device:
            return function(*args, **kwargs)
        args, kwargs = tree_map_only(_is_gpu, lambda _: "cpu", (args, kwargs))
        return tree_map_only(torch.Tensor, self.standin.to_gpu, function(*args, **kwargs))


@pytest.fixture
def placed(standin, monkeypatch):
    """A function that gives an operator's call on the stand-in."""

    def placed(name):
        with Runtime(standin):
            return self_contained(name, standin.to_gpu)

    pretend(standin, monkeypatch.setattr)
    return placed


def capture(standin, function, arguments, **settings):
    """The launches of a first call, for which nothing has been planned or tuned."""
    standin.take()
    standin.capturing, standin.streams[0], allocations = True, STREAM, standin.allocation_count
    with (
        ferrule.settings(**settings),
        mock.patch.object(Call, "launch", autospec=True, side_effect=Call.launch) as trial,
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        Runtime(standin) as runtime,
    ):
        function(*arguments)
    assert not runtime.illegal, f"not permitted in a capture: {runtime.illegal}"
    assert (trial.call_count, standin.allocation_count) == (0, allocations)
    return standin.take()


def without_compiling():
    return mock.patch.object(Launcher, "resolve", return_value=None)


@pytest.mark.parametrize("name", ALL)
def test_a_capture_neither_waits_nor_allocates_nor_tunes(name, standin, placed):
    function, arguments = placed(name)
    with without_compiling() as resolve:  # a tuner compiles its first config all the same
        launches = capture(standin, function, arguments, tune_generated=name in OTHERS)
    assert resolve.called or launches  # the fast path serves a kernel that an earlier test has loaded


@pytest.mark.parametrize("name", [*some(OTHERS, 3, "capture"), *some(TABLE, 3, "capture")])
def test_every_launch_goes_to_the_captured_stream(name, standin, placed):
    assert {each.stream for each in capture(standin, *placed(name))} == {STREAM}


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: ops.mul(x, ops.amax(x).item()),
        lambda x: ops.mul(x, torch.tensor([1.0, 2.0], device=x.device)),
        lambda x: ops.mul(x, x.new_empty(2).copy_(torch.ones(2))),
    ],
)
def test_a_faulty_operator_is_found(fault, gpu):
    with without_compiling(), pytest.raises(AssertionError, match="not permitted"):
        capture(gpu, fault, [gpu.tensor(2)])
