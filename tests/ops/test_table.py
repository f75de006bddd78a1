"""Every entry of the table against eager PyTorch, in the interpreter."""

import pytest
import torch

from ferrule.ops.table import TABLE

from . import samples
from .harness import ELEMENTWISE, Trial
from .selection import some


@pytest.mark.parametrize("name", TABLE)
def test_samples_and_errors(name):
    trial = Trial(TABLE[name])
    usual, *others = dict.fromkeys(samples.dtypes(trial.entry, "cpu") + samples.dtypes(trial.entry, "cuda"))
    for dtype in [usual, *some(others, 1, name)]:
        calls = samples.calls(trial.entry, dtype) or samples.calls(trial.entry, dtype, "cuda")
        for call in some(calls, 1, name):
            trial.forms(call)
        trial.edges(calls, dtype)
    trial.errors()
    trial.report()
    assert trial.compared or trial.entry.group not in ELEMENTWISE


@pytest.mark.parametrize("name", [name for name, entry in TABLE.items() if entry.overloads])
def test_overloads(name):
    trial = Trial(TABLE[name])
    for overload in trial.entry.overloads:
        before = trial.compared
        for dtype in (torch.float32, torch.int64):
            trial.overload(overload, dtype)
            if trial.compared > before and not some([True], 0, name):
                break
        assert trial.faults or trial.compared > before or trial.entry.group not in ELEMENTWISE, overload
    trial.report()


@pytest.mark.parametrize("name", TABLE)
def test_gradients(name):
    trial = Trial(TABLE[name])
    for call in some(samples.calls(trial.entry, torch.float64), 1, name):
        trial.gradients(call)
    trial.report()
