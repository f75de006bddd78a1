import contextlib
import gc
import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from ferrule.hardware.runtime import default_device
from ferrule.tune.timers import EventTimer

pytestmark = pytest.mark.gpu

N = 1_000_003


def blocks(*sizes):
    return [ferrule.Config({"BLOCK": size}) for size in sizes or (256, 1024, 4096)]


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def halve(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n, other=0)
    tl.store(x + at, values * 0.5, mask=at < n)
    tl.atomic_add(total, tl.sum(values))


def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * 2, mask=at < n)


def tuned(function, configs=None, **options):
    return ferrule.autotune(configs or blocks(), key=["n"], **options)(ferrule.jit(function))


def ones(n=N):
    return torch.ones(n, device="cuda"), torch.zeros(1, device="cuda")


@pytest.mark.parametrize("settings", [{}, {"snapshot_budget": 4 * N + 64}], ids=["compared here", "on the host"])
def test_a_tuning_call_has_the_effect_of_one_launch(settings, warnings_logged):
    kernel, (x, total) = tuned(halve), ones()
    with ferrule.settings(**settings), torch.inference_mode():
        kernel[grid](x, total, N)
    assert (x == 0.5).all()
    assert total.item() == N
    assert len(kernel.configs_timings) == 3
    assert not warnings_logged()


def test_a_pool_that_fills_the_gpu_is_not_tuned_on(warnings_logged):
    torch.cuda.empty_cache()
    kernel, total = tuned(halve), torch.zeros(1, device="cuda")
    pool = torch.ones(int(torch.cuda.mem_get_info()[0] * 0.8) // 4, device="cuda")
    with ferrule.settings(host_snapshot_budget="1GiB"):
        kernel[grid](pool, total, N)
    assert (pool[:N] == 0.5).all()
    assert not kernel.cache
    assert "snapshot_budget" in warnings_logged()[0]
    del pool
    torch.cuda.empty_cache()


@pytest.mark.parametrize("mode", ["tune", "background", "frozen", "deterministic"])
def test_first_call_with_150_mib_free(mode):
    kernel, (x, total) = tuned(halve), ones()
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (150 << 20), dtype=torch.uint8, device="cuda")
    with ferrule.settings(mode=mode):
        kernel[grid](x, total, N)
    del ballast
    torch.cuda.empty_cache()
    assert total.item() == N
    assert not kernel.cache
    kernel[grid](x, total, N)
    assert kernel.cache


def test_the_allocators_cap_leaves_a_call_untuned(run_python):
    program = """
        import torch
        from tests.gpu.test_tuning import grid, halve, ones, tuned

        kernel, (x, total) = tuned(halve), ones(16 << 20)
        torch.cuda.set_per_process_memory_fraction((106 << 20) / torch.cuda.mem_get_info()[1])
        kernel[grid](x, total, x.numel())
        print(x.min().item(), x.max().item(), bool(kernel.cache))
    """
    assert run_python(program).stdout.split() == ["0.5", "0.5", "False"]


@contextlib.contextmanager
def meanwhile(work):
    """Runs `work(stop)` on another thread and stream. It sets `stop.ready` once it is under way."""
    stop, stream = threading.Event(), torch.cuda.Stream()
    stop.ready = threading.Event()
    torch.cuda.synchronize()

    def run():
        with torch.cuda.stream(stream):
            return work(stop)

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(run)
        try:
            assert stop.ready.wait(30)
            yield outcome
        finally:
            stop.set()
    torch.cuda.synchronize()


def test_another_streams_writes_to_the_next_row_survive(warnings_logged):
    kernel, pool, total = tuned(halve), torch.ones(2, N, device="cuda"), torch.zeros(1, device="cuda")

    def count(stop):
        for writes in itertools.count(1):
            pool[1].add_(1)
            stop.ready.set()
            if stop.wait(0.001):
                return writes

    with meanwhile(count) as writes:
        kernel[grid](pool[0], total, N)
    assert (pool[0] == 0.5).all() and (pool[1] == 1 + writes.result()).all() and kernel.cache and not warnings_logged()


@pytest.mark.parametrize("capture_mode", ["thread_local", "global"])
@pytest.mark.parametrize("what", ["configs", "back ends"])
def test_a_capture_survives_another_threads_tuning(capture_mode, what, warnings_logged):
    kernel, (x, total), counter, graph = tuned(halve), ones(), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()

    @ferrule.dispatch(race=True)
    def halved(x): ...

    halved.register("mul")(lambda x: x.mul_(0.5))
    halved.register("div")(lambda x: x.div_(2))

    def capture(stop):
        with torch.cuda.graph(graph, capture_error_mode=capture_mode):
            counter.add_(1)
            stop.ready.set()
            stop.wait()
            counter.add_(1)

    with meanwhile(capture) as captured:
        kernel[grid](x, total, N) if what == "configs" else halved(x)
    captured.result()
    graph.replay()
    assert counter.item() == 2 and (x == 0.5).all() and not warnings_logged()
    assert kernel.cache if what == "configs" else halved.explain(x).reason == "the winner of a race"


def test_a_graph_outlives_its_kernel_and_a_capture_survives_the_collector():
    x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):  # more than the launcher remembers
            ferrule.jit(double)[(1,)](x, x, 64, 64)
            gc.collect(1)
        gc.collect()
    graph.replay()
    assert (x == 2**20).all()


def test_a_config_that_overruns_its_allocation_is_rejected_and_harms_nothing(warnings_logged):
    def unmasked(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, mask=at < n, other=1) * 2)

    n = 4096 * 99 + 128
    kernel, x = tuned(unmasked, blocks(32, 64, 4096)), torch.ones(n, device="cuda")
    out, *neighbours = (torch.zeros(n // size, device="cuda") for size in (1, *[1, 64] * 8))
    kernel[grid](x, out, n)
    assert (out == 2).all() and not any(each.any() for each in neighbours)
    assert "BLOCK=4096" in warnings_logged()[0] and "the memory after out" in warnings_logged()[0]


def test_pinned_memory_is_written_once():
    x, total = torch.ones(5000).pin_memory(), torch.zeros(1, device="cuda")
    (kernel := tuned(halve))[grid](x, total, 5000)
    assert total.item() == 5000 and (x == 0.5).all() and kernel.cache


@pytest.mark.parametrize("mode", ["tune", "background", "frozen", "deterministic"])
def test_first_call_inside_graph_capture(mode):
    kernel, (x, total), graph = tuned(halve), ones(), torch.cuda.CUDAGraph()
    with ferrule.settings(mode=mode), torch.cuda.graph(graph):
        kernel[grid](x, total, N)
    assert not kernel.cache
    graph.replay()
    graph.replay()
    assert (x == 0.25).all()
    kernel[grid](x, total, N)
    assert kernel.cache
    assert (x == 0.125).all()


def test_the_fastest_config_leaves_a_tail_unwritten(warnings_logged):
    def short(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = at < (n // BLOCK * BLOCK if BLOCK == 2048 else n)
        tl.store(out + at, tl.load(x + at, mask=inside) * 2, mask=inside)

    kernel, x = tuned(short, blocks(16, 32, 2048)), torch.randn(N, device="cuda")
    kernel[grid](x, x * 2, N)
    assert kernel.best_config.kwargs["BLOCK"] != 2048
    assert "unwritten" in warnings_logged()[0]


def test_the_fastest_config_races(warnings_logged):
    def count(x, out, n, BLOCK: tl.constexpr, ATOMIC: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        part = tl.sum(tl.load(x + at, mask=at < n, other=0))
        if ATOMIC:
            tl.atomic_add(out, part)
        else:
            tl.store(out, tl.load(out) + part)

    choices = [(32, True), (64, True), (2048, False)]
    kernel = tuned(count, [ferrule.Config({"BLOCK": block, "ATOMIC": atomic}) for block, atomic in choices])
    x, total = ones()
    kernel[grid](x, total, N)
    assert total.item() == N
    assert "rejected" in warnings_logged()[0]


def test_partial_sums_and_random_numbers_raise_no_alarm(warnings_logged):
    def partial(x, sums, noise, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at, mask=at < n, other=0)))
        tl.store(noise + at, tl.rand(tl.program_id(0), tl.arange(0, BLOCK)), mask=at < n)

    x, sums = torch.rand(N, device="cuda"), torch.zeros(4096, device="cuda")
    tuned(partial)[grid](x, sums, torch.empty_like(x), N)
    torch.testing.assert_close(sums.sum(), x.sum())
    assert not warnings_logged()


def test_configs_that_fail_leave_no_memory_behind():
    def product(a, out, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 32)
        at = tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK, BLOCK], tl.float32)
        for step in range(n):
            tile = tl.load(a + step + at[:, None] * BLOCK + at[None, :])
            total += tl.dot(tile, tl.load(a + at[:, None] * BLOCK + at[None, :]))
        tl.store(out, tl.max(total))

    kernel = tuned(product, [*blocks(16, 32), ferrule.Config({"BLOCK": 128}, num_warps=8, num_stages=9)], verify=False)
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        kernel[(1,)](*ones(), 4)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()
    assert kernel.best_config.kwargs["BLOCK"] == 16


def test_hooks_that_shape_descriptors():
    def shape_blocks(arguments):
        for name in ("source", "target"):
            arguments[name].block_shape = [arguments["ROWS"], 64]

    @ferrule.autotune([ferrule.Config({"ROWS": rows}, pre_hook=shape_blocks) for rows in (16, 64)], key=[])
    @ferrule.jit
    def increment(source, target, ROWS: tl.constexpr):
        row = tl.program_id(0) * ROWS
        target.store([row, 0], source.load([row, 0]) + 1)

    x = torch.zeros(4096, 64, device="cuda")
    for calls in (1, 2):
        increment[lambda meta: (4096 // meta["ROWS"],)](*(TensorDescriptor.from_tensor(x, [8, 64]) for _ in range(2)))
        assert (x == calls).all()


def test_host_delay_stays_out_of_the_figures():
    kernel, x = ferrule.jit(double), torch.ones(256, device="cuda")
    timer = EventTimer(default_device())

    def launch(delay):
        until = time.perf_counter() + delay
        while time.perf_counter() < until:
            pass
        kernel[(1,)](x, x, 0, BLOCK=256)

    launch(0)
    prompt, late = (statistics.median(timer.time([(int, lambda d=delay: launch(d))] * 15)) for delay in (0, 300e-6))
    assert late < prompt + 100  # microseconds, of the 300 that the host dawdled


def test_a_config_that_faults_is_skipped_by_the_next_process(run_python):
    program = """
        import torch, triton.language as tl, ferrule

        @ferrule.autotune([ferrule.Config({"FAR": far}) for far in (0, 2**44, 1)], key=[])
        @ferrule.jit
        def poke(out, FAR: tl.constexpr):
            tl.store(out + FAR // 2, 1.0)

        out = torch.zeros(4, device="cuda")
        poke[(1,)](out)
        print(out.sum().item())
    """
    first, second = run_python(program, check=False), run_python(program)
    assert f"the config FAR={2**44} num_warps=4 num_stages=3 caused a device fault" in first.stderr
    assert str(2**44) in second.stderr
    assert second.stdout.strip() == "1.0"


def test_background_mode_converges_with_every_call_right():
    kernel, x = tuned(halve, blocks(16, 1024, 2048), strategy="log"), torch.empty(N, device="cuda")
    give_up = time.monotonic() + 60
    with ferrule.settings(mode="background"):
        for call in range(1_000_000):
            n, total = N - call % 48, torch.zeros(1, device="cuda")
            kernel[grid](x.fill_(1), total, n)
            assert total.item() == n
            assert x.sum().item() == N - n / 2
            if kernel.cache or time.monotonic() > give_up:
                break
    assert [config.kwargs["BLOCK"] for config in kernel.cache.values()] in ([1024], [2048])


doubler = tuned(double)
with_heuristics = ferrule.heuristics({"n": lambda arguments: arguments["x"].numel()})(tuned(double))


@pytest.mark.parametrize("outer", ["tuner", "heuristics"])
def test_torch_compile_uses_the_stored_winner(outer):
    from torch._inductor.utils import run_and_get_code

    def model(x):
        out = torch.empty_like(x)
        blocks_needed = lambda meta: (ferrule.cdiv(N, meta["BLOCK"]),)  # noqa: E731
        doubler[blocks_needed](x, out, N) if outer == "tuner" else with_heuristics[blocks_needed](x, out)
        return out + 1

    x = torch.randn(N, device="cuda")
    model(x)
    winner = (doubler if outer == "tuner" else with_heuristics.fn).best_config.kwargs["BLOCK"]
    torch._dynamo.reset()
    result, [code] = run_and_get_code(torch.compile(model, fullgraph=True), x)
    assert torch.equal(result, x * 2 + 1)
    assert [size for size in (256, 1024, 4096) if f"'BLOCK': {size}" in code] == [winner]


def bump(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)


def bump_through_descriptor(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * 256
    x.store([at], x.load([at]) + 1)


pruned_bump = tuned(bump, prune_configs_by={"early_config_prune": lambda configs, arguments, **_: configs[1:]})
descriptor_bump = tuned(bump_through_descriptor)


@pytest.mark.parametrize("kind", ["pruned", "descriptor"])
def test_a_first_call_under_torch_compile_has_the_effect_of_one_launch(kind):
    def model(x):
        if kind == "pruned":
            pruned_bump[lambda meta: (ferrule.cdiv(4096, meta["BLOCK"]),)](x, 4096)
        else:
            descriptor_bump[(16,)](TensorDescriptor.from_tensor(x, [256]), 4096)

    torch._dynamo.reset()
    torch.compile(model, fullgraph=True)(x := torch.zeros(4096, device="cuda"))
    assert (x == 1).all()


def test_wrap_triton_and_patched_kernels_under_torch_compile():
    stock = triton.autotune(blocks(), key=["n"])(triton.jit(double))

    @torch.library.triton_op("ferrule_tests::quadruple", mutates_args=())
    def quadruple(x: torch.Tensor) -> torch.Tensor:
        middle, out = torch.empty_like(x), torch.empty_like(x)
        torch.library.wrap_triton(doubler)[grid](x, middle, x.numel())
        torch.library.wrap_triton(stock)[grid](middle, out, x.numel())
        return out

    x = torch.randn(5000, device="cuda")
    with ferrule.patch():
        assert torch.equal(torch.compile(quadruple, fullgraph=True)(x), x * 4)
        assert torch.equal(quadruple(x), x * 4)
