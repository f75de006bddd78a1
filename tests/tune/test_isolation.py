"""Trials touch neither the caller's memory nor the state that its program runs under."""

import functools
import gc
import itertools
import operator
import os
import signal
import weakref
from types import ModuleType

import numpy
import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from ferrule.errors import DeviceError
from ferrule.tune import compare

from .rig import Rig, blocks, count, double, largest, single

aggregate = getattr(triton, "aggregate", None) or tl.core._aggregate


@triton.jit
def halve(x, n, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at * step, tl.load(x + at * step, at < n) * 0.5, at < n)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_what_others_write_to_the_same_storage_survives_and_raises_no_alarm(layout, warnings_logged):
    pool = torch.ones(2, 40) if layout == "rows" else torch.ones(40, 2).T
    writes, row = itertools.count(1), pool[1].numpy()

    def grid(meta):  # stands for another thread, at work between any two runs
        row[:] = next(writes)
        return (triton.cdiv(40, meta["BLOCK"]),)

    assert Rig(halve, grid=grid)(pool[0], 40, pool.stride(1)) == 64
    assert pool.tolist() == [[0.5] * 40, [next(writes) - 1] * 40] and not warnings_logged()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("fatal_run", [1, 8, 12])
def test_a_kill_in_any_trial_leaves_shared_memory_as_it_was(fatal_run):
    Rig().run(2)
    out, runs = torch.full((64,), 7.0).share_memory_(), itertools.count(1)

    def grid(meta):
        if next(runs) > fatal_run:
            os.kill(os.getpid(), signal.SIGKILL)
        return (1,)

    if (child := os.fork()) == 0:
        try:
            Rig(grid=grid)(torch.ones(8), out, 8)
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1]) and out.tolist() == [7] * 64


@aggregate
class Adder:
    step: tl.constexpr

    @triton.constexpr_function
    def __init__(self, step):
        self.step = tl.constexpr(step)

    @triton.jit
    def store(self, pointer):
        tl.store(pointer, tl.load(pointer) + self.step)

    @triton.jit
    def sum(self, table):
        self.store(tl.load(table).to(tl.pointer_type(tl.float32)))


@triton.jit
def by_method(x, n, BLOCK: tl.constexpr):
    Adder(1).store(x)


@triton.jit
def by_method_and_table(table, n, BLOCK: tl.constexpr):
    Adder(1).sum(table)


@triton.jit
def add_one(pointer):
    tl.store(pointer, tl.load(pointer) + 1)


@triton.jit
def by_given_function(x, n, BLOCK: tl.constexpr, STEP: tl.constexpr = add_one):
    STEP(x)


@pytest.mark.versions
@pytest.mark.parametrize("fn", [by_method, by_given_function, by_method_and_table])
def test_an_unknown_call_counts_as_a_write(fn):
    x, rig = torch.zeros(1), Rig(fn, grid=single)
    rig(torch.tensor([x.data_ptr()]) if fn is by_method_and_table else x, 1)
    assert x == 1 and bool(rig.timed) == (fn is not by_method_and_table)


def test_the_hooks_of_configs_that_a_pruner_makes_run_on_copies():
    def remake(configs, arguments, **keywords):
        return [ferrule.Config(dict(config.kwargs), pre_hook=lambda given: given["x"].mul_(2)) for config in configs]

    x, out = torch.ones(4), torch.zeros(4)
    assert Rig(prune_configs_by={"early_config_prune": remake})(x, out, 4) == 64
    assert (x.tolist(), out.tolist()) == ([2] * 4, [4] * 4)


@pytest.mark.parametrize("closed_over", ["an argument", "another tensor"])
def test_what_a_hook_closes_over_is_written_once(closed_over, warnings_logged):
    x, out, other = torch.ones(4), torch.zeros(4), torch.ones(4)
    target = x if closed_over == "an argument" else other
    assert Rig(configs=blocks(16, 64, pre_hook=lambda arguments: target[:2].add_(torch.tensor(1.0))))(x, out, 4) == 64
    assert target.tolist() == [2, 2, 1, 1] and torch.equal(out, 2 * x) and not warnings_logged()


@pytest.mark.parametrize("way", ["kernel", "numpy", "array", "deep", "inner", "module", "class", "keyword"])
def test_a_hook_that_writes_past_pytorch_is_not_tuned(way, warnings_logged):
    other, kernel = torch.zeros(1), ferrule.jit(add_one.fn)
    array, module = other.numpy(), ModuleType("state")
    module.array, nest = array, [[[[[array]]]]]

    class State:
        held = array

    hooks = {
        "kernel": lambda arguments: kernel[(1,)](other),
        "numpy": lambda arguments: numpy.add(other.numpy(), 1, out=other.numpy()),
        "array": functools.partial(lambda held, arguments: numpy.add(held, 1, out=held), array),
        "deep": lambda arguments: operator.iadd(nest[0][0][0][0][0], 1),
        "inner": lambda arguments: [operator.iadd(each.numpy(), 1) for each in [other]],
        "module": lambda arguments: operator.iadd(module.array, 1),
        "class": lambda arguments: operator.iadd(State().held, 1),
        "keyword": lambda arguments, *, held=array: operator.iadd(held, 1),
    }
    assert (Rig(configs=blocks(16, 64, pre_hook=hooks[way])).run(4), other) == (16, 1)
    assert "closes over" in warnings_logged()[0]


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_hook_draws_random_numbers_for_one_launch(own_generator):
    generator, x, out = torch.Generator() if own_generator else None, torch.zeros(4), torch.zeros(4)
    seed = (generator or torch.default_generator).manual_seed
    seed(5)
    expected = [torch.empty(4).normal_(generator=generator) for _ in range(2)]
    seed(5)
    rig = Rig(configs=blocks(16, 64, pre_hook=lambda arguments: arguments["x"].normal_(generator=generator)))
    for numbers in expected:
        assert rig(x, out, 4) == 64 and torch.equal(out, 2 * numbers)


@triton.jit
def add_into(target, length, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK
    target.store([at], target.load([at]) + 1)


def test_a_hook_that_points_a_descriptor_elsewhere_has_one_effect(warnings_logged):
    given, other = torch.zeros(128), torch.zeros(128)

    def swap(arguments):
        arguments["target"].base, arguments["target"].block_shape = other, [arguments["BLOCK"]]

    Rig(add_into, blocks(16, 64, pre_hook=swap))(TensorDescriptor.from_tensor(given, [16]), None, 128)
    assert (given.tolist(), other.tolist()) == ([0] * 128, [1] * 128) and "'target'" in warnings_logged()[0]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_descriptor_hook_may_read_a_tensor(on_gpu, request, warnings_logged):
    def cut(arguments):
        target, length = arguments["target"], arguments["length"].item()
        target.base, target.shape, target.block_shape = target.base[1:][3 : 3 + length], [length], [arguments["BLOCK"]]

    place = request.getfixturevalue("standin").to_gpu if on_gpu else lambda tensor: tensor
    x, rig = torch.zeros(128), Rig(add_into, blocks(16, 64, pre_hook=cut))
    assert rig(TensorDescriptor.from_tensor(place(x), [16]), place(torch.tensor([40])), 128) == 64
    assert x.tolist() == [0] * 4 + [not on_gpu] * 40 + [0] * 84 and not warnings_logged()


@pytest.mark.parametrize("kind", ["kept", "fresh"])
def test_a_tensor_that_a_heuristic_supplies_is_written_once(kind):
    total = torch.zeros(1)
    rule = ferrule.heuristics({"out": lambda arguments: total if kind == "kept" else torch.zeros(1)})
    rig = Rig(rule(count), grid=single)
    rig(torch.ones(1), n=1)
    assert (total, bool(rig.timed)) == ((1, False) if kind == "kept" else (0, True))


@pytest.mark.parametrize("kept", ["a view", "the argument"])
def test_what_a_hook_keeps_is_the_callers_memory_afterwards(kept):
    held, out = {}, torch.full((1,), 5.0)

    def zero(arguments):
        held.setdefault("out", arguments["out"].view(-1) if kept == "a view" else arguments["out"]).zero_()

    rig = Rig(count, blocks(16, 64, pre_hook=zero))
    assert [(rig(out, out, 1), out.item()) for _ in range(2)] == [(64, 1)] * 2


def test_a_hook_sees_a_tensors_gradient_and_identity():
    weight, same = torch.nn.Parameter(torch.ones(4)), set()
    weight.grad = torch.ones(4)

    def hook(arguments):
        arguments["out"].grad.mul_(3)
        same.add(arguments["x"] is arguments["out"])

    assert Rig(configs=blocks(16, 64, pre_hook=hook))(weight, weight, 4) == 64
    assert (weight.tolist(), weight.grad.tolist(), same) == ([2] * 4, [3] * 4, {True})


def test_a_hook_that_works_only_on_the_callers_tensors_is_not_tuned(warnings_logged):
    out = torch.zeros(4)
    rig = Rig(configs=blocks(16, 64, pre_hook=lambda arguments: arguments["out"].resize_(8)))
    assert (rig(torch.ones(4), out, 4), out[:4].tolist(), len(out)) == (16, [2] * 4, 8)
    assert "fails on copies" in warnings_logged()[0]


@pytest.mark.parametrize("writer", ["grid", "heuristic"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_grid_or_a_heuristic_that_writes_does_so_once(writer, on_gpu, request):
    calls, x = torch.zeros(1), request.getfixturevalue("standin").tensor(4) if on_gpu else torch.ones(4)
    if writer == "grid":
        block = Rig(grid=lambda meta: (calls.add_(1), (1,))[1])(x, x, 4)
    else:
        block = Rig(ferrule.heuristics({"n": lambda given: (calls.add_(1), 4)[1]})(double), grid=single, key=[])(x, x)
    assert (block, calls) == (64, 1)


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_trials_run_outside_dispatch_modes_autocast_and_autograd():
    states = []

    def hook(arguments):
        states.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        arguments["x"].abs()

    x, out = torch.ones(4), torch.zeros(4)
    with Spy() as spy, torch.autocast("cpu"):
        assert Rig(configs=blocks(16, 64, pre_hook=hook))(x, out, 4) == 64
    assert spy.seen == [torch.ops.aten.abs.default]
    assert set(states[:-1]) == {(False, False)} and states[-1] == (True, True)


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("name", ["FakeTensor", "Wrapper", "sparse_coo"])
def test_a_tensor_with_no_memory_is_refused_by_its_type(name, tuned, stored):
    make = {"FakeTensor": FakeTensorMode().from_tensor, "Wrapper": Wrapper, "sparse_coo": torch.Tensor.to_sparse}[name]
    rig = Rig()
    launch = rig if tuned else functools.partial(ferrule.jit(double.fn)[(1,)], BLOCK=16)
    with pytest.raises(DeviceError, match=f"'out' is a .*{name}"):
        launch(torch.ones(4), make(torch.zeros(4)), 4)
    assert not stored("SELECT * FROM ferrule_timings") and rig.run(4) == 64


@triton.jit
def move(pair, n, BLOCK: tl.constexpr):
    tl.store(pair[1][0], tl.load(pair[0]))


def test_tensors_in_a_tuple_in_the_key_are_freed_and_share_a_winner():
    rig, alive = Rig(move, grid=single, key=["pair"]), []
    for _ in range(2):
        rig(pair := (torch.ones(1), (torch.zeros(1), 5)), 1)
        alive += [weakref.ref(pair[0]), weakref.ref(pair[1][0])]
    del pair
    gc.collect()
    assert [each() for each in alive] == [None] * 4 and rig.take() == [16, 32, 64]


def test_the_allocators_cap_counts_as_a_full_gpu(standin, warnings_logged):
    rig, x, standin.memory_fraction = Rig(), standin.tensor(64), (40 << 20) / (80 << 30)
    assert (rig(x, x, 64), len(standin.take())) == (16, 1) and "40 MiB free" in warnings_logged()[0]
    standin.memory_fraction = 0.5
    assert rig(x, x, 64) == 64


@pytest.mark.parametrize("where", ["timing", "comparing"])
def test_running_out_of_memory_in_a_trial_fails_no_launch_and_blames_no_config(where, monkeypatch, stored):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 MiB.")

    rig = Rig(cost=exhausted if where == "timing" else largest)
    with monkeypatch.context() as patch:
        patch.setattr(compare, "relate", exhausted)
        assert (rig.run(40), stored()) == (16, [])
    rig.cost = largest
    assert rig.run(40) == 64 and stored("SELECT DISTINCT status FROM ferrule_timings") == [("timed",)]


def test_tuning_does_not_wait_for_the_device_that_another_thread_captures_on(standin):
    rig, x, standin.capturing_elsewhere = Rig(), standin.tensor(64), True
    assert (rig(x, x, 64), rig.take()) == (64, [16, 32, 64])


@pytest.mark.versions
def test_a_binary_that_is_collected_stays_loaded(standin, monkeypatch):
    unloaded = []
    monkeypatch.setattr(standin.driver.utils, "unload_module", unloaded.append, raising=False)
    kernel, x = ferrule.jit(double.fn), standin.tensor(64)
    binary = kernel[(1,)](x, x, 64, 64)
    module, binary = binary.module, weakref.ref(binary)
    del kernel
    for _ in range(20):  # the launcher remembers its last few kernels
        ferrule.jit(double.fn)[(1,)](x, x, 64, 64)
    gc.collect()
    assert binary() is None and module not in unloaded
