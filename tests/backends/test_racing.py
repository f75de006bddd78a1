import contextlib
import sqlite3
import textwrap
import threading
from types import SimpleNamespace

import numpy
import pytest
import torch
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import ferrule
from ferrule.errors import FrozenError, TuningError
from ferrule.tune import coordination

X = torch.arange(8.0)


def add_to(x, out):
    return out.add_(x)


def field(clock, entrants, **options):
    """`entrants` has each back end's cost, or a function of `x` that gives it, and what it does.

    Making the same field again is a restart: only the store is shared.
    """

    @ferrule.dispatch(race=True, **options)
    def contest(x, out=None): ...

    def enter(name, cost, work):
        @contest.register(name)
        def run(x, out=None):
            clock.spend(name, cost(x) if callable(cost) else cost)
            return work(x, out)

    for name, (cost, work) in entrants.items():
        enter(name, cost, work)
    return contest


def pair(clock, work=lambda x, out: x * 2, **options):
    return field(clock, {"slow": (20, work), "fast": (10, work)}, **options)


def test_the_fastest_wins_and_a_restart_races_nothing(clock, cache_dir, decided):
    contest = pair(clock)
    assert contest.explain(X).reason == "until there is a race" and not clock.runs
    assert torch.equal(contest(X), X * 2)
    assert clock.take()[-1] == "fast" and clock.timed
    contest(X), pair(clock)(X), contest(X, backend="slow")
    assert clock.take() == ["fast", "fast", "slow"] and len(decided) == 3
    assert str(pair(clock).explain(X)) == "slow: fits\nfast: chosen, the winner of a race"
    with contextlib.closing(sqlite3.connect(cache_dir / "tuning.db")) as connection:
        assert connection.execute("SELECT winner FROM ferrule_problems").fetchall() == [('{"backend":"fast"}',)]


def test_which_calls_share_a_winner(clock):
    contest = field(clock, {"small": (len, lambda x, out: x), "large": (40, lambda x, out: x)})

    def call(x, out=None):
        contest(x, out)
        runs = clock.take()
        return runs[-1], len(runs) > 1

    assert [call(torch.ones(size)) for size in (20, 32, 100, 128)] == [
        *(("small", True), ("small", False), ("large", True), ("large", False))
    ]
    assert call(torch.ones(20).half())[1] and call(torch.ones(40)[::2])[1] and call(X, True)[1]
    assert call(torch.ones(20), 0.5)[1] and not call(torch.ones(20), 0.25)[1]
    contest = field(
        clock, {"small": (len, lambda x, out: x), "large": (40, lambda x, out: x)}, key=["x"], strategy=None
    )
    assert call(torch.ones(20))[1] and call(torch.ones(21))[1] and not call(torch.ones(21), True)[1]


def test_a_winner_that_a_check_refuses_is_not_used(clock):
    contest = pair(clock)
    contest.register("even", check=lambda x: len(x) % 2 == 0)(lambda x, out: (clock.spend("even", 1), x * 2)[1])
    for size, expected in ((8, "even"), (7, "fast"), (6, "even")):
        contest(X[:size])
        assert clock.take()[-1] == expected


@ferrule.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out + tl.arange(0, 8), VALUE)


def fill_with_kernel(x, out):
    fill[(1,)](out, 1.0)


def test_a_change_to_a_kernel_or_to_retune_races_again(clock):
    def races():
        pair(clock, fill_with_kernel)(X, torch.zeros(8))
        return len(clock.take()) > 1

    source = fill.src
    assert races() and not races()
    with ferrule.settings(retune=True):
        assert races()
    fill._unsafe_update_src(source.replace("VALUE)", "VALUE + 1)"))
    try:
        assert races()
    finally:
        fill._unsafe_update_src(source)
    assert not races()


def mischief(x, out):
    x.mul_(2)
    out["log"].append(1)
    out["sum"][::2].add_(x[:4] + torch.rand(4) + torch.rand(4, generator=out["generator"]))
    return torch.add(x, 1, out=out["empty"].resize_(8))


def test_a_racing_call_has_the_effect_of_one_call(clock):
    def effect(function):
        torch.manual_seed(0)
        memory = torch.arange(16.0)
        out = {"log": [], "sum": memory[4:12], "empty": torch.empty(0), "generator": torch.Generator().manual_seed(1)}
        assert function(memory[:8], out) is out["empty"]
        draws = torch.rand(1).item(), torch.rand(1, generator=out["generator"]).item()
        return memory.tolist(), out["empty"].tolist(), out["log"], memory._version, out["empty"]._version, draws

    assert effect(pair(clock, mischief)) == effect(mischief)
    assert clock.timed


def test_gradients_and_inference_mode(clock):
    x = X.clone().requires_grad_()
    pair(clock, lambda x, out: x * x)(x).sum().backward()
    assert torch.equal(x.grad, 2 * X) and clock.take()[-1] == "fast"
    with torch.inference_mode():
        assert torch.equal(pair(clock, add_to)(X, torch.ones(8)), X + 1) and clock.take()[-1] == "fast"


@pytest.mark.parametrize("options", [{}, {"key": []}])
def test_a_winner_does_not_cut_a_call_off_from_autograd(clock, warnings_logged, options):
    def kernel(x, out):
        return x.detach() * 2

    entrants = {"slow": (20, lambda x, out: x * 2), "fast": (1, kernel), "other": (2, kernel)}
    contest, x = field(clock, entrants, **options), X.clone().requires_grad_()
    contest(X)
    assert clock.take()[-1] == "fast"
    with ferrule.settings(mode="frozen"):
        assert contest(x).requires_grad
    contest(X), contest(x).sum().backward()
    assert x.grad.tolist() == [2] * 8 and "no gradient would flow through the result" in warnings_logged()[-1]
    with torch.no_grad():
        contest(x)
    assert clock.take()[-1] == "fast"


def test_trials_with_gradients_leave_no_trace_in_the_callers_graph(clock):
    x, contest = X.clone().requires_grad_(), pair(clock, lambda x, out: x.mul_(2).square())
    checkpoint(lambda x: contest(x + 0), x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, 8 * X) and clock.timed


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_memory_that_is_mapped_for_reading_is_not_written(clock, tmp_path):
    X.numpy().tofile(tmp_path / "weights")
    mapped = torch.from_numpy(numpy.memmap(tmp_path / "weights", numpy.float32, "r"))
    assert torch.equal(pair(clock)(mapped), X * 2) and clock.timed


def test_an_interrupted_race_leaves_the_data_as_it_was(clock):
    def interrupted(x, out):
        out.add_(1)
        raise KeyboardInterrupt

    out = torch.zeros(8)
    with pytest.raises(KeyboardInterrupt):
        pair(clock, interrupted)(X, out)
    assert not out.any()


def copy_to(x, out):
    out.copy_(x)


@pytest.mark.parametrize(
    "right, wrong, reason",
    [
        (lambda x, out: x * 2, lambda x, out: x * 2.01, "7 of the 8 elements of the result differ"),
        (lambda x, out: x, lambda x, out: x.double(), "torch.float64 (8,) against torch.float32 (8,)"),
        (lambda x, out: (x, 3), lambda x, out: (x, 4), "the result[1] differs"),
        (lambda x, out: (x, x), lambda x, out: x, "different parts"),
        (lambda x, out: x * 1j, lambda x, out: (x * 1j).conj(), "7 of the 16 elements"),
        (lambda x, out: x * 2, lambda x, out: x.mul_(2), "elements of x differ"),
        (copy_to, lambda x, out: copy_to(x[:4], out[:4]), "4 of the 8 elements of out differ"),
        (lambda x, out: x, lambda x, out: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_the_fastest_does_not_win_if_it_is_wrong(clock, warnings_logged, right, wrong, reason):
    entrants = {"wrong": (1, wrong), "slow": (20, right), "fast": (10, right)}
    field(clock, entrants)(X.clone(), X.clone())  # `out` holds the answer already
    assert clock.take()[-1] == "fast"
    [warning] = warnings_logged()
    assert "'wrong' is out of the race" in warning and reason in warning


def test_without_a_majority_none_wins_and_none_races_again(clock, warnings_logged):
    entrants = {"first": (20, lambda x, out: x), "second": (10, lambda x, out: x * 1.01)}
    field(clock, entrants)(X), field(clock, entrants)(X)
    assert clock.take() == ["first", "second", "first", "first"]
    assert "no majority" in warnings_logged()[0]
    field(clock, entrants, tolerance=0.02)(X)
    assert clock.take()[-1] == "second"


@pytest.mark.parametrize("mode", ["tune", "background", "frozen", "deterministic"])
def test_a_back_end_that_was_wrong_once_is_not_used_again(clock, mode):
    def sloppy(x, out):
        return x * 2 + (len(x) == 7)

    entrants = {"sloppy": (1, sloppy), "a": (20, lambda x, out: x * 2), "b": (30, lambda x, out: x * 2)}
    contest, large = field(clock, entrants), torch.ones(100)
    contest(large), contest(large)
    assert clock.take()[-1] == "sloppy"
    contest(X[:7])
    with ferrule.settings(mode=mode):
        for each, x in [(contest, large), (contest, X[:7]), (field(clock, entrants), torch.ones(300))]:
            each(x)
            assert clock.take()[-1] == "a"


def test_trials_leave_what_others_write_to_the_same_storage(clock):
    pool = torch.zeros(2, 8)

    def work(x, out):
        pool[1] += 1  # stands for another thread
        out.add_(x)

    pair(clock, work)(X, pool[0])
    assert pool.tolist() == [X.tolist(), [len(clock.runs)] * 8] and clock.timed


def test_a_back_end_that_ran_out_of_memory_races_again(clock):
    room = []

    def hungry(x, out):
        if not room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x

    entrants = {"slow": (20, lambda x, out: x), "hungry": (1, hungry)}
    field(clock, entrants)(X)
    assert clock.take()[-1] == "slow"
    room.append(True)
    field(clock, entrants)(X)
    assert clock.take()[-1] == "hungry"


def test_a_tie_that_an_earlier_release_stored_is_still_a_tie(clock, cache_dir):
    entrants = {"first": (20, lambda x, out: x), "second": (10, lambda x, out: x * (1 + (len(x) == 8)))}
    field(clock, entrants)(torch.ones(100))
    with ferrule.settings(verify=False):
        field(clock, entrants)(X)
    with contextlib.closing(sqlite3.connect(cache_dir / "tuning.db")) as connection, connection:
        tied = "(SELECT id FROM ferrule_problems WHERE checked = '')"
        connection.execute(
            f"UPDATE ferrule_timings SET status = 'rejected', reason = 'it disagrees with x' WHERE problem IN {tied}"
        )
        connection.execute("UPDATE ferrule_problems SET winner = NULL WHERE checked = ''")
    clock.take()
    with ferrule.settings(mode="frozen"):
        field(clock, entrants)(X)
    assert clock.take() == ["first"]
    field(clock, entrants)(X)
    clock.take()
    field(clock, entrants)(X)
    assert clock.take() == ["first"]


def test_a_winner_that_was_not_verified_does_not_outlast_the_setting(clock):
    contest = field(clock, {"a": (20, lambda x, out: x), "b": (30, lambda x, out: x), "wrong": (1, lambda x, out: -x)})
    with ferrule.settings(verify=False):
        assert torch.equal(contest(X), -X)
    assert torch.equal(contest(X), X)


def test_rounding_and_workspaces_are_no_disagreement(clock):
    x, workspace = torch.linspace(0, 1, 64).bfloat16(), torch.zeros(1)
    entrants = {
        "slow": (20, lambda x, out: (out.add_(1), x / 3 * 7)[1]),
        "fast": (10, lambda x, out: (out.add_(2), (x.float() / 3 * 7).bfloat16())[1]),
    }
    field(clock, entrants, scratch=["out"])(x, workspace)
    assert clock.take()[-1] == "fast" and workspace.item() == 2


def test_what_cannot_be_put_back_is_not_raced(clock, warnings_logged):
    def count(x, out):
        out.calls += 1

    state = SimpleNamespace(calls=0)
    pair(clock, count)(X, state)
    assert state.calls == 1 and "'out', of type SimpleNamespace" in warnings_logged()[0]
    pair(clock, writes=[])(X, state)
    assert clock.take()[-1] == "fast"


def test_a_race_waits_for_memory(clock):
    contest, out = pair(clock, add_to), torch.zeros(8)
    with ferrule.settings(snapshot_budget=8, host_snapshot_budget=8):
        contest(X, out)
    assert clock.take() == ["slow"]
    contest(X, out)
    assert clock.take()[-1] == "fast" and torch.equal(out, 2 * X)


def test_when_every_trial_fails_the_caller_gets_the_real_error(clock):
    with pytest.raises(ZeroDivisionError):
        pair(clock, lambda x, out: 1 / 0)(X)


@pytest.mark.parametrize(
    "mode, unraced, raced",
    [("frozen", "slow", "fast"), ("background", "slow", "fast"), ("deterministic", "slow", "slow")],
)
def test_other_modes_run_each_call_once(clock, mode, unraced, raced):
    contest = pair(clock)
    with ferrule.settings(mode=mode):
        contest(X)
    assert clock.take() == [unraced]
    contest(X)
    assert clock.take()[-1] == "fast"
    with ferrule.settings(mode=mode):
        contest(X), pair(clock)(X), pair(clock)(torch.ones(100))
    assert clock.take() == [raced] * 3


def test_frozen_mode_can_refuse_a_miss(clock):
    pair(clock)(X)
    with ferrule.settings(mode="frozen", on_miss="raise"):
        pair(clock)(X[:7])
        with pytest.raises(FrozenError, match=r"contest has no stored winner for .*128"):
            pair(clock)(torch.ones(100))


def test_graph_capture_races_nothing_and_each_model_has_its_winner(clock, standin):
    standin.names[1] = "Other"
    contest = field(
        clock, {"a": (15, lambda x, out: None), "b": (lambda x: 10 + 10 * x.get_device(), lambda x, out: None)}
    )
    standin.capturing = True
    contest(standin.tensor(8))
    assert clock.take() == ["a"]
    standin.capturing = False
    for index, expected in enumerate("ba"):
        contest(standin.tensor(8, device=index))
        runs = clock.take()
        assert len(runs) > 1 and runs[-1] == expected
    assert standin.current_device() == 0


def test_a_device_fault_names_the_back_end(clock, standin):
    def fault(x, out):
        standin.fault = "CUDA error: an illegal memory access was encountered"

    with pytest.raises(TuningError, match="contest: the back end 'bad' caused a device fault"):
        field(clock, {"good": (1, lambda x, out: None), "bad": (1, fault)})(standin.tensor(8))


def test_of_several_that_share_a_store_one_races(clock, monkeypatch):
    waiting, racers = threading.Event(), set()
    sleep, clock_now = coordination.time.sleep, coordination.time.monotonic
    monkeypatch.setattr(
        coordination, "time", SimpleNamespace(monotonic=clock_now, sleep=lambda s: (waiting.set(), sleep(s)))
    )

    def work(x, out):
        assert waiting.wait(10)  # until the other has found the lease taken
        racers.update([] if x is X else [threading.get_ident()])

    threads = [threading.Thread(target=pair(clock, work), args=(X,)) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(racers) == 1 and clock.runs[-2:] == ["fast", "fast"]


def test_another_process_races_nothing(run_python, capsys):
    source = """
        import time, torch, ferrule

        runs = []

        @ferrule.dispatch(race=True)
        def double(x): ...

        double.register("slow")(lambda x: (runs.append("slow"), time.sleep(0.02), x + x)[2])
        double.register("fast")(lambda x: (runs.append("fast"), x * 2)[1])
        double(torch.ones(4))
        print(runs[-1], len(runs) > 1)
    """
    exec(textwrap.dedent(source), {"__name__": "__main__"})
    assert (capsys.readouterr().out, run_python(source).stdout) == ("fast True\n", "fast False\n")
