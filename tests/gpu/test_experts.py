"""Experts on a GPU: every token tile, the race between them, CUDA graphs and batch invariance."""

import itertools

import pytest
import torch

import ferrule
from tests.experts.layers import Shape, assert_close, expected, random_layer, with_tile
from tests.experts.test_moe import GEMV, TILES, VARIANTS, check_gemv, check_race, check_unused_choices
from tests.experts.test_router import check_odd_rows, check_routes

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_config")]

DEVICE = "cuda"
SMALL = Shape(40, 16, 4, 256, 128)


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(
    ("variant", "shape", "dtype"),
    [
        ("plain", Shape(2500, 16, 4, 512, 256), torch.bfloat16),
        ("gpt-oss", Shape(300, 7, 3, 320, 208), torch.bfloat16),
        ("gelu", Shape(150, 5, 2, 101, 37), torch.float16),
        ("gelu_tanh", Shape(150, 5, 2, 96, 80), torch.float32),
    ],
)
def test_every_tile(variant, shape, dtype, tile):
    arguments, options = random_layer(shape, dtype, DEVICE, **VARIANTS[variant])
    assert_close(found := with_tile(tile, arguments, options), expected(*arguments, **options))
    assert torch.equal(with_tile(tile, arguments, options), found)


@pytest.mark.parametrize(
    ("variant", "shape", "dtype"),
    [
        ("plain", Shape(1, 16, 8, 2048, 768), torch.bfloat16),
        ("gpt-oss", Shape(2, 7, 3, 321, 1100), torch.float16),
        ("gelu", Shape(2, 5, 1, 96, 80), torch.float32),
    ],
)
def test_the_gemv_kernels(variant, shape, dtype):
    check_gemv(variant, shape, dtype, DEVICE)


@pytest.mark.parametrize("tile", [GEMV, 1, 16])
def test_unused_choices_add_nothing(tile):
    check_unused_choices(DEVICE, tile)


def test_tuned_as_a_whole():
    check_race(torch.bfloat16, DEVICE)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_graph_of_layers_follows_new_routes(tokens):
    """Each layer reads the one before and reuses its memory, which tries the kernels' early starts."""
    (x, gate_up, down, *_), _ = random_layer(SMALL._replace(tokens=tokens), torch.bfloat16, DEVICE)
    gate_up /= 2

    def layers():
        steps = [x]
        for _ in range(4):
            routes = ferrule.moe_route(steps[-1][:, : SMALL.experts], SMALL.top_k, renormalize=True)
            steps.append(ferrule.moe(steps[-1], gate_up, down, *routes))
        return steps

    layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        steps = layers()
    for seed in range(10):
        x.normal_(generator=torch.Generator(DEVICE).manual_seed(seed))
        graph.replay()
        for before, after in itertools.pairwise(steps):
            routes = ferrule.moe_route(before[:, : SMALL.experts], SMALL.top_k, renormalize=True, backend="torch")
            assert_close(after, expected(before, gate_up, down, *routes))


def test_batch_invariance():
    (x, gate_up, down, ids, weights), _ = random_layer(SMALL._replace(tokens=700), torch.bfloat16, DEVICE)
    with ferrule.settings(batch_invariant=True):
        whole = ferrule.moe(x, gate_up, down, ids, weights)
        for part in (slice(5, 6), slice(300, 340)):
            assert torch.equal(ferrule.moe(x[part], gate_up, down, ids[part], weights[part]), whole[part])


def test_past_2_to_the_31_elements():
    """Both the last expert's weights and the last pairs' results lie beyond 32-bit offsets."""
    (x, gate_up, down, ids, weights), _ = random_layer(Shape(70_000, 2, 2, 16_384, 16), torch.bfloat16, DEVICE)
    spread = gate_up.new_empty(2**31 + gate_up[0].numel()).as_strided(gate_up.shape, (2**31, 16_384, 1)).copy_(gate_up)
    found = ferrule.moe(x, spread, down, ids, weights)
    assert_close(found[-50:], expected(x[-50:], gate_up, down, ids[-50:], weights[-50:]))


def test_routes():
    check_routes((100, 128), 8, DEVICE, "auto")
    check_odd_rows(DEVICE, "auto")
