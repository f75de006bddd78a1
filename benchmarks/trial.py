"""A trial of variants, to be deleted after it has run."""

import functools
import logging
import sys
from pathlib import Path
from unittest import mock

import torch
import triton.language as tl

import ferrule
from benchmarks import experts, sampling
from benchmarks.replays import _captured, replay_medians
from benchmarks.session import Session
from ferrule.experts import token_tiles
from ferrule.sampling import drawing, samplers


def timeline(function, calls, last):
    graph = _captured(function, calls)
    graph.replay()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    spans = sorted((e.time_range.start, e.time_range.end, e.name) for e in profile.events() if "uda" not in e.name[:4])
    spans = spans[-last:]
    print("   ", " | ".join(f"{n[:12]} {a - spans[0][0]:.1f}-{b - spans[0][0]:.1f}" for a, b, n in spans), flush=True)


def sampling_variants():
    cases = [sampling.CASES[at] for at in (0, 1, 2, 3)]
    data = {rows: [[(c.input((rows, 128_256)),) for _ in range(4)] for c in cases] for rows in (1, 256)}
    for rows, inputs in data.items():
        for case, calls in zip(cases, inputs, strict=True):
            print(rows, case)
            timeline(case.ferrule, calls, 4)
    variants = [(8192, 512, 3), (8192, 512, 1), (4096, 512, 3), (4096, 512, 5), (8192, 1024, 3), (16384, 1024, 1)]
    for at, (tile, per_warp, stages) in enumerate(variants):
        samplers._DRAWING_TILE, samplers._ELEMENTS_OF_A_WARP = tile, per_warp
        drawing._STAGES = tl.constexpr(stages)
        with ferrule.settings(trial_deadline=100 + at):
            times = [
                replay_medians({"": case.ferrule}, calls)[""]
                for inputs in data.values()
                for case, calls in zip(cases, inputs, strict=True)
            ]
        print(tile, per_warp, stages, [round(each, 1) for each in times], flush=True)


def experts_variants():
    layers = [experts._layer() for _ in range(2)]
    for tokens, tiles in ((1, (1, 16)), (4, (1, 16)), (64, (16,)), (4096, (128,))):
        calls = [experts._call(tokens, layers[at % 2]) for at in range(8)]
        for tile in tiles:
            with mock.patch.object(token_tiles, "experts_layer", functools.partial(token_tiles.launch_with_tile, tile)):
                print(tokens, "tokens, tile", tile, replay_medians({"us": ferrule.moe}, calls))
                timeline(ferrule.moe, calls, 7)
    # Each config for both GEMMs at once, as the tuner times them apart.
    calls = [experts._call(1, layers[at % 2]) for at in range(8)]
    configs = [(64, 128, 5), (64, 128, 3), (32, 128, 6), (32, 256, 4), (16, 256, 4), (64, 64, 6)]
    for width, depth, stages in configs:
        config = ferrule.Config({"BN": width, "BK": depth}, num_warps=4, num_stages=stages)
        kernel = ferrule.autotune([config], [])(token_tiles.multiply_experts)
        with (
            mock.patch.object(token_tiles, "experts_layer", functools.partial(token_tiles.launch_with_tile, 1)),
            mock.patch.object(token_tiles, "tuned", lambda _, kernel=kernel: kernel),
        ):
            print(width, depth, stages, replay_medians({"us": ferrule.moe}, calls))
            timeline(ferrule.moe, calls, 4)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ferrule").setLevel(logging.INFO)
    session = Session(Path("/tmp/trial.json"), commit="trial", peers=True, merge=False)
    module, variants = (sampling, sampling_variants) if sys.argv[1] == "sampling" else (experts, experts_variants)
    for name, part in [*module.PARTS.items(), ("variants", lambda _: variants())]:
        with session.attempt(name):
            part(session)
    session.finish()
