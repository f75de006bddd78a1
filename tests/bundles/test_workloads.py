"""A recorded workload as a bundle."""

import contextlib
from pathlib import Path

import pytest
import torch
import triton

import ferrule
from ferrule.errors import ArgumentError, ExportError
from ferrule.launch import activity
from ferrule.workloads.launch_recorder import Recorder
from ferrule.workloads.workload import Workload

from . import kernels
from .test_functions import copy, same_launches, scale, tuned


@pytest.fixture
def recording(tmp_path):
    @contextlib.contextmanager
    def recording():
        activity.recorder = Recorder(tmp_path / "workload.jsonl")
        try:
            with ferrule.settings(verify=False):
                yield tmp_path / "workload.jsonl"
        finally:
            activity.recorder = None

    return recording


def test_grids_and_heuristics_serve_sizes_that_were_not_recorded(standin, bundled, recording):
    winner, x = [0], standin.tensor(64)
    kernel = tuned(winner, strategy="log")

    def run(x, out, n, stride):
        kernel[lambda given: (triton.cdiv(n, given["BLOCK"]),)](x, out, n, stride)

    with recording() as file:
        for n, winner[0] in [(256, 128), (1 << 16, 256)]:
            run(x, x, n, 1)
    bundle = bundled(file)
    assert bundled.last.functions == ("copy(x: float32*, out: float32*, n: int, stride: int)",)
    assert not bundled.last.untuned and not bundled.last.limits
    with ferrule.settings(mode="frozen", on_miss="ignore", on_compile="ignore"):
        for n in (256, 77, 640, 50_000, 1 << 20):
            assert same_launches(standin, run, bundle.copy, x, x, n, 1)


def test_a_grid_that_reads_other_values_is_a_table_for_each_config(standin, bundled, recording):
    winner, x = [0], standin.tensor(64)
    kernel = tuned(winner)

    def run(x, out, n, stride):
        doubled = 2 * n
        kernel[lambda given: (doubled // given["BLOCK"],)](x, out, n, stride)

    with recording() as file:
        for n, winner[0] in [(256, 128), (1000, 64)]:
            run(x, x, n, 1)
    bundle = bundled(file)
    assert [same_launches(standin, run, bundle.copy, x, x, n, 1)[0].grid[0] for n in (256, 1000)] == [4, 31]
    with pytest.raises(ArgumentError, match="only the sizes and integers of its examples were exported"):
        bundle.copy(x, x, 512, 1)


def test_each_grid_function_gets_a_name(standin, bundled, recording):
    x, kernel = standin.tensor(64), ferrule.jit(kernels.scale.fn)
    with recording() as file:
        kernel[lambda given: (triton.cdiv(given["n"], 64),)](x, 640, 2.0, 64)
        kernel[lambda given: (given["n"],)](x, 33, 2.0, 64)
    bundle = bundled(file)
    bundle.scale(x, 640, 2.0, 64)
    bundle.scale_2(x, 33, 2.0, 64)
    assert [each.grid[0] for each in standin.take()] == [10, 33]


def test_each_dtype_gets_a_name_and_a_tuple_grid_is_the_callers(standin, bundled, recording):
    x, half = standin.tensor(64), standin.tensor(16, 64, dtype=torch.float16)
    describe, described = kernels.TensorDescriptor.from_tensor, ferrule.jit(kernels.described.fn)
    with recording() as file:
        scale[(1,)](x, 64, 2.0, 64)
        scale[(1,)](x, 64, 2.0, 128)
        scale[(1,)](half, 64, 2.0, 64)
        described[(2,)](describe(half, [16, 32]), 3, describe(x, [32]))
        copy[(1,)](x, x, 64, 1, 64)
    bundle = bundled(file, only=["scale", "described"])
    assert list(bundle) == ["scale", "scale_2", "described"]
    bundle.scale(x, 999, 2.0, 128, 8, 1, 1)
    bundle.scale_2(half, 999, 2.0, 64, 16, 1, 1)
    bundle.described(half[:9], 3, x, 2, 1, 1)
    found = standin.take()
    scale[(8,)](x, 999, 2.0, 128)
    scale[(16,)](half, 999, 2.0, 64)
    described[(2,)](describe(half[:9], [16, 32]), 3, describe(x, [32]))
    assert found == standin.take()
    with pytest.raises(ExportError, match=r"has no kernel named 'scael'. Did you mean 'scale'\?"):
        bundled(file, only="scael")


def test_a_workload_from_before_formulas_exports_as_tables(bundled):
    sample = Path(__file__).parents[1] / "workloads/samples/version_1.jsonl"
    with pytest.raises(ExportError, match="fill cannot be exported: it was not recorded, because a Handle cannot be"):
        bundled(sample)
    names = {each.kernel for each in Workload.read(sample).variants.values()}
    assert {"gather", "kernel_double", "negate_flat"} <= set(bundled(sample, only=names))
    assert any("only the sizes and integers" in each for each in bundled.last.limits)


def test_a_kernel_named_like_a_macro_gets_a_prefix(standin, bundled, recording):
    @ferrule.jit
    def EOF(x):
        pass

    with recording() as file:
        EOF[(1,)](standin.tensor(64))
    bundled(file)
    assert [each.partition("(")[0] for each in bundled.last.functions] == ["kernel_EOF"]
