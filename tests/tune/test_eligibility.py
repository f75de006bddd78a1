"""Which configs may run, on every path, once one has been found wrong."""

import contextlib
import itertools
import random
import sqlite3
import time

import pytest
import torch
import triton
import triton.language as tl
from typer.testing import CliRunner

import ferrule
from ferrule import cli, log
from ferrule.compiler.compilation import Compilation
from ferrule.errors import CompileError, TuningError
from ferrule.store.records import Family, Problem, Winner, to_json
from ferrule.tune.buckets import LOG
from ferrule.tune.distances import Winners, distance

from .rig import Rig, blocks, double, largest, single, smallest
from .test_modes import MODES

PADDING = 7.0


@triton.jit
def planted(x, out, noise, n, BLOCK: tl.constexpr, FAULT: tl.constexpr, BAD: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, value = at < n, 2 * tl.load(x + at, at < n, 1.0)
    if BLOCK == BAD:
        if FAULT == "tail":
            inside = at < n // BLOCK * BLOCK
        elif FAULT == "overrun":
            inside = at >= 0
        elif FAULT == "race":
            value += tl.load(noise) * (at == 0)
        elif FAULT == "sizes":
            value += (n % 3 == 1) * (at == 0)
    tl.store(out + at, value, inside)


class Planted(Rig):
    """One config has a fault. The interpreter has no races, so a heuristic supplies a number that keeps moving."""

    def __init__(self, fault, sizes=(16, 32, 64), bad=64, **options):
        luck = random.Random(0)
        rules = {"FAULT": lambda _: fault, "BAD": lambda _: bad}
        self.noise = {} if fault == "race" else {"noise": None}
        if fault == "race":
            rules["noise"] = lambda _: torch.tensor([luck.choice([0.0, 1.0, luck.random() + 2])])
        super().__init__(ferrule.heuristics(rules)(planted), blocks(*sizes), **options)

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs, **self.noise)

    def is_right(self, n):
        """The output is the start of a larger buffer."""
        x, buffer = torch.arange(1.0, n + 1), torch.full((512,), PADDING)
        self(x, buffer[:n], n=n)
        return buffer.tolist() == [*(2 * x).tolist(), *[PADDING] * (512 - n)]

    def block(self, n):
        assert self.is_right(n)
        return self.kernel.best_config.kwargs["BLOCK"]


def rejections(warnings_logged):
    return [warning for warning in warnings_logged() if "rejected" in warning]


@pytest.mark.parametrize("seed", range(16))
def test_once_a_fault_has_been_seen_no_call_is_wrong(seed, warnings_logged):
    draw = random.Random(seed)
    fault, sizes = ["tail", "overrun", "race", "sizes"][seed % 4], draw.sample([16, 32, 64, 128], draw.choice([3, 4]))
    bad = draw.choice(sizes)
    costs = {size: draw.random() + (size != bad and seed % 8 < 6) for size in sizes}
    options = {"strategy": draw.choice(["default", "log"]), "key": draw.choice([["n"], ["n"], []])}
    options |= {"policy": draw.choice(["race", "guided"]), "cost": lambda meta: costs[meta["BLOCK"]]}
    rig, checked = Planted(fault, sizes, bad, **options), 0
    with ferrule.settings(max_key_values=draw.choice([3, 32])):
        for step in range(40):
            if draw.random() < 0.2:
                rig = Planted(fault, sizes, bad, **options)
            n, mode = draw.choice([64, 128, 256, draw.randrange(2, 300), draw.randrange(2, 300)]), draw.choice(MODES)
            seen = bool(rejections(warnings_logged))
            if step >= 10 and not seen:  # a check on a size that shows it, as a later process would make
                rig, n, mode = (
                    Planted(fault, sizes, bad, **options | {"key": ["n"], "strategy": None}),
                    100 + 3 * step,
                    "tune",
                )
            with ferrule.settings(mode=mode):
                assert rig.is_right(n) or not seen, (step, n, mode, rig.kernel.best_config)
            checked += seen
            if mode == "background":
                time.sleep(0.002)
    assert checked >= 20 and all(f"config BLOCK={bad} " in warning for warning in rejections(warnings_logged))


@pytest.mark.parametrize("sizes", list(itertools.permutations((16, 32, 128)))[::2])
@pytest.mark.parametrize("cost", [smallest, largest])
def test_a_config_that_overruns_never_outvotes_the_rest(sizes, cost, warnings_logged):
    assert Planted("overrun", sizes, 128, cost=cost).block(96) == (16 if cost is smallest else 32)
    [warning] = warnings_logged()
    assert "BLOCK=128" in warning and "writes more of 'the memory after out'" in warning


def test_a_rejected_config_keeps_only_the_sizes_that_it_passed_on():
    rig = Planted("tail")
    assert [rig.block(n) for n in (128, 100, 128, 192)] == [64, 32, 64, 64]
    with ferrule.settings(mode="frozen"):
        assert [Planted("tail").block(n) for n in (128, 100, 129)] == [64, 32, 32]
    with ferrule.settings(mode="deterministic"):
        assert [Planted("tail", (64, 16)).block(n) for n in (128, 100)] == [16, 16]


@pytest.mark.parametrize("options", [{"strategy": "log"}, {"key": ["out"]}], ids=["bucket", "size not in the key"])
def test_a_warm_winner_is_dropped_when_it_is_rejected_elsewhere(options):
    rig = Planted("tail", **options)
    assert [rig.block(n) for n in (256, 256, 192)] == [64] * 3
    x, out = torch.ones(100, dtype=torch.float64), torch.zeros(100, dtype=torch.float64)
    assert rig(x, out, n=100) == 32
    assert [rig.block(n) for n in (256, 200)] == [32, 32]


def test_a_capture_runs_no_rejected_config(standin, cache_dir):
    x = standin.tensor(64)
    assert Rig(cost=smallest)(x, x, 64) == 16
    edit(cache_dir, """UPDATE ferrule_timings SET status = 'rejected' WHERE config LIKE '%"BLOCK":16%'""")
    standin.capturing = True
    assert [Rig()(x, x, 64), Rig()(x, x, 128)] == [32, 32]


@triton.jit
def one_block(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n if BLOCK == 16 else at < n - (n < 16))


def test_when_every_config_has_been_wrong_each_size_of_a_bucket_is_checked():
    def make():
        return Rig(one_block, blocks(16, 64), smallest, single, strategy="log", reference=lambda given: 2 * given["x"])

    rig = make()
    assert [rig.run(n) for n in (40, 10, 12, 32, 17, 50)] == [64, 16, 16, 64, 64, 64]
    for mode in ("tune", "frozen"):
        with ferrule.settings(mode=mode):
            rig = make()
            assert [rig.run(n) for n in (17, 12, 50)] == [64, 16, 64] and not rig.timed


@pytest.mark.parametrize("mode", MODES)
def test_a_key_on_which_every_config_was_rejected_runs_none(mode):
    options = {"reference": lambda given: 3 * given["x"]}
    with pytest.raises(TuningError):
        Rig(**options).run(20)
    with ferrule.settings(mode=mode), pytest.raises(TuningError, match="differ from the reference"):
        Rig(**options).run(20)


@triton.jit
def by_expert(x, experts, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * tl.load(experts + tl.program_id(0)), at < n)


def scale(rig, n, in_place=False):
    """The host lists an expert for each 16 elements, as the first config has it."""
    x, experts = torch.ones(n), torch.arange(1.0, 40.0)
    out = x if in_place else torch.zeros(n)
    block = rig(x, experts, out, n)
    assert out.tolist() == [1 + at // 16 for at in range(n)]
    return block


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("policy", ["race", lambda search: search.configs[-1]], ids=["race", "another first"])
def test_with_no_majority_every_mode_and_process_takes_the_first(
    in_place, policy, warnings_logged, monkeypatch, trials
):
    make = lambda: Rig(by_expert, blocks(16, 32, 64, 128), strategy="log", policy=policy)  # noqa: E731
    rig = make()
    assert [scale(rig, n, in_place) for n in (8, 128, 128, 8)] == [128, 16, 16, 16]
    trials.clear()
    for process, mode in enumerate(MODES, 2):
        monkeypatch.setattr(log, "_warned", {})
        with ferrule.settings(mode=mode):
            rig = make()
            assert [scale(rig, n) for n in (128, 100, 8, *[20] * (mode != "tune"))][:3] == [16] * 3
        assert ["no majority" in warning for warning in warnings_logged()] == [True] * process
    assert not trials


def test_a_dispute_ends_with_a_new_order_a_third_voice_or_a_reference():
    x, out = torch.ones(100), torch.zeros(100)
    assert Planted("sizes", (64, 16))(x, out, n=100) == 64
    assert Planted("sizes", (16, 64)).block(100) == 16
    assert Planted("sizes", (16, 64), verify=False)(x, out, n=100) == 64
    assert Planted("sizes", (16, 64)).block(100) == 16
    assert Planted("sizes", (16, 64, 32)).block(100) == 32


def test_a_dispute_follows_the_order_and_the_pruning_of_each_call(trials):
    def small_blocks_for_even_sizes(configs, arguments, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] > 16 or arguments["n"] % 2 == 0]

    def make(*sizes):
        return Rig(
            by_expert,
            blocks(*sizes),
            strategy="log",
            prune_configs_by={"early_config_prune": small_blocks_for_even_sizes},
        )

    def blocks_run(rig, *lengths):
        return [rig(torch.ones(n), torch.arange(1.0, 40.0), torch.zeros(n), n) for n in lengths]

    assert blocks_run(make(16, 32, 64), 100, 201, 202, 203) == [16, 32, 16, 32]
    assert blocks_run(make(64, 16, 32), 400, 100, 201) == [64] * 3
    trials.clear()
    assert blocks_run(make(64, 16, 32), 402, 102, 203) == [64] * 3 and not trials
    with ferrule.settings(mode="frozen"):
        assert blocks_run(make(32, 16, 64), 400, 100) == [32] * 2


@triton.jit
def ragged(x, out, lengths, width, BLOCK: tl.constexpr):
    at, n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(lengths)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < (n // BLOCK * BLOCK if BLOCK == 64 else n))


def test_a_key_does_not_fix_a_size_that_a_tensor_holds():
    rig = Rig(ragged, grid=lambda meta: (8,), key=["width"])
    for width, n in [(1, 100), (2, 128), (2, 100)]:
        assert rig(torch.ones(n), out := torch.zeros(n), torch.tensor([n]), width) == 32 and (out == 2).all()


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("sizes", [(128, 100), (100, 128)])
def test_an_import_loses_no_rejection(sizes, replace, tmp_path):
    with ferrule.settings(cache_dir=tmp_path / "elsewhere"):
        Planted("tail", strategy="log").block(sizes[0])
        assert CliRunner().invoke(cli.app, ["db", "export", str(tmp_path / "results.json")]).exit_code == 0
    Planted("tail", strategy="log").block(sizes[1])
    assert (
        CliRunner()
        .invoke(cli.app, ["db", "import", str(tmp_path / "results.json"), *["--replace"] * replace])
        .exit_code
        == 0
    )
    with ferrule.settings(mode="frozen"):
        assert Planted("tail", strategy="log").is_right(100)


@triton.jit
def wordy(x, out, n, BLOCK: tl.constexpr):
    # larger blocks run out of memory
    tl.static_assert(BLOCK < 64, "out of memory")


def test_words_in_a_kernel_are_no_passing_condition(standin, stored):
    rig, x = Rig(wordy, blocks(64, 16, 32), grid=single), standin.tensor(1)
    rig(x, x, 1)
    assert rig.kernel.cache and len(stored("SELECT * FROM ferrule_timings WHERE status = 'failed'")) == 1
    with ferrule.settings(mode="deterministic"):
        assert rig(x, x, 1) == 16


def edit(cache_dir, *statements):
    with contextlib.closing(sqlite3.connect(cache_dir / "tuning.db")) as connection, connection:
        for statement in statements:
            connection.execute(statement)


@pytest.mark.parametrize("strategy", ["default", "log"])
def test_an_earlier_releases_winner_serves_until_a_call_can_check_it(strategy, cache_dir, trials):
    make = lambda: Planted("overrun", (16, 32, 128), 128, strategy=strategy)  # noqa: E731
    with ferrule.settings(verify=False):
        make().is_right(96)
    # As that release left it: the config that overruns has had the right ones rejected.
    rejected = """UPDATE ferrule_timings SET status = 'rejected',
                  reason = 'it leaves part of out unwritten that BLOCK=128 writes'
                  WHERE config NOT LIKE '%"BLOCK":128%'"""
    edit(cache_dir, "UPDATE ferrule_problems SET checked = 'peers'", rejected)
    trials.clear()
    with ferrule.settings(mode="frozen", on_miss="raise"):
        assert make()(torch.ones(128), torch.zeros(128), n=96) == 128 and not trials
    with ferrule.settings(mode="deterministic"):
        assert make().block(96) == 16
    assert make().block(96) == 32
    trials.clear()
    assert make().block(96) == 32 and not trials


def test_checking_a_winner_again_times_nothing(cache_dir, trials):
    Rig().run(40)
    edit(cache_dir, "UPDATE ferrule_problems SET checked = 'peers'")
    trials.clear()
    rig = Rig(cost=smallest)
    assert (rig.run(40), rig.take(), len(trials)) == (64, [], 5)


@pytest.mark.parametrize(
    "error",
    [
        OSError(28, "No space left on device"),
        MemoryError(),
        CompileError("the compiler process died of SIGKILL"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
    ids=str,
)
@pytest.mark.parametrize("restart", [False, True])
def test_a_compile_that_the_machine_failed_is_not_held_against_the_config(standin, monkeypatch, stored, error, restart):
    def finish(compilation):
        if compilation.request.specialization[-1][1] == 64:
            raise error
        return real(compilation)

    real, rig, x = Compilation.finish, Rig(), standin.tensor(64)
    with monkeypatch.context() as patch:
        patch.setattr(Compilation, "finish", finish)
        assert (rig(x, x, 64), rig.take()) == (32, [16, 32])
    assert stored("SELECT status FROM ferrule_timings") == [("timed",)] * 2
    rig = Rig() if restart else rig
    assert (rig(x, x, 64), rig.take()) == (64, [64])


def test_an_earlier_releases_full_disk_is_forgiven(cache_dir):
    assert Rig(cost=lambda meta: float("inf") if meta["BLOCK"] == 64 else largest(meta)).run(40) == 32
    full = "UPDATE ferrule_timings SET reason = 'OSError: [Errno 28] No space left on device' WHERE status = 'failed'"
    edit(cache_dir, "UPDATE ferrule_problems SET checked = 'peers'", full)
    rig = Rig()
    assert (rig.run(40), rig.take()) == (64, [64])


@pytest.mark.parametrize("name", ["prune_configs", "run"])
def test_a_method_put_on_tritons_class_before_the_patch_is_honoured(name, monkeypatch):
    def run(tuner, *args, **kwargs):
        tuner.best_config = tuner.configs[1]
        return tuner.fn.run(*args, **kwargs, **tuner.best_config.all_kwargs())

    method = run if name == "run" else lambda tuner, keywords: tuner.configs[1:2]
    monkeypatch.setattr(triton.runtime.Autotuner, name, method)
    with ferrule.patch():
        assert Rig(double, tuner=triton.autotune).run(40) == 32


def test_the_index_finds_what_a_search_of_every_key_does():
    draw, family = random.Random(0), Family("k", "c", "d", "t", "clock")

    def problem():
        key = {"m": draw.randrange(1, 5000), "shape": [draw.randrange(0, 99) for _ in range(draw.choice([1, 2, 2]))]}
        key["kind"] = draw.choice(["a", "b", 3, None])
        buckets = draw.choice([{}, {"m": "log"}, {"m": "log after 32 values", "shape": "log"}])
        key |= {name: LOG.apply(tuple(key[name]) if name == "shape" else key[name]) for name in buckets}
        dtypes, constants = {"x": draw.choice(["f16", "f32"])}, {"C": draw.randrange(2)}
        return Problem(family, *map(to_json, (key, buckets, dtypes, constants)))

    winners = Winners()
    for _ in range(40):
        for _ in range(25):
            winners.add(problem(), Winner(str(draw.randrange(6)), "", ""))
        wanted, expected = problem(), {}
        for known, winner in winners.by_problem.items():
            expected[winner.config] = min(distance(wanted, known), expected.get(winner.config, (float("inf"),)))
        found = [(distance(wanted, known), winner.config) for known, winner in winners.nearest(wanted)]
        assert sorted(found) == sorted((far, config) for config, far in expected.items())
        assert [far for far, _ in found] == sorted(expected.values())
