"""The "torch" back end, which is the default on the CPU."""

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule import FerruleError, matmul
from ferrule.gemm import reference, spaces

from .cases import FP32, ON_BOTH, PORTABLE_ONLY, Bench, assert_near, silu, wide


@pytest.fixture(autouse=True)
def default_settings():
    with ferrule.settings(cpu_backend="auto"):
        yield


@pytest.fixture
def kernels(monkeypatch):
    """The family of each Triton kernel that is planned."""
    families, tuned = [], spaces.tuned
    monkeypatch.setattr(spaces, "tuned", lambda family: families.append(family) or tuned(family))
    return families


@pytest.mark.parametrize("panel", [reference._PANEL, 1], ids=["whole", "panels"])
@pytest.mark.parametrize("case", ON_BOTH + PORTABLE_ONLY)
def test_values(case, panel, kernels, monkeypatch):
    monkeypatch.setattr(reference, "_PANEL", panel)
    case(Bench("cpu"))
    assert not kernels


def test_the_kernel_runs_by_name_by_the_setting_and_for_batch_invariance(kernels, warnings_logged):
    def plans_a_kernel(**options):
        kernels.clear()
        matmul(a, a, **options)
        return bool(kernels)

    a = torch.ones(4, 4)
    assert plans_a_kernel(backend="portable")
    with ferrule.settings(cpu_backend="interpreter"):
        assert not plans_a_kernel(backend="torch") and plans_a_kernel()
    with ferrule.settings(batch_invariant=True):
        assert plans_a_kernel()
        with pytest.raises(FerruleError, match="batch_invariant needs one order of summation"):
            matmul(a, a, backend="torch")
    assert not warnings_logged()


def test_neither_autocast_nor_matmul_precision_narrows_the_sums():
    a, b = torch.randn(2, 96, 96)
    expected, before = matmul(a, b), torch.backends.mkldnn.matmul.fp32_precision
    try:
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        with torch.autocast("cpu"):
            torch.testing.assert_close(matmul(a, b, out=torch.empty(96, 96)), expected, rtol=1e-5, atol=2e-5)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


def test_the_sum_is_rounded_once():
    a, b = torch.tensor([[256.0, 1.0]]).bfloat16(), torch.ones(2, 1).bfloat16()
    assert matmul(a, b, bias=torch.ones(1)).item() == 258  # bf16 would round 257 down, twice


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2), (70, 90)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_long_bf16_sums_accumulate_in_fp32(batch, shape):
    """Small integers, whose sums are exact in fp32."""
    torch.manual_seed(0)
    a, b = (torch.randint(0, 4, (*batch, size, 9000)).bfloat16() for size in shape)
    expected = (wide(a) @ wide(b).mT).bfloat16()
    for x, y in ((a, b.mT), (a, b.mT.contiguous()), (a.mT.contiguous().mT, b.mT.contiguous())):
        assert torch.equal(matmul(x, y), expected)


def test_no_graph_is_recorded():
    a = torch.nn.Parameter(torch.ones(4, 4))
    with torch.no_grad():
        assert not matmul(a, a, bias=a, epilogue=silu, out=torch.empty(4, 4)).requires_grad


@triton.jit
def describe_type(x, y, default=3):
    is_narrow = (y + default).dtype.primitive_bitwidth < 64
    return x * 0 + y.dtype.primitive_bitwidth + 100 * y.dtype.is_floating() + 1000 * is_narrow + (y > 1).to(tl.float32)


@pytest.mark.parametrize(
    "operand",
    [1, 7, 2**40, 0.5, True, *(torch.tensor([0, 2]).to(x) for x in (torch.half, torch.double, torch.int8, torch.bool))],
    ids=str,
)
def test_an_epilogues_operands_have_the_kernels_types(operand):
    a, options = torch.ones(2, 2), {"epilogue": describe_type, "operands": (operand,)}
    assert torch.equal(matmul(a, a, **options), matmul(a, a, backend="portable", **options))


@triton.jit
def is_positive(x):
    return x > 0


def test_an_epilogue_may_return_another_type():
    a = torch.randn(80, 80)
    assert torch.equal(matmul(a, torch.eye(80), epilogue=is_positive), (a > 0).float())


def test_an_epilogue_needs_no_halide(monkeypatch):
    monkeypatch.setattr("ferrule.codegen.cpu.machine_code._halide_version", lambda: "")
    bench = Bench("cpu")
    a, b = bench.random(80, 16), bench.random(16, 80)
    bench.check(a, b, torch.nn.functional.silu(wide(a) @ wide(b)), epilogue=silu)


def test_broadcast_batches_of_fp4_weights_and_expanded_factors():
    bench = Bench("cpu")
    bench.check(bench.random(2, 1, 3, 45), bench.weight(3, 5, 45).mT)
    bench.check(bench.random(2, 3, 45), bench.weight(1, 1, 45).mT)
    bench.check(bench.random(3, 8).expand(2, 3, 8), bench.random(8, 5).expand(2, 8, 5))


@triton.jit
def add(x, residual):
    return x + residual


@pytest.mark.parametrize("offsets", [[2, 5], [-3, 4], [3, 90], [0, 0]])
def test_groups_written_over_their_residual_match_the_kernel(offsets):
    bench = Bench("cpu")
    a, b, scale_a = bench.random(7, 16), bench.random(2, 16, 6), bench.random(7, 1, dtype=FP32)
    found, expected = bench.random(7, 6, dtype=FP32).repeat(2, 1, 1)
    for backend, out in (("torch", found), ("portable", expected)):
        options = {"epilogue": add, "operands": (out,), "out": out, "backend": backend}
        matmul(a, b, offsets=torch.tensor(offsets), scale_a=scale_a, **options)
    assert_near(found, expected.double())
