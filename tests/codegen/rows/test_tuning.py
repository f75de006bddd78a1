"""When a reduction is tuned."""

import logging
import threading
import time

import pytest
import torch

import ferrule
from ferrule import ops
from ferrule.codegen.rows import tuning
from ferrule.compiler.compilation import Compilation
from ferrule.triton_api.binaries import Request
from ferrule.tune import config_selector
from ferrule.tune.family_cache import FamilyCache
from ferrule.tune.sweep import Sweep
from tests.launch.helpers import library_calls, python_calls
from tests.tune.test_modes import until

from .operators import add, close, rescaled


@pytest.fixture(autouse=True)
def small_problems_count_as_large(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_ELEMENTS", 1000)
    monkeypatch.setattr(tuning, "PATIENCE", 3)


def announced(caplog):
    return [word for word in ("(tuned", "(store") if any(word in each for each in caplog.messages)]


def test_a_recurring_problem_is_tuned_in_place_and_remembered(cache_dir, caplog, warnings_logged, monkeypatch):
    def call(operator):
        expected = (x := torch.rand(2, 600)) * x.double().sum(1, keepdim=True)
        close(operator(x, dim=1, out=x), expected)

    monkeypatch.setattr(config_selector, "_USES_OF_A_PATIENT_STAND_IN", 0)  # the interpreter is slow
    caplog.set_level(logging.INFO, "ferrule")
    first, second = (ferrule.reduction(add, identity=0, then=rescaled) for _ in range(2))
    call(first)
    assert not caplog.messages and not (cache_dir / "tuning.db").exists()
    for operator, source in ((first, "(tuned"), (second, "(store")):
        caplog.clear()
        until(lambda: announced(caplog), lambda operator=operator: call(operator))
        assert announced(caplog) == [source] and not warnings_logged()


def test_no_call_waits_for_the_store_or_the_compiler(gpu, monkeypatch):
    """The sweep compiles, and then stops, since the stand-in can time nothing."""

    def refuse_to_wait(owner, name, is_ready):
        def checked(self, *args, **kwargs):
            if threading.current_thread() is threading.main_thread() and not is_ready(self):
                waits.append(name)
            return method(self, *args, **kwargs)

        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, checked)

    waits, total, x = [], ferrule.reduction(add, identity=0), gpu.tensor(128, 512)
    total(x, 1)
    compiles, start = [], Compilation.__init__
    monkeypatch.setattr(Compilation, "__init__", lambda *args: compiles.append(None) or start(*args))
    refuse_to_wait(Request, "build", lambda request: request.in_memory() or request.on_disk())
    refuse_to_wait(Compilation, "finish", lambda compilation: compilation.future.done())
    for owner, name in ((FamilyCache, "__init__"), (FamilyCache, "history"), (Sweep, "run")):
        refuse_to_wait(owner, name, lambda _: False)

    def is_settled():
        with python_calls() as calls:
            for _ in range(30):
                total(x, 1)
        return not library_calls(calls)

    until(is_settled, lambda: None)
    assert not waits and len(compiles) > 1
    for rows in (127, 126, 125):  # the bucket's other sizes
        x = gpu.tensor(rows, 512)
        with python_calls() as calls:
            total(x, 1)
    assert not library_calls(calls)


def test_a_capture_runs_no_trials(gpu):
    total, x = ferrule.reduction(add, identity=0), gpu.tensor(128, 512)
    total(x, 1)
    gpu.capturing = True
    for _ in range(100):
        total(x, 1)
        time.sleep(0.005)
    launched = [each.binary for each in gpu.take()]
    assert launched == launched[:1] * 101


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


def test_a_tuner_that_a_general_plan_asked_for_serves_plain_calls(gpu):
    """The recording's tile is symbolic, and a tuner outlives it."""
    for rows, length in [(8, 1024), (8192, 8192), (512, 131072), (12300, 7000)]:
        ops.softmax(gpu.to_gpu(torch.empty(rows, length, dtype=torch.bfloat16)), 1)
        assert gpu.take()[-1].grid[0] == rows
