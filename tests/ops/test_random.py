"""`rand_like`, `randn_like` and `dropout`: their numbers, and how they follow PyTorch's generators."""

import io
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ferrule
from ferrule import FerruleError, ops
from ferrule.codegen import fallbacks, traversal
from ferrule.launch.plans import LaunchPlan
from ferrule.math.philox import random_word, uniform
from ferrule.ops import random
from tests.codegen.test_launches import compiled, meta

from . import distributions, philox
from .orders import strided_views
from .selection import some

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def seeded(function, *args, seed=3):
    torch.manual_seed(seed)
    return function(*args)


def test_the_reference_gives_the_published_answers():
    """Random123's known answers for philox4x32 with 10 rounds."""
    answers = {
        ((0,) * 4, (0,) * 2): [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2): [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        ((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)): [
            *(0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)
        ],
    }
    assert {inputs: list(map(int, philox.philox(*inputs))) for inputs in answers} == answers


@ferrule.pointwise
@triton.jit
def word_at(index, key):
    return random_word(key, index)


@pytest.mark.parametrize("start", [0, 2**31 - 8, 2**34 - 8, 2**62])
@pytest.mark.parametrize("key", [0, 0x299F31D0A4093822, -5])
def test_philox_at_any_index(key, start):
    assert word_at(torch.arange(start, start + 16), key).tolist() == philox.stream(key, 16, start).tolist()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_numbers_follow_the_logical_index(dtype):
    whole = torch.randn(3, 4, 50, generator=torch.Generator().manual_seed(0)).to(dtype)
    for x in some([*strided_views(whole), whole[..., :32], whole[0, 0, 0], whole[:0]], 2, str(dtype)):
        philox.check_operators(x)


@pytest.mark.parametrize("dtype", some(FLOATS, 1, "halide"), ids=str)
def test_the_numbers_and_their_distributions_on_halide(dtype):
    """Its tiles have 16,384 elements. The interpreter would be slow on so many."""
    pytest.importorskip("halide")
    with ferrule.settings(cpu_backend="halide"):
        philox.check_operators(torch.ones(300, 131, dtype=dtype))
        distributions.check_all(1 << 17, dtype, "cpu")
        same(seeded(ops.dropout, x := torch.ones(300, 131, dtype=dtype).T), seeded(ops.dropout, x.contiguous()))


def test_the_plan_for_any_sizes_gives_the_same_numbers():
    x, key = torch.ones(5, 7).T, torch.tensor(11)
    definition = random.drop._definition
    call = definition.infer(values := (x, key, 2**31, 2.0, torch.empty(7, 10)[:, ::2]))
    planned = fallbacks.strided(definition.planner, call.described, call.results, True)
    definition.planner.add(planned, call.described, plan := LaunchPlan(5), plan.operands)
    plan.assemble()(*values)
    same(values[-1], philox.dropped(11, x, 0.5))


@ferrule.pointwise(promotion_methods=[(0, "NO_OPMATH")])
@triton.jit
def uniform_at(like, index, KEY: tl.constexpr):
    return uniform(tl.full((), KEY, tl.int64), index, like.dtype)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_the_largest_word_stays_below_one(dtype):
    key, index = 14, 2017567  # found by search
    assert philox.stream(key, 4, index // 4 * 4)[index % 4] >> 8 == 2**24 - 1
    found = uniform_at(torch.ones(1, dtype=dtype), torch.tensor([index]), key)
    assert found.item() == 1 - torch.finfo(dtype).eps / 2


def draws(x):
    return [ops.rand_like(x), ops.rand_like(x), ops.randn_like(x), ops.dropout(x, 0.25), ops.dropout(x, 0.25)]


def test_seeds_and_states():
    x = torch.ones(64)
    first, state = seeded(draws, x), torch.get_rng_state()
    second = draws(x)
    assert len({tuple(each.tolist()) for each in [*first, *second, *seeded(draws, x, seed=4)]}) == 15
    same(seeded(draws, x), first)
    torch.set_rng_state(state)
    same(draws(x), second)


def test_a_generator_of_ones_own():
    x, state = torch.ones(9), torch.get_rng_state()
    ours, theirs = (torch.Generator().manual_seed(5) for _ in range(2))
    for _ in range(2):
        same(ops.rand_like(x, generator=ours), philox.uniform(philox.next_key("cpu", theirs), x))
    same(torch.get_rng_state(), state)


def test_the_options_of_a_new_tensor():
    x = torch.ones(2, 3, 4, 5, dtype=torch.int8)
    found = ops.randn_like(x, dtype=torch.float16, memory_format=torch.channels_last, requires_grad=True)
    assert (found.dtype, found.stride(), found.is_leaf, found.requires_grad) == (torch.float16, (60, 1, 15, 3), 1, 1)
    assert ops.rand_like(found, device="meta").is_meta and not ops.rand_like(found).requires_grad


def test_dropout_at_its_limits():
    x = torch.tensor([torch.nan, torch.inf, -1.0, 2.0])
    same(ops.dropout(x, 1), torch.nn.functional.dropout(x, 1))
    same(seeded(ops.dropout, x, 1 - 1e-12), x * 0)
    same(seeded(ops.dropout, x, np.float16(0.5)), seeded(ops.dropout, x, 0.5))
    state = torch.get_rng_state()
    assert ops.dropout(x, 0) is x and ops.dropout(x, training=False) is x
    same(torch.get_rng_state(), state)


REFUSALS = {
    "between 0 and 1, but got 1.5": lambda x: ops.dropout(x, 1.5),
    "between 0 and 1, but got nan": lambda x: ops.dropout(x, torch.nan),
    "p must be a number, not str": lambda x: ops.dropout(x, "0.5"),
    "dropout is not implemented for torch.int64": lambda x: ops.dropout(x.long()),
    "rand_like is not implemented for torch.complex64": lambda x: ops.rand_like(x.cfloat()),
    "'input' must be a tensor, not int": lambda x: ops.randn_like(3),
    "generator must be a torch.Generator, not int": lambda x: ops.rand_like(x, generator=3),
    "rand_like: required rank 4": lambda x: ops.rand_like(x, memory_format=torch.channels_last),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_draws_nothing(message):
    state = torch.get_rng_state()
    with pytest.raises(FerruleError, match=message):
        REFUSALS[message](torch.ones(4))
    same(torch.get_rng_state(), state)


@pytest.mark.parametrize("inplace", [False, True])
def test_the_backward_keeps_only_the_key_and_finds_the_mask_again(inplace):
    x, saved = torch.ones(8, 16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        y = seeded(ops.dropout, x.clone(), 0.5, True, inplace)
    grad = torch.arange(128.0).view(16, 8).T.requires_grad_()
    [first] = torch.autograd.grad(y, x, grad, create_graph=True)
    same(first, grad * y)
    same(torch.autograd.grad(first.sum(), grad)[0], y)
    assert saved == [1]


def noisy(x):
    """Its result is its own gradient at 1, if and only if the backward sees the same numbers."""
    return ops.dropout(ops.dropout(x, 0.5), 0.5) * ops.rand_like(x)


def checkpointed(x, reentrant=False):
    return checkpoint(noisy, x, use_reentrant=reentrant)


def check_recomputation(function, device="cpu"):
    x, results = torch.ones(64, device=device, requires_grad=True), []
    for _ in range(2):
        results.append(y := function(x))
        torch.rand(1, device=device)
        x.grad = None
        y.sum().backward()
        same(x.grad, y)
    assert y.any() and not torch.equal(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint(reentrant):
    check_recomputation(lambda x: checkpointed(x, reentrant))


def test_a_compiled_checkpoint():
    torch.compiler.reset()
    check_recomputation(torch.compile(checkpointed, backend="aot_eager_decomp_partition", fullgraph=True))


class Draws(torch.nn.Module):
    def forward(self, x):
        return draws(x)


def _exported(x):
    torch.export.save(torch.export.export(Draws(), (x,)), file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


TRACERS = {
    "make_fx": lambda x: make_fx(draws)(x),
    "make_fx on symbols": lambda x: make_fx(draws, tracing_mode="symbolic")(x),
    "torch.compile": lambda x: torch.compile(draws, backend="aot_eager", fullgraph=True, dynamic=True),
    "torch.export": _exported,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_draws_what_eager_does_and_merges_no_calls(tracer):
    """With a gradient, since it is the partitioner that merges equal calls."""
    torch.compiler.reset()
    graph = TRACERS[tracer](x := torch.ones(4, 16, requires_grad=True))
    for seed in (1, 2):
        same(list(seeded(graph, x, seed=seed)), seeded(draws, x, seed=seed))


def test_a_probability_that_changes_under_torch_compile():
    torch.compiler.reset()
    x, function = torch.ones(64), torch.compile(lambda x, p: ops.dropout(x, p), backend="aot_eager", fullgraph=True)
    for p in (0.1, 0.6, 0.3, 1.0):
        same(seeded(function, x, p), seeded(ops.dropout, x, p))


@pytest.mark.versions
@pytest.mark.parametrize(("kernel", "numbers"), [(random.drop, (2**31, 2.0)), (random._uniform, ())])
def test_a_vector_of_eight_takes_two_philox_calls(kernel, numbers):
    """A call has at most 20 wide multiplications, and the kernel has a branch for whole tiles and one for the last."""
    ptx = compiled(kernel, "sm_90", meta(4096), meta((), dtype=torch.int64), *numbers).result().asm["ptx"]
    assert "st.global.v4" in ptx and ("ld.global.v4" in ptx) == bool(numbers)
    vectors = 1 if numbers else 4  # for each thread
    assert 40 < len(re.findall(r"mul\.(?:wide\.u32|lo\.s64|hi\.u32)", ptx)) / vectors <= 2 * 2 * 20


def test_a_transposed_input_has_the_same_numbers_in_stacked_vectors(monkeypatch):
    monkeypatch.setattr(traversal, "FEWEST_TO_SHARE", 1)
    with ferrule.settings(verify=True):  # drops the plans that other tests left, and later these
        philox.check_operators(torch.randn(2, 24, 72, dtype=torch.bfloat16).mT)


def test_a_transposed_input_still_takes_a_philox_call_for_four_elements():
    key = meta((), dtype=torch.int64)
    binary = compiled(random.drop, "sm_90", meta(512, 512).T, key, 2**31, 2.0).result()
    assert binary.name == "drop_tiled" and binary.metadata.num_warps == 4  # so 32 elements for each thread
    assert len(re.findall(r"mul\.(?:wide\.u32|lo\.s64|hi\.u32)", binary.asm["ptx"])) <= 8 * 20 + 16
