"""Several reductions in one kernel: along rows, within groups, and down the columns."""

import re

import pytest
import torch

import ferrule
from ferrule import ops
from ferrule.codegen.rows import planner
from tests.families import empty
from tests.targets import collecting

from .persistent import check_groups, check_mixed_order, check_norm_backwards, quantize
from .test_kernels import accesses


@pytest.mark.parametrize("length", [32, 96])
def test_dependent_reductions_and_groups(tiny_tiles, length):
    check_groups("cpu", 3, length)


@pytest.mark.parametrize("seed", range(6))
def test_mixed_order_in_random_layouts(tiny_tiles, seed):
    check_mixed_order("cpu", seed, (1, 2, 5, 8, 19))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_norms_backward_over_more_tiles_than_programs(tiny_tiles, monkeypatch, dtype):
    monkeypatch.setattr(planner, "processors_of", lambda device: 1)
    check_norm_backwards("cpu", 9, 40, dtype)


def test_rows_that_do_not_fit_are_refused():
    for length, message in ((48, "whole groups of 32, not of 48"), (32768, "up to 16384 elements"), (0, "no empty")):
        with pytest.raises(ferrule.FerruleError, match=message):
            quantize([torch.float32] * 4, 1, *[torch.ones(length)] * 3, 0.1)
    with pytest.raises(ferrule.FerruleError, match=r"broadcast to the first one's shape, \(32,\)"):
        quantize([torch.float32] * 4, 1, torch.ones(32), torch.ones(2, 32), torch.ones(32), 0.1)


def backward_launches(length, mask=(True, True), **settings):
    x, rstd = empty(4096, length), empty(4096, 1, dtype=torch.float32)
    with ferrule.settings(**settings), collecting("sm_90") as launches:
        ops._fused_rms_norm_backward(x, x, [length], rstd, empty(length), mask)
    return launches


def test_a_norms_backward_reads_its_rows_once_and_adds_no_floats_atomically():
    mixed, _ = backward_launches(4096)
    ptx = mixed.compile("sm_90").asm["ptx"]
    assert "cp.async.cg" in ptx and accesses(ptx, "st")[1] == 0 and not re.search(r"\b(atom|red)\.", ptx)


def test_float64_rows_beside_a_float32_weight_compile():
    x, rstd = empty(64, 64, dtype=torch.float64), empty(64, 1, dtype=torch.float64)
    with collecting("sm_90") as launches:
        ops._fused_rms_norm_backward(x, x, [64], rstd, empty(64, dtype=torch.float32), [True, True])
    assert "add.f64" in launches[0].compile("sm_90").asm["ptx"].replace(".rn", "")


def test_what_takes_separate_kernels():
    others = backward_launches(8200), backward_launches(64, (True, False)), backward_launches(64, batch_invariant=True)
    assert not any(launch.kernel.fn.__name__.endswith("mixed") for launches in others for launch in launches)
