"""What a decoder would launch and compile on a GPU."""

import dataclasses

import pytest
import torch

import ferrule
from ferrule.decoder import model_passes, projections, rehearsing
from ferrule.launch.layers import base_function
from tests.decoder import tiny
from tests.decoder.launches import binaries, collected
from tests.ops.selection import some
from tests.targets import Launch, fits

SIZES = {"hidden_size": 384, "intermediate_size": 1024, "head_dim": 64}
DENSE = [family for family in tiny.FAMILIES if family not in ("qwen3_moe", "gpt_oss")]


def run(decoder, counts):
    cache, tokens = decoder.new_cache(len(counts)), torch.zeros(sum(counts), dtype=torch.int64)
    decoder.prefill(tokens, counts, cache)
    decoder.step(tokens[: len(counts)], cache)


@pytest.mark.parametrize(("batch", "each_layer"), [(1, 6), (8, 8)])
def test_a_step_has_few_kernels_and_all_but_the_first_start_early(batch, each_layer):
    decoder = model_passes.Decoder(tiny.build("qwen3", torch.bfloat16, **SIZES))
    with collected() as launches:
        decoder.step(torch.zeros(batch, dtype=torch.int64), decoder.new_cache(batch))
    assert len(launches) == 1 + 2 * each_layer + (1 if batch == 1 else 2)
    assert [launch.kwargs.get("launch_pdl", False) for launch in launches] == [False] + [True] * (len(launches) - 1)


@pytest.mark.parametrize(
    ("family", "batch", "invariant"),
    some(
        [(family, batch, invariant) for family in DENSE for batch in (1, 3) for invariant in (False, True)],
        2,
        "rehearsal",
    ),
)
def test_the_rehearsal_finds_the_binaries_of_every_length(family, batch, invariant):
    decoder = model_passes.Decoder(tiny.build(family, torch.bfloat16, **SIZES))
    with ferrule.settings(batch_invariant=invariant), collected() as launches:
        cache = decoder.new_cache(batch)
        rehearsed = rehearsing.launches_of(lambda: model_passes._rehearse(decoder.architecture, cache))
        assert not launches
        for length in (1, 16, 67, 2049):
            run(decoder, [length, *[5] * (batch - 1)])
        launched, expected = binaries(launches), binaries(Launch(*each) for each in rehearsed)
    assert [name for name, _ in launched.keys() ^ expected.keys()] == []


@pytest.mark.parametrize(
    ("family", "format", "target"),
    [("qwen3_moe", None, "sm_90"), ("llama", "int4", "sm_90"), ("llama", "fp8", "sm_90"), ("llama", "nvfp4", "sm_80")],
)
def test_experts_and_low_bit_layers_take_a_new_length_with_no_compile_or_tuning(family, format, target):
    model = tiny.build(family, torch.bfloat16, **SIZES)
    for module in list(model.model.layers.modules()) if format else ():
        for name, child in list(module.named_children()):
            if isinstance(child, torch.nn.Linear):
                setattr(module, name, ferrule.quant.Linear.from_linear(child, format))
    decoder, found = model_passes.Decoder(model), []
    with collected(target) as launches:
        for length in (67, 2, 300, 2100):
            decoder.prefill(torch.zeros(length, dtype=torch.int64), [length], decoder.new_cache(1))
            found.append(len(binaries(launches, target)))
        assert all(
            len(each.configs(target)) == 1 for each in launches if "multiply" in base_function(each.kernel).__name__
        )
    assert len(set(found)) == 1


@pytest.mark.parametrize(
    ("sizes", "depth", "matrices", "may_split"),
    [
        ([4096, 1024, 1024], 4096, 1, False),
        ([12288], 4096, 2, False),
        ([4096], 12288, 1, True),
        ([3584], 3584, 1, True),
    ],
)
def test_a_batchs_matmul_gives_nearly_every_processor_one_program(sizes, depth, matrices, may_split):
    device = dataclasses.replace(ferrule.device("sm_90"), multiprocessors=132)
    tile = projections.tile_for(32, sizes, depth, 2, matrices, may_split, device)
    assert 128 <= tile.splits * sum(-(-size // tile.used) for size in sizes) <= 132


CASES = [
    (target, dtype, batch, head_dim)
    for target in ("sm_80", "sm_89", "sm_90", "sm_120")
    for dtype, batch, head_dim in ((torch.bfloat16, 1, 256), (torch.float16, 64, 96), (torch.float32, 20, 128))
]


@pytest.mark.parametrize(("target", "dtype", "batch", "head_dim"), some(CASES, 1, "fit"))
def test_a_steps_kernels_compile_and_fit(target, dtype, batch, head_dim):
    decoder = model_passes.Decoder(tiny.build("gemma3_text", dtype, **SIZES | {"head_dim": head_dim}))
    with collected(target) as launches:
        decoder.step(torch.zeros(batch, dtype=torch.int64), decoder.new_cache(batch))
    for launch in some(list(binaries(launches, target).values()), 3, "binaries"):
        assert fits(launch.compile(target), target)
