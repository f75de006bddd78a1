"""What a cold tuning does not wait for."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import triton

import ferrule
from ferrule.compiler import compilation, pool
from ferrule.store.current import current_store
from ferrule.triton_api import binary_loader
from ferrule.tune import compare, startup, timers, trials
from ferrule.tune.search import Search

from .rig import Rig, blocks, double
from .test_modes import until


@pytest.fixture
def tune_warps(standin, monkeypatch):
    """Tunes BLOCK=16 on four warps, then a rival on two whose compile ends only if the search waits for it."""
    send, load, collect, held = compilation._send, binary_loader.load, Search.collect, []

    def send_slowly(request):
        if request.options["num_warps"] != 2:
            return send(request)
        held.append((late := Future(), request))
        return late

    def collect_at_last(search, timeout=None):
        for late, request in held:
            if search.pending[0].num_warps == 2 and not late.done():
                late.set_result(send(request).result())
        return collect(search, timeout)

    def tune(registers, spills, rival=16, cost=lambda meta: 1.0):
        def load_crowded(binary, device):
            load(binary, device)
            if binary.metadata.num_warps == 4:
                binary.n_regs, binary.n_spills = registers, spills

        monkeypatch.setattr(binary_loader, "load", load_crowded)
        configs, x = blocks(16, num_warps=4) + blocks(rival, num_warps=2), standin.tensor(64)
        rig = Rig(triton.jit(double.fn), configs, cost)
        rig(x, x, 64)
        return rig

    monkeypatch.setattr(compilation, "_send", send_slowly)
    monkeypatch.setattr(Search, "collect", collect_at_last)
    return tune


@pytest.mark.parametrize("spills", [18, 200])
def test_fewer_warps_than_already_spill_are_not_waited_for(tune_warps, stored, spills):
    rig = tune_warps(255, spills)
    assert len(rig.timed) == 1 and rig.kernel.best_config.num_warps == 4
    [(reason,)] = stored("SELECT reason FROM ferrule_timings WHERE status = 'failed'")
    assert f"more than max_spills, since it spills {spills} on 4 warps" in reason


@pytest.mark.parametrize(
    ("registers", "spills", "rival", "limit"),
    [(255, 0, 16, 64), (128, 18, 16, 64), (255, 18, 32, 64), (255, 18, 16, 100000)],
    ids=["no spill", "registers to spare", "another block", "turned off"],
)
def test_without_that_evidence_they_are(tune_warps, registers, spills, rival, limit):
    with ferrule.settings(max_spills=limit):
        assert len(tune_warps(registers, spills, rival).timed) == 2


def test_they_are_tried_after_all_if_no_other_can_win(tune_warps):
    figures = iter([float("inf"), 1.0])
    assert tune_warps(255, 18, cost=lambda meta: next(figures)).kernel.best_config.num_warps == 2


@pytest.mark.parametrize(
    ("mode", "stored_before", "early"), [("tune", False, True), ("tune", True, False), ("frozen", False, False)]
)
def test_workers_start_early_only_where_nothing_is_stored(standin, monkeypatch, mode, stored_before, early):
    starts = []
    monkeypatch.setattr(startup, "shared_pool", lambda: SimpleNamespace(start=lambda expected: starts.append(1)))
    startup._hasher.cache_clear()
    if stored_before:
        current_store().open()
    with ferrule.settings(mode=mode):
        x = standin.tensor(64)
        Rig()(x, x, 64)
    assert bool(starts) == early


def test_workers_are_forked_before_their_jobs_come():
    workers = pool.Pool()
    with ferrule.settings(compile_workers=2):
        workers.start(expected=24)
    try:
        until(lambda: [bool(worker.pid) for worker in list(workers._workers.values())] == [True, True], lambda: None)
    finally:
        workers._server.kill()


@pytest.fixture
def sent(monkeypatch):
    """The BLOCK of each compile that is asked for, and whether the store had been made by then."""
    send, asked = compilation._send, []

    def note(request):
        asked.append((request.specialization[-1][1], not current_store().is_new()))
        return send(request)

    monkeypatch.setattr(compilation, "_send", note)
    return asked


@pytest.mark.parametrize(
    ("policy", "expected"), [("race", [64, 32]), ("guided", [32, 16, 64]), (lambda search: None, [])]
)
def test_what_a_policy_will_compile_starts_before_a_new_store_is_made(standin, sent, policy, expected):
    x = standin.tensor(64)
    with ferrule.settings(compile_workers=1):
        Rig(policy=policy)(x, x, 64)
    assert [block for block, store_made in sent if not store_made] == expected


@pytest.mark.parametrize(("workers", "expected"), [(1, [64, 32, 16]), (3, [16, 64, 32])])
def test_the_largest_blocks_compile_first_unless_all_can_at_once(standin, sent, monkeypatch, workers, expected):
    current_store().open()
    monkeypatch.setattr(timers, "make_timer", lambda device: timers.ClockTimer())
    kernel, x = ferrule.autotune(blocks(16, 64, 32), ["n"])(double), standin.tensor(64)
    with ferrule.settings(compile_workers=workers):
        kernel[(1,)](x, x, 64)
    assert [block for block, _ in sent][:3] == expected


@pytest.mark.parametrize("verify", [True, False])
def test_only_a_wait_for_the_compiler_is_used_to_load_the_comparison(standin, monkeypatch, tmp_path, verify):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "binaries"))
    loaded, x = [], standin.tensor(64)
    monkeypatch.setattr(trials, "load_kernels", loaded.append)
    current_store().open()
    rig = Rig(triton.jit(double.fn), blocks(16, 32), verify=verify)
    rig(x, x, 64)
    assert bool(loaded) == verify
    loaded.clear()
    rig(x, x, 32)
    assert len(rig.timed) == 4 and not loaded


def test_only_the_usual_comparison_is_loaded(monkeypatch):
    close, answers = compare._close_throughout, []
    monkeypatch.setattr(compare, "_close_throughout", lambda *given: answers.append(close(*given)) or answers[-1])
    compare.load_kernels.__wrapped__(torch.device("cpu"))
    assert answers == [True]


def test_looking_for_a_winner_makes_no_store():
    with ferrule.settings(mode="frozen"):
        assert Rig().run(30) == 16
    assert current_store().is_new()


def test_a_winner_that_needed_no_tuning_makes_the_store_all_the_same():
    rig = Rig(prune_configs_by={"early_config_prune": lambda configs, arguments, **keywords: configs[1:2]})
    assert rig.run(30) == 32 and not rig.timed
    assert not current_store().is_new()


def test_a_store_that_is_out_of_reach_is_not_taken_for_a_new_one(tmp_path, warnings_logged):
    (tmp_path / "file").touch()
    with ferrule.settings(mode="frozen", cache_dir=tmp_path / "file" / "folder"):
        assert Rig().run(30) == 16
    assert any("Cannot read the tuning database" in warning for warning in warnings_logged())
