"""What keeps a call short in background mode."""

import gc
import re
import resource
import threading
import time
from pathlib import Path

import pytest
import torch
import triton

import ferrule
from ferrule.compiler.compilation import Compilation
from ferrule.store.current import current_store
from ferrule.triton_api.binaries import Request
from ferrule.tune import background, compile_fallback, gil, sweep, trials

from .rig import Rig, blocks, double
from .test_modes import until


@pytest.fixture(autouse=True)
def in_background():
    with ferrule.settings(mode="background"):
        yield


@pytest.mark.parametrize("enabled", [True, False])
def test_the_first_call_leaves_no_full_collection_due(standin, enabled):
    compile_fallback._collect_garbage_once.cache_clear()
    x, threshold, frozen = standin.tensor(64), gc.get_threshold(), gc.get_freeze_count()
    gc.collect()
    collections = gc.get_stats()[2]["collections"]
    gc.enable() if enabled else gc.disable()
    try:
        for _ in range(2):
            Rig()(x, x, 64)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
    assert gc.get_stats()[2]["collections"] == collections + enabled
    assert gc.get_threshold() == threshold and gc.get_freeze_count() <= frozen  # a frozen object may still be freed


def test_the_first_call_grows_the_table_of_open_files(monkeypatch):
    def table():
        return int(re.search(r"FDSize:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    before, limits = table(), resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(compile_fallback, "_OPEN_FILES", 2 * before)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * before), limits[1]))
    try:
        Rig()(x := torch.ones(64), x, 64)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert table() == 2 * before


def test_tuned_binaries_share_the_class_of_their_metadata(standin):
    fn, x = triton.jit(double.fn), standin.tensor(64)
    rig = Rig(fn)
    until(lambda: rig.kernel.cache, lambda: rig(x, x, 64))
    binaries = fn.device_caches[0][0].values()
    assert len(binaries) >= 3 and len({type(binary.metadata) for binary in binaries}) == 1


def test_keys_that_wait_for_one_binary_share_its_request(standin, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "binaries"))
    x, fn, twin = standin.tensor(64), triton.jit(double.fn), triton.jit(double.fn)
    requests = [Request(kernel, (x, x, n), {"BLOCK": 16}, 0) for kernel, n in [(fn, 33), (fn, 65), (twin, 33)]]
    first, second, other = map(Compilation, requests)
    assert first.request is second.request and other.request.fn is twin
    assert first.finish() is second.finish() is not other.finish()


def test_a_call_stops_after_its_slice_and_takes_a_batch_without_the_sweeps_help(monkeypatch):
    rig, prepared, prepare = Rig(configs=blocks(16, 32, 64, 128)), [], trials.Trials.prepare
    monkeypatch.setattr(trials.Trials, "prepare", lambda t, candidate: prepare(t, candidate) or prepared.append(t))
    monkeypatch.setattr(background, "_SLICE_SECONDS", 0)
    until(lambda: prepared, lambda: rig.run(30))
    assert len(prepared) == 1
    monkeypatch.setattr(background, "_SLICE_SECONDS", 60)
    until(lambda: len(prepared) > 1, lambda: rig.run(30))
    assert len(prepared) == 4 and prepared[1] is prepared[3]


def test_calls_go_on_while_the_sweep_waits_for_the_store(monkeypatch):
    saving, release, save = threading.Event(), threading.Event(), sweep.Sweep._save
    monkeypatch.setattr(sweep.Sweep, "_save", lambda *given: (saving.set(), release.wait(30), save(*given)))
    rig = Rig()
    until(saving.is_set, lambda: rig.run(30))
    assert [rig.run(30) for _ in range(3)] == [16] * 3
    release.set()
    until(lambda: rig.kernel.cache, lambda: rig.run(30))


def test_a_kernel_whose_pruning_is_slow_still_converges(standin):
    def prune(configs, arguments, **keywords):
        time.sleep(0.004)
        return configs

    rig, x = Rig(prune_configs_by={"early_config_prune": prune}), standin.tensor(64)
    until(lambda: rig.kernel.cache, lambda: rig(x, x, 64))
    assert rig(x, x, 64) == 64


def test_a_size_of_one_converges_on_binaries_of_its_own(standin):
    rig, x = Rig(triton.jit(double.fn), strategy="log"), standin.tensor(64)
    rig(x, x, 33)
    until(lambda: rig.kernel.cache, lambda: rig(x, x, 1))
    assert rig(x, x, 1) == 64


def test_the_first_call_makes_the_store():
    Rig().run(30)
    assert not current_store().is_new()


def test_no_call_lends_while_a_search_is_awake_unless_that_is_stuck(monkeypatch):
    monkeypatch.setattr(gil, "_PATIENCE_SECONDS", 60)
    rig = Rig()
    with gil.searching():
        for _ in range(30):
            rig.run(30)
            time.sleep(0.002)
        assert not rig.timed
        monkeypatch.setattr(gil, "_PATIENCE_SECONDS", 0)
        until(lambda: rig.kernel.cache, lambda: rig.run(30))


def test_a_search_that_wakes_lets_a_lending_call_end_first(monkeypatch):
    def search():
        with gil.searching():
            events.append("searched")

    monkeypatch.setattr(gil, "_PATIENCE_SECONDS", 60)
    events, thread = [], threading.Thread(target=search)
    with gil.lending():
        thread.start()
        thread.join(0.05)
        events.append("lent")
    thread.join()
    assert events == ["lent", "searched"]


@pytest.mark.versions
@pytest.mark.parametrize("listening", [False, True])
def test_a_binarys_listings_are_read_only_when_asked_for(standin, monkeypatch, listening):
    def build():
        return Compilation(Request(triton.jit(double.fn), (x, x, 33), {"BLOCK": 16}, 0)).finish()

    x, read, heard, read_text = standin.tensor(64), [], [], Path.read_text
    with ferrule.settings(mode="tune"):
        stock = build()
    monkeypatch.setattr(Path, "read_text", lambda path, **given: read.append(path.suffix) or read_text(path, **given))
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = (lambda **facts: heard.append(facts["cache_hit"])) if listening else None
        binary = build()
    assert (".llir" in read, heard) == (listening, [True] * listening)
    assert dict(binary.asm) == stock.asm and "ptx" in binary.asm and binary.asm.get("ttir") == stock.asm["ttir"]
    for name in ("kernel", "hash", "metadata", "metadata_group", "packed_metadata"):
        assert getattr(binary, name) == getattr(stock, name)
    assert ".target" in binary.asm["ptx"] and "Function" in binary.asm["sass"]


@pytest.mark.versions
def test_looking_for_a_binary_writes_nothing(standin, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path / "binaries"))
    x = standin.tensor(64)
    request = Request(triton.jit(double.fn), (x, x, 33), {"BLOCK": 16}, 0)
    assert not request.on_disk() and not list(folder.iterdir())
    Compilation(request).future.result()
    assert request.on_disk()
