"""Launching keeps nothing: no references to arguments, and no memory per call."""

import contextlib
import gc
import sys
import tracemalloc
import weakref

import pytest

import ferrule
from ferrule.errors import FerruleError
from ferrule.launch import arguments
from tests.standin import Pointer

from .helpers import scale

pytestmark = pytest.mark.versions


def layered():
    config = ferrule.Config({"BLOCK": 16}, pre_hook=lambda args: None)
    kernel = ferrule.autotune([config], key=[])(ferrule.jit(scale))
    return ferrule.heuristics({"launch_pdl": lambda args: True})(kernel)


@pytest.fixture(params=["plain", "layered"])
def kernel(request, standin):
    return ferrule.jit(scale) if request.param == "plain" else layered()


def test_reference_counts_are_steady(standin, kernel, x):
    count, factor, grid, pointer = 4096 + len(x), len(x) / 7, (1000 + len(x),), Pointer(0x1000)

    def grid_function(meta):
        return grid

    def refused_by_driver():
        standin.fail_next_launch()
        kernel[grid](x, count, factor)

    def exercise():
        compiled = kernel[grid](x, count, factor)
        kernel[grid_function](x, factor=factor, count=count)
        kernel[(0,)](x, count, factor)
        kernel[grid](pointer, count, factor)
        kernel.run(x, count, factor, grid=grid, warmup=False)
        for bad in (lambda: kernel[grid](x, count), lambda: kernel[(1, 2**20)](x, count, factor), refused_by_driver):
            with contextlib.suppress(FerruleError):
                bad()
        return compiled

    watched = [x, count, factor, grid, grid[0], grid_function, pointer, pointer.address, kernel, exercise()]

    def counts() -> list[int]:
        gc.collect()
        return [sys.getrefcount(each) for each in watched]

    before = counts()
    for _ in range(50):
        exercise()
    assert counts() == before


def test_first_call_does_not_keep_its_tensor(standin, kernel):
    tensor = standin.tensor(64)
    alive = weakref.ref(tensor)
    gc.disable()  # a cycle would hold GPU memory until the next collection
    try:
        kernel[(1,)](tensor, 64, 0.5)
        del tensor
        assert alive() is None
    finally:
        gc.enable()


def test_dropped_kernel_is_freed(standin, x):
    kernel = layered()
    compiled = weakref.ref(kernel[(1,)](x, 64, 0.5))
    layers = [weakref.ref(layer) for layer in (kernel, kernel.fn, kernel.fn.fn)]
    del kernel
    ferrule.jit(scale)  # from 3.7 Triton itself keeps the latest function of each name
    gc.collect()
    assert [each() for each in (*layers, compiled)] == [None] * 4


def test_memory_is_flat_while_sizes_change(standin, kernel, x):
    def launch(sizes: range) -> None:
        for size in sizes:
            kernel[lambda meta: (meta["count"],)](x, size, size / 3)

    with standin.unrecorded():
        launch(range(2, 100))
        first = standin.launch_count
        tracemalloc.start()
        try:
            launch(range(100, 200_100))
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert standin.launch_count - first == 200_000
    assert kept < 50_000


def test_tokens_are_bounded_and_never_reused(monkeypatch):
    monkeypatch.setattr(arguments, "MOST_TOKENS", 4)
    tokens = [arguments.constant_token(f"option {number}") for number in range(9)]
    assert len(set(tokens)) == 9 and len(arguments.known_tokens) <= len(arguments._tokens) <= 4
