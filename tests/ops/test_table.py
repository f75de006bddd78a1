"""Every entry of the table against eager PyTorch, in the interpreter."""

import dataclasses

import pytest
import torch

from ferrule.ops.table import TABLE

from . import samples
from .harness import Trial, is_skipped
from .selection import WHOLE, some


def _calls(entry, dtype):
    return samples.calls(entry, dtype) or samples.calls(entry, dtype, "cuda")


@pytest.mark.parametrize("name", TABLE)
def test_samples_and_errors(name):
    trial = Trial(TABLE[name])
    dtypes = list(dict.fromkeys(samples.dtypes(trial.entry, "cpu") + samples.dtypes(trial.entry, "cuda")))
    for dtype in dtypes if WHOLE else dtypes[:1]:
        calls = _calls(trial.entry, dtype)
        telling = [call for call in calls if samples.is_telling(call) and not is_skipped(trial.entry, call)]
        chosen = some(calls, 1, name)
        if not any(call is each for call in chosen for each in telling):
            chosen += some(telling, 1, name)
        for call in chosen:
            trial.forms(call)
    for dtype in some(dtypes, 1, name):
        trial.edges(_calls(trial.entry, dtype), dtype)
    trial.errors()
    trial.report()
    assert trial.compared


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("floor", "trunc"), ("maximum", "fmax"), ("sum", "mean"), ("argmax", "argmin"), ("log_softmax", "softmax")],
)
def test_a_wrong_operator_is_found(name, wrong, monkeypatch):
    monkeypatch.setitem(TABLE, name, dataclasses.replace(TABLE[name], function=TABLE[wrong].function))
    monkeypatch.setattr(Trial, "errors", lambda self: None)
    monkeypatch.setattr(samples, "dtypes", lambda entry, device: [torch.float32])
    with pytest.raises(AssertionError, match="differ"):
        test_samples_and_errors(name)


@pytest.mark.parametrize("name", [name for name, entry in TABLE.items() if entry.overloads])
def test_overloads(name):
    trial = Trial(TABLE[name])
    for overload in some(trial.entry.overloads, 3, name):
        before = trial.compared
        for dtype in (torch.float32, torch.int64):
            trial.overload(overload, dtype)
            if trial.compared > before and not WHOLE:
                break
        assert trial.faults or trial.compared > before, overload
    trial.report()


@pytest.mark.parametrize("name", some(TABLE, 25, "gradients"))
def test_gradients(name):
    trial = Trial(TABLE[name])
    calls = samples.calls(trial.entry, torch.float64)
    for call in some(calls if WHOLE else filter(samples.is_telling, calls), 1, name):
        trial.gradients(call)
    trial.report()
