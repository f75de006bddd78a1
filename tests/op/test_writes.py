"""The contract of every operator that writes a tensor it is given: by `out=`, or in place."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ferrule import FerruleError
from ferrule.launch.launcher import Launcher
from tests.ops.selection import some

from .cases import seeded
from .forms import ALL, writing_forms


def copies(tensors):
    return [each.clone(memory_format=torch.contiguous_format) for each in tensors]


def bits(tensors):
    return [each.flatten().view(torch.uint8).tolist() for each in copies(tensors)]


def run(form, tensors):
    """The positions of the tensors that the call writes, by their version counters. None if it is refused."""
    versions, before = [each._version for each in tensors], bits(tensors)
    try:
        seeded(form.function, *tensors)
    except FerruleError:
        assert bits(tensors) == before, "it writes, and then raises"
        return None
    written = [at for at, each in enumerate(tensors) if each._version > versions[at]]
    changed = [at for at, each in enumerate(bits(tensors)) if each != before[at]]
    assert set(changed) <= set(written), "autograd would miss a write"
    return written


def check_gaps(form, at, expected):
    """An output with gaps between its elements gets the same values, and the gaps stay as they were."""
    tensors = copies(form.inputs)
    memory = torch.stack([tensors[at]] * 2, -1)
    tensors[at] = memory[..., 0]
    if run(form, tensors) is not None:
        torch.testing.assert_close(tensors, expected, equal_nan=True)
    assert bits([memory[..., 1]]) == bits([form.inputs[at]])


def check_repeated_elements(form, at):
    tensors = copies(form.inputs)
    tensors[at] = tensors[at].as_strided(tensors[at].shape, [0] * tensors[at].ndim)
    assert run(form, tensors) is None, "it writes many elements to one place"


def check_overlap(form, at, other):
    """The interpreter runs one block at a time and so hides a race. No launch may get both tensors."""
    tensors = copies(form.inputs)
    memory = tensors[at].new_empty(tensors[at].numel() + tensors[other].numel())
    for start, position in enumerate((other, at)):
        given = tensors[position]
        tensors[position] = memory[start : start + given.numel()].view(given.shape).copy_(given)
    with mock.patch.object(Launcher, "_interpret", autospec=True, side_effect=Launcher._interpret) as interpret:
        if run(form, tensors) is None:
            return
    for launch in interpret.call_args_list:
        addresses = {each.data_ptr() for each in tree_leaves(launch.args[4]) if hasattr(each, "data_ptr")}
        assert not {tensors[at].data_ptr(), tensors[other].data_ptr()} <= addresses, f"{at} overlaps {other}"


@pytest.mark.parametrize("name", ALL)
def test_given_outputs(name):
    for form, results in writing_forms(name):
        written = run(form, tensors := copies(form.inputs))
        assert written is not None
        if results is not None:
            torch.testing.assert_close([tensors[at] for at in written], results, equal_nan=True)
        large = [at for at, each in enumerate(tensors) if each.numel() > 1]
        is_list = "foreach" in name
        for at in some((at for at in written if at in large), 1 if is_list else 9, name):
            check_gaps(form, at, tensors)
            check_repeated_elements(form, at)
            others = (each for each in large if each != at and tensors[each].dtype == tensors[at].dtype)
            for other in some(others, 2 if is_list else 9, name):
                check_overlap(form, at, other)
