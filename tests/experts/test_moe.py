"""`ferrule.moe`, against every expert on every token in float64, and against transformers' modules."""

import math

import pytest
import torch

import ferrule
from ferrule import FerruleError
from ferrule.experts import layer, token_tiles
from tests import targets
from tests.experts.layers import Shape, assert_close, expected, random_layer, with_tile
from tests.launch.helpers import python_calls
from tests.ops.selection import some

BACKENDS = ["torch", "triton"]
GEMV, *TILES = [int(name) for name in token_tiles.experts_layer.backends]
VARIANTS = {
    "plain": {},
    "gpt-oss": {"activation": "clamped_swiglu", "interleaved": True, "biased": True, "transposed": True},
    "gelu": {"activation": "gelu", "biased": True},
    "gelu_tanh": {"activation": "gelu_tanh", "transposed": True},
}
# No size fills its tiles, and the busiest expert needs more than one tile of 16 tokens.
RAGGED, TINY = Shape(19, 3, 2, 72, 40), Shape(3, 4, 2, 8, 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_pytorchs_back_end(variant, dtype):
    arguments, options = random_layer(RAGGED, dtype, **VARIANTS[variant])
    assert_close(ferrule.moe(*arguments, **options, backend="torch"), expected(*arguments, **options))


@pytest.mark.parametrize(("variant", "tile"), [(name, tile) for name in VARIANTS for tile in some(TILES, 2, name)])
def test_the_kernels(variant, tile):
    shape, dtype = RAGGED._replace(tokens=tile + 3), torch.float16 if tile % 64 else torch.float32
    arguments, options = random_layer(shape, dtype, **VARIANTS[variant])
    assert_close(with_tile(tile, arguments, options), expected(*arguments, **options))


def check_gemv(variant, shape, dtype, device):
    arguments, options = random_layer(shape, dtype, device, **VARIANTS[variant] | {"transposed": False})
    assert_close(with_tile(GEMV, arguments, options), expected(*arguments, **options))


@pytest.mark.parametrize("variant", ["plain", "gpt-oss"])
def test_the_gemv_kernels(variant, monkeypatch):
    """Neither the choices, the columns nor the two steps along a row fill their tiles."""
    monkeypatch.setattr("ferrule.experts.expert_gemv._DOWN_TILE", 16)
    check_gemv(variant, Shape(2, 4, 3, 5, 6), torch.float16, "cpu")


def test_the_gemv_kernels_assert_on_an_id_out_of_range():
    arguments, _ = random_layer(Shape(1, 4, 2, 2, 2), torch.float32)
    arguments[3][0, 1] = 2**32
    with pytest.raises(FerruleError, match="expert id"):
        with_tile(GEMV, arguments, {})


def check_unused_choices(device, tile):
    """Also an expert that a token names twice, one that nobody names, and strided ids."""
    (x, gate_up, down, _, weights), _ = random_layer(TINY, torch.float32, device)
    ids = torch.tensor([[-1, 3, 0], [4, 3, 4]], dtype=torch.int32, device=device).T
    wanted = expected(x, gate_up, down, ids, weights)
    gate_up[1] = down[2] = weights[0] = math.nan
    arguments = x, gate_up, down, ids, weights
    assert_close(
        with_tile(tile, arguments, {}) if tile is not None else ferrule.moe(*arguments, backend="torch"), wanted
    )


@pytest.mark.parametrize("tile", [None, GEMV, 1, 16])
def test_unused_choices_add_nothing(tile):
    check_unused_choices("cpu", tile)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wrong", [-2, 5, 2**32])
def test_an_id_out_of_range(backend, wrong):
    arguments, _ = random_layer(TINY, torch.float32)
    arguments[3][1, 1] = wrong
    with pytest.raises(FerruleError, match="expert id"):
        ferrule.moe(*arguments, backend=backend)


def test_grouping_over_several_blocks():
    ids = torch.randint(-1, 6, (150,), generator=torch.Generator().manual_seed(0))
    order, offsets = torch.full((150,), -1, dtype=torch.int32), torch.empty(5, dtype=torch.int32)
    token_tiles.group_pairs[(5,)](order, offsets, ids, 150, 64, False)
    groups = [torch.where(ids == expert)[0] for expert in range(5)]
    assert offsets.tolist() == torch.tensor(list(map(len, groups))).cumsum(0).tolist()
    assert order[order >= 0].tolist() == torch.cat(groups).tolist()


def check_race(dtype, device):
    (x, gate_up, down, ids, weights), _ = random_layer(Shape(2, 4, 1, 32, 16), dtype, device)
    assert_close(found := ferrule.moe(x, gate_up, down, ids, weights), expected(x, gate_up, down, ids, weights))
    why = token_tiles.experts_layer.explain(found, x, ids, weights, gate_up, down, (None,) * 12, "silu", False, False)
    assert (why.reason, set(why.fitting)) == ("the winner of a race", {"0", "1", "16"})


def test_the_tiles_race(monkeypatch, warnings_logged):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # the interpreter is offered only one tile
    check_race(torch.float16, "cpu")
    assert not warnings_logged()


def test_a_warm_call_is_not_planned_in_python(monkeypatch):
    """With several tiles to choose from, which no launch plan can express."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with ferrule.settings(mode="deterministic"):
        for tokens in (2, 2, 3):
            arguments, options = random_layer(Shape(tokens, 4, 1, 32, 16), torch.float16, biased=True)
            with python_calls() as calls:
                found = ferrule.moe(*arguments, **options)
    assert_close(found, expected(*arguments, **options))
    assert not {token_tiles.launch_with_tile.__code__, layer._checked.__code__} & set(calls)
    with pytest.raises(FerruleError, match="tokens, k"):
        ferrule.moe(*arguments[:4], arguments[4][:2], **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_transformers_blocks(backend):
    library = pytest.importorskip("transformers")
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    generator, sizes = torch.Generator().manual_seed(0), {"hidden_size": 16, "num_experts_per_tok": 2}
    qwen = Qwen3MoeSparseMoeBlock(library.Qwen3MoeConfig(**sizes, moe_intermediate_size=8, num_experts=4))
    oss = GptOssMLP(library.GptOssConfig(**sizes, intermediate_size=8, num_local_experts=4))
    for parameter in (*qwen.parameters(), *oss.parameters()):
        parameter.requires_grad_(False).normal_(generator=generator)
    x = torch.randn(5, 16, generator=generator)

    routes = ferrule.moe_route(x @ qwen.gate.weight.T, 2, backend=backend)
    found = ferrule.moe(x, qwen.experts.gate_up_proj, qwen.experts.down_proj, *routes, backend=backend)
    assert_close(found, qwen(x[None])[0])

    routes, experts = ferrule.moe_route(x @ oss.router.weight.T + oss.router.bias, 2, renormalize=True), oss.experts
    found = ferrule.moe(
        *(x, experts.gate_up_proj.mT, experts.down_proj.mT, *routes),
        activation="clamped_swiglu",
        gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
        interleaved=True,
        backend=backend,
    )
    assert_close(found, oss(x[None])[0][0])


def test_no_tokens():
    arguments, _ = random_layer(TINY._replace(tokens=0), torch.float32)
    assert ferrule.moe(*arguments).shape == (0, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(1, 3, 8)}, r"They must be \[tokens, H\]"),
        ({"down": torch.zeros(4, 6, 8)}, r"'down' has the shape \[4, 6, 8\], but must be \[E, H, I\]"),
        ({"gate_up": torch.zeros(4, 8, 12)}, r"\[E, 2I, H\] = \[4, 12, 8\]"),
        ({"gate_up": torch.zeros(4, 12, 8).half()}, "'gate_up' is float16"),
        ({"expert_ids": torch.zeros(3, 2)}, "'expert_ids' is float32"),
        ({"expert_ids": torch.zeros(2, 2).int()}, r"\[tokens, k\] = \[3, 2\]"),
        ({"expert_weights": torch.zeros(3, 1)}, r"\[tokens, k\] = \[3, 2\]"),
        ({"gate_up_bias": torch.zeros(12)}, r"\[E, 2I\]"),
        ({"down_bias": torch.zeros(4, 8, device="meta")}, "is on meta"),
        ({"activation": "sillu"}, "Did you mean 'silu'"),
    ],
)
def test_refusals(changes, message):
    names = "x", "gate_up", "down", "expert_ids", "expert_weights"
    with pytest.raises(FerruleError, match=message):
        ferrule.moe(**dict(zip(names, random_layer(TINY, torch.float32)[0], strict=True)) | changes)


@pytest.mark.parametrize(("target", "tile"), some([(a, b) for a in targets.TARGETS for b in TILES], 1, "moe"))
def test_the_kernels_compile(target, tile):
    variant = list(VARIANTS.values())[(TILES.index(tile) + targets.TARGETS.index(target)) % len(VARIANTS)]
    with targets.collecting(target) as launches:
        with_tile(tile, *random_layer(Shape(2, 4, 2, 512, 256), torch.bfloat16, **variant))
        ferrule.moe_route(torch.empty(2, 128), 8)
    assert len(launches) == 4 + (tile > 1) and all(targets.fits(each.compile(target), target) for each in launches)
