import base64
import functools
import json
import multiprocessing
import random
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.hardware.runtime import CPU
from ferrule.launch import layers
from ferrule.triton_api.code import describe
from ferrule.workloads import tensor_specs
from ferrule.workloads.decoding import Decoder
from ferrule.workloads.encoding import Encoder
from ferrule.workloads.function_source import UnrecordableError
from ferrule.workloads.replay import Programs
from ferrule.workloads.tensor_specs import Layouts, Storages
from ferrule.workloads.workload import Workload

from . import kernels
from .kernels import Mode, Pair, Shape, clip, cover, doubler, gatherer, intricate

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


def variants(file):
    return list(Workload.read(file).variants.values())


def replays(file):
    workload = Workload.read(file)
    return list(map(Programs(workload.programs).replay, workload.variants.values()))


def copied(value, device=CPU):
    encoder = Encoder(layouts := Layouts({id(leaf) for leaf in value} if isinstance(value, list) else ()))
    encoded, objects, storages = json.loads(
        json.dumps([encoder.value(value), encoder.objects, layouts.storages], allow_nan=False)
    )
    return Decoder(objects).value(encoded, Storages(storages, device))


ATOMS = [None, True, 1, 1.0, -0.0, 2**70, float("inf"), "é\n\"'", b"\0", tl.float16, tl.pointer_type(tl.int8)]
ATOMS += [torch.bfloat16, np.int64(3), torch.Size([2, 3]), Mode.ADD, Shape(4), tl.exp, clip, kernels.twice, tl]


def random_value(rng, depth=0):
    if depth > 2 or rng.random() < 0.4:
        return rng.choice(ATOMS)
    items = [random_value(rng, depth + 1) for _ in range(2)]
    return rng.choice([tuple, list, Pair._make, lambda items: dict(enumerate(items)), lambda items: tl.constexpr(1)])(
        items
    )


@pytest.mark.versions
def test_constants_come_back_as_the_compiler_would_see_them():
    for value in [*ATOMS, *(random_value(random.Random(seed)) for seed in range(200))]:
        assert describe(copied(value)) == describe(value)


def test_views_come_back_with_their_layout_alignment_sharing_and_integers():
    for seed in range(100):
        rng = random.Random(seed)
        dtype = rng.choice([torch.int64, torch.int16, torch.bool, torch.bfloat16, torch.float8_e4m3fn])
        memory = np.random.default_rng(seed).integers(0, 2, 4096, dtype=np.uint8)
        base = torch.from_numpy(memory[8 * rng.randrange(2) :]).view(dtype)
        views = [
            base.as_strided([rng.randrange(4), rng.randrange(1, 4)], [rng.randrange(9), rng.randrange(3)], offset)
            for offset in rng.sample(range(40), 2)
        ]
        for device in (CPU, None):
            for view, copy in zip(views, copies := copied(views, device), strict=True):
                assert (copy.dtype, copy.shape, copy.stride()) == (view.dtype, view.shape, view.stride())
                assert copy.data_ptr() % 16 == view.data_ptr() % 16
                if device and dtype.is_floating_point:
                    assert ((copy.float() != 0) & (copy.float().abs() < 0.3)).all()
                elif device:
                    assert torch.equal(copy, view)
            assert copies[1].storage_offset() - copies[0].storage_offset() == (
                views[1].storage_offset() - views[0].storage_offset()
            ) or not all(view.numel() for view in views)


def test_an_output_keeps_its_filling_and_each_part_of_a_workspace_gets_data_of_its_type():
    workspace, peaks = torch.rand(64), torch.full((4, 8), -torch.inf)[1:, ::2]
    parts = [workspace[:16], workspace[16:32].view(torch.int32), workspace[32:].view(torch.float16), peaks]
    encoder = Encoder(layouts := Layouts(written=set(map(id, parts))))
    floats, indices, halves, filled = Decoder([]).value(encoder.value(parts), Storages(layouts.storages, CPU))
    assert all(((part != 0) & (part.abs() < 0.3)).all() for part in (floats, halves))
    assert not indices.any() and torch.equal(filled, peaks)


def test_python_functions_come_back_with_what_they_capture():
    step = 3
    first, second = lambda x: x + step, lambda x, by=2: (lambda y: y * by)(x) + kernels.OFFSET.value

    @functools.cache
    def _cached(x):
        return x

    def factorial(n):
        return ferrule.cdiv(n, 1) * factorial(n - 1) if n else int(torch.ones(()))

    functions = [first, second, factorial, functools.partial(second, by=5), (lambda: lambda x: -x)()]
    assert [copied(function)(4) for function in functions] == [7, 11, 24, 23, -4]
    with pytest.raises(UnrecordableError, match="_cached"):
        copied(_cached)


@pytest.mark.versions
def test_a_rebuilt_kernel_computes_the_same(recording, file):
    x, out, again = torch.arange(-8.0, 12), torch.zeros(20), torch.zeros(20)
    with recording():
        intricate()[(1,)](Pair(x, 20), out, 4, clip, Mode.SUBTRACT, tl.float16)
    [replay] = replays(file)
    args, kwargs = replay.lowered(None)
    layers.native.run(replay.fn, (args[0]._replace(data=x), again, *args[2:]), kwargs, (1,), False)
    expected = torch.tanh(-(x.clamp(min=-5) * 2 + 0.5 + 7) / 64).half().float()
    assert torch.equal(again, out) and torch.allclose(out, expected, atol=1e-3)
    assert set(re.findall(r'"import":\["(\w+)', file.read_text())) <= {"builtins", "enum", "math", "triton", "typing"}


def test_each_variant_once_and_no_trial(recording, file, standin):
    kernel = doubler(do_bench=lambda run, quantiles: run() or 1.0)
    x = standin.tensor(256)
    with recording():
        for n in (64, 64, 100, 64, 100):
            kernel[cover](x, x, n)
        kernel[cover](x[1:], x, 64)
        for n in (5, 7, 32):  # past the tuner, and on a binary that a trial has made
            kernel.fn.fn[(1,)](x, x, n, False, BLOCK=32, num_warps=4, num_ctas=1, num_stages=3)
    found = variants(file)
    assert [v.tuning and v.tuning.key for v in found] == ['{"n":64}', '{"n":100}', '{"n":64}', None, None]
    assert [(c.grid, c.derived) for c in found[1].tuning.configs] == [([g, 1, 1], {"EVEN": False}) for g in (7, 4, 2)]
    assert len(Workload.read(file).programs) <= 2


def test_a_heuristic_beneath_the_tuner_makes_variants_within_one_bucket(recording, file, standin):
    kernel, x = doubler(strategy="log"), standin.tensor(256)
    with recording(), ferrule.settings(mode="frozen"):
        for n in (80, 96, 112, 128):  # multiples of 16, so only EVEN differs, and not for the config in use
            kernel[cover](x, x, n)
    evens = [[config.derived["EVEN"] for config in variant.tuning.configs] for variant in variants(file)]
    assert evens == [[True, False, False], [True, True, False], [True, True, True]]


def test_on_request_small_integer_inputs_keep_their_contents(recording, file, monkeypatch):
    monkeypatch.setattr(tensor_specs, "MAX_CONTENT_BYTES", 80)
    pool = torch.arange(1000)
    with recording(contents=True):
        for n in (10, 11):
            gatherer()[cover](torch.rand(20), pool[5 : 5 + n], torch.arange(n, dtype=torch.int32), n)
    small, large = ([arg["tensor"].get("contents") for arg in variant.args[:3]] for variant in variants(file))
    assert small == [None, base64.b64encode(np.arange(5, 15).tobytes()).decode(), None] and large == [None] * 3


def test_a_launch_in_graph_capture_reads_nothing_until_it_is_seen_outside(recording, file, standin):
    kernel, x, rows = gatherer(), standin.tensor(16), standin.tensor(16, dtype=torch.int32)
    with recording(), ferrule.settings(mode="frozen"):
        standin.capturing = True
        kernel[cover](x, rows, x, 16)
        [captured] = variants(file)
        standin.capturing = False
        kernel[cover](x, rows, x, 16)
    [seen] = variants(file)
    assert "capture" in captured.obstacle and "contents" not in captured.args[1]["tensor"]
    assert not seen.obstacle and "contents" in seen.args[1]["tensor"]


def test_what_cannot_be_written_down_fails_no_launch(recording, file, warnings_logged):
    class Handle:
        pass

    @ferrule.jit
    def fill(out, UNUSED: tl.constexpr):
        tl.store(out, 1.0)

    out, held = torch.zeros(1), torch.zeros(1)
    with recording():
        fill[(1,)](out, Handle())
        doubler(pre_hook=lambda arguments, reset_only=False: held.zero_())[cover](out, out, 1)
    workload = Workload.read(file)
    assert out == 2 and workload.omitted == {"fill": "a Handle cannot be written as text"}
    assert [variant.obstacle for variant in workload.variants.values()] == ["a function or class holds a tensor"]
    assert ["fill is left out" in warning for warning in warnings_logged()] == [True]


def test_a_kernel_that_follows_addresses_is_marked(recording, file):
    @ferrule.autotune(kernels.blocks(1, 2), [])
    @ferrule.jit
    def fetch(addresses, out, BLOCK: tl.constexpr):
        tl.store(out, tl.load(tl.load(addresses).to(tl.pointer_type(tl.float32))))

    source, out = torch.ones(1), torch.zeros(1)
    with recording():
        fetch[(1,)](torch.tensor([source.data_ptr()]), out)
    assert out == 1 and "addresses" in variants(file)[0].obstacle


def test_processes_add_to_one_file_and_a_second_run_adds_nothing(recording, file):
    def rank(number):
        with recording(), ferrule.settings(mode="frozen"):
            for n in (1, 2, 10 + number):
                doubler()[cover](torch.ones(n), torch.ones(n), n)

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(number,)) for number in range(4)]
    [process.start() for process in ranks]
    [process.join() for process in ranks]
    before = file.read_bytes()
    rank(0)
    assert sorted(json.loads(v.tuning.key)["n"] for v in variants(file)) == [1, 2, 10, 11, 12, 13]
    assert file.read_bytes() == before


def test_a_file_that_can_no_longer_be_written_fails_no_launch(recording, file, warnings_logged):
    with recording():
        file.unlink()
        file.mkdir()
        doubler()[cover](x := torch.ones(3), x, 3)
    assert x.tolist() == [2] * 3 and ["go unrecorded" in warning for warning in warnings_logged()] == [True]


def test_a_file_that_is_deleted_meanwhile_stays_readable(recording, file):
    with recording():
        for n in (3, 4):
            file.unlink()
            doubler()[cover](x := torch.ones(n), x, n)
    assert [variant.tuning.key for variant in variants(file)] == ['{"n":4}']


def test_rebuilding_leaves_tritons_registry_of_kernels_alone(recording):
    registry = getattr(triton.runtime.jit, "_triton_jit_function_registry", None)
    with recording():
        (kernel := doubler())[cover](x := torch.ones(3), x, 3)
    assert registry is None or registry[f"{kernels.__name__}:{kernel.base_fn.__qualname__}"] is kernel.fn.fn


def test_a_direct_launch_after_one_on_a_general_binary(recording, file, standin, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "binaries"))
    kernel, x = doubler(strategy="log", do_bench=lambda run, quantiles: 1.0), standin.tensor(256)
    with recording(), ferrule.settings(mode="background"):
        for n in (33, 1):  # Triton specializes on 1, and that binary is not ready
            kernel[cover](x, x, n)
        kernel.fn.fn[(1,)](x, x, 5, False, BLOCK=8)
    assert [variant.kwargs for variant in variants(file) if not variant.tuning] == [{"BLOCK": 8}]
