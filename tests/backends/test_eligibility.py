"""Back ends follow the tuner's rule for which configs may run."""

import faulthandler
import os
import signal
import time

import pytest
import torch

import ferrule
from ferrule.backends.backend_selector import BackendSelector
from ferrule.errors import BackendError, TuningError
from ferrule.store.records import Timing
from ferrule.tune import crash_log

from ..tune.rig import Rig, largest
from .test_racing import X, field

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


def double(x, out):
    return x * 2


def triple(x, out):
    return x * 3


def ends_a_child(work):
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            work()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def with_risk(clock, risk):
    """The first and fastest back end calls `risk`."""

    def risky(x, out):
        risk()
        return x * 2

    return field(clock, {"risky": (1, risky), "a": (10, double), "b": (20, double)})


@pytest.mark.parametrize("tunes_first", [False, True])
def test_a_back_end_that_crashed_a_process_is_skipped(clock, warnings_logged, tunes_first):
    armed = []

    def risk():
        if armed:
            tunes_first and Rig().run(40)
            os.abort()

    Rig().run(2), with_risk(clock, risk)(torch.ones(2))  # imports all that the child needs
    assert ends_a_child(lambda: (armed.append(True), with_risk(clock, risk)(X)))
    clock.take()
    for mode in ("frozen", "deterministic", "tune"):
        with ferrule.settings(mode=mode):
            with_risk(clock, risk)(X)
    assert clock.runs[-1] == "a" and "risky" not in clock.take()
    [warning] = warnings_logged()
    assert "risky" in warning and "crashed" in warning
    with ferrule.settings(retune=True):
        with_risk(clock, risk)(X)
    assert clock.take()[-1] == "risky"


def test_a_slow_first_run_is_no_hang(clock, monkeypatch, warnings_logged):
    steps = []
    contest = lambda: with_risk(clock, lambda: [step() for step in steps])  # noqa: E731
    monkeypatch.setattr(crash_log, "_STUCK_SECONDS", 0.01)
    contest()(torch.ones(2))
    steps += [lambda: time.sleep(0.2), lambda: os.kill(os.getpid(), signal.SIGKILL)]
    with ferrule.settings(trial_deadline=0.01):
        assert ends_a_child(lambda: contest()(X))
    steps.clear()
    contest()(X)
    assert clock.take()[-1] == "risky" and not warnings_logged()


@pytest.mark.parametrize(("culprit", "winner"), [("back end", "other"), ("config", "risky")])
def test_a_device_fault_is_held_against_its_cause(clock, standin, culprit, winner):
    x, armed = standin.tensor(64), [True]

    def fault():
        if armed:
            standin.fault = "CUDA error: an illegal memory access was encountered"

    def risky(x, out):
        if culprit == "back end":
            return fault()
        Rig(cost=lambda meta: (meta["BLOCK"] == 64 and fault()) or largest(meta))(x, x, 64)

    entrants = {"risky": (1, risky), "other": (10, lambda x, out: None)}
    with pytest.raises(TuningError, match=f"{culprit} .* caused a device fault"):
        field(clock, entrants)(x)
    standin.fault = ""
    armed.clear(), clock.take()
    field(clock, entrants)(x)
    assert clock.runs[-1] == winner and ("risky" in clock.runs) == (winner == "risky")


def test_an_interrupted_race_keeps_its_rejections(clock, monkeypatch):
    def interrupt(trials):
        raise KeyboardInterrupt

    entrants = {"wrong": (1, triple), "a": (10, double), "b": (20, double)}
    monkeypatch.setattr(clock, "time", interrupt)
    with pytest.raises(KeyboardInterrupt):
        field(clock, entrants)(X)
    with ferrule.settings(mode="frozen"):
        assert torch.equal(field(clock, entrants)(X), X * 2)


def test_a_tie_for_lack_of_memory_is_voted_on_again(clock):
    room = []

    def hungry(x, out):
        if not room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x * 2

    entrants = {"wrong": (1, triple), "right": (10, double), "hungry": (20, hungry)}
    assert torch.equal(field(clock, entrants)(X), X * 3)
    room.append(True)
    assert torch.equal(field(clock, entrants)(X), X * 2)


def test_a_bucket_stays_disputed_at_a_size_that_hides_it(clock):
    entrants = {"right": (20, double), "sloppy": (1, lambda x, out: x * 2 + (len(x) == 7))}
    field(clock, entrants)(X[:7])
    field(clock, dict(reversed(entrants.items())))(X)  # a new order races again
    contest = field(clock, entrants)
    contest(X)
    assert torch.equal(contest(X[:7]), X[:7] * 2) and not clock.timed


@pytest.mark.parametrize("mode", ["background", "frozen", "deterministic"])
def test_a_key_on_which_all_that_fit_were_outvoted_runs_none(clock, mode):
    contest = field(clock, {"wrong": (1, triple), "worse": (2, lambda x, out: -x)})
    for name in "ab":
        contest.register(name, check=lambda x: len(x) == 8 or "it needs 8")(double)
    contest(X), clock.take()
    with ferrule.settings(mode=mode):
        with pytest.raises(BackendError, match="every back end that fits has been wrong") as raised:
            contest(X[:7])
        explanation = contest.explain(X[:7])
    assert list(raised.value.reasons) == ["wrong", "worse"] and not clock.runs
    assert explanation.backend is None and "outvoted" in explanation.refusals["wrong"]


def test_a_verdict_that_arrives_during_a_selection_ends_it(clock, monkeypatch):
    contest, look_up = field(clock, {"slow": (20, double), "fast": (10, double)}), BackendSelector._look_up
    contest(X)

    def rejected_by_another_thread(selector, request):
        selection = look_up(selector, request)
        request.known.learn(request.problem.narrowed(["another key"]), [Timing('{"backend":"fast"}', "rejected")])
        return selection

    with monkeypatch.context() as patch:
        patch.setattr(BackendSelector, "_look_up", rejected_by_another_thread)
        contest(X[:7])
    assert clock.take()[-1] == "fast"
    contest(X[:7])
    assert clock.take()[-1] == "slow"
