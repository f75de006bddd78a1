"""A call that tunes has the effect of exactly one launch."""

import contextlib
import gc
import random
import weakref

import numpy
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from ferrule.errors import TuningError

from .rig import Rig, blocks, count, double, single


@triton.jit
def bump(pointer):
    tl.store(pointer, tl.load(pointer) + 1)


@triton.jit
def through_callee(x, n, BLOCK: tl.constexpr):
    bump(x)


@triton.jit
def through_tuple(pair, n, BLOCK: tl.constexpr):
    bump(pair[1][0])


@triton.jit
def through_descriptor(x, n, BLOCK: tl.constexpr):
    x.store([0], x.load([0]) + 1)


@triton.jit
def beyond_view(x, n, BLOCK: tl.constexpr):
    bump(x - 1)


@triton.jit
def through_table(table, n, BLOCK: tl.constexpr):
    bump(tl.load(table).to(tl.pointer_type(tl.int32)))


@triton.jit
def through_address(x: tl.pointer_type(tl.int32), n, BLOCK: tl.constexpr):
    bump(x)


@triton.jit
def strided(x, out, n, step, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at * step, tl.load(x + at * step, at < n) + 1, at < n)


@pytest.mark.parametrize(
    ("fn", "wrap"),
    [
        (through_callee, lambda x: x),
        (through_callee, lambda x: triton.reinterpret(x.view(torch.uint8), tl.int32)),
        (through_callee, lambda x: x[:1].expand(5, 7)),
        (through_tuple, lambda x: (3, (x,))),
        (through_descriptor, lambda x: TensorDescriptor.from_tensor(x, [8])),
        (beyond_view, lambda x: x[1:]),
    ],
)
def test_an_update_in_place_happens_once(fn, wrap):
    x, rig = torch.zeros(8, dtype=torch.int32), Rig(fn, grid=single)
    for calls in (1, 2):
        rig(wrap(x), 8)
        assert x[0] == calls
    assert rig.take() == [16, 32, 64]


def test_an_atomic_happens_once_under_the_clock():
    out = torch.full((1,), 5.0)
    kernel = ferrule.autotune(blocks(16, 32), ["n"])(count)
    kernel[(1,)](out, out, 1)
    assert out == 6 and len(kernel.configs_timings) == 2


def test_views_and_aliases_end_as_after_one_launch(warnings_logged):
    generator = random.Random(0)
    for case in range(12):
        n, step, source, target = (generator.randint(*ends) for ends in [(2, 9), (1, 3), (0, 6), (0, 6)])
        rig = Rig(strided, grid=single, key=["n", "step"], cost=lambda meta: 1)
        tuned, plain = torch.arange(40.0), torch.arange(40.0)
        # Every other case has two storages over the same memory.
        out = torch.from_numpy(tuned.numpy()[target:]) if case % 2 else tuned[target:]
        with ferrule.settings(retune=True):
            rig(tuned[source::step][:n], out[::step][:n], n, step)
        ferrule.jit(strided.fn)[(1,)](plain[source:], plain[target:], n, step, 16)
        assert torch.equal(tuned, plain) and rig.take()
    assert warnings_logged() == []


def test_every_trial_starts_from_the_callers_data_with_its_aliases_and_alignment():
    memory, seen = torch.arange(12.0), []
    x, out = memory[1:9], torch.from_numpy(memory.numpy()[3:])

    def look(arguments):
        source, target = arguments["x"], arguments["out"]
        is_copy = source.data_ptr() != x.data_ptr()
        place = source.storage_offset(), source.data_ptr() % 512, target.data_ptr() - source.data_ptr()
        seen.append((is_copy, source.tolist(), target.tolist(), place))

    expected = x.tolist(), out.tolist(), (1, x.data_ptr() % 512, 8)
    Rig(strided, blocks(16, 32, pre_hook=look), grid=single)(x, out, 8, 1)
    assert seen == [(True, *expected)] * (len(seen) - 1) + [(False, *expected)] and len(seen) > 4


@pytest.mark.parametrize("options", [{}, {"pre_hook": lambda arguments, **_: None}])
def test_raw_addresses_are_not_tuned(warnings_logged, stored, options):
    x = torch.zeros(1, dtype=torch.int32)
    table, rig = torch.tensor([x.data_ptr()]), Rig(through_table, grid=single, **options)
    rig(table, 1)
    assert (x, rig.take(), stored()) == (1, [], [])
    assert "addresses" in warnings_logged()[0]


def test_an_integer_for_a_pointer_is_a_raw_address(standin, warnings_logged):
    rig = Rig(through_address, grid=single)
    rig(standin.tensor(1).data_ptr(), 1)
    assert len(standin.take()) == 1 and "addresses" in warnings_logged()[0]


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_reset_to_zero_holds_for_trials_and_gives_the_contents_back(context):
    with context():
        out, seen = torch.full((1,), 5.0), []
    configs = blocks(16, 32, pre_hook=lambda arguments: seen.append(arguments["out"].item()))
    Rig(count, configs, reset_to_zero=["out"])(out, out, 1)
    assert (set(seen[:-1]), seen[-1], out) == ({0}, 5, 6)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_hooks_run_in_the_callers_autograd_mode(context):
    with context():
        out = torch.full((1,), 5.0, requires_grad=context is torch.no_grad)
        rig = Rig(count, blocks(16, 32, pre_hook=lambda arguments: arguments["out"].zero_()))
        assert (rig(out, out, 1), out) == (32, 1)


def test_a_misspelt_declaration_is_not_ignored():
    with pytest.raises(ValueError, match="outt"):  # from 3.9 Triton raises this itself
        Rig(reset_to_zero=["outt"]).run(4)


def test_a_hook_that_changes_an_input_does_so_once():
    x, out = torch.ones(4), torch.zeros(4)
    Rig(configs=blocks(16, 32, pre_hook=lambda arguments: arguments["x"].add_(1)))(x, out, 4)
    assert (x.tolist(), out.tolist()) == ([2] * 4, [4] * 4)


def test_a_careless_reference_harms_no_input():
    x, out = torch.ones(4), torch.zeros(4)
    Rig(reference=lambda arguments: arguments["x"].mul_(2))(x, out, 4)
    assert (x.tolist(), out.tolist()) == ([1] * 4, [2] * 4)


@pytest.mark.parametrize(
    "options",
    [{}, {"reset_to_zero": ["out"]}, {"restore_value": ["out"]}, {"pre_hook": lambda a, **_: a["out"].zero_()}],
)
def test_version_counters_do_not_move(options):
    x, out = torch.ones(4), torch.zeros(4)
    Rig(**options)(x, out, 4)
    assert (x._version, out._version) == (0, 0)


@pytest.mark.parametrize(("device", "host", "tunes"), [(8192, 0, True), (0, 8192, True), (4095, 4095, False)])
def test_copies_obey_the_budgets(device, host, tunes, warnings_logged, stored):
    pool, rig = torch.zeros(1024), Rig(count)
    with ferrule.settings(snapshot_budget=device, host_snapshot_budget=host):
        for calls in (1, 2, 3):
            rig(torch.zeros(1 << 16), pool[:1], 1)
            assert pool[0] == calls
    assert bool(rig.take()) == bool(stored()) == tunes
    assert ["'out'" in warning for warning in warnings_logged()] == ([] if tunes else [True])
    assert rig(torch.zeros(1), pool[:1], 1) == 64


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_a_trial_leaves_the_data(error):
    out, rig = torch.full((1,), 5.0), Rig(count)

    def fail(meta):
        raise error

    cost, rig.cost = rig.cost, fail
    with pytest.raises(error):
        rig(out, out, 1)
    assert out == 5
    rig.cost = cost
    assert (rig(out, out, 1), out) == (64, 6)


@pytest.mark.parametrize("interrupted_run", [1, 4])
def test_the_post_hook_undoes_a_trial_that_is_interrupted(interrupted_run):
    events = []

    def launch_hook(arguments):
        if events.count("do") == interrupted_run:
            raise KeyboardInterrupt

    hooks = {"pre_hook": lambda a, **_: events.append("do"), "post_hook": lambda a, exception: events.append("undo")}
    kernel = ferrule.autotune(blocks(16, 32, pre_hook=launch_hook), ["n"], **hooks)(double)
    with pytest.raises(KeyboardInterrupt):
        kernel[(1,)](torch.ones(4), torch.ones(4), 4)
    assert events == ["do", "undo"] * interrupted_run


@triton.jit
def picky(x, out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 32, "no 32")
    tl.store(out, tl.load(x))


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("mode", "sizes"), [("tune", (32, 16, 64)), ("tune", (32, 3 << 60)), ("frozen", (32, 16))])
def test_failed_configs_keep_no_memory_with_the_collector_off(mode, sizes, on_gpu, request):
    make = request.getfixturevalue("standin").tensor if on_gpu else torch.zeros
    rig = Rig(picky, blocks(*sizes), grid=lambda meta: (1, 1 + (meta["BLOCK"] >> 30)))
    if mode == "frozen" and not on_gpu:
        rig.kernel.configs.reverse()  # nothing is compiled, so the first is taken as it is
    gc.collect()
    gc.disable()
    try:
        x, out = make(12345), make(12345)
        alive = [weakref.ref(x), weakref.ref(out)]
        with ferrule.settings(mode=mode), contextlib.suppress(TuningError):
            rig(x, out, 4)
        del x, out
        assert [tensor() for tensor in alive] == [None, None]
        assert not any(type(item) is torch.Tensor and item.numel() == 4 * 12345 for item in gc.get_objects())
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_an_input_that_is_mapped_for_reading_is_not_written(tmp_path):
    torch.ones(40).numpy().tofile(tmp_path / "weights")
    x, out = torch.from_numpy(numpy.memmap(tmp_path / "weights", numpy.float32, "r")), torch.zeros(40)
    rig = Rig(configs=blocks(16, 32, pre_hook=lambda arguments: None))  # a hook might write any argument
    assert (rig(x, out, 40), out.tolist()) == (32, [2] * 40)
