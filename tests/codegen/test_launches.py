"""What reaches the driver, and what the compiler makes of the kernels."""

import functools
import itertools
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import ferrule
from tests.launch.helpers import define, library_calls, python_calls

from .layouts import assert_same
from .operators import plus, swiglu

pytestmark = pytest.mark.versions


LAYOUTS = {
    "contiguous": lambda new, m, n: (new(m, n), new(m, n)),
    "broadcast": lambda new, m, n: (new(m, n), new(n)),
    "transposed": lambda new, m, n: (new(m, n), new(n, m).t()),
    "a number": lambda new, m, n: (new(m, n), m * 2**30),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_sizes_compile_nothing_and_time_nothing(gpu, layout):
    operator, sizes = ferrule.pointwise(plus), [(16, 32), (2, 3), (17, 1001), (1000, 15), (2048, 2048), (1025, 4097)]
    for m, n in sizes:
        operator(*LAYOUTS[layout](gpu.tensor, m, n))
    launches = gpu.take()
    assert len(launches) == len(sizes)
    assert len({launch.binary for launch in launches}) == 1


def test_the_warm_call_runs_no_python(gpu):
    operator, out = ferrule.pointwise(plus), gpu.tensor(8, 4)
    for a, b, given in [(gpu.tensor(8, 4), gpu.tensor(4), {}), (out, 2.5, {"out": out})]:
        operator(a, b, **given)
        other = a if given else gpu.tensor(8, 4)
        with python_calls() as calls:
            result = operator(other, b, **given)
        assert not library_calls(calls)
        first, second = gpu.take()
        assert (second.binary, second.grid) == (first.binary, first.grid)
        assert second.parameters[0:3:2] == tuple(x.data_ptr().to_bytes(8, "little") for x in (other, result))


def test_the_tensors_device_and_a_0_dim_tensor_on_the_cpu(gpu):
    operator, x = ferrule.pointwise(plus), gpu.tensor(8, device=1)
    for value in (0.125, 3.0):
        assert operator(x, torch.tensor(value, dtype=torch.float64)).device == x.device
        [launch] = gpu.take()
        assert (launch.device, launch.parameters[1]) == (1, torch.tensor([value]).numpy().tobytes())
    with pytest.raises(RuntimeError, match="'b' is on cuda:0, but 'a' is on cuda:1"):
        operator(x, gpu.tensor(8))
    with pytest.raises(RuntimeError, match="'out0' is on cpu, but 'a' is on cuda:1"):
        operator(x[0], 1, out=torch.empty(()))


def test_a_warm_plan_notices_a_freed_storage(gpu):
    operator, whole = ferrule.pointwise(plus), gpu.tensor(64)
    view = whole[16:]
    operator(view, 1)
    for size in (128, 0):
        whole.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match="'a' has elements but no memory"):
            operator(view, 1)
    assert len(gpu.take()) == 1


def test_buffers_numpy_numbers_and_gradients_are_planned_once(gpu):
    operator, x = ferrule.pointwise(plus, backward=lambda grad, a, b: (grad, grad)), gpu.tensor(8)
    inputs = [
        (ferrule.StridedBuffer(x, strides=[-1], offset=7), 1),
        (x, np.float32(2)),
        (x.clone().requires_grad_(), x),
    ]
    for a, b in inputs:
        operator(a, b)
        with python_calls() as calls:
            operator(a, b)
        assert "resolve" not in [code.co_name for code in calls]
        first, second = gpu.take()
        assert first.parameters[:2] == second.parameters[:2]


def test_a_compile_error_gives_the_dtypes_and_the_cause(gpu):
    with pytest.raises(ferrule.FerruleError, match=r"swiglu does not compile for int32, int64: .*fp32"):
        swiglu(gpu.tensor(4, dtype=torch.int32), 2)


def test_a_config_bounds_the_launch(gpu):
    operator = ferrule.pointwise(plus, config={"max_grid_size": 7, "max_num_warps": 2, "max_tile_size": 256})
    for size in (100, 1000, 100_000):
        operator(gpu.tensor(size), 1)
    assert [(launch.grid[0], launch.block[0]) for launch in gpu.take()] == [(1, 64), (4, 64), (7, 64)]


def test_an_edit_to_a_global_takes_effect():
    scope = define("def raised(x):\n    return x + STEP\n", {"STEP": tl.constexpr(1)})
    operator, x = ferrule.pointwise(triton.jit(scope["raised"])), torch.zeros(1)
    assert [operator(x).item(), operator(x).item()] == [1, 1]
    scope["STEP"] = tl.constexpr(2)
    assert operator(x).item() == 2


def test_a_setting_tunes_the_tiles_once_and_in_place_is_safe(caplog):
    x, b = torch.zeros(70, 70), torch.randn(70, 70).t()
    with caplog.at_level("INFO", "ferrule"), ferrule.settings(tune_generated=True):
        for calls in (1, 2):
            operator = ferrule.pointwise(plus)
            assert_same(operator(x, b, out=x), b * calls)
            assert_same(operator(b, 1), b + 1)
    tunings = [record.getMessage() for record in caplog.records if "tuned" in record.getMessage()]
    assert [re.search(r"plus_\w+", text)[0] for text in tunings] == ["plus_tiled", "plus_flat"]


def compiled(operator, target, *inputs):
    calls = operator._definition
    call = calls.infer(calls.bind(inputs, {}))
    operands, results = calls.operands(call), call.results
    spec, traversal = calls.planner.plan(operands, results, exact=True)
    outputs = [output.dtype for output in operands[len(inputs) :]]
    arguments = [*(getattr(value, "dtype", value) for value in inputs), *outputs]
    arguments = [torch.uint8 if "float8" in str(value) else value for value in arguments]
    (sides, warps), kernel = traversal.tiles[0], calls.planner.kernel(spec)
    [future] = ferrule.compile_async(
        kernel, *arguments, *traversal.numbers.values(), *sides, num_warps=warps, target=target
    )
    return future


meta = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)


@triton.jit
def everything(a, b, number, flag, MODE: tl.constexpr):
    if MODE == "twice":
        a = a * 2
    if flag:
        a = (a + b).to(a.dtype)
    return a * number, a > b, 1


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_feature_compiles(target):
    methods = [(0, 1, "DEFAULT"), (0, 1, "ALWAYS_BOOL"), (0, "NO_OPMATH")]
    plain, looping = (
        ferrule.pointwise(everything, promotion_methods=methods, config={"max_grid_size": limit}) for limit in (None, 9)
    )
    fp8 = meta(9, 40, dtype=torch.float8_e4m3fn)
    futures = [
        compiled(plain, target, fp8, fp8[0], 0.5, True, "twice"),
        compiled(looping, target, torch._neg_view(meta(2**16, 3, 2**15))[:, :2], meta(()), 3, False, None),
        compiled(looping, target, meta(3, 5, 2**15, 2**15), meta(5, 3, 2**15, 2**15).permute(1, 0, 3, 2), 2.0, True, 0),
    ]
    assert [future.result().name for future in futures] == ["everything_flat"] * 2 + ["everything_tiled"]


def test_every_mix_of_stride_patterns_compiles():
    """The interpreter is more forgiving of tuples than the compiler."""
    whole, operator = meta(3, 40), ferrule.pointwise(plus)
    kinds = [whole, meta(3, 80)[:, :40], meta(3, 80)[:, ::2], meta(3, 1), meta(()), meta(40, 3).t()]
    futures = [compiled(operator, "sm_90", a, b) for a, b in itertools.combinations(kinds, 2)]
    assert {future.result().name for future in futures} == {"plus_flat", "plus_tiled"}


@pytest.mark.parametrize("layout", ["contiguous", "broadcast", "transposed"])
def test_tensors_move_in_16_byte_vectors(layout):
    ptx = compiled(ferrule.pointwise(plus), "sm_90", *LAYOUTS[layout](meta, 1024, 1024)).result().asm["ptx"]
    loads, stores = (len(re.findall(rf"{access}\.global\S*\.v4\.b32", ptx)) for access in ("ld", "st"))
    # A broadcast has two such branches, in one of which only the full tensor is read in vectors.
    assert stores and loads == (1.5 if layout == "broadcast" else 2) * stores


def test_only_a_large_transposed_layout_gets_the_large_tile():
    def tile(a, b):
        return re.search(r"runs with (.*) and", ferrule.pointwise(plus).source(a, b))[1]

    assert tile(meta(8192, 8192), meta(8192, 8192).t()) == "WIDTH=128, HEIGHT=128"
    assert tile(meta(1024, 1024), meta(1024, 1024).t()) == "WIDTH=64, HEIGHT=64"
