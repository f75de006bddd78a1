"""When a reduction is tuned."""

import logging

import pytest
import torch

import ferrule
from ferrule.codegen.rows import tuning
from ferrule.compat import flashinfer
from tests.launch.helpers import library_calls, python_calls

from .operators import add, close, rescaled


@pytest.fixture(autouse=True)
def small_problems_count_as_large(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_ELEMENTS", 1000)
    monkeypatch.setattr(tuning, "PATIENCE", 3)


def test_a_recurring_problem_is_tuned_in_place_and_remembered(cache_dir, caplog, warnings_logged):
    def sources(operator, calls):
        caplog.clear()
        for _ in range(calls):
            expected = (x := torch.rand(2, 600)) * x.double().sum(1, keepdim=True)
            close(operator(x, dim=1, out=x), expected)
        return [word for word in ("tuned", "store") if any(word in each for each in caplog.messages)]

    caplog.set_level(logging.INFO, "ferrule")
    first, second = (ferrule.reduction(add, identity=0, then=rescaled) for _ in range(2))
    assert sources(first, 1) == [] and not (cache_dir / "tuning.db").exists()
    assert sources(first, 4) == ["tuned"]
    assert sources(second, 5) == ["store"] and not warnings_logged()


def test_an_engines_norm_never_stops_to_be_tuned(caplog):
    caplog.set_level(logging.INFO, "ferrule")
    for _ in range(6):
        flashinfer.rmsnorm(torch.rand(2, 600), torch.ones(600))
    assert not caplog.messages
    for _ in range(6):
        ferrule.ops.rms_norm(torch.rand(2, 600), (600,), torch.ones(600))
    assert any("tuned" in each for each in caplog.messages)


def test_a_new_shape_needs_no_python_meanwhile(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "PATIENCE", 200)
    total = ferrule.reduction(add, identity=0)
    *earlier, last = (gpu.tensor(rows, 512) for rows in range(128, 208, 16))
    for x in earlier:
        total(x, 1)
    with python_calls() as calls:
        total(last, 1)
    launches = gpu.take()
    assert not library_calls(calls) and len({each.binary for each in launches}) == 1
    assert [each.grid[0] for each in launches] == [32, 36, 40, 44, 48]


@pytest.mark.parametrize(
    ("rows", "settings"),
    [(1, {}), (8, {"mode": "deterministic"}), (8, {"mode": "frozen"}), (8, {"batch_invariant": True})],
)
def test_the_rules_tile_stays(gpu, rows, settings, warnings_logged):
    total, x = ferrule.reduction(add, identity=0), gpu.tensor(rows, 512)
    with ferrule.settings(on_compile="ignore", **settings):
        for _ in range(10):
            total(x, 1)
    launched = [each.binary for each in gpu.take()]
    assert launched == launched[:1] * 10 and not warnings_logged()
