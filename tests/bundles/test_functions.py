"""Host functions and kernels: a bundle launches what Python would, or says why it cannot."""

import contextvars
import functools
import logging
import math
import random
import threading

import pytest
import torch
import triton
import triton.language as tl

import ferrule
from ferrule.errors import ArgumentError, ExportError

from . import kernels
from .kernels import meta

scale = ferrule.jit(kernels.scale.fn)


@ferrule.jit
def copy(x, out, n, stride, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at * stride) if EVEN else tl.load(x + at * stride, at < n), at < n)


def by_blocks(given):
    return (triton.cdiv(given["n"], given["BLOCK"]),)


@functools.cache
def architecture():
    return triton.runtime.driver.active.get_current_target().arch


def same_launches(standin, in_python, in_bundle, *arguments):
    in_python(*arguments)
    expected = standin.take()
    in_bundle(*arguments)
    assert standin.take() == expected
    return expected


def tuned(winner, **options):
    """`winner` is a list with the block that a search picks."""

    def policy(search):
        return next(config for config in search.configs if config.kwargs["BLOCK"] == winner[0])

    configs = [ferrule.Config({"BLOCK": block}) for block in (64, 128, 256)]
    even = ferrule.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})
    return ferrule.autotune(configs, ["n"], policy=policy, verify=False, **options)(even(copy))


@pytest.mark.versions
def test_alignment_ones_and_widths_select_the_binary(standin, bundled):
    def run(x, out, n, stride):
        copy[by_blocks](x, out, n, stride, 64)

    x = standin.tensor(64)
    bundle = bundled([ferrule.Example(run, x, x, 32, 1), ferrule.Example(run, x, x, 2**31 + 16, 16)])
    calls = [(x, x, 64, 1), (x, x, 33, 1), (x[1:], x[3:], 33, 5), (x, x, 2**32, 48), (x, x, 0, 1)]
    launches = [same_launches(standin, run, bundle.run, *call) for call in calls]
    assert len({each.binary for launched in launches for each in launched}) == 3 and not launches[-1]
    bundle.run(x[1:], x, 1, 1)  # as no example is, so that nothing is assumed
    [general] = standin.take()
    assert general.binary == launches[2][0].binary and general.parameters[2:4] == (b"\1\0\0\0",) * 2
    with pytest.raises(ArgumentError, match=r"stride must fit in 32 bits, as in the examples \(it is 2147483648\)"):
        bundle.run(x, x, 32, 2**31)


@pytest.mark.parametrize("strategy", [None, "log", "align32", lambda n: n // 1000])
def test_a_call_takes_the_winner_that_frozen_mode_would(strategy, standin, bundled):
    winner, x = [0], standin.tensor(64)
    kernel = tuned(winner, strategy=strategy)
    for n, winner[0] in [(256, 128), (4096, 64), (1 << 20, 256)]:
        kernel[by_blocks](x, x, n, 1)
    bundle = bundled(ferrule.Example(kernel, x, x, 4096, 1, grid=by_blocks))
    assert not bundled.last.untuned and not bundled.last.limits
    binaries = set()
    with ferrule.settings(mode="frozen", on_miss="ignore", on_compile="ignore"):
        for n in (17, 256, 300, 1500, 4096, 4112, 50_000, 300_001, 1 << 20, 1 << 30):
            binaries |= {each.binary for each in same_launches(standin, kernel[by_blocks], bundle.copy, x, x, n, 1)}
    assert len(binaries) >= 6


def test_each_model_gets_its_own_winners_and_others_the_first(standin, bundled, monkeypatch):
    winner, standin.names[1] = [0], "Another"
    kernel, tensors = tuned(winner), [standin.tensor(8, device=index) for index in range(2)]
    for x, winner[0] in zip(tensors, (128, 256), strict=True):
        kernel[by_blocks](x, x, 1024, 1)
    for name, blocks in (("Another", [8, 4]), ("A third", [8, 4])):
        monkeypatch.setenv("STANDIN_SECOND_NAME", name)
        bundle = bundled(
            ferrule.Example(kernel, meta(1), meta(1), 1024, 1, grid=by_blocks),
            targets=["sm_90", "sm_80"],
            name=name[-3:],
        )
        for x in tensors:
            bundle.copy(x, x, 1024, 1)
        assert [(each.device, each.grid[0]) for each in standin.take()] == list(enumerate(blocks))
    assert bundled.last.targets == ("Another (sm_90, 132 SMs)", "Stand-in GPU (sm_90, 132 SMs)", "sm_80")
    assert bundled.last.untuned == ("copy [n=1024] on sm_80",)


def test_pruning_holds_for_the_real_arguments(standin, bundled):
    def no_larger(configs, given, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= max(given["n"], 64)]

    kernel, x = tuned([256], prune_configs_by={"early_config_prune": no_larger}), standin.tensor(8)
    kernel[by_blocks](x, x, 1024, 1)
    bundle = bundled(ferrule.Example(kernel, x, x, 1024, 1, grid=by_blocks))
    for n in (2048, 192, 16):
        bundle.copy(x, x, n, 1)
    assert [each.grid[0] for each in standin.take()] == [8, 3, 1]


def test_with_no_winner_it_takes_the_first_config_that_compiles(standin, bundled, warnings_logged):
    kernel = ferrule.autotune([ferrule.Config({"BLOCK": block}) for block in (48, 128, 64)], ["n"])(scale)
    bundled(ferrule.Example(kernel, meta(8), 1024, 2.0, grid=by_blocks)).scale(standin.tensor(8), 1024, 2.0)
    assert standin.take()[0].grid[0] == 8
    assert warnings_logged() == ["Exported without a stored winner: scale [n=1024] on Stand-in GPU (sm_90, 132 SMs)."]


def test_branches_views_and_assertions_are_followed(standin, bundled):
    def run(x, backwards, repeats):
        assert repeats in (1, 2), "once or twice"
        rows = x.flatten(0, 1)[1:] if isinstance(x.size(0), int) and x.shape[0] > 2 else x[-1]
        for _ in range(repeats):
            scale[(rows.shape[0],)](rows.T if backwards else rows, 32 * rows.stride(0), 1 / x.shape[2] ** 0.5, 64)

    bundle = bundled(ferrule.Example(run, meta(4, 4, 16), False, 1))
    for shape, backwards, repeats in [((4, 4, 16), False, 1), ((2, 5, 8), True, 2), ((3, 2, 12), True, 2)]:
        assert len(same_launches(standin, run, bundle.run, standin.tensor(*shape), backwards, repeats)) == repeats
    with pytest.raises(ArgumentError, match="AssertionError: once or twice"):
        bundle.run(standin.tensor(4, 4, 16), False, 3)
    with pytest.raises(ArgumentError, match="x must be contiguous"):
        bundle.run(standin.tensor(4, 4, 16).transpose(0, 1), False, 1)
    with pytest.raises(ArgumentError, match="divides by zero"):
        bundle.run(standin.tensor(4, 4, 0), False, 1)
    assert not standin.take()


def test_bools_are_real_and_sets_can_be_searched(standin, bundled):
    def run(x, flag):
        if x.shape[1] not in {16, 64}:
            raise ValueError("another width")
        grid = (1 + (flag is True), 1 + (x.is_contiguous() is False))
        scale[grid](x.to(torch.float32).float().squeeze(0), 32, 1.0, x.shape[1])

    bundle = bundled(ferrule.Example(run, meta(4, 64), False))
    calls = [(standin.tensor(1, 16), True), (standin.tensor(64, 4).T, False)]
    assert [same_launches(standin, run, bundle.run, *call)[0].grid for call in calls] == [(2, 1, 1), (1, 2, 1)]
    with pytest.raises(ArgumentError, match="another width"):
        bundle.run(standin.tensor(4, 32), False)


@pytest.mark.versions
def test_questions_about_the_gpu_are_answered_for_the_target(standin, bundled, monkeypatch):
    def run(x):
        with torch.cuda.device(x.device):
            count = torch.cuda.get_device_properties("cuda").multi_processor_count
            scale[(count, torch.cuda.get_device_capability()[0], architecture())](x, 32, 1.0, 64)

    monkeypatch.setenv("STANDIN_SECOND_CAPABILITY", "80")
    bundle = bundled(ferrule.Example(run, meta(8)), targets=["sm_90", "sm_80"])
    for device in range(2):
        bundle.run(standin.tensor(8, device=device))
    assert [each.grid for each in standin.take()] == [(132, 9, 90), (132, 8, 80)]
    assert architecture() == 90
    architecture.cache_clear()


def test_work_on_real_tensors_is_refused_and_hooks_are_followed(standin, bundled):
    counter, hooked = standin.tensor(1), ferrule.jit(kernels.scale.fn)
    with pytest.raises(ExportError, match="it calls torch's zero_"):
        bundled({"run": ferrule.Example(lambda x: scale[(len(counter.zero_()),)](x, 32, 1.0, 64), meta(8))})

    def run(x):
        hooked[(counter.numel(),)](x, 32, 1.0, 64)

    hooked.add_pre_run_hook(lambda x, *args, **kwargs: scale[(5,)](x, 32, 0.0, 64))
    launches = same_launches(standin, run, bundled(ferrule.Example(run, meta(8))).run, standin.tensor(8))
    assert [each.grid[0] for each in launches] == [5, 1]


def test_one_name_is_one_function(standin, bundled):
    def launching(programs):
        return lambda x: scale[(programs,)](x, 32, 1.0, 64)

    def with_grid(grid):
        return ferrule.Example(scale, meta(8), 32, 1.0, 64, grid=grid)

    with pytest.raises(ExportError, match="The examples of 'run' have different functions"):
        bundled({"run": [ferrule.Example(launching(programs), meta(8)) for programs in (1, 2)]})
    with pytest.raises(ExportError, match="The examples of 'scale' have different grid functions"):
        bundled([with_grid(by_blocks), with_grid(lambda given: (given["n"],))])
    alike = [with_grid(lambda given: (given["n"],))]
    alike += [with_grid(lambda given: (given["n"],))]
    bundle = bundled({"run": [ferrule.Example(launching(3), meta(n)) for n in (8, 9)], "scale": alike})
    bundle.run(standin.tensor(8))
    bundle.scale(standin.tensor(8), 7, 1.0, 64)
    assert [each.grid[0] for each in standin.take()] == [3, 7]


def test_a_result_is_a_parameter_laid_out_as_in_python(standin, bundled):
    def run(x):
        out = torch.empty_like(x)
        copy[by_blocks](x, out, x.numel(), out.stride(0), 64)
        return x, out

    bundle = bundled(ferrule.Example(run, meta(16, 32)))
    for x in (
        standin.tensor(32, 48),
        standin.tensor(48, 33).T,
        standin.tensor(32, 96)[:, ::2],
        standin.tensor(48).expand(16, 48),
    ):
        out = run(x)[1]
        expected = standin.take()[0]
        bundle.run(x, out=out)
        assert standin.take()[0].parameters[:3] == expected.parameters[:3]
    x = standin.tensor(32, 48)
    for out, message in [
        (x[1:], r"out must have the shape \(x.shape\[0\], x.shape\[1\]\)"),
        (standin.tensor(48, 32).T, "strides"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            bundle.run(x, out)


def test_an_operators_result_reaches_a_kernel_only_where_python_lays_it_out_alike(standin, bundled):
    def run(x):
        scale[(1,)](ferrule.ops.neg(x), x.numel(), 2.0, 64)

    bundle = bundled(ferrule.Example(run, meta(4, 8)))
    with pytest.raises(ArgumentError, match="an operator's result that would not be row-major"):
        bundle.run(standin.tensor(8, 4).T)


def test_a_grid_is_a_formula_a_table_or_the_callers(standin, bundled):
    x, n, rows = standin.tensor(640), 640, 5
    bundle = bundled(
        {
            "formula": ferrule.Example(
                scale, x, n, 2.0, 64, grid=lambda given: (triton.cdiv(n, given["BLOCK"]), x.numel())
            ),
            "table": ferrule.Example(scale, x, n, 2.0, tl.constexpr(64), grid=lambda given: (rows,)),
            "callers": ferrule.Example(scale, x, n, 2.0, BLOCK=64, num_warps=2),
        }
    )
    bundle.formula(x[:9], 129, 2.0, 64)
    bundle.table(x, n, 3.0)
    bundle.callers(x, 7, 2.0, 64, 3, 2, 1)
    assert [(each.grid, each.block[0]) for each in standin.take()] == [
        ((3, 9, 1), 128),
        ((5, 1, 1), 128),
        ((3, 2, 1), 64),
    ]
    for arguments in ((x, n + 1, 3.0), (x[1:], n, 3.0)):
        with pytest.raises(
            ArgumentError, match=r"only the sizes and integers of its examples .* grid function reads 'rows'"
        ):
            bundle.table(*arguments)
    with pytest.raises(ArgumentError, match=r"grid\[1\] is 65536, past the device's limit of 65535"):
        bundle.callers(x, 7, 2.0, 64, 1, 65536, 1)


@pytest.mark.versions
def test_descriptors_without_tma_and_profile_scratch_are_as_tritons(standin, bundled, monkeypatch):
    standin.capabilities[1] = (8, 0)
    monkeypatch.setenv("STANDIN_SECOND_CAPABILITY", "80")
    standin.set_device(1)
    source, target = standin.tensor(20, 128, dtype=torch.float16, device=1)[:, :104], standin.tensor(104, device=1)
    describe = kernels.TensorDescriptor.from_tensor
    triton.jit(kernels.described.fn)[(4,)](describe(source, [16, 32], "nan"), 3, describe(target, [32]))
    [expected] = standin.take()
    bundled(kernels.exports[2]).described(source, 3, target)
    [found] = standin.take()
    assert (found.device, found.grid, found.parameters) == (1, expected.grid, expected.parameters)

    kernel, x = triton.jit(kernels.scale.fn), standin.tensor(8, device=1)
    real = triton.compiler.CompiledKernel.__init__

    def instrumented(self, *args):
        real(self, *args)
        self.metadata = self.metadata._replace(profile_scratch_size=96, profile_scratch_align=64)

    monkeypatch.setattr(triton.compiler.CompiledKernel, "__init__", instrumented)
    asked, memory = [], standin.tensor(1024, device=1)
    monkeypatch.setattr("ferrule.bundles.foreign.allocate", lambda size, device: asked.append(size) or memory)

    def by_triton(*arguments):
        triton.runtime._allocation.set_profile_allocator(lambda size, *_: asked.append(size) or memory)
        kernel[(3, 2)](*arguments, 64)
        triton.runtime._allocation.set_profile_allocator(None)

    bundle = bundled({"run": ferrule.Example(lambda *given: kernel[(3, 2)](*given, 64), x, 8, 2.0)})
    [launch] = same_launches(
        standin, functools.partial(contextvars.copy_context().run, by_triton), bundle.run, x, 8, 2.0
    )
    assert asked == [576, 576] and int.from_bytes(launch.parameters[-1], "little") == memory.data_ptr()


class Opaque(triton.KernelInterface):
    fn = scale

    def run(self, *args, **kwargs): ...


elsewhere = torch.empty(8)


@functools.cache
def kept_buffer():
    return torch.empty(8, device="cuda")


def looping(x, n):
    while n > 0:
        n -= 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x, n: scale[(1,)](x, n, math.sqrt(n), 64),
            r"n is given to float\(\) .* \(test_functions.py, line \d+\)",
        ),
        (lambda x, n: [scale[(1,)](x, n, 1.0, 64) for _ in range(n)] and None, "n is used as a count or an index"),
        (lambda x, n: scale[(1,)](x, {5: 1}[n], 1.0, 64), "n is used as a key"),
        (lambda x, n: scale[lambda given: (int(x.sum()),)](x, n, 1.0, 64), "it calls torch's sum"),
        (lambda x, n: x + 1, "it calls torch's add, and only Triton kernels run without PyTorch"),
        (lambda x, n: scale[(1,)](elsewhere, n, 1.0, 64), "x is a tensor from elsewhere"),
        (lambda x, n: n, "it returns a value of the type int"),
        (lambda x, n: scale[(1,)](x, 10**n, 1.0, 64), "n is an exponent"),
        (lambda x, n: scale[(1 + (type(n) is int),)](x, n, 1.0, 64), "something else on its example's numbers"),
        (lambda x, n: scale[(1,)](x, {"n6": 1}.get(f"n{n}", 2), 1.0, 64), r"n is turned into text.* line \d+\)"),
        (lambda x, n: scale[(len(str(x.shape)) // 99 + 1,)](x, n, 1.0, 64), r"x.shape\[0\] is turned into text"),
        (lambda x, n: scale[lambda given: (1 + ("6" in repr(given["n"])),)](x, n, 1.0, 64), "n is turned into text"),
        (lambda x, n: scale[(1 + ("nan" in f"{x}"),)](x, n, 1.0, 64), "is turned into text"),
        (lambda x, n: scale[(1,)](x, n, random.random(), 64), "something else on its example's numbers"),
        (lambda x, n: scale[(1,)](kept_buffer()[1:], n, 1.0, 64), "it keeps a new tensor from one call to the next"),
        (lambda x, n: torch.arange(4, device=x.device), "it calls torch's arange"),
        (lambda x, n: x.to(torch.float16), "it converts a torch.float32 tensor to torch.float16"),
        (lambda x, n: torch.cuda.get_device_name(), "it asks for the GPU's name"),
        (lambda x, n: kernels.scale.warmup(x, n, 1.0, 64, grid=(1,)), "it uses a kernel's `run` or `warmup`"),
        (lambda x, n: x.new_empty(n)[1:], "it returns part of a new tensor"),
        (lambda x, n: Opaque()[(1,)](x), "scale is wrapped in a Opaque, which has a `run` of its own"),
        (lambda x, n: scale[(n / 2,)](x, n, 1.0, 64), "has a float, where it needs integers"),
        (lambda x, n: scale[(1,)](x, n, 1.0, 48), "scale does not compile with BLOCK=48: .*power of 2"),
        (lambda x, n: scale[(1,)](x, n, 1.0), "missing the argument 'BLOCK'"),
        (lambda x, n: [scale[(1,)](x, 3, 1.0, 64) for _ in range(257)] and None, "257 launches .* limits of 256"),
        (looping, "branches on its arguments more than 100 times in a row"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_the_reason(function, reason, tmp_path):
    with pytest.raises(ExportError, match=f"^run cannot be exported: .*{reason}"):
        ferrule.export({"run": ferrule.Example(function, meta(8), 5)}, tmp_path / "bundle", targets="sm_90")
    assert not (tmp_path / "bundle").exists()


def test_text_serves_errors_logs_and_numbers_whose_value_is_asserted(standin, bundled, caplog):
    def run(x, n, width):
        logging.getLogger("mine").warning("%s of %s", n, x.shape)
        if width not in (64, 128):
            raise ValueError(f"{width} is too odd")
        scale[({"w0064": 3, "w0128": 5}[f"w{width:04}"],)](x, n, 1.0, 64)

    x = standin.tensor(8)
    bundle = bundled(ferrule.Example(run, x, 5, 64))
    assert "n of " in caplog.text
    assert [same_launches(standin, run, bundle.run, x, 7, width)[0].grid[0] for width in (64, 128)] == [3, 5]
    with pytest.raises(ArgumentError, match="ValueError: width is too odd"):
        bundle.run(x, 7, 65)


def test_a_comparison_is_true_or_false_itself(standin, bundled):
    def run(x, n, flag):
        is_even = n % 2 == 0
        match n > 100:
            case True:
                rows = 2
            case _:
                rows = 1
        scale[(1 + (is_even is True), rows, 1 + (flag is True))](x, n, 1.0, 64)

    x = standin.tensor(8)
    bundle = bundled(ferrule.Example(run, x, 5, False))
    grids = [
        same_launches(standin, run, bundle.run, x, *call)[0].grid for call in [(7, True), (6, False), (103, False)]
    ]
    assert grids == [(1, 1, 2), (2, 1, 1), (1, 2, 1)]


def test_a_kernels_grid_function_sees_real_bools(standin, bundled):
    def grid(given):
        return (1 + (given["stride"] is True),)

    x = standin.tensor(8)
    bundle = bundled(ferrule.Example(copy, x, x, 8, False, 64, grid=grid))
    bundle.copy(x, x, 8, True, 64)
    bundle.copy(x, x, 8, False, 64)
    assert [each.grid[0] for each in standin.take()] == [2, 1]


def test_other_threads_launch_while_one_traces(standin, bundled):
    x = standin.tensor(8)

    def run(given):
        thread = threading.Thread(target=lambda: scale[(9,)](x, 8, 1.0, 64))
        thread.start()
        thread.join()
        grids.extend(each.grid[0] for each in standin.take())
        scale[(1,)](given, 8, 1.0, 64)

    grids = []
    bundled(ferrule.Example(run, x)).run(x)
    assert set(grids) == {9} and [each.grid[0] for each in standin.take()] == [1]
    assert type(scale[(1,)]).__module__.startswith("ferrule.launch")


def test_each_descriptor_gets_its_own_map_however_many_are_remembered(standin, bundled):
    """Among 3,000 launches some must have both descriptors in one slot."""
    described, describe = ferrule.jit(kernels.described.fn), kernels.TensorDescriptor.from_tensor
    halves, sums, rng = standin.tensor(99, 256, dtype=torch.float16), standin.tensor(4096), random.Random(0)
    bundle = bundled(kernels.exports[2])
    for _ in range(3000):
        source, target = halves[rng.randrange(50) : rng.randrange(51, 99), :104], sums[4 * rng.randrange(900) :][:104]
        described[(4,)](describe(source, [16, 32], "nan"), 3, describe(target, [32]))
        bundle.described(source, 3, target)
    launches = standin.take()
    assert [each.parameters for each in launches[::2]] == [each.parameters for each in launches[1::2]]
