"""Attention's binaries for GPUs that are absent, against each target's limits.

A seeded share of the cases is compiled. ATTENTION_TARGETS=all compiles every case for every target.
"""

import dataclasses
import os
import random
import warnings

import pytest
import torch

import ferrule
from ferrule import attention
from ferrule.attention import kernel_configs, resources
from ferrule.attention.backend_choice import choose
from ferrule.attention.portable_kernel import attend
from tests.targets import collecting, pretending

from .cases import BRAIN, E4M3, SINGLE, Batch, Case

PREFILL = Case("paged", ((70, 70),), dims=(128, 128), page=16, mask="causal", dtype=BRAIN)
DECODE = PREFILL.but(kind="decode", lengths=((1, 600),))
LATENT = Case("mla", ((1, 70),), (128, 1), (512, 64), 16)
WIDE_RAGGED = PREFILL.but(kind="ragged", dims=(256, 256))
CASES = {
    "decode": DECODE,
    "decode, FP8, ALiBi and a cap": DECODE.but(kv_dtype=E4M3, positions="ALIBI", cap=2.0),
    "decode, heads of 256 with RoPE": DECODE.but(dims=(256, 256), positions="ROPE_LLAMA"),
    "decode, float32": DECODE.but(dtype=SINGLE),
    "prefill": PREFILL,
    "prefill, items in a window": PREFILL.but(mask="items", window=9),
    "prefill, 192 and 128 with a mask": PREFILL.but(dims=(192, 128), mask="bool"),
    "ragged, heads of 256": WIDE_RAGGED,
    "ragged, heads of 64": WIDE_RAGGED.but(dims=(64, 64), mask="none"),
    "MLA": LATENT,
    "MLA, 16 heads in FP8": LATENT.but(heads=(16, 1), kv_dtype=E4M3),
}
TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942")
EVERY = os.environ.get("ATTENTION_TARGETS") == "all"


def share():
    """Two cases for each target, dealt from one shuffle so that each case comes up. The first also has its fallback."""
    names = random.Random(0).sample(list(CASES), len(CASES))
    count = len(names) if EVERY else 2
    return [
        (target, names[(2 * at + each) % len(names)], EVERY or each == 0)
        for at, target in enumerate(TARGETS)
        for each in range(count)
    ]


@pytest.fixture(autouse=True)
def nothing_warns(warnings_logged):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fp_fusion")
        yield
    assert not warnings_logged()


def planned(case, target, backend="triton"):
    batch = Batch(case)
    with pretending(target) as launches:
        batch.run(batch.plan(batch.wrapper(backend=backend)))
    return launches


def binary_of(launch, config, target):
    [future] = ferrule.compile_async(attend, *launch.args, **launch.kwargs, **config.all_kwargs(), target=target)
    return future.result()


def fits(binary, target):
    columns = getattr(binary.metadata, "tmem_size", None) or 0
    return binary.metadata.shared <= ferrule.device(target).shared_memory and columns <= 512


def with_shared_memory(target, size):
    return dataclasses.replace(ferrule.device(target), shared_memory=size)


@pytest.mark.parametrize(("target", "name", "with_fallback"), share())
def test_the_first_config_and_the_fallback_fit(target, name, with_fallback):
    launch, *merges = planned(CASES[name], target)
    configs = kernel_configs.fitting_configs(launch.arguments, ferrule.device(target))
    assert configs[-1].num_stages == 1
    for config in (configs[0], configs[-1]) if with_fallback else configs[:1]:
        assert fits(binary_of(launch, config, target), target), config
    assert all(fits(merge.compile(target), target) for merge in merges)


@pytest.mark.versions
@pytest.mark.parametrize(
    "case", [PREFILL.but(dims=(192, 128), window=9), WIDE_RAGGED, LATENT], ids=lambda case: case.kind
)
def test_hoppers_kernel_fits_and_keeps_its_mmas_asynchronous(case):
    binary = planned(case, "sm_90", "auto")[0].compile("sm_90")
    assert binary.name == "attend_on_hopper" and fits(binary, "sm_90")
    # When it is short of registers, ptxas waits after every MMA instruction.
    assert 0 < binary.asm["sass"].count("WARPGROUP.DEPBAR") <= binary.asm["ptx"].count("wgmma.wait_group")


@pytest.mark.versions
@pytest.mark.parametrize(("target", "case"), [("sm_90", WIDE_RAGGED), ("sm_100", LATENT)], ids=["ragged", "mla"])
def test_batch_invariance_has_one_config_that_fits_whatever_the_estimate(target, case, monkeypatch):
    def hopeful(arguments, config, device):
        return config.num_warps == 8  # the first of which is too large for both cases, on most releases of Triton

    monkeypatch.setattr(resources, "is_promising", hopeful)
    with ferrule.settings(batch_invariant=True):
        launch = planned(case, target)[0]
    [config] = kernel_configs.fitting_configs(launch.arguments, ferrule.device(target))
    assert fits(binary_of(launch, config, target), target)


@pytest.mark.parametrize("settings", [{"mode": "deterministic"}, {"batch_invariant": True}], ids=str)
def test_a_launch_passes_over_a_binary_that_is_too_large(settings, standin, monkeypatch):
    monkeypatch.setattr(resources, "is_promising", lambda arguments, config, device: config.num_warps == 8)
    with ferrule.settings(**settings):
        launch = planned(WIDE_RAGGED, "sm_90")[0]
        args = [standin.to_gpu(each) if isinstance(each, torch.Tensor) else each for each in launch.args]
        launch.kernel[(1,)](*args, **launch.kwargs)
    first, second = [config for config in kernel_configs._CONFIGS[64] if config.num_warps == 8]
    assert not fits(binary_of(launch, first, "sm_90"), "sm_90") and launch.kernel.best_config is second


def test_alignment_cannot_change_a_batch_invariant_tile(monkeypatch):
    """Here the unaligned binaries are the larger, so that the choice for them would differ."""

    def shortage(arguments, config, device):
        return "too much" if arguments["UNIT"] == 1 and config.num_stages > 1 else ""

    with ferrule.settings(batch_invariant=True):
        arguments, device = planned(DECODE, "sm_80")[0].arguments, ferrule.device("sm_80")
    monkeypatch.setattr(resources, "shortage", shortage)
    [usual], [odd] = (kernel_configs.fitting_configs(arguments | {"UNIT": unit}, device) for unit in (8, 1))
    assert (odd.kwargs, odd.num_warps, odd.num_stages) == (usual.kwargs, usual.num_warps, 1) and usual.num_stages > 1


def test_a_plan_asks_about_the_binary_that_its_run_needs():
    batch, device, config = Batch(DECODE), ferrule.device("sm_90"), kernel_configs._CONFIGS[16][-1]
    usual = resources.usual_arguments(batch.plan(batch.wrapper())._plan.problem, 16, device)
    [future] = ferrule.compile_async(attend, **usual, **config.all_kwargs(), target="sm_90")
    assert future.result().hash == binary_of(planned(DECODE, "sm_90")[0], config, "sm_90").hash


def test_a_tile_is_halved_until_its_smallest_config_fits(monkeypatch):
    monkeypatch.setattr(kernel_configs, "least_shortage", kernel_configs.least_shortage.__wrapped__)
    monkeypatch.setattr(resources, "has_room_to_spare", lambda *_: False)
    monkeypatch.setattr(resources, "shortage", lambda arguments, *_: "too much" if arguments["ROWS"] > 32 else "")
    assert planned(PREFILL, "sm_80")[0].named("ROWS") == 32


def test_a_gpu_that_no_config_fits_gets_torch():
    batch = Batch(LATENT)
    with pretending("sm_75"):
        wrapper = batch.plan(batch.wrapper())
        assert "bytes of shared memory, where sm_75 has 65536" in wrapper.explain().refusals["triton"]
        assert wrapper.resolved_backend == "torch"
        batch.require(*batch.run(wrapper))
    assert choose(wrapper._plan.problem, 128, with_shared_memory("sm_75", 72 << 10), False) == "triton"


@pytest.mark.versions
def test_an_appends_only_assertion_is_that_each_token_has_a_page():
    token, cache, zero = torch.ones(1, 2, 64), torch.zeros(1, 2, 16, 2, 64).to(E4M3), torch.zeros(1, dtype=torch.int32)
    with collecting("sm_90") as launches:
        table = zero, torch.tensor([0, 1]), zero + 1
        attention.append_paged_kv_cache(token, token, zero, zero, cache, *table, backend="triton")
    code = launches[0].compile("sm_90").asm
    assert "__assertfail" in code["ptx"] and code["ttir"].count("tt.assert") == 1


def test_frozen_mode_reports_a_compile_that_decides_a_fit():
    with ferrule.settings(batch_invariant=True):
        launch = planned(DECODE.but(page=7), "sm_80")[0]
    with ferrule.settings(mode="frozen", on_compile="raise"), pytest.raises(ferrule.FerruleError, match="a compile"):
        kernel_configs.fitting_configs(launch.arguments, ferrule.device("sm_80"))
