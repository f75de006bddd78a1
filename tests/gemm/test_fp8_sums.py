"""FP8 sums leave the tensor cores' short accumulators after 128 products."""

import functools
import re

import numpy as np
import pytest

import ferrule
from ferrule.gemm import backend_choice, spaces
from ferrule.gemm.template import multiply
from ferrule.triton_api.interpreter import builder_operations, formats
from tests.targets import pretending

from . import long_sums


@pytest.fixture(autouse=True)
def template_only(monkeypatch):
    """The warp-specialized kernel has one step of 128, and its error is tested on a GPU."""
    monkeypatch.setattr(backend_choice, "_gains_from_specializing", lambda problem: False)


def truncating_dot(left, right, accumulator, *options):
    """An instruction of Ada or Hopper aligns the accumulator and 32 products to the largest, and keeps 14 bits."""
    a, b, total = (formats.floats(each).astype(np.float64) for each in (left, right, accumulator))
    for k in range(0, len(b), 32):
        terms = np.concatenate([total[:, None], a[:, k : k + 32, None] * b[k : k + 32]], axis=1)
        unit = 2.0 ** (np.frexp(abs(terms).max(1, keepdims=True))[1] - 14)
        total = (np.trunc(terms / unit) * unit).sum(1)
    return formats.from_floats(total, accumulator.dtype)


@pytest.mark.parametrize("path", long_sums.PATHS)
def test_the_error_on_a_model_of_the_tensor_cores(path, monkeypatch):
    def tuned(family):
        hopper = family._replace(architecture="sm_90", shared_memory=227 << 10)
        return ferrule.autotune([long_sums.longest_step(spaces.space_of(hopper))], [])(multiply)

    monkeypatch.setitem(builder_operations.OPERATIONS, "create_dot", truncating_dot)
    monkeypatch.setattr(spaces, "tuned", tuned)
    monkeypatch.setattr(backend_choice, "matmul", functools.partial(backend_choice.matmul, skip_check=True))
    M, options = long_sums.PATHS[path]
    a, b = long_sums.factors(min(M, 130), 16, 1024, "cpu")
    assert 0 < long_sums.error(long_sums.multiply(a, b, **options), a, b) <= 2 * long_sums.CUBLAS_ERROR


def compiled(target, path):
    """The config with the longest step, and its binary."""
    M, options = long_sums.PATHS[path]
    with pretending(target) as launches:
        long_sums.multiply(*long_sums.factors(M, 256, 1024, "cpu"), **options)
    [launch] = (each for each in launches if "BK" in each.kernel.arg_names)
    config = long_sums.longest_step(launch.configs(target))
    return config, launch.compile(target, config)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("target", "path"), [("sm_89", "few rows"), ("sm_120", "grouped"), ("sm_90", "split"), ("sm_90", "persistent")]
)
def test_the_compiled_mainloop_adds_each_dot_in_fp32(target, path):
    config, binary = compiled(target, path)
    ttgir = binary.asm["ttgir"]
    zeros = re.findall(r"(%\w+) = arith.constant dense<0.0+e\+00>", ttgir)
    dots = re.findall(r"(?:tt\.dot|ttng\.warp_group_dot) %\w+, %\w+, (%\w+).*?<\d+x(\d+)xf8E4M3FN", ttgir)
    assert len(dots) == config.kwargs["BK"] // 128 > 1
    assert all(accumulator in zeros and depth == "128" for accumulator, depth in dots)
    assert ttgir.count("arith.addf") == len(dots)
    assert re.search(r"mma\S*\.e4m3\.e4m3", binary.asm["ptx"])


def test_tcgen05_keeps_its_sums_in_tensor_memory():
    _, binary = compiled("sm_100", "many rows")
    assert "tcgen05.mma" in binary.asm["ptx"] and "arith.addf" not in binary.asm["ttgir"]
