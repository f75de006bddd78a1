"""What a cold tuning does not wait for."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import triton

import ferrule
from ferrule.compiler import compilation
from ferrule.store.current import current_store
from ferrule.triton_api import loading
from ferrule.tune import startup
from ferrule.tune.search import Search

from .rig import Rig, blocks, double


@pytest.fixture
def tune_warps(standin, monkeypatch):
    """Tunes BLOCK=16 on four warps, then a rival on two whose compile ends only if the search waits for it."""
    send, load, collect, held = compilation._send, loading.load, Search.collect, []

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

        monkeypatch.setattr(loading, "load", load_crowded)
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
