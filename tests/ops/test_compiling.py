"""What the compiler makes of the operators, and what reaches the driver."""

import re

import pytest
import torch

from ferrule import FerruleError, ops
from ferrule.errors import CompileError
from ferrule.ops.table import TABLE
from tests.codegen.test_launches import compiled, meta
from tests.launch.helpers import library_calls, python_calls

from . import samples
from .harness import ELEMENTWISE
from .selection import some

NAMES = [name for name, entry in TABLE.items() if entry.group in ELEMENTWISE]


@pytest.mark.versions
@pytest.mark.parametrize("name", some(NAMES, 3, "compile"))
def test_it_compiles_for_a_gpu(gpu, name):
    entry, launches = TABLE[name], 0
    usable = samples.dtypes(entry, "cuda")
    wanted = [
        each for each in (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool) if each in usable
    ]
    for dtype in [wanted[0], *some(wanted[1:], 1, name)]:
        for call in some(
            samples.one_of_each_kind(samples.calls(entry, dtype, "cuda") + samples.made_up(entry, dtype)), 1, name
        ):
            try:
                call.map(gpu.to_gpu)(entry.function)
            except CompileError:
                raise
            except (FerruleError, TypeError):
                continue
            launches += len(gpu.take())
    assert launches


@pytest.mark.versions
@pytest.mark.parametrize("exponent", [2, 2.0])
def test_a_square_is_a_multiplication(gpu, exponent):
    ops.pow(gpu.tensor(4096), exponent)
    [launch] = gpu.take()
    assert "cheap_pow" in launch.name
    ptx = compiled(ops.powers.cheap_pow, "sm_90", meta(4096), exponent, exponent).result().asm["ptx"]
    assert re.search(r"mul\.\S*(f32|bf16)", ptx) and not re.search("ex2|lg2", ptx)


@pytest.mark.versions
def test_a_copy_does_not_read_its_destination():
    ptx = compiled(ops.copies.overwrite, "sm_90", meta(4096), meta(4096, dtype=torch.int8)).result().asm["ttir"]
    assert ptx.count("tt.load") == ptx.count("tt.store") > 0


def test_the_common_calls_run_one_python_frame_at_most(gpu):
    x, mask = gpu.tensor(8, 4), gpu.tensor(8, 4, dtype=torch.bool)
    calls = [
        (1, ops.add, (x, x), {}),
        (1, ops.sub, (x, 1), {}),
        (0, ops.mul, (x, 0.5), {}),
        (1, ops.div, (x, x), {}),
        (0, ops.neg, (x,), {}),
        (1, ops.pow, (x, 2), {}),
        (0, ops.rsqrt, (x,), {}),
        (1, ops.silu, (x,), {}),
        (0, TABLE["relu"].overloads["relu.default"], (x,), {}),
        (1, ops.copy_, (x, mask), {}),
        (1, ops._to_copy, (x,), {"dtype": torch.bfloat16}),
        (0, ops.where, (mask, x, 0.0), {}),
    ]
    for frames, function, args, kwargs in calls:
        function(*args, **kwargs)
        with python_calls() as seen:
            function(*args, **kwargs)
        assert len(library_calls(seen)) == frames, function
        assert len(gpu.take()) == 2
