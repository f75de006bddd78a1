"""What a process leaves behind when it ends during a trial."""

import faulthandler
import os
import signal
import time

import pytest
import torch

import ferrule
from ferrule.store.current import current_store
from ferrule.store.records import Problem, Timing
from ferrule.tune import crash_log
from ferrule.tune.call import Call
from ferrule.tune.candidates import config_text
from ferrule.tune.tuning_key import family_of

from .rig import Rig, largest

pytestmark = [pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork"), pytest.mark.usefixtures("either_store")]


def end_during(block, end, n=40):
    """Tune in a child process, which calls `end` in the trial of this block."""
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            Rig(cost=lambda meta: end() if meta["BLOCK"] == block else largest(meta)).run(n)
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])


def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
    time.sleep(60)


@pytest.fixture(autouse=True)
def imported_before_forking():
    Rig().run(2)


def test_a_crash_is_named_and_skipped_for_every_key(warnings_logged, trials):
    end_during(64, os.abort)
    trials.clear()
    assert [Rig().run(40), Rig().run(41)] == [32, 32]
    with ferrule.settings(mode="frozen"):
        assert Rig().run(2) == 32
    assert all(config.kwargs["BLOCK"] != 64 for config in trials)
    [warning] = warnings_logged()
    assert "64" in warning and "crashed" in warning
    with ferrule.settings(retune=True):
        assert Rig().run(40) == 64
    assert Rig().run(42) == 64


def wait_for(word, cache_dir):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if any('"BLOCK":64' in (text := path.read_text()) and word in text for path in cache_dir.glob("trials/*")):
            break
        time.sleep(0.01)


@pytest.mark.parametrize(("word", "number"), [("hung", signal.SIGKILL), ("stuck", signal.SIGTERM)])
def test_a_hang_is_named_and_skipped(warnings_logged, cache_dir, monkeypatch, word, number):
    monkeypatch.setattr(crash_log, "_STUCK_SECONDS", 0.2 if word == "stuck" else 60)
    with ferrule.settings(trial_deadline=0.05):
        end_during(64, lambda: (wait_for(word, cache_dir), kill(number)))
    assert Rig().run(40) == 32
    assert "hung" in warnings_logged()[0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_slow_trial_that_is_asked_to_stop_is_not_blamed(warnings_logged, cache_dir, number):
    with ferrule.settings(trial_deadline=0.05):
        end_during(64, lambda: (wait_for("hung", cache_dir), kill(number)))
    assert (Rig().run(40), warnings_logged()) == (64, [])


def test_ctrl_c_in_a_slow_trial_blames_nothing(cache_dir, ctrl_c):
    def interrupted(meta):
        return (wait_for("hung", cache_dir), kill(signal.SIGINT)) if meta["BLOCK"] == 64 else largest(meta)

    with ferrule.settings(trial_deadline=0.05), pytest.raises(KeyboardInterrupt):
        Rig(cost=interrupted).run(40)
    assert Rig().run(40) == 64


def test_a_slow_trial_that_returns_is_not_blamed():
    with ferrule.settings(trial_deadline=0.01):
        assert Rig(cost=lambda meta: time.sleep(0.05) or largest(meta)).run(40) == 64
    assert Rig().run(41) == 64


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_ordinary_kill_blames_nothing_and_the_sweep_resumes(number, warnings_logged):
    for n in (40, 41):  # also when it happens again, some time later
        end_during(64, lambda: kill(number), n)
        rig = Rig()
        assert (rig.run(n), rig.take()) == (64, [64])
    assert warnings_logged() == []


def test_kills_in_a_row_blame_nothing_and_store_nothing(stored):
    for _ in range(3):
        end_during(64, kill)
    assert Rig().run(40) == 64
    assert stored("SELECT DISTINCT status FROM ferrule_timings") == [("timed",)]


def ban(reason, *sizes):
    rig = Rig()
    family = family_of(Call(rig.kernel, (torch.ones(1), torch.ones(1), 1), {}, None))
    names = [config_text(config) for config in rig.kernel.configs if config.kwargs["BLOCK"] in sizes]
    current_store().record(Problem.of_crashes(family), [Timing(name, "fatal", reason=reason) for name in names])


@pytest.mark.parametrize(
    ("reason", "winner"),
    [
        ("two runs in a row were killed during its trial", 64),
        ("it hung an earlier process", 64),
        ("the process died of SIGUSR1", 64),
        ("it broke the device in an earlier process: CUDA error: operation not permitted when stream is capturing", 64),
        ("it crashed an earlier process", 32),
        ("the process died of SIGSEGV", 32),
        ("it broke the device in an earlier process: CUDA error: an illegal memory access was encountered", 32),
    ],
)
def test_a_stored_ban_counts_only_if_the_config_was_its_cause(reason, winner):
    ban(reason, 64)
    assert Rig().run(40) == winner


@pytest.mark.parametrize("mode", ["tune", "background", "frozen", "deterministic"])
def test_bans_never_leave_nothing_to_run(mode):
    ban("it crashed an earlier process", 16, 32, 64)
    with ferrule.settings(mode=mode):
        assert Rig().run(40) == 16


def test_a_banned_config_runs_when_the_others_fail():
    ban("it crashed an earlier process", 64)
    assert Rig(cost=lambda meta: float("inf")).run(40) == 64
