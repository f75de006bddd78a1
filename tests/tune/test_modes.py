import functools
import threading
import time
import weakref

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.compiler import pool
from ferrule.errors import FrozenError, TuningError
from ferrule.triton_api import OutOfResources, binary_loader
from ferrule.tune import startup
from ferrule.tune.call import Call

from .rig import Rig, blocks, count, double, single, smallest
from .test_verification import floor

MODES = ["tune", "background", "frozen", "deterministic"]


def test_frozen_takes_the_stored_or_nearest_winner(trials, stored):
    def cost(meta):
        return abs(meta["BLOCK"] - meta["n"])

    assert [Rig(cost=cost).run(n) for n in (30, 200)] == [32, 64]
    trials.clear()
    with ferrule.settings(mode="frozen"):
        rig = Rig(cost=cost)
        assert [rig.run(n) for n in (30, 200, 17, 150)] == [32, 64, 32, 64]
    assert trials == [] and len(stored()) == 2
    assert rig.run(17) == 16


def test_frozen_names_the_argument_that_missed(warnings_logged):
    Rig().run(30)
    with ferrule.settings(mode="frozen", on_miss="raise"):
        assert Rig().run(30) == 64
        with pytest.raises(FrozenError, match="n is 31 where the nearest has 30"):
            Rig().run(31)
        with pytest.raises(FrozenError, match=r"dtype of x is 'torch\.float16'"):
            Rig().run(30, torch.float16)
    with ferrule.settings(mode="frozen", on_miss="warn"):
        assert [Rig().run(n) for n in (31, 33)] == [64, 64]
    assert ["n is 31" in warning for warning in warnings_logged()] == [True]


def test_frozen_names_the_argument_that_needs_a_compile(standin):
    @triton.jit
    def unseen(out, n, other, BLOCK: tl.constexpr):
        tl.store(out, other)

    rig, out = Rig(unseen, blocks(16, 32), grid=single), standin.tensor(1)
    rig(out, 5, 16)
    with ferrule.settings(mode="frozen", on_compile="raise"):
        assert rig(out, 6, 32) == 16
        with pytest.raises(FrozenError, match="'other' is now i32 \\(not a multiple of 16"):
            rig(out, 5, 17)


def test_deterministic_ignores_timings_and_the_store(trials):
    assert Rig().run(30) == 64
    trials.clear()
    with ferrule.settings(mode="deterministic"):
        assert [Rig().run(n) for n in (30, 31)] == [16, 16]
    assert trials == []


def test_torchs_switch_is_heeded_by_a_warm_kernel():
    rig = Rig()
    assert [rig.run(30), rig.run(30), rig.run(30)] == [64] * 3
    try:
        torch._C._set_deterministic_algorithms(True)  # what the public switch calls, without importing Inductor
        assert [rig.run(30), rig.run(30)] == [16, 16]
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert rig.run(30) == 64 and rig.take() == [16, 32, 64]


def until(done, call):
    deadline = time.monotonic() + 30
    while not done():
        assert time.monotonic() < deadline
        call()
        time.sleep(0.002)


def test_background_converges_and_each_call_counts_once(stored):
    rig, out, calls = Rig(count), torch.zeros(1), []

    def call():
        calls.append(rig(out, out, 1))
        assert out == len(calls)

    with ferrule.settings(mode="background"):
        call()
        assert (calls, rig.timed) == ([16], [])
        until(lambda: calls[-1] == 64, call)
        assert rig.take() == [16, 32, 64] and len(stored()) == 1
        restarted = Rig(count)
        assert [restarted(out, out, 1), restarted(out, out, 2)] == [64, 64] and restarted.timed == []


def test_background_verifies_and_works_in_inference_mode():
    rig = Rig(configs=blocks(16, 32, 64, pre_hook=lambda arguments: arguments["x"].abs_()), grid=floor)
    with ferrule.settings(mode="background"), torch.inference_mode():
        until(lambda: rig.kernel.cache, lambda: rig.run(96))
        assert rig.run(96) == 32


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("trouble", ["capture", "memory"])
def test_capture_and_low_memory_launch_once_and_store_nothing(standin, mode, trouble, stored):
    rig, x = Rig(), standin.tensor(64)
    standin.capturing, standin.free_memory[0] = trouble == "capture", 150 << 20 if trouble == "memory" else 8 << 30
    with ferrule.settings(mode=mode):
        for _ in range(8):
            assert rig(x, x, 64) == 16 and len(standin.take()) == 1
            time.sleep(0.005)
    assert (rig.timed, stored()) == ([], [])
    standin.reset()
    assert rig(x, x, 64) == 64


def test_a_capture_takes_a_stored_winner_and_the_next_call_tunes(standin):
    x = standin.tensor(256)
    Rig()(x, x, 64)
    rig, standin.capturing = Rig(), True
    assert [rig(x, x, 64), rig(x, x, 256), rig.take()] == [64, 64, []]
    standin.capturing = False
    assert (rig(x, x, 256), rig.take()) == (64, [16, 32, 64])


@triton.jit
def unused(out, n, BLOCK: tl.constexpr):
    tl.store(out, 1.0)


def test_identical_binaries_on_one_grid_are_timed_once(standin):
    rig = Rig(unused, grid=lambda meta: (1 + meta["BLOCK"] // 64,))
    assert rig(standin.tensor(1), 5) == 64
    assert rig.take() == [16, 64] and len(rig.kernel.configs_timings) == 3


@triton.jit
def square(x, out, n, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    at = tl.arange(0, BLOCK)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tile = tl.load(x + at)
    tl.store(out, tl.sum(tl.dot(tl.trans(tile), tile)))


@pytest.fixture
def little_shared_memory(standin, monkeypatch):
    """Room for tiles of 1024 elements, and for none of 2048."""
    monkeypatch.setattr(binary_loader, "max_shared_mem", lambda device: 4096)
    return standin.tensor(16, dtype=torch.float16)


def test_shared_memory_prunes_for_the_real_arguments(little_shared_memory, stored):
    x, fn = little_shared_memory, triton.jit(square.fn)
    rig = Rig(fn, blocks(16, 64), grid=single, key=["WIDTH"], strategy=lambda width: 0)
    assert [rig(x, x, 5, WIDTH=16), rig.take()] == [64, [16, 64]]
    assert [rig(x, x, 5, WIDTH=64), rig.take()] == [16, [16]]
    assert rig(x, x, 5, WIDTH=16) == 64
    assert "shared memory" in stored("SELECT reason FROM ferrule_timings WHERE status = 'failed'")[0][0]
    for mode in MODES[1:]:
        with ferrule.settings(mode=mode):
            assert Rig(fn, blocks(64, 16), grid=single)(x, x, 5, WIDTH=64) == 16
    with pytest.raises(TuningError, match=r"(?s)BLOCK=64.*shared memory.*BLOCK=128") as caught:
        Rig(fn, blocks(64, 128), grid=single)(x, x, 6, WIDTH=64)
    assert isinstance(caught.value, OutOfResources)


@pytest.mark.parametrize(("spilling", "timed"), [({2}, [16, 32]), ({1, 2, 4}, [16, 32, 64])])
def test_heavy_spills_prune_unless_all_spill(standin, monkeypatch, spilling, timed):
    load = binary_loader.load

    def load_spilling(binary, device):
        load(binary, device)
        binary.n_spills = 1000 * (binary.metadata.num_warps in spilling)

    monkeypatch.setattr(binary_loader, "load", load_spilling)
    configs = blocks(16, num_warps=1) + blocks(32) + blocks(64, num_warps=2)
    rig, x = Rig(triton.jit(double.fn), configs), standin.tensor(64)
    assert (rig(x, x, 64), rig.take()) == (timed[-1], timed)


def test_winners_stay_with_their_kind_of_device(standin):
    rig, x = Rig(), standin.tensor(64)
    assert rig.run(64) == 64
    rig.cost = smallest
    assert [rig(x, x, 64), rig.run(64)] == [16, 64]
    with ferrule.settings(mode="frozen", on_miss="raise"):
        assert [Rig().run(64), Rig()(x, x, 64)] == [64, 16]


@pytest.mark.parametrize(
    "wrap",
    [lambda x: triton.reinterpret(x, tl.int32), lambda x: ferrule.StridedBuffer(x, (4,), (-2,), torch.int32, offset=7)],
    ids=["reinterpreted", "StridedBuffer"],
)
def test_a_background_sweep_keeps_a_wrapped_tensors_layout_but_not_its_data(wrap):
    x = torch.zeros(8)
    wrapped, storage = wrap(x), weakref.ref(x.untyped_storage())
    expected = type(wrapped), wrapped.dtype, wrapped.shape
    [kept] = Call(None, (wrapped,), {}, None).without_data().args
    assert wrapped.base is x
    del x, wrapped
    assert (type(kept), kept.dtype, kept.shape) == expected
    assert kept.base.is_meta and kept.device.type == "meta" and storage() is None


@pytest.mark.parametrize("mode", ["tune", "background"])
def test_a_process_that_can_start_no_thread_still_launches(standin, monkeypatch, tmp_path, mode):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "binaries"))
    monkeypatch.setattr(pool, "_pool", pool.Pool())
    monkeypatch.setattr(startup, "_hasher", functools.cache(startup._hasher.__wrapped__))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    rig, x = Rig(triton.jit(double.fn), blocks(16, 32)), standin.tensor(64)
    with ferrule.settings(mode=mode):
        assert [rig(x, x, 64) for _ in range(8)] == [32 if mode == "tune" else 16] * 8
