"""The contract of every operator for tensors with no elements."""

import contextlib

import pytest
import torch

from ferrule import FerruleError, ops
from ferrule.launch import plans
from ferrule.op.inference import New
from ferrule.ops.table import TABLE
from tests.ops.harness import Trial

from .cases import OTHERS
from .forms import sample, self_contained, tensors_in

UNWRITTEN = 7


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """New memory is often zero, which is also the usual answer here."""

    def poisoned(tensor):
        tensor.data.fill_(UNWRITTEN)
        return tensor

    def allocator(device):
        return lambda shape, strides, dtype: poisoned(torch.empty_strided(shape, strides, dtype=dtype)), []

    allocate = New.allocate
    monkeypatch.setattr(plans, "allocator", allocator)
    monkeypatch.setattr(New, "allocate", lambda new, device: poisoned(allocate(new, device)))


def cuts(arguments):
    """For each size that occurs, a function that empties every axis of that size. So most calls stay valid."""
    listed = {size for each in arguments if isinstance(each, list) for size in each if isinstance(size, int)}
    for size in sorted({size for x in tensors_in(arguments) for size in x.shape} - {1} - listed):
        yield lambda x, size=size: x[tuple(slice(0 if each == size else None) for each in x.shape)]


@pytest.mark.parametrize("name", TABLE)
def test_the_library_answers_or_refuses_as_pytorch_does(name):
    trial = Trial(TABLE[name])
    for call in map(sample(name).map, cuts([*sample(name).args, sample(name).kwargs])):
        compared = trial.compared
        trial.forms(call)
        if trial.compared > compared and "backward" not in name and not name.endswith("_"):
            trial.gradients(call)
    trial.report()


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_operator_writes_all_of_its_results_or_gives_a_clear_error(name):
    function, arguments = self_contained(name)
    for cut in cuts(arguments):
        with contextlib.suppress(FerruleError):
            results = function(*(cut(each) if isinstance(each, torch.Tensor) else each for each in arguments))
            assert not any((each.float() == UNWRITTEN).any() for each in tensors_in(results))


def test_a_norms_backward_checks_its_statistics_before_aten_reads_them():
    x, empty = torch.ones(4, 6, requires_grad=True), torch.ones(4, 0)
    with pytest.raises(FerruleError, match=r"statistics must hold floats in the shape \(4, 1\)"):
        ops.native_layer_norm_backward(x, x, [6], empty, empty, None, None, [True, False, False])
