"""The "torch" back end against the kernels in the interpreter, bit for bit but for the sign of a NaN."""

import random

import pytest
import torch

import ferrule
from ferrule import quant
from ferrule.launch.launcher import Launcher
from ferrule.quant import reference
from ferrule.quant.checks import FLOATS, FP8_DTYPES

from .formats import BLOCKS, LAYOUTS

SEEDS = range(24)
SPECIAL = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-45, 3.4e38])
# The last of these has no bit clear, which puts quotients closest to fp32's own ties.
SCALES = (1.0, 3.0, 0.1, 2.0**127, 2.0**-126, 7e35, 3e-30, 2 - 2.0**-23)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK", 500)


def sample(seed):
    """A scale, and values around it: random, ties and their neighbours, zeros, and some that are not finite."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    shape, scale = (3, choose([1, 5, 45]), choose([1, 33, 64, 77])), choose(SCALES)
    ties = torch.randint(-24, 25, shape) / 4
    ties[..., ::16] = 6
    x = torch.where(torch.rand(*shape[:2], 1) < 0.6, ties, torch.randn(shape))
    x = x * 2.0 ** torch.randint(-12, 9, (*shape[:2], 1)) * choose([1, scale, 1 / scale])
    x = torch.where(torch.rand(shape) < 0.2, x.nextafter(torch.randn(shape) * torch.inf), x)
    special = SPECIAL[torch.randint(choose([2, len(SPECIAL)]), shape)]
    x = torch.where(torch.rand(shape) < 0.02, special, x).to(FLOATS[seed % 3])
    x[0, 0] = 0
    return choose([x, x.mT.contiguous().mT]), scale, choose


def bits(x):
    integers = x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.itemsize])
    return torch.where(x.float().isnan(), 0, integers), x.float().isnan()


def assert_same(function):
    expected = function()
    with ferrule.settings(cpu_backend="auto"):
        found = function()
    for ours, kernels in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (kernels.dtype, kernels.shape)
        torch.testing.assert_close(bits(ours), bits(kernels), rtol=0, atol=0)


@pytest.mark.parametrize("format", BLOCKS)
@pytest.mark.parametrize("seed", SEEDS)
def test_fp4(seed, format):
    x, number, choose = sample(seed)
    layout, dtype, kind = choose(LAYOUTS), choose(FLOATS), seed // 3 % 4

    def round_trip():
        found = quant.fp4_global_scale(x, per_matrix=kind == 0)
        scale = None if format == "mxfp4" else found if kind < 2 else number
        parts = quant.fp4_quantize(x, scale, format=format, layout=layout)
        return found, *parts, quant.FP4Tensor(*parts, scale, layout=layout, original_shape=x.shape).dequantize(dtype)

    assert_same(round_trip)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu])
def test_dequantizing_every_code_under_every_scale(dtype):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = data.T[:, : 32 if dtype == torch.float8_e4m3fn else 16].contiguous().view(dtype)
    assert_same(lambda: [quant.fp4_dequantize(data, scales, layout="linear", dtype=each) for each in FLOATS])


@pytest.mark.parametrize("seed", SEEDS)
def test_fp8(seed):
    x, number, _ = sample(seed)
    rows = torch.rand(*x.shape[:2], 1).add(0.5) * number
    for per, scale in (("tensor", None), ("row", None), ("tensor", number), ("row", rows)):
        assert_same(lambda: quant.fp8_quantize(x, scale, per=per, dtype=FP8_DTYPES[seed % 4]))  # noqa: B023


def test_by_default_no_kernel_runs(monkeypatch):
    monkeypatch.setattr(Launcher, "_interpret", None)
    monkeypatch.setattr("ferrule.codegen.cpu.machine_code._halide_version", lambda: "")
    x, scale = torch.randn(4, 64), torch.tensor(2.0)
    with ferrule.settings(cpu_backend="auto"):
        values = quant.fp4_dequantize(*quant.fp4_quantize(x, scale), scale)
        results = values, quant.fp4_global_scale(x), *quant.fp8_quantize(x), *quant.fp8_quantize(x, per="row")
    assert (values - x).norm() < 0.2 * x.norm() and results[1].isclose(448 * 6 / x.abs().max())
    assert all((data.float() * scales - x).norm() < 0.1 * x.norm() for data, scales in (results[2:4], results[4:]))
