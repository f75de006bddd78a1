"""The `standin` and `gpu` fixtures."""

from collections.abc import Iterator

import pytest
import torch
import triton

from ferrule.launch import plans

from . import StandIn, activate, real_driver_exists


@pytest.fixture
def standin() -> Iterator[StandIn]:
    if real_driver_exists():
        pytest.skip("the stand-in driver cannot share a process with a real one")
    previous = triton.runtime.driver._active
    yield activate()
    triton.runtime.driver.set_active(previous)


@pytest.fixture
def gpu(standin, monkeypatch):
    """Generated operators allocate on it too. That is kept, so that a table can be read after its launch."""

    def allocator(device):
        def allocate(shape, strides, dtype):
            kept.append(standin.to_gpu(torch.empty_strided(shape, strides, dtype=dtype), device.index))
            return kept[-1]

        return allocate, []

    kept = []
    monkeypatch.setattr(plans, "allocator", allocator)
    return standin
