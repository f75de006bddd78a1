"""What would be launched on GPUs that are absent: the back end, the tiles, and real compiles."""

import dataclasses
import itertools

import pytest
import torch

import ferrule
from ferrule import FerruleError, matmul, quant
from ferrule.gemm import planner, spaces
from ferrule.gemm.template import multiply
from ferrule.hardware import properties
from ferrule.triton_api import binary_loader
from tests.families import product
from tests.targets import TARGETS, fits, pretending

from .cases import BF16, E4M3, FP32, silu, tf32


def zeros(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def fp4(*shape):
    *leading, N, K = shape
    data = zeros(*leading, N, K // 2, dtype=torch.uint8)
    return quant.FP4Tensor(data, zeros(data.numel() // 8, dtype=E4M3), 2.0).mT


def launches_of(*args, target="sm_90", **options):
    with pretending(target) as launches:
        matmul(*args, **options)
    return launches


@pytest.mark.parametrize(
    ("a", "b", "refusal"),
    [
        (zeros(4, 64, dtype=FP32), zeros(64, 8, dtype=FP32), "not torch.float32"),
        (zeros(4, 65)[:, :64], zeros(64, 8), r"a has the strides \(65, 1\)"),
        (zeros(4, 64), zeros(64, 16)[:, ::2], r"b has the strides \(16, 2\)"),
        (zeros(4, 72)[:, 1:65], zeros(64, 8), "no multiple of 16"),
        (zeros(4, 64, dtype=E4M3), zeros(64, 16, dtype=E4M3), "b is FP8, and so must be contiguous along K"),
        (zeros(4, 0), zeros(0, 8), "K is 0"),
        (zeros(4, 64), fp4(128, 64), "no FP4 weights"),
    ],
)
def test_what_hopper_refuses_goes_to_the_portable_back_end(a, b, refusal):
    assert not launches_of(a, b, scale_a=1, scale_b=1)[0].named("DESCRIPTORS")
    with pytest.raises(FerruleError, match=refusal):
        launches_of(a, b, scale_a=1, scale_b=1, backend="hopper")


def test_only_hopper_takes_descriptors_and_persists():
    a, b = zeros(512, 64), zeros(64, 512)
    [launch] = launches_of(a, b)
    assert launch.named("DESCRIPTORS")
    assert launch.kernel.configs[0].kwargs["RESIDENT"] == 1
    assert not any(launches_of(a, b, target=target)[0].named("DESCRIPTORS") for target in ("sm_80", "sm_100", "gfx942"))


def test_k_is_split_only_where_the_tiles_are_few():
    for M, N, K, splits in [
        (1, 512, 8192, 8),
        (16, 2048, 8192, 4),
        (1, 4096, 8192, 1),
        (1024, 512, 8192, 4),
        (1024, 512, 4096, 1),
        (1, 64, 1024, 1),
    ]:
        launches = launches_of(zeros(M, K), zeros(N, K).T)
        assert (launches[0].named("splits"), len(launches)) == (splits, 1 + (splits > 1))


@pytest.mark.parametrize("target", [*TARGETS, "sm_86", "gfx942"])
def test_every_family_has_configs_whose_steps_divide_a_split(target):
    device = ferrule.device(target)
    kinds = [(BF16, False, False), (BF16, True, False), (E4M3, False, False), (FP32, False, False), (FP32, False, True)]
    for (dtype, packed, exact), rows in itertools.product(kinds, (8, 32, 64, 128)):
        for grouped, invariant in ((True, False), (False, rows == 64)):
            options = False, packed, grouped, exact, invariant
            space = spaces.space_of(spaces.TileFamily(target, device.shared_memory, (dtype,) * 3, rows, *options))
            steps = {config.kwargs["BK"] * config.kwargs.get("SLICES", 1) for config in space}
            assert all(spaces.longest_step(packed=packed) % step == 0 for step in steps)


@pytest.mark.parametrize("invariant", [False, True])
def test_a_space_that_the_estimate_empties_keeps_its_fallback(invariant):
    family = spaces.TileFamily("sm_80", 16 << 10, (BF16,) * 3, 64, False, False, False, False, invariant)
    assert [config.num_stages for config in spaces.space_of(family)] == [1]


@pytest.mark.parametrize("invariant", [False, True])
def test_the_binary_decides_what_fits(standin, monkeypatch, invariant):
    """The estimate believes in an H100, and the driver grants a ninth of that."""
    a, b, out = (standin.tensor(*shape, dtype=BF16) for shape in ((16, 1024), (1024, 64), (16, 64)))
    family = spaces.TileFamily("sm_90", 227 << 10, (BF16,) * 3, 64 if invariant else 16, *[False] * 4, invariant)
    default, *_, fallback = spaces.space_of(family)
    monkeypatch.setattr(spaces, "tuned", lambda _: ferrule.autotune([default, fallback], [])(multiply))
    monkeypatch.setattr(binary_loader, "max_shared_mem", lambda device: 25 << 10)
    with ferrule.settings(mode="deterministic", batch_invariant=invariant):
        matmul(a, b, out=out, backend="portable")
    [launch] = standin.take()
    assert 0 < launch.shared <= 25 << 10
    assert not invariant or (fallback.kwargs, fallback.num_warps) == (default.kwargs, default.num_warps)


@pytest.mark.parametrize("features", ["", "bf16 fp4 fp8 pdl tma"])
def test_a_gpu_newer_than_the_table_gets_the_portable_kernel(features, monkeypatch):
    """Nor are its FP8 accumulators trusted: the factors are widened, or the sums promoted."""
    newer = dataclasses.replace(ferrule.device("sm_137"), features=frozenset(features.split()), shared_memory=None)
    with pretending("sm_90") as launches, monkeypatch.context() as patch:
        patch.setattr(properties, "_look_up", lambda _: newer)
        for kind in (BF16, (BF16, "nvfp4"), E4M3):
            product(kind, 512)
    assert [launch.named("DESCRIPTORS") for launch in launches] == [False] * 3
    assert (launches[-1].named("PROMOTES"), bool(launches[-1].named("A_FP8"))) == (bool(features), not features)


def test_a_gpu_without_tf32_compiles_other_dtypes():
    [launch] = launches_of(zeros(16, 64), zeros(64, 64), target="gfx950")
    assert fits(launch.compile("gfx950"), "gfx950")


def test_the_token_tile_follows_the_tokens_of_an_expert():
    tiles = [planner.token_tile(tokens, 8) for tokens in (1, 48, 64, 100, 190, 384, 400, 10**6)]
    assert tiles == [8, 8, 16, 16, 32, 64, 128, 128]
    _, launch = launches_of(zeros(190, 64), zeros(8, 64, 16), offsets=zeros(8, dtype=torch.int32))
    assert launch.named("BM") == 32


def test_batch_invariance_takes_one_tile_and_no_split_whatever_the_rows():
    b = zeros(64, 8192).T
    with ferrule.settings(batch_invariant=True):
        launches = [launch for M in (1, 16, 300) for launch in launches_of(zeros(M, 8192), b)]
        with pytest.raises(FerruleError, match="batch_invariant"):
            launches_of(zeros(1, 8192), b, backend="hopper")
    tiles = {(*config.kwargs.values(), config.num_warps) for launch in launches for config in launch.kernel.configs}
    assert (len(launches), len(tiles)) == (3, 1)


def test_batch_invariance_takes_effect_after_a_warm_call():
    a, b = zeros(1, 8192), zeros(64, 8192).T
    with pretending("sm_90") as launches:
        matmul(a, b)
        with ferrule.settings(batch_invariant=True):
            matmul(a, b)
    assert [launch.named("splits") for launch in launches] == [8, 8, 1]


def test_fp32_follows_pytorchs_setting():
    a, b = zeros(4, 64, dtype=FP32), zeros(64, 8, dtype=FP32)
    with pretending("sm_80") as launches:
        for allowed in (False, True, False):
            with tf32(allowed):
                matmul(a, b)
    assert [launch.named("PRECISION") for launch in launches] == ["ieee", "tf32", "ieee"]


def test_a_bucket_of_rows_shares_a_binary_which_takes_three_tensor_maps(standin):
    b, kernel = standin.tensor(64, 64, dtype=BF16), launches_of(zeros(20, 64), zeros(64, 64))[0].kernel
    with ferrule.settings(mode="frozen"):
        for M in (20, 31):
            matmul(standin.tensor(M, 64, dtype=BF16), b, out=standin.tensor(M, 64, dtype=BF16))
    first, second = standin.take()
    assert first.binary == second.binary
    assert [len(parameter) for parameter in first.parameters].count(128) == 3
    assert kernel._ferrule_options.buckets["M"].apply(20) == 32


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_kind_of_kernel_compiles(target):
    offsets, scale = zeros(2, dtype=torch.int32), torch.ones(())
    with pretending(target) as launches:
        matmul(zeros(16, 1024, dtype=E4M3), zeros(64, 1024, dtype=E4M3).T, scale_a=scale, scale_b=2.0, split_k=2)
        matmul(zeros(4, 1024), fp4(2, 64, 1024), offsets=offsets, bias=zeros(2, 64), epilogue=silu)
        quant.fp4_quantize(zeros(4, 64), scale)
        quant.fp8_quantize(zeros(4, 64), per="row")
    assert len(launches) == 6
    for launch in launches:
        assert launch.compile(target).metadata.shared <= ferrule.device(target).shared_memory


@pytest.mark.versions
def test_the_persistent_kernel_compiles_to_tma_and_wgmma():
    [launch] = launches_of(zeros(512, 64), zeros(512, 64).T, bias=zeros(512))
    binary = launch.compile("sm_90")
    assert all(word in binary.asm["ptx"] for word in ("wgmma.mma_async", "cp.async.bulk.tensor"))
    assert binary.metadata.shared <= ferrule.device("sm_90").shared_memory


@pytest.mark.parametrize(("M", "N", "tail"), [(1000, 1280, 32), (256, 6144, 64)])
def test_wide_tiles_fill_one_wave_and_fit(M, N, tail):
    [launch] = launches_of(zeros(M, 2048), zeros(N, 2048).T, bias=zeros(N))
    assert launch.named("TAIL") == tail
    assert fits(launch.compile("sm_90"), "sm_90")
