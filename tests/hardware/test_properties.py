import dataclasses
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import ferrule
from ferrule.errors import ArgumentError, DeviceError
from ferrule.hardware import runtime

OF_ONE_PRODUCT = ("model", "multiprocessors", "l2_bytes", "memory_bytes", "clock", "peak_bandwidth")


@pytest.mark.parametrize(
    "name, shared_kib, warp, features",
    [
        ("sm_75", 64, 32, ""),
        ("sm_80", 163, 32, "bf16"),
        ("sm_89", 99, 32, "bf16 fp8"),
        ("sm_90a", 227, 32, "bf16 fp8 pdl tma"),
        ("sm_100f", 227, 32, "bf16 fp4 fp8 pdl tma"),
        ("sm_121", 99, 32, "bf16 fp4 fp8 pdl tma"),
        ("gfx90a", 64, 64, "bf16"),
        ("gfx942", 64, 64, "bf16 fp8"),
        ("gfx950", 160, 64, "bf16 fp4 fp8"),
    ],
)
def test_a_named_target_has_its_limits_and_no_guesses(name, shared_kib, warp, features):
    found = ferrule.device(name)
    assert (found.name, found.shared_memory, found.warp_size) == (name, shared_kib * 1024, warp)
    assert sorted(found.features) == features.split()
    assert [getattr(found, field) for field in OF_ONE_PRODUCT] == [None] * 6
    assert found.peak_flops(16) is None


def test_a_record_is_frozen_and_cached():
    found = ferrule.device("sm_90")
    assert found is ferrule.device("SM90") is ferrule.device(GPUTarget("cuda", 90, 32)) is ferrule.device(found)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.warp_size = 64


def test_versions_compare_as_numbers():
    assert ferrule.device("sm_100").capability > ferrule.device("sm_90").capability == (9, 0)
    assert ferrule.device("sm_100").min_cuda < ferrule.device("sm_100f").min_cuda < (12, 10)


@pytest.mark.parametrize(
    ("target", "features"),
    [
        *((newer, "bf16 fp8 pdl tma") for newer in ("sm_107", "sm_130a")),
        *((newer, "bf16") for newer in ("gfx1201", "gfx1250", "gfx960")),
        *((older, "") for older in ("sm_70", "gfx906", "gfx1030")),
    ],
)
def test_an_architecture_outside_the_table_has_only_what_carries_forward(target, features):
    found = ferrule.device(target)
    assert (found.features, found.shared_memory, found.min_cuda) == (frozenset(features.split()), None, None)


def test_every_way_to_name_a_present_device(standin):
    standin.names[1], standin.capabilities[1] = "Other", (12, 0)
    second = ferrule.device(1)
    assert str(second) == "cuda:1 (Other, sm_120)"
    for which in ("cuda:1", torch.device("cuda", 1), standin.tensor(1, device=1), runtime.gpu(1)):
        assert ferrule.device(which) is second
    assert ferrule.device() is ferrule.device("cuda") is ferrule.device(0) is not second
    standin.set_device(1)
    assert ferrule.device() is ferrule.device(torch.device("cuda")) is second
    assert ferrule.device("cpu") is ferrule.device(torch.ones(1)) is ferrule.device(runtime.CPU)
    with pytest.raises(DeviceError, match=r"no cuda:2\. Give an index from 0 to 1"):
        ferrule.device(2)


@pytest.mark.versions
def test_the_figures_of_an_h100(standin):
    found = ferrule.device(0)
    assert (found.multiprocessors, found.shared_memory, found.memory_bytes) == (132, 232448, 80 << 30)
    assert found.peak_bandwidth == pytest.approx(3.35e12, rel=0.01)
    assert found.peak_flops(32, matrix=False) == pytest.approx(67e12, rel=0.01)
    assert runtime.gpu(0).model == "Stand-in GPU (sm_90, 132 SMs)"  # stored winners are filed under it


@pytest.mark.parametrize(
    "name, multiprocessors, megahertz, matrix, vector",
    [  # TFLOP/s from the data sheets of the T4, A100, A40, L40S, H100, RTX PRO 6000, MI210, MI300X and MI355X
        ("sm_75", 40, 1590, {8: 130, 16: 65, 32: None}, {32: 8.1}),
        ("sm_80", 108, 1410, {8: 624, 16: 312, 32: 156, 64: 19.5}, {8: None, 16: 78, 32: 19.5, 64: 9.7}),
        ("sm_86", 84, 1740, {8: 299.3, 16: 149.7, 32: 74.8}, {32: 37.4}),
        ("sm_89", 142, 2520, {8: 733, 16: 362, 32: 183}, {32: 91.6}),
        ("sm_90", 132, 1830, {8: 1978.9, 16: 989.4, 32: 494.7}, {}),
        ("sm_90", 132, 1980, {64: 66.9}, {16: 133.8, 32: 66.9, 64: 33.5}),
        ("sm_120", 188, 2617, {8: 1007.6, 16: 503.8, 32: 251.9}, {16: 125.95, 32: 125.95, 64: 1.97}),
        ("gfx90a", 104, 1700, {16: 181, 64: 45.3}, {64: 22.6}),
        ("gfx942", 304, 2100, {8: 2614.9, 16: 1307.4, 32: 653.7, 64: 163.4}, {32: 163.4, 64: 81.7}),
        ("gfx950", 256, 2400, {8: 5033, 16: 2517, 64: 78.6}, {32: 157.3}),
    ],
)
def test_peak_flops_equal_the_data_sheets(name, multiprocessors, megahertz, matrix, vector):
    found = dataclasses.replace(ferrule.device(name), multiprocessors=multiprocessors, clock=megahertz * 1e6)
    for on_matrix, figures in ((True, matrix), (False, vector)):
        for bits, figure in figures.items():
            assert found.peak_flops(bits, matrix=on_matrix) == (figure and pytest.approx(figure * 1e12, rel=0.015))
    with pytest.raises(ArgumentError, match="8, 16, 32 or 64, not 2"):
        found.peak_flops(2)


def answer_with(monkeypatch, standin, answer):
    monkeypatch.setattr(standin.driver, "utils", SimpleNamespace(get_device_properties=answer))


@pytest.mark.parametrize(
    "name, warp, bandwidth", [("gfx942", 64, pytest.approx(5.3e12, rel=0.01)), ("gfx1201", 32, None)]
)
def test_amds_memory_clock_is_not_its_data_rate(standin, monkeypatch, name, warp, bandwidth):
    monkeypatch.setattr(standin.driver, "get_current_target", lambda: GPUTarget("hip", name, warp))
    answer_with(
        monkeypatch, standin, lambda _: {"mem_clock_rate": 1300000, "mem_bus_width": 8192, "max_shared_mem": 65536}
    )
    found = ferrule.device(0)
    assert (found.vendor, found.warp_size, found.shared_memory, found.capability) == ("amd", warp, 65536, None)
    assert found.peak_bandwidth == bandwidth


def test_a_driver_that_will_not_tell_leaves_gaps(standin, monkeypatch, warnings_logged):
    answer_with(monkeypatch, standin, lambda _: 1 / 0)
    runtime.gpu(0)
    assert not warnings_logged()  # what a launch needs does not ask
    found = ferrule.device(0)
    assert (found.clock, found.peak_bandwidth, found.peak_flops(16), found.shared_memory) == (None, None, None, 232448)
    assert "ZeroDivisionError" in warnings_logged()[0]


@pytest.mark.parametrize("which", [True, 1.0, "h100", "cuda:x", "cuda:-1", torch.empty(1, device="meta"), [0]])
def test_what_names_no_device_is_refused(which):
    with pytest.raises(DeviceError, match=r"ferrule\.device.*'sm_90'"):
        ferrule.device(which)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    assert ferrule.device().vendor == "cpu"
    with pytest.raises(DeviceError, match="no cuda:0, as Triton finds no GPU"):
        ferrule.device(0)
