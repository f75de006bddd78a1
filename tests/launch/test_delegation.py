"""What the native launcher does not handle goes through Triton's, with the same bytes."""

import contextlib
import contextvars

import pytest
import triton
import triton.language as tl
from triton import knobs

from .helpers import Twins

pytestmark = pytest.mark.versions


@contextlib.contextmanager
def hooked(chain, hook):
    chain.add(hook)
    try:
        yield
    finally:
        chain.remove(hook)


def test_scratch(standin, x):
    def clear(x):
        tiles = tl.make_tensor_descriptor(x, [8, 8], [8, 1], [8, 8])
        tiles.store([0, 0], tl.zeros([8, 8], tl.float32))

    scratch, sizes = standin.tensor(1024), []

    def launch():
        triton.set_allocator(lambda size, alignment, stream: sizes.append(size) or scratch)
        return Twins(standin, clear).check(x, native=False)

    # The copy keeps the allocator away from later tests.
    assert contextvars.copy_context().run(launch).parameters[-2] == scratch.data_ptr().to_bytes(8, "little")
    assert sizes == [sizes[0]] * 3


@pytest.mark.parametrize("chain", ["launch_enter_hook", "launch_exit_hook"])
def test_launch_hook_comes_and_goes(twins, x, chain):
    seen = []
    plain = twins.check(x, 64, 0.5)
    with hooked(getattr(knobs.runtime, chain), lambda metadata: seen.append(metadata.get()["name"])):
        assert twins.check(x, 64, 0.5, native=False) == plain
    assert twins.check(x, 64, 0.5) == plain
    assert seen == ["scale"] * 3


def test_launch_hook_assigned_in_place_of_the_chain(twins, x, monkeypatch):
    seen = []
    twins.check(x, 64, 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(knobs.runtime, "launch_enter_hook", seen.append)
        twins.check(x, 64, 0.5, native=False)
    twins.check(x, 64, 0.5)
    assert len(seen) == 3


def test_hooked_launch_follows_the_tensors(twins, standin):
    standin.streams = [0x10, 0x20]
    with hooked(knobs.runtime.launch_enter_hook, lambda metadata: None):
        for _ in range(2):
            twins.kernel[(2,)](standin.tensor(64, device=1), 64, 0.5)
    assert [(launch.device, launch.stream) for launch in standin.take()] == [(1, 0x20)] * 2
    assert standin.context_device() == 0


def test_pre_run_hook_comes_and_goes(twins, x):
    seen = []
    plain = twins.check(x, 64, factor=0.5)
    twins.kernel.add_pre_run_hook(lambda *args, **kwargs: seen.append((args[1:], kwargs["factor"])))
    assert twins.check(x, 64, factor=0.5, native=False) == plain
    twins.kernel.pre_run_hooks.clear()
    twins.check(x, 64, factor=0.5)
    assert seen == [((64,), 0.5)] * 2


def test_debug_knob_comes_and_goes(standin, x, monkeypatch):
    def checked(x):
        tl.device_assert(tl.load(x) > 0, "not positive")

    twins = Twins(standin, checked)
    plain = twins.check(x)
    with monkeypatch.context() as patch:
        patch.setattr(knobs.runtime, "debug", True)
        assert twins.check(x, native=None).binary != plain.binary
    assert twins.check(x) == plain
