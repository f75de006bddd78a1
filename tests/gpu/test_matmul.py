"""Matrix products on a GPU, against float64."""

import functools
import itertools
import operator
from unittest import mock

import pytest
import torch

import ferrule
from ferrule.gemm import backend_choice, spaces
from ferrule.gemm.definition import Matmul
from ferrule.gemm.template import multiply
from tests.gemm import gradients, long_sums, new_shapes, tracing
from tests.gemm.cases import (
    BF16,
    FP16,
    FP32,
    ON_BOTH,
    PORTABLE_ONLY,
    Bench,
    a_norm_as_the_prologue,
    assert_near,
    silu,
    tf32,
    tiles_of_160_and_192_columns,
    wide,
)
from tests.launch.helpers import library_calls, python_calls
from tests.op.misses import record_every_miss
from tests.quant import formats

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_config")]


@pytest.fixture
def bench():
    return Bench("cuda")


@pytest.mark.parametrize("case", ON_BOTH + PORTABLE_ONLY)
def test_portable(case):
    case(Bench("cuda", "portable"))


@pytest.mark.parametrize("case", [*ON_BOTH, tiles_of_160_and_192_columns])
def test_hopper(case):
    if "hopper" not in backend_choice.matmul.supported():
        pytest.skip("needs sm_90")
    case(Bench("cuda", "hopper"))


@pytest.mark.parametrize("case", gradients.ALL)
def test_gradients(case, bench):
    with tf32(False):
        case(bench)


def test_tuned_gradients_and_prologues(bench):
    for case in (gradients.groups, a_norm_as_the_prologue):
        case(bench)


@pytest.mark.parametrize("form", new_shapes.FORMS)
def test_a_new_shape_is_not_planned_in_python(form, bench, monkeypatch):
    record_every_miss(monkeypatch)
    for size in new_shapes.SIZES:
        a, b, options, expected = form(bench, size)
        with mock.patch.object(Matmul, "resolve", autospec=True, side_effect=Matmul.resolve) as planning:
            bench.check(a, b, expected(), **options)
    assert not planning.called


def test_a_tuned_plan_serves_new_rows_in_turn_from_two_buckets(bench, monkeypatch):
    """The buckets' winners may differ in their grids and in their descriptors' blocks."""
    record_every_miss(monkeypatch)
    monkeypatch.setattr(spaces, "candidates", lambda family: spaces.space_of(family)[:-1:4][:3])
    monkeypatch.setattr(spaces, "tuned", functools.cache(spaces.tuned.__wrapped__))
    a, b = bench.random(16384, 256), bench.random(512, 256).T
    with ferrule.settings(mode="tune"):
        for step in range(1, 12):
            for rows in (a[: 300 + 17 * step], a[: 9000 + 531 * step]):
                with python_calls() as calls:
                    found = ferrule.matmul(rows, b)
                assert_near(found, wide(rows) @ wide(b), 3e-5)
                assert step < 5 or len(library_calls(calls)) <= 2


def test_many_tiles_for_each_program_and_a_layout_at_two_alignments(bench):
    a, b = bench.random(3 * 1500 * 136 + 1), bench.random(3, 136, 2056)
    for start in (0, 1):
        bench.check(a[start : start + 3 * 1500 * 136].view(3, 1500, 136), b)


def test_every_fp4_weight_is_exact(bench):
    for format, dtype in itertools.product(("nvfp4", "mxfp4"), (BF16, FP16)):
        weight, values = formats.check_every_byte_decodes(format, bench.device)
        found = ferrule.matmul(torch.eye(512, device=bench.device, dtype=dtype), weight.T, out_dtype=FP32)
        normal = slice(0 if format == "nvfp4" else 2, None)  # matrix units may drop what is below 2**-126
        assert torch.equal(found.T.cpu().double()[normal], values[normal])


def force_config(monkeypatch, choose):
    """Every product takes the config that `choose` picks from its space."""
    monkeypatch.setattr(
        spaces, "tuned", lambda family: ferrule.autotune([choose(spaces.space_of(family))], [])(multiply)
    )


@pytest.mark.parametrize("path", long_sums.PATHS)
def test_long_fp8_sums_are_as_exact_as_cublas(path, monkeypatch):
    M, options = long_sums.PATHS[path]
    if "fp8" not in ferrule.device().features or options["backend"] not in backend_choice.matmul.supported():
        pytest.skip("needs FP8 hardware, and sm_90 for descriptors")
    force_config(monkeypatch, long_sums.longest_step)
    a, b = long_sums.factors(M, 256, 32768, "cuda")
    one = torch.ones((), device="cuda")
    cublas = long_sums.error(torch._scaled_mm(a, b, one, one, out_dtype=FP32), a, b)
    assert long_sums.error(long_sums.multiply(a, b, **options), a, b) <= 2 * max(cublas, long_sums.CUBLAS_ERROR)


@pytest.mark.parametrize("backend", ["portable", "hopper"])
def test_the_fallback_config(backend, monkeypatch):
    if backend not in backend_choice.matmul.supported():
        pytest.skip("needs sm_90")
    force_config(monkeypatch, lambda space: space[-1])
    bench = Bench("cuda", backend)
    bench.check(bench.random(300, 200), bench.random(264, 200).T)
    if backend == "portable":
        bench.check(bench.random(5, 512, dtype=FP16), bench.weight(72, 512, format="mxfp4").T)


def test_the_fallback_keeps_an_invariant_rows_bits(bench, monkeypatch):
    a, weights = bench.random(150, 2112), (bench.random(72, 2112).T, bench.weight(72, 2112).T)
    results = []
    for place in (0, -1):
        force_config(monkeypatch, operator.itemgetter(place))
        with ferrule.settings(batch_invariant=True):
            results.append(torch.stack([ferrule.matmul(a, b, out_dtype=FP32) for b in weights]))
    assert torch.equal(*results)


def test_offsets_past_32_bits(bench):
    a, b = torch.empty(2**31 + 2**20, device="cuda", dtype=torch.bfloat16), bench.random(32, 64).T
    a = a.as_strided((33, 64), (2**26, 1)).normal_()
    for backend in backend_choice.matmul.supported():
        Bench("cuda", backend).check(a, b)


def test_fp32_follows_pytorchs_setting(bench):
    a, b = bench.random(64, 512, dtype=FP32), bench.random(64, 512, dtype=FP32).T
    errors = []
    for allowed in (False, True, False):
        with tf32(allowed):
            errors.append((ferrule.matmul(a, b) - wide(a) @ wide(b)).norm() / (wide(a) @ wide(b)).norm())
    assert errors[0] == errors[2] < 1e-6 < 1e-4 < errors[1] < 2e-3


def test_a_row_has_the_same_bits_in_any_batch(bench):
    a, bias = bench.random(150, 2112), bench.random(72)
    with ferrule.settings(batch_invariant=True):
        for b in (bench.random(72, 2112).T, bench.weight(72, 2112).T):
            options = {"bias": bias, "epilogue": silu, "out_dtype": FP32}
            whole = ferrule.matmul(a, b, **options)
            assert_near(whole, torch.nn.functional.silu(wide(a) @ wide(b) + bias), 3e-5)
            for rows in (slice(7, 8), slice(100, 120)):
                assert torch.equal(ferrule.matmul(a[rows], b, **options), whole[rows])
            assert torch.equal(ferrule.matmul(a.T.contiguous().T, b, **options), whole)


def test_a_tuned_call_adds_to_its_output_once(bench):
    a, b, residual = bench.random(24, 512), bench.random(256, 512).T, bench.random(24, 256)
    expected = wide(a) @ wide(b) + residual
    spaces.tuned.cache_clear()
    assert_near(ferrule.matmul(a, b, bias=residual, out=residual), expected)


def test_a_graph_replays_with_new_values_and_groups(bench):
    a, b, experts = bench.random(16, 4096), bench.random(64, 4096).T, bench.random(2, 32, 64).mT
    offsets = torch.tensor([3, 16], device="cuda", dtype=torch.int32)

    def step():
        hidden = ferrule.matmul(a, b)
        return hidden, ferrule.matmul(hidden, experts, offsets=offsets)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        hidden, result = step()
    a.normal_()
    offsets[0] = 11
    graph.replay()
    assert_near(hidden, wide(a) @ wide(b))
    assert_near(result, torch.cat([wide(hidden[:11]) @ wide(experts[0]), wide(hidden[11:]) @ wide(experts[1])]))


def test_torch_compile(bench):
    tracing.check_compiled(bench, "aot_eager")


def test_decreasing_offsets_fail_a_device_assertion(run_python):
    source = """
        import torch
        import ferrule

        ferrule.settings(mode="deterministic")
        a, b = torch.zeros(4, 32, device="cuda"), torch.zeros(3, 32, 16, device="cuda")
        for last in (4, 1):
            ferrule.matmul(a, b, offsets=torch.tensor([1, 2, last], device="cuda"))
            torch.cuda.synchronize()
            print("passed", last, flush=True)
    """
    done = run_python(source, check=False)
    assert done.returncode and "passed 4" in done.stdout and "passed 1" not in done.stdout
    assert "'offsets' decrease" in done.stdout + done.stderr
