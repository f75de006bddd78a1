"""A general plan launches exactly what Python would plan for the same call, and needs no Python to do so."""

import contextlib
import random
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import ferrule
from ferrule import attention, ops, quant
from ferrule.codegen.rows import planner
from ferrule.launch import arguments, plans
from ferrule.launch.launcher import Launcher
from ferrule.op import plan_cache
from ferrule.op.plan_cache import PlanCache
from ferrule.ops.table import TABLE
from tests.bundles.pretending import pretend
from tests.launch.helpers import library_calls, python_calls

from .cases import case, running, shifted, total
from .misses import record_every_miss
from .test_cuda_graphs import Runtime, without_compiling

SIZES = [0, 1, 1, 2, 3, 8, 16, 24, 63, 64, 100, 128, 129, 577, 1024, 4096, 8193, 70_001]


class Theme(random.Random):
    """Equal seeds choose the same layout, and sizes that `noise` moves a little. So many calls share a plan."""

    def __init__(self, seed, noise):
        super().__init__(seed)
        self._noise = noise

    def size(self):
        size = self.choice(SIZES)
        return self._noise.choice([size, size, size + 1, size + 4, size + 16, max(size - 1, 0), 2 * size])


def laid_out(rng, shape, dtype=torch.float32):
    """Dense in any order of axes, or with gaps, or broadcast. Its memory is never touched."""
    order, gap = list(range(len(shape))), rng.choice([0, 0, 0, 1, 8])
    if rng.random() < 0.3:
        rng.shuffle(order)
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = 0 if rng.random() < 0.05 else step
        step = step * max(shape[axis], 1) + gap
    return torch.empty_strided(shape, strides, dtype=dtype)


def shape_of(rng, rank):
    shape = [rng.size() for _ in range(rank)]
    while torch.Size(shape).numel() > 1 << 25:
        shape[shape.index(max(shape))] //= 61
    return shape


def broadcasting(rng):
    shape = shape_of(rng, 3)
    return laid_out(rng, shape), laid_out(rng, [rng.choice([1, size, size]) for size in shape[1:]], torch.bfloat16)


def with_weight(rng):
    return laid_out(rng, (*shape_of(rng, 1), rng.choice([3, 4]), 96)), torch.empty(96)


def one(rank):
    return lambda rng: [laid_out(rng, shape_of(rng, rank))]


def overlapping(rng):
    """Two views of one storage, which may coincide, overlap or lie apart."""
    length, whole = rng.size() % 100, torch.empty(256)
    return [whole[start : start + length] for start in (rng.size() % 5 * 32, rng.size() % 3 * 64)]


def gradients(function):
    def run(*inputs):
        leaves = [each.detach().requires_grad_() for each in inputs]
        result = function(*leaves)
        return torch.autograd.grad(result, leaves, torch.empty_like(result))

    return run


def rms_norm(x, weight):
    return ops.rms_norm(x, (96,), weight)


def _rope(q, k):
    return attention.apply_rope_pos_ids(q, k, torch.empty(len(q), dtype=torch.int32), backend="triton")


def _append(k, cache):
    places, pages = torch.empty(len(k), dtype=torch.int32), torch.arange(3, dtype=torch.int32)
    attention.append_paged_kv_cache(k, k, places, places, cache, pages, pages, pages[1:], check=False, backend="triton")
    return cache


CALLS = {
    "mul": (ops.mul, broadcasting),
    "mul in place": (lambda x, y: ops.mul(x, y, out=x), broadcasting),
    "neg with out=": (lambda x, out: ops.neg(x, out=out), overlapping),
    "a user's": (lambda x, y: shifted(x, y, 0.5, True, "up"), broadcasting),
    "masked_fill": (lambda x, y: ops.masked_fill(x, torch.empty(y.shape, dtype=torch.bool), 1), broadcasting),
    "_to_copy": (lambda x: ops._to_copy(x, dtype=torch.float16), one(2)),
    "flip": (lambda x: ops.flip(x, [0, -1]), one(3)),
    "sum of rows": (lambda x: total(x, 1), one(2)),
    "sum of columns": (lambda x: total(x, 0, keepdim=True), one(2)),
    "sum over two axes": (lambda x: ops.sum(x, (0, 2)), one(3)),
    "argmax": (lambda x: ops.argmax(x, 1), one(3)),
    "scan": (lambda x: running(x, 1, reverse=True), one(2)),
    "softmax": (lambda x: ops.softmax(x, -1), one(2)),
    "rms_norm": (rms_norm, with_weight),
    "dropout": (ops.dropout, one(2)),
    "sort": (lambda x: ops.sort(x, 0), one(2)),
    "topk": (lambda x: ops.topk(x, 3), one(2)),
    "mul's backward": (gradients(ops.mul), broadcasting),
    "softmax's backward": (gradients(lambda x: ops.softmax(x, -1)), one(2)),
    "mean's backward": (gradients(lambda x: ops.mean(x, 0)), one(2)),
    "amax's backward": (gradients(lambda x: ops.amax(x, 1)), one(2)),
    "rms_norm's backward": (gradients(rms_norm), with_weight),
    "layer_norm's backward": (gradients(lambda x, w: ops.layer_norm(x, (96,), w, w)), with_weight),
    "fp8_quantize": (lambda x: quant.fp8_quantize(x, per="row"), one(2)),
    "fp4_quantize": (lambda x: quant.fp4_quantize(x, 2.0), one(2)),
    "rope": (_rope, lambda rng: [torch.empty(tokens := rng.size() % 99, 4, 64), torch.empty(tokens, 2, 64)]),
    "append": (
        _append,
        lambda rng: [torch.empty(rng.size() % 99, 2, 64), torch.empty(1 + rng.size() % 9, 2, 4, 2, 64)],
    ),
    "merge_states": (
        lambda v: attention.merge_states(v, torch.empty(v.shape[:3]), backend="triton"),
        lambda rng: [torch.empty(rng.size() % 99, 3, 2, 8)],
    ),
}


@contextlib.contextmanager
def collecting():
    """Plans afresh, as for a GPU's multiprocessors, and lists the launches in place of running them."""

    def collect(launcher, kernel, args, kwargs, arguments, grid, warmup):
        launches.append(SimpleNamespace(kernel=kernel, grid=grid, args=args, kwargs=kwargs))

    launches = []
    with (
        ferrule.settings(verify=True),  # any change of settings drops the plans
        mock.patch.object(plan_cache, "PATIENCE", 10**6),  # whatever other tests have spent
        mock.patch.object(PlanCache, "has", lambda *_: False),  # a key that an earlier pass planned counts as new
        mock.patch.object(Launcher, "_interpret", collect),
        mock.patch.object(planner, "processors_of", lambda device: 132),
    ):
        yield launches


def outcomes(function, calls):
    """For each call, its error, or its launches and its results' layouts. A tensor counts by where it first appears."""
    found = []
    with collecting() as launches:
        for inputs in calls:
            launches.clear()
            try:
                results = tree_leaves(function(*inputs))
            except ferrule.FerruleError as error:
                found.append(str(error))
                continue
            places = {x.data_ptr(): at for at, x in enumerate([*inputs, *results]) if x is not None and x.numel()}

            def plain(value, places=places):
                return (places.get(value.data_ptr()), value.dtype) if isinstance(value, torch.Tensor) else repr(value)

            described = [(id(each.kernel), each.grid, tree_map(plain, (each.args, each.kwargs))) for each in launches]
            found.append((described, [(x.shape, x.stride(), x.dtype) for x in results if x is not None]))
    return found


def compare(function, calls):
    """Returns how many calls reached Python."""
    with mock.patch.object(PlanCache, "generalize", return_value=False):
        expected = outcomes(function, calls)
    with mock.patch.object(PlanCache, "miss", autospec=True, side_effect=PlanCache.miss) as missing:
        for inputs, ours, theirs in zip(calls, outcomes(function, calls), expected, strict=True):
            assert ours == theirs, [(x.shape, x.stride()) for x in inputs]
    return missing.call_count


@pytest.mark.parametrize("name", CALLS)
def test_any_sizes_and_strides(name):
    (function, draw), noise = CALLS[name], random.Random(name)
    compare(function, [draw(Theme(f"{name} {theme}", noise)) for theme in range(8) for _ in range(20)])


@pytest.mark.parametrize("name", [name for name in TABLE if not name.startswith("_foreach")])
def test_each_operator_of_the_library(name):
    """Equal sizes stay equal, so most of these calls are valid."""
    call = case(name)

    def grown(x, more):
        return x.new_zeros([size + more if size > 1 else size for size in x.shape])

    compare(call.function, [[grown(x, more) for x in call.inputs] for more in (0, 1, 2, 3, 11)])


@pytest.mark.parametrize(
    "name", ["mul", "mul in place", "softmax", "rms_norm", *[each for each in CALLS if "'s b" in each]]
)
def test_new_sizes_of_a_known_kind_do_not_reach_python(name):
    def call(rows):
        if CALLS[name][1] is with_weight:
            return torch.empty(rows, 96), torch.empty(96)
        return [torch.empty(rows, 4096)] * (2 if "mul" in name else 1)

    assert compare(CALLS[name][0], [call(rows) for rows in range(2000, 2040)]) <= 20  # two for each operator


@pytest.mark.versions
def test_no_python_runs_for_a_new_shape_or_in_the_backward(gpu):
    def step(rows):
        x = gpu.tensor(rows, 256).requires_grad_()
        grad = gpu.tensor(rows, 256)
        with python_calls() as calls:
            torch.autograd.grad(ops.mul(x, x), x, grad)
        return library_calls(calls), gpu.take()

    for rows in (32, 48, 64):
        step(rows)
    frames, launches = step(80)
    assert not frames and [each.grid for each in launches] == [(80 * 256 // 512, 1, 1)] * 3


def test_a_flip_of_a_new_shape_runs_only_its_signature_in_python(gpu, monkeypatch):
    record_every_miss(monkeypatch)
    for rows in (32, 48, 64, 80):
        x = gpu.tensor(rows, 256)
        with python_calls() as calls:
            ops.flip(x, [0])
    assert [each.co_name for each in library_calls(calls)] == ["flip"] and len(gpu.take()) == 4


def test_a_cross_entropy_of_a_new_shape_is_not_planned_in_python(standin, monkeypatch):
    pretend(standin, monkeypatch.setattr)
    record_every_miss(monkeypatch)
    for rows in (132, 136, 140):
        inputs = standin.to_gpu(torch.zeros(rows, 64)), standin.to_gpu(torch.zeros(rows, dtype=torch.int64))
        with without_compiling(), Runtime(standin), python_calls() as calls:
            ops.cross_entropy(*inputs)
    assert "resolve" not in [each.co_name for each in library_calls(calls)]


def test_a_change_of_settings_reaches_a_general_plan():
    with collecting() as launches:
        for rows in range(2000, 2004):
            total(torch.empty(rows, 512), 1)
        with ferrule.settings(batch_invariant=True):
            total(torch.empty(2003, 512), 1)
            total(torch.empty(2004, 512), 1)
    assert [each.kwargs["enable_fp_fusion"] for each in launches] == [True] * 4 + [False] * 2


def test_the_tables_stay_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS_OF_A_KIND", 3)
    operator, rng, whole = (
        ferrule.pointwise(shifted._definition.functions[0]),
        Theme(0, random.Random(0)),
        torch.empty(1 << 16),
    )
    with collecting() as launches:
        for _ in range(60):
            operator(*broadcasting(rng), 0.5, True, "up")
        for length in range(2, 20_000):
            operator(whole[:length], 1.0, 0.5, True, "up")
            launches.clear()
    assert 0 < operator._definition.size() <= plan_cache.MAX_ENTRIES
    assert max(map(len, operator._definition.general().values())) == 3


def test_a_recorded_backward_frees_each_temporary_after_its_last_use(monkeypatch):
    def allocator(device):
        def allocate(shape, strides, dtype):
            tensor = torch.empty_strided(shape, strides, dtype=dtype)
            alive[id(tensor)] = tensor
            peaks[-1] = max(peaks[-1], len(alive))
            return tensor

        return allocate, []

    alive, peaks = weakref.WeakValueDictionary(), []
    monkeypatch.setattr(plans, "allocator", allocator)
    with collecting(), mock.patch.object(Launcher, "_interpret", lambda *launch: None):  # a list would keep tensors
        for _ in range(4):
            peaks.append(0)
            gradients(ops.div)(torch.empty(8), torch.empty(8))
    assert len(set(peaks)) == 1


@pytest.mark.parametrize("number", [int, float, np.float32])
def test_a_number_that_changes_each_step_makes_no_new_plans(number):
    x, tokens = torch.ones(2, requires_grad=True), len(arguments._tokens)
    with mock.patch.object(plan_cache, "FunctionRecording", wraps=plan_cache.FunctionRecording) as recording:
        for step in range(2, 22):
            assert torch.autograd.grad(ops.mul(x, number(step // 2)).sum(), x)[0].tolist() == [step // 2] * 2
    assert recording.call_count <= 1 and len(arguments._tokens) - tokens < 5


def test_compiled_autograd_runs_a_recorded_rule():
    x = torch.ones(3, requires_grad=True)
    loss = ops.mul(x, 3.0).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert x.grad.tolist() == [3] * 3
