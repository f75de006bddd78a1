"""Every entry of the table against eager PyTorch, in the interpreter."""

import pytest
import torch

from ferrule.ops.table import TABLE

from . import samples
from .harness import ELEMENTWISE, Trial
from .selection import WHOLE, some


def _calls(entry, dtype):
    return samples.calls(entry, dtype) or samples.calls(entry, dtype, "cuda")


@pytest.mark.parametrize("name", TABLE)
def test_samples_and_errors(name):
    trial = Trial(TABLE[name])
    dtypes = list(dict.fromkeys(samples.dtypes(trial.entry, "cpu") + samples.dtypes(trial.entry, "cuda")))
    for dtype in dtypes if WHOLE else dtypes[:1]:
        for call in some(_calls(trial.entry, dtype), 1, name):
            trial.forms(call)
    for dtype in some(dtypes, 1, name):
        trial.edges(_calls(trial.entry, dtype), dtype)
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
            if trial.compared > before and not WHOLE:
                break
        assert trial.faults or trial.compared > before or trial.entry.group not in ELEMENTWISE, overload
    trial.report()


@pytest.mark.parametrize("name", some(TABLE, 25, "gradients"))
def test_gradients(name):
    trial = Trial(TABLE[name])
    for call in some(samples.calls(trial.entry, torch.float64), 1, name):
        trial.gradients(call)
    trial.report()
