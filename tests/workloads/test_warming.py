"""After `ferrule.warm`, a frozen program compiles, times and loads nothing."""

import importlib
import random
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from typer.testing import CliRunner

import ferrule
from ferrule import cli
from ferrule.cli.run import prepare
from ferrule.errors import ArgumentError, DeviceError
from ferrule.store import shipped
from ferrule.triton_api import binaries

from .kernels import Mode, Pair, blocks, clip, cover, doubler, gatherer, intricate

pytestmark = pytest.mark.versions
STRICT = {"mode": "frozen", "on_compile": "raise"}


def preferring(choose):
    """A `do_bench` and a grid, under which the block with the least `choose(meta)` wins."""
    last = {}

    def grid(meta):
        last.update(meta)
        return cover(meta)

    return lambda run, quantiles: (run(), float(choose(last)))[1], grid


def set_blocks(arguments):
    arguments["source"].block_shape = [arguments["BLOCK"], 16]


def program(standin, device=0):
    """Every kernel is made anew, as in another process. Returns what the driver saw of the calls after the first."""

    @ferrule.autotune(
        blocks(16, 32, pre_hook=set_blocks), ["n"], do_bench=(timing := preferring(lambda m: 1 / m["BLOCK"]))[0]
    )
    @ferrule.jit(launch_metadata=lambda grid, metadata, arguments: {"bytes": 7})
    def described(source, out, n, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), tl.sum(source.load([0, 0]), 1))

    bench, grid = preferring(lambda meta: abs(meta["BLOCK"] - meta["n"]))
    double, plain = doubler(do_bench=bench), intricate()
    x = standin.tensor(256, device=device)
    for _ in range(2):
        standin.take()
        plain[(1,)](Pair(x[1:], 20), x, 4, clip, Mode.ADD, tl.float16, num_warps=2)
        for n in (1, 30, 64):
            double[grid](x, x, n)
        described[timing[1]](TensorDescriptor.from_tensor(x.view(16, 16), [1, 16]), x, 16)
    [binary] = [b for b in described.fn.device_caches[device][0].values() if b.src.constants[3,] == 32]
    assert binary.src.fn is described.fn
    return [(launch.binary, launch.name, launch.device, launch.grid, launch.block) for launch in standin.take()]


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A function that moves to a machine with no binaries."""
    return lambda: monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))


def test_a_warmed_program_launches_the_same_and_loads_nothing(standin, recording, file, loads):
    with recording():
        launches = program(standin)
    loads.clear()
    warmed = ferrule.warm(file)
    assert (warmed.binaries, warmed.untuned, warmed.failures, len(loads)) == (5, (), (), 5)
    loads.clear()
    with ferrule.settings(**STRICT, on_miss="raise"):
        before = standin.launch_count
        assert program(standin) == launches and launches[0][1] == "intricate_16"
        assert (loads, standin.launch_count - before) == ([], 10)
        program(standin, device=1)
    assert len(loads) == 5  # each device has its own
    ferrule.warm(file, device="cuda:1")
    loads.clear()
    with ferrule.settings(**STRICT):
        assert [launch[2] for launch in program(standin, device=1)] == [1] * 5 and not loads


def test_a_build_machine_compiles_the_winners_of_the_targets_devices(standin, recording, file, loads, elsewhere):
    with recording():
        launches = program(standin)
    elsewhere()
    triton.runtime.driver.set_active(None)
    results = [CliRunner().invoke(cli.app, ["warm", str(file), "--target", "sm_90"]) for _ in range(2)]
    assert [result.exit_code for result in results] == [0, 0] and "no stored winner" not in results[0].output
    assert "sm_90: 5 binaries, 5 of them compiled" in results[0].output and "0 of them" in results[1].output
    triton.runtime.driver.set_active(standin.driver)
    with ferrule.settings(**STRICT, on_miss="raise"):
        assert program(standin) == launches


def test_kernels_that_started_early_are_compiled_plainly_for_an_older_gpu(gpu, recording, file):
    @ferrule.pointwise
    @ferrule.jit
    def negated(x):  # a new operator, since a recorder misses what the fast path already serves
        return -x

    with recording():
        negated(gpu.tensor(64))
    assert ferrule.warm(file, target="sm_80").binaries == 1


def test_it_loads_what_frozen_mode_picks_whatever_is_stored(standin, recording, tmp_path, loads):
    def fitting(configs, arguments, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= max(16, arguments["n"])]

    x = standin.tensor(256)
    for seed in range(12):
        rng, file = random.Random(seed), tmp_path / f"{seed}.jsonl"
        bench, grid = preferring(lambda meta, seed=seed: random.Random(f"{seed}{meta['BLOCK']}{meta['n']}").random())
        options = {"do_bench": bench, "strategy": rng.choice([None, "log"])}
        options["prune_configs_by"] = rng.choice([None, {"early_config_prune": fitting}])
        sizes = rng.sample([17, 31, 33, 63, 65, 70, 127, 129], 5)

        def run(sizes, options=options, grid=grid):
            kernel = doubler(blocks(16, 32, 64), **options)
            for n in sizes:
                kernel[grid](x, x, n)

        with ferrule.settings(cache_dir=tmp_path / str(seed)):
            run(rng.sample(sizes, rng.randrange(4)))
            with ferrule.settings(mode=rng.choice(["frozen", "frozen", "deterministic"])):
                with recording(file):
                    run(sizes)
                binaries._warmed.clear()
                ferrule.warm(file)
                loads.clear()
                run(sizes)
        assert not loads, seed


def test_a_config_that_does_not_fit_is_passed_over(standin, recording, file, loads, warnings_logged):
    def make():
        @ferrule.autotune([triton.Config({"BLOCK": size}, num_warps=16) for size in (256, 16)], [])
        @ferrule.jit
        def square(x, BLOCK: tl.constexpr):
            at = x + tl.arange(0, 16)[:, None] * BLOCK + tl.arange(0, BLOCK * 8)[None, :]
            rows = tl.load(at)
            tl.store(x + tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :], tl.dot(rows, tl.trans(rows)))

        return square

    with recording(), ferrule.settings(mode="frozen"):
        make()[(1,)](standin.tensor(16))
    [launched] = standin.take()
    assert launched.shared < 1 << 16
    assert ferrule.warm(file).untuned == ("square [float32] on Stand-in GPU (sm_90, 132 SMs)",)
    assert "1 keys" in warnings_logged()[-1] and ferrule.warm(file, target="sm_90").binaries == 1
    loads.clear()
    with ferrule.settings(**STRICT):
        make()[(1,)](standin.tensor(16))
    assert not loads


def test_all_configs_for_another_vendor_from_a_recording_on_the_cpu(recording, file):
    with recording():
        doubler(blocks(16, 32))[cover](torch.ones(5), torch.ones(5), 5)
    assert ferrule.warm(file, target="gfx942", all_configs=True).binaries == 2


def test_an_edited_kernel_does_not_get_the_old_binary(standin, recording, file, loads):
    def launch(scale):
        intricate(scale)[(1,)](Pair(x := standin.tensor(32), 20), x, 4, clip, Mode.ADD, tl.float16)
        return standin.take()[0].binary

    with recording():
        recorded = launch(2.0)
    ferrule.warm(file)
    assert launch(2.0) == recorded != launch(3.0)


def boxed():
    @tl.core._aggregate
    class Box:
        value: tl.tensor
        scale: tl.constexpr | tl.tensor

        @triton.constexpr_function
        def __init__(self, value, scale):
            self.value, self.scale = value, tl.constexpr(scale)

        @triton.jit
        def scaled(self):
            return Box(self.value * self.scale, 1)

    @ferrule.jit
    def triple(x):
        tl.store(x, Box(tl.load(x), 3).scaled().value)

    return triple


def test_an_aggregate_and_a_binary_that_the_program_launches_itself(standin, recording, file, loads):
    def run():
        boxed().warmup(torch.empty(1, device="meta"), grid=(1,))[1, 1, 1](standin.tensor(1))

    with recording():
        run()
    warmed = ferrule.warm(file)
    loads.clear()
    run()
    assert (warmed.binaries, warmed.failures, loads) == (1, (), [])


def test_winners_from_before_automatic_buckets_and_from_outside_pruning(standin, recording, file, loads):
    bench, grid = preferring(lambda meta: abs(meta["BLOCK"] - {17: 16, 18: 64}.get(meta["n"], 32)))
    pruning = {"early_config_prune": lambda configs, arguments, **_: configs[: 2 - arguments["table"].storage_offset()]}
    x, rows = standin.tensor(256), standin.tensor(1, dtype=torch.int32)

    def run():
        double, pruned = doubler(do_bench=bench), gatherer(do_bench=bench, prune_configs_by=pruning)
        for n in (17, 18, 19, 20):
            double[grid](x, x, n)
        for offset in (0, 1):
            pruned[grid](x[offset:], rows, x, 1)

    with ferrule.settings(max_key_values=2):
        run()
        with recording():
            run()
        ferrule.warm(file)
        loads.clear()
        with ferrule.settings(**STRICT, on_miss="raise"):
            run()
    assert not loads


def test_a_build_that_would_not_be_kept_is_an_error(recording, file, monkeypatch):
    with recording():
        doubler(blocks(16))[cover](torch.ones(5), torch.ones(5), 5)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(file / "binaries"))
    result = CliRunner().invoke(cli.app, ["warm", str(file), "--target", "sm_90"])
    assert result.exit_code == 1 and "were not kept" in result.output


def test_generated_operators(recording, file):
    @ferrule.pointwise
    @triton.jit
    def gated(a, b):
        return ferrule.math.erf(a) * b

    with recording():
        gated(torch.ones(64, 64), torch.ones(64, 64).t())
        gated(ferrule.StridedBuffer(torch.ones(9), (9,), (-1,), offset=8), 2.0)
    warmed = ferrule.warm(file, target="sm_80")
    assert (warmed.binaries, warmed.failures) == (2, ())


def test_refusals(recording, file):
    with recording():
        pass
    with pytest.raises(ArgumentError, match="not both"):
        ferrule.warm(file, target="sm_90", device=0)
    with pytest.raises(DeviceError, match="'cpu' is not"):
        ferrule.warm(file, device="cpu")
    result = CliRunner().invoke(cli.app, ["warm", str(file), "--target", "sm_90", "--target", "hopper"])
    assert result.exit_code == 1 and "'hopper'" in result.output and "binaries" not in result.output
    if not torch.cuda.is_available():
        assert "Name a target" in CliRunner().invoke(cli.app, ["warm", str(file)]).output


LIBRARY = """
import triton, triton.language as tl

def bench(run, quantiles):
    bench.figure /= 2
    return bench.figure

bench.figure = 1.0

@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], [], do_bench=bench)
@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)
"""


def test_the_winners_that_a_library_ships_count_before_it_is_imported(
    standin, recording, file, loads, tmp_path, monkeypatch
):
    (package := tmp_path / "shipper" / "ops").mkdir(parents=True)
    (package / "fill.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)

    def launch():
        with ferrule.patch():
            (kernel := importlib.import_module("shipper.ops.fill").fill)[(1,)](standin.tensor(32))
        for name in ("shipper", "shipper.ops", "shipper.ops.fill"):
            del sys.modules[name]
        return kernel.best_config.kwargs["BLOCK"]

    with recording():
        assert launch() == 32
    assert not CliRunner().invoke(cli.app, ["db", "export", str(package.parent / "ferrule-results.json")]).exit_code
    monkeypatch.setattr(shipped, "_files", {})
    with ferrule.settings(cache_dir=tmp_path / "another machine", **STRICT):
        assert ferrule.warm(file, target="sm_90").untuned == ferrule.warm(file).untuned == ()
        loads.clear()
        assert "shipper" not in sys.modules and launch() == 32 and not loads


@pytest.mark.parametrize(("rank", "device"), [("1", 1), ("7", 0), ("", 0)])
def test_run_warms_the_gpu_of_its_rank(standin, recording, file, loads, monkeypatch, rank, device):
    def launch():
        intricate()[(1,)](Pair(x := standin.tensor(32, device=device), 20), x, 4, clip, Mode.ADD, tl.float16)

    with recording():
        launch()
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.setattr("ferrule.cli.run._PatchedChildren", lambda record: None)
    prepare(None, file, None, None)
    loads.clear()
    launch()
    assert not loads
