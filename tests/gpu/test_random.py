"""The random operators on a GPU: against numpy's Philox, and under seeds, checkpoints, CUDA graphs and Inductor."""

import pytest
import torch

from ferrule import FerruleError, ops
from tests.ops import distributions, philox
from tests.ops.orders import strided_views
from tests.ops.test_random import FLOATS, check_recomputation, checkpointed, draws, same, seeded

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_numbers_follow_the_logical_index(dtype):
    """Neighbours share a Philox call only in the compiled kernel, in a way that depends on the layout."""
    whole = torch.randn(3, 67, 136, device=DEVICE).to(dtype)
    ragged = whole.flatten()[1:-2], whole[..., :64], whole[..., :61], whole[0, 0, 0]
    for x in (*strided_views(whole), *ragged):
        philox.check_operators(x)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_large_transposed_input_has_the_same_numbers(dtype):
    philox.check_operators(torch.randn(3, 200, 136, device=DEVICE).to(dtype).mT)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_distributions(dtype):
    distributions.check_all(1 << 24, dtype, DEVICE)


def test_past_2_to_the_32_elements():
    """The index and the word's place pass 32 bits."""
    x = torch.ones(2**32 + 4096, device=DEVICE, dtype=torch.bfloat16)
    key = seeded(philox.next_key, DEVICE)
    seeded(ops.dropout, x, 0.5, True, True)
    for start in (0, 2**31 - 2048, 2**32 - 2048, 2**32):
        assert (x[start : start + 4096] == 2).tolist() == (philox.stream(key, 4096, start) >= 2**31).tolist()


def test_seeds_and_states():
    x = torch.ones(1000, device=DEVICE)
    first, state, on_cpu = seeded(draws, x), torch.cuda.get_rng_state(), torch.get_rng_state()
    second = draws(x)
    assert len({tuple(each.tolist()) for each in [*first, *second]}) == 10
    same(torch.get_rng_state(), on_cpu)
    same(seeded(draws, x), first)
    torch.cuda.set_rng_state(state)
    same(draws(x), second)


def test_a_generator_of_ones_own():
    x, state = torch.ones(9, device=DEVICE), torch.cuda.get_rng_state()
    ours, theirs = (torch.Generator(DEVICE).manual_seed(5) for _ in range(2))
    same(ops.rand_like(x, generator=ours), philox.uniform(philox.next_key(DEVICE, theirs), x))
    same(torch.cuda.get_rng_state(), state)
    with pytest.raises(FerruleError, match="the generator is on cpu"):
        ops.rand_like(x, generator=torch.Generator())


def test_replays_draw_what_eager_calls_would():
    x, graph = torch.ones(1000, device=DEVICE), torch.cuda.CUDAGraph()
    expected = seeded(lambda: [draws(x) for _ in range(3)])
    with torch.cuda.graph(graph):
        outputs = draws(x)
    seeded(lambda: None)
    for each in expected[:2]:
        graph.replay()
        same(outputs, each)
    same(draws(x), expected[2])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint(reentrant):
    check_recomputation(lambda x: checkpointed(x, reentrant), DEVICE)


@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", "inductor"])
def test_a_compiled_checkpoint(backend):
    torch.compiler.reset()
    check_recomputation(torch.compile(checkpointed, backend=backend, fullgraph=True), DEVICE)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_repeats_no_numbers_but_for_a_seed(mode):
    torch.compiler.reset()
    x, function = torch.ones(1000, device=DEVICE), torch.compile(draws, mode=mode, fullgraph=True)

    def run():
        return [tuple(each.tolist()) for each in function(x)]

    assert len({each for _ in range(4) for each in run()}) == 20
    assert seeded(run) == seeded(run)
