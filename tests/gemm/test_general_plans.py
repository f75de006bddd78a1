"""A new shape of a known kind gets the launches that Python would plan, without Python."""

import contextlib
import dataclasses
import random
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

import ferrule
from ferrule import matmul, quant
from ferrule.gemm.definition import Matmul
from ferrule.hardware import properties
from ferrule.launch.arguments import is_descriptor, with_tensors
from tests.launch.helpers import library_calls, python_calls
from tests.op.misses import record_every_miss
from tests.op.test_general_plans import Theme, collecting, laid_out
from tests.ops.selection import some

from . import new_shapes
from .cases import BF16, Bench, assert_near


@pytest.fixture(autouse=True)
def every_miss_is_recorded(monkeypatch):
    record_every_miss(monkeypatch)


def as_hopper():
    """Without what needs inline PTX, which the interpreter cannot run."""
    hopper = ferrule.device("sm_90")
    device = dataclasses.replace(hopper, multiprocessors=132, capability=None, features=hopper.features - {"pdl"})
    return mock.patch.object(properties, "_look_up", lambda _: device)


def counting_plans():
    return mock.patch.object(Matmul, "resolve", autospec=True, side_effect=Matmul.resolve)


def _draw(rng):
    M, N, K = (1 + rng.size() % 9000 for _ in range(3))
    N, K = (size + -size % rng.choice([1, 8, 8, 128]) for size in (N % 600 + 1, K))
    batch = [1 + rng.size() % 5 for _ in range(rng.choice([0, 0, 1, 2]))]
    options = {"split_k": rng.choice([None, None, 3])}
    of_b = [rng.choice([1, size]) for size in batch[rng.randrange(3) :]]
    if rng.random() < 0.2:
        batch, of_b = [], [2 + rng.size() % 9]
        options = {"offsets": torch.zeros(of_b, dtype=torch.int32)}
    if rng.random() < 0.5:
        options["bias"] = laid_out(rng, [rng.choice([1, N])], BF16)
    return laid_out(rng, [*batch, M, K], BF16), laid_out(rng, [*of_b, K, N], BF16), options


def _described(value):
    if is_descriptor(value):
        return repr((value.shape, value.strides, value.block_shape))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else repr(value)


def _launches(calls):
    found = []
    with ferrule.settings(mode="deterministic"), as_hopper(), collecting() as launches:
        for a, b, options in calls:
            matmul(a, b, **options)
            for each in launches:
                arguments = dict(zip(each.kernel.arg_names, each.args, strict=False)) | each.kwargs
                tiles = [arguments | {"RESIDENT": resident} for resident in (0, 1, 2) if "RESIDENT" in arguments]
                grids = (
                    list(map(each.grid, tiles or [{"RESIDENT": 0} | arguments])) if callable(each.grid) else each.grid
                )
                found.append((grids, tree_map(_described, arguments)))
            launches.clear()
    return found


def test_any_sizes_and_strides():
    noise = random.Random(0)
    calls = [_draw(Theme(theme, noise)) for theme in some(range(60), 12, "themes") for _ in range(10)]
    with mock.patch.object(Matmul, "generalizes", return_value=False):
        expected = _launches(calls)
    with counting_plans() as plans:
        assert _launches(calls) == expected
    assert plans.call_count < 0.9 * len(calls)


@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize("form", some(new_shapes.FORMS, 3, "values"))
def test_values(form, hopper):
    *known, last = (form(Bench("cpu"), size) for size in new_shapes.SIZES[2:])
    with ferrule.settings(mode="deterministic"), as_hopper() if hopper else contextlib.nullcontext():
        for a, b, options, _ in known:
            matmul(a, b, **options)
        a, b, options, expected = last
        with counting_plans() as plans:
            found = matmul(a, b, **options)
    assert not plans.called
    assert_near(found, expected(), 3e-5)


@pytest.mark.parametrize("form", [new_shapes.plain, *some(new_shapes.FORMS[1:], 1, "frames")])
def test_a_new_shape_runs_no_more_python_than_a_known_one(form, gpu):
    def moved(value):
        if isinstance(value, quant.FP4Tensor):
            return quant.FP4Tensor(*map(gpu.to_gpu, (value.data, value.scales, value.global_scale))).T
        return with_tensors(value, gpu.to_gpu)

    def run(a, b, options):
        with python_calls() as calls:
            matmul(a, b, **options)
        return [code.co_qualname for code in library_calls(calls)], [each.grid for each in gpu.take()]

    calls = [
        (moved(a), moved(b), {name: moved(each) for name, each in options.items()})
        for a, b, options, _ in (form(Bench("cpu"), size) for size in new_shapes.SIZES)
    ]
    with ferrule.settings(mode="frozen"):
        *_, (frames, grids) = (run(*call) for call in calls)
        assert frames == run(*calls[0])[0]
    assert form in (new_shapes.epilogue, new_shapes.prologue, new_shapes.fp4) or len(frames) <= 2, frames
    with ferrule.settings(mode="frozen"), mock.patch.object(Matmul, "generalizes", return_value=False):
        assert run(*calls[-1])[1] == grids
