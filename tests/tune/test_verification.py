import itertools

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.errors import SettingError, TuningError

from .rig import Rig, blocks, cover, double, largest, single, smallest


@triton.jit
def faulty(x, out, n, BLOCK: tl.constexpr, BAD: tl.constexpr = 64, BY: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = 2 * tl.load(x + at, at < n)
    if BLOCK >= BAD:
        value = tl.where(at == 5, value + BY, value)
    tl.store(out + at, value, at < n)


def floor(meta):
    return (meta["n"] // meta["BLOCK"],)


def doubled(arguments):
    return 2 * arguments["x"]


@pytest.mark.parametrize("layout", ["apart", "one storage"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_an_unwritten_tail_is_seen_behind_a_stale_right_answer(dtype, layout, warnings_logged):
    x = torch.arange(1, 97).to(dtype)
    x, out = (x, 2 * x) if layout == "apart" else torch.stack([x, 2 * x])
    assert Rig(grid=floor)(x, out, 96) == 32
    [warning] = warnings_logged()
    assert "BLOCK=64" in warning and "'out' unwritten" in warning


def test_two_configs_suffice_to_see_a_tail():
    assert Rig(configs=blocks(32, 64), grid=floor).run(96) == 32


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.int8])
def test_one_wrong_value_is_rejected_for_good(dtype, stored, trials):
    assert Rig(faulty).run(20, dtype) == 32
    [(config, reason)] = stored("SELECT config, reason FROM ferrule_timings WHERE status = 'rejected'")
    assert '"BLOCK":64' in config and "differs" in reason
    trials.clear()
    assert Rig(faulty, blocks(8, 16, 32, 64)).run(20, dtype) == 32
    assert [config.kwargs["BLOCK"] for config in trials] == [8, 8]
    with ferrule.settings(mode="frozen"):
        assert Rig(faulty, blocks(64, 8)).run(21, dtype) == 8


def test_wrong_values_and_a_tail_together_are_rejected():
    assert Rig(faulty, grid=floor).run(96) == 32


@pytest.mark.parametrize(("dtype", "winner"), [(torch.float16, 64), (torch.float64, 32)])
def test_tolerance_follows_the_dtype(dtype, winner):
    assert Rig(faulty)(torch.ones(20, dtype=dtype), torch.zeros(20, dtype=dtype), 20, BY=0.002) == winner


def test_verification_can_be_off_and_catches_up_when_on():
    x, out = torch.ones(20), torch.zeros(20)
    assert Rig(faulty, verify=False)(x, out, 20) == 64
    with ferrule.settings(verify=False):
        assert Rig(faulty)(x, out, 20) == 64
    assert Rig(faulty)(x, out, 20) == 32


def test_an_unrepeatable_config_is_rejected(warnings_logged):
    noise = itertools.count()
    hook = lambda arguments: arguments["x"].add_(next(noise))  # noqa: E731
    assert Rig(configs=blocks(16) + blocks(64, pre_hook=hook)).run(20) == 16
    assert "changes from run to run" in warnings_logged()[0]


@pytest.mark.parametrize("sizes", [(16, 64), (64, 16)])
@pytest.mark.parametrize("cost", [smallest, largest])
def test_a_tie_goes_to_the_first_declared_and_says_so(sizes, cost, warnings_logged, stored):
    assert Rig(faulty, blocks(*sizes), cost)(torch.ones(20), torch.zeros(20), 20) == sizes[0]
    assert ["reference=" in warning for warning in warnings_logged()] == [True]
    assert stored("SELECT checked FROM ferrule_problems") == [("",)]


def write_doubled(arguments):
    arguments["out"].copy_(doubled(arguments))


@pytest.mark.parametrize("reference", [doubled, lambda arguments: {"out": doubled(arguments)}, write_doubled])
def test_a_reference_settles_it(reference):
    assert Rig(faulty, blocks(16, 64), reference=reference).run(20) == 16
    x = torch.ones(96)
    assert Rig(grid=floor, reference=reference)(x, 2 * x, 96) == 32


def test_a_reference_checks_an_only_config():
    with pytest.raises(TuningError, match="1 of the 20 elements of 'out' differ"):
        Rig(faulty, blocks(64), reference=doubled).run(20)
    assert Rig(faulty, blocks(16), reference=doubled).run(20) == 16


def test_a_mended_reference_reopens_its_verdicts():
    with pytest.raises(TuningError, match="none of its 3"):
        Rig(reference=lambda arguments: 3 * arguments["x"]).run(20)
    assert Rig(reference=doubled).run(20) == 64


def test_a_reference_overrules_a_wrong_majority():
    x, out = torch.ones(20), torch.zeros(20)
    assert Rig(faulty, blocks(16, 128, 256), smallest)(x, out, 20, BAD=128) == 128
    assert Rig(faulty, blocks(16, 128, 256), smallest, reference=doubled)(x, out, 20, BAD=128) == 16


@pytest.mark.parametrize("padding", [0.0, 7.0])
def test_a_reference_may_leave_padding_alone(padding):
    def reference(arguments):
        expected = arguments["out"].clone() if padding else torch.zeros(30)
        expected[:20] = doubled(arguments)
        return expected

    out = torch.full((30,), padding)
    assert Rig(reference=reference)(torch.ones(20), out, 20) == 64
    assert out.tolist() == [2] * 20 + [padding] * 10


@pytest.mark.parametrize("answer", [torch.zeros(3), {"x": torch.zeros(20)}, 5])
def test_a_malformed_reference_is_named(answer):
    with pytest.raises(SettingError, match="double: reference"):
        Rig(double, reference=lambda arguments: answer).run(20)


@triton.jit
def per_block(x, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    at = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0)
    if KIND == "sum":
        tl.store(out + block, tl.sum(values))
    elif KIND == "max":
        tl.store(out + block, tl.max(values))
    elif KIND == "scan":
        tl.store(out + at, tl.cumsum(values), at < n)
    else:
        tl.store(out + at, values - tl.max(values), at < n)


@triton.jit
def total(x, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, 0)))


@triton.jit
def dropout(x, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keep = tl.rand(tl.program_id(0), tl.arange(0, BLOCK)) > 0.5
    tl.store(out + at, tl.where(keep, tl.load(x + at, at < n), 0), at < n)


@pytest.mark.parametrize("cost", [smallest, largest])
@pytest.mark.parametrize("sizes", [(32, 64, 128), (32, 64, 128, 256, 512)], ids=["small", "several cover all"])
@pytest.mark.parametrize("kind", ["sum", "max", "add", "scan", "centre", "rand", "sum of zeros"])
def test_results_that_rightly_depend_on_the_config_pass(kind, sizes, cost, warnings_logged):
    x = torch.randn(100, generator=torch.Generator().manual_seed(0)) * ("zeros" not in kind)
    rig = Rig({"rand": dropout, "add": total}.get(kind, per_block), blocks(*sizes), cost, cover)
    winner = rig(x, torch.zeros(100), 100, kind.split()[0])
    disputed = kind in ("scan", "centre")  # nothing tells these from a fault, so timing must not choose
    assert winner == (min if cost is smallest or disputed else max)(sizes)
    assert ["no majority" in warning for warning in warnings_logged()] == [True] * disputed


@pytest.mark.parametrize(("kind", "winner"), [("sum", 32), ("max", 32), ("scan", 128)])
def test_one_config_against_several_that_cover_everything(kind, winner):
    """A scan within blocks cannot be told from a scan that is only right in one block, so the safe side is taken."""
    x = torch.randn(100, generator=torch.Generator().manual_seed(0))
    assert Rig(per_block, blocks(32, 128, 256, 512), smallest)(x, torch.zeros(100), 100, kind) == winner


def test_blocks_that_are_too_small_for_a_row_are_rejected():
    x = torch.arange(100.0)
    assert Rig(per_block, blocks(32, 64, 128, 256, 512), smallest, single)(x, torch.zeros(100), 100, "sum") == 128


def test_a_tail_is_seen_among_random_values():
    assert Rig(dropout, grid=floor)(torch.ones(96), torch.zeros(96), 96, "") == 32


@triton.jit
def sometimes(x, out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, 2), 1.0, tl.rand(BLOCK, tl.arange(0, 2)) < 32 / BLOCK)


def test_a_random_mask_raises_no_alarm():
    assert Rig(sometimes, blocks(32, 1 << 20), grid=single)(torch.ones(2), torch.zeros(2), 2) == 1 << 20


@triton.jit
def halve(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at) * 0.5)


@pytest.mark.parametrize("fn", [halve, total])
def test_a_tail_is_seen_in_place_and_in_a_total(fn):
    x, out = torch.ones(96), torch.zeros(1)
    assert Rig(fn, grid=floor)(x, out, 96, *[""] * (fn is total)) == 32
    assert (x.sum(), out) == ((48, 0) if fn is halve else (96, 96))


@pytest.mark.parametrize("seed", range(8))
def test_a_sum_that_cancels_raises_no_alarm(seed, warnings_logged):
    x = torch.randn(256 + seed, generator=torch.Generator().manual_seed(seed))
    assert Rig(total, blocks(16, 32, 64, 128))(x - x.mean(), torch.zeros(1), len(x), "") == 128
    assert warnings_logged() == []


def test_nan_and_infinity_raise_no_alarm(warnings_logged):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 1.0])
    assert Rig(grid=single)(x, torch.zeros(5), 5) == 64
    assert Rig(grid=single, reference=doubled)(x, torch.zeros(5), 5) == 64
    assert warnings_logged() == []
