"""Without a GPU, Dynamo recognizes kernels only once it is told that Triton is usable."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import wrap_triton
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from ferrule.kernel import inductor
from tests.kernel.helpers import BLOCKS, Bench, add_one, add_step, configs, launch, tuned

pytestmark = pytest.mark.versions


@pytest.fixture(autouse=True)
def dynamo(monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def kernels_in(graph):
    return [kernel_side_table.get_kernel(n.kwargs["kernel_idx"]) for n in graph.graph.nodes if "kernel_idx" in n.kwargs]


def blocks_in(graph):
    """For each launch in the graph, the blocks that Inductor would be given to choose from."""
    return [tuple(config.kwargs["BLOCK"] for config in getattr(kernel, "configs", ())) for kernel in kernels_in(graph)]


class Recorder:
    def __init__(self):
        self.blocks = []

    def __call__(self, graph, inputs):
        self.blocks += blocks_in(graph)
        return graph


def caller(kernel, cdiv=ferrule.cdiv, **kwargs):
    def call(x):
        y, n = x * 2, x.numel()
        kernel[lambda meta: (cdiv(n, meta["BLOCK"]),)](y, n, **kwargs)
        return y

    return call


def traced(function, n=100, **options):
    compiled = torch.compile(function, backend=(recorder := Recorder()), **{"fullgraph": True, **options})
    assert compiled(torch.ones(n)).tolist() == [3] * n
    return recorder.blocks


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_plain_kernel_is_traced(api, dynamic):
    assert traced(caller(api.jit(add_one), api.cdiv, BLOCK=32), dynamic=dynamic) == [()]


def test_host_math_does_not_tie_a_graph_to_one_size(api):
    kernel = api.jit(add_one)

    def call(x):
        y = x * 2
        kernel[(api.cdiv(y.numel(), 32),)](y, y.numel(), 32)
        return y, api.next_power_of_2(y.numel())

    compiled = torch.compile(call, backend=(recorder := Recorder()), fullgraph=True, dynamic=True)
    for n, power in [(100, 128), (50, 64), (300, 512)]:
        y, size = compiled(torch.ones(n))
        assert y.tolist() == [3] * n and size == power
    assert len(recorder.blocks) == 1


def test_without_a_winner_every_config_is_traced(api):
    assert traced(caller(api.autotune(configs(), ["n"])(api.jit(add_one)))) == [BLOCKS]


def test_a_stored_winner_is_the_only_config_traced(make):
    launch(make(bench := Bench()), bench)
    kernel = make(bench)
    assert traced(caller(kernel)) == [(32,)]
    assert len(kernel.configs) == len(bench.timed) == 3


@pytest.mark.parametrize("order", ["heuristics outside", "heuristics inside"])
def test_a_winner_is_found_through_heuristics_and_pruning(api, order):
    def build():
        rule = api.heuristics({"STEP": lambda args: args["n"] // 100})
        pruning = {"early_config_prune": lambda found, args, **_: found[1:]}
        tune = api.autotune(configs(), ["n"], pruning, do_bench=bench)
        return rule(tune(api.jit(add_step))) if "outside" in order else tune(rule(api.jit(add_step)))

    bench = Bench(64)
    launch(build(), bench)
    assert traced(caller(build())) == [(64,)]


def test_a_symbolic_key_is_left_to_inductor():
    kernel = ferrule.autotune(configs(), ["n"])(ferrule.jit(add_one))
    launch(kernel, Bench())
    assert traced(caller(kernel), dynamic=True) == [BLOCKS]


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_is_told_what_its_trials_must_not_write(dynamic):
    kernel, seen = ferrule.autotune(configs(), ["n"])(ferrule.jit(add_one)), []
    backend = lambda graph, inputs: seen.extend(kernels_in(graph)) or graph  # noqa: E731
    result = torch.compile(caller(kernel), backend=backend, fullgraph=True, dynamic=dynamic)(torch.ones(100))
    assert result.tolist() == [3] * 100
    assert [each.restore_value for each in seen] == [kernel.arg_names[:1]] and kernel.restore_value == []


def given_to_inductor(function, *inputs, **options):
    seen = []
    torch.compile(function, backend=lambda graph, _: seen.extend(kernels_in(graph)) or graph, **options)(*inputs)
    [kernel] = seen
    return [config.kwargs["BLOCK"] for config in kernel.configs], kernel.restore_value


@pytest.mark.parametrize("rebuilt_for", ["pruning", "heuristics"])
def test_a_tuner_that_torch_rebuilds_keeps_its_trials_off_the_callers_tensors(rebuilt_for):
    if rebuilt_for == "pruning":
        kernel = ferrule.autotune(configs(), ["n"], {"early_config_prune": lambda found, args, **_: found[:]})
        kernel = kernel(ferrule.jit(add_one))
    else:
        kernel = ferrule.autotune(configs(), ["n"])(ferrule.heuristics({"STEP": lambda _: 1})(ferrule.jit(add_step)))
    assert given_to_inductor(caller(kernel), torch.ones(100), fullgraph=True) == ([*BLOCKS], kernel.arg_names[:1])


def add_through_descriptor(x, n, BLOCK: tl.constexpr):
    x.store([0], x.load([0]) + 1)


def add_through_tuple(x, n, BLOCK: tl.constexpr):
    tl.store(x[0], tl.load(x[0]) + 1)


@pytest.mark.parametrize("holder", ["descriptor", "tuple"])
def test_inductor_times_nothing_that_it_cannot_clone(holder):
    function = add_through_descriptor if holder == "descriptor" else add_through_tuple
    kernel, seen = ferrule.autotune(configs(), ["n"])(ferrule.jit(function)), []
    tracer = SimpleNamespace(init_variable=lambda variable, kernel, index, grid: setattr(variable, "kernel", kernel))
    x = TensorDescriptor.from_tensor(torch.ones(16), [16]) if holder == "descriptor" else (torch.ones(16),)
    variable = SimpleNamespace(kernel=kernel, grid=(1,))
    inductor._trace(
        lambda _, variable, *rest: seen.extend(variable.kernel.configs), tracer, variable, (x, 16), {}, None
    )
    assert [config.kwargs["BLOCK"] for config in seen] == [16]


@pytest.mark.parametrize("mode", ["tune", "frozen", "deterministic"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rejected_config_is_not_traced(mode, dynamic):
    kernel = ferrule.autotune(configs()[::-1], ["n"])(ferrule.jit(add_one))
    kernel[lambda meta: (meta["n"] // meta["BLOCK"],)](torch.ones(96), 96)  # blocks of 64 leave a tail
    with ferrule.settings(mode=mode):
        [(block,)] = traced(caller(kernel), dynamic=dynamic)
    assert block != 64


def test_a_graph_is_traced_again_when_its_config_is_rejected():
    kernel = ferrule.autotune(configs(), ["n"], strategy="log", do_bench=(bench := Bench(64)))(ferrule.jit(add_one))

    def eagerly(n):  # blocks that do not divide n leave a tail
        kernel[lambda meta: (bench.grid(meta), (n // meta["BLOCK"],))[1]](torch.ones(n), n)

    eagerly(128)
    compiled = torch.compile(caller(kernel), backend=(recorder := Recorder()), fullgraph=True, dynamic=False)
    for n in (256, 512, 32 * 33, 32 * 65):
        compiled(torch.ones(100))
        eagerly(n)
    assert recorder.blocks[0] == (64,) and len(recorder.blocks) == 2 and 64 not in recorder.blocks[1]


def test_deterministic_mode_traces_the_first_config():
    with ferrule.settings(mode="deterministic"):
        assert traced(caller(tuned(None)), dynamic=True) == [(16,)]


def test_frozen_mode_reports_a_miss_while_tracing():
    with ferrule.settings(mode="frozen", on_miss="raise"), pytest.raises(Exception, match="no stored winner for n=100"):
        traced(caller(tuned(None)))


@pytest.mark.filterwarnings("error:(?s).*ferrule")
@pytest.mark.parametrize("heuristics", [False, True])
def test_a_kernel_that_dynamo_refuses_runs_after_the_graph_break(api, heuristics):
    seen = []
    hooked = configs(pre_hook=lambda args: seen.append(args["BLOCK"]))
    kernel = api.autotune(hooked, ["n"])(api.jit(add_step if heuristics else add_one))
    kernel = api.heuristics({"STEP": lambda _: 1})(kernel) if heuristics else kernel
    assert traced(caller(kernel), fullgraph=False) == []
    assert set(seen) == set(BLOCKS)


def test_launches_on_both_sides_of_a_graph_break_are_traced(api):
    call = caller(api.jit(add_one), BLOCK=16)

    def twice(x):
        y = call(x * 0)
        torch._dynamo.graph_break()
        return call(y)

    assert traced(twice, fullgraph=False) == [(), ()]


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_wrap_triton_traces_the_winner(make, mode):
    launch(make(bench := Bench()), bench)
    graph = make_fx(caller(wrap_triton(make(bench))), tracing_mode=mode)(torch.ones(100))
    assert blocks_in(graph) == [(32,)] and graph(torch.ones(100)).tolist() == [3] * 100


def test_wrap_triton_called_eagerly_registers_one_kernel():
    launch(kernel := tuned(bench := Bench()), bench)
    caller(wrap_triton(kernel))(torch.ones(100))
    registered = len(kernel_side_table.id_to_kernel)
    assert caller(wrap_triton(kernel))(torch.ones(100)).tolist() == [3] * 100
    assert len(kernel_side_table.id_to_kernel) == registered


def test_a_triton_op_is_narrowed_on_its_way_through_aot_autograd(standin):
    launch(kernel := tuned(bench := Bench()), bench)

    @torch.library.triton_op("ferrule_tests::add_one", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return caller(wrap_triton(kernel))(x)

    backend = aot_autograd(fw_compiler=(recorder := Recorder()))
    assert torch.compile(operator, backend=backend, fullgraph=True)(torch.ones(100)).tolist() == [3] * 100
    assert recorder.blocks == [(32,)]


def test_fake_gpu_tensors_get_the_gpus_winner_and_launch_nothing(standin):
    launch(kernel := tuned(bench := Bench(16)), bench)
    bench.best = 64
    kernel[bench.grid](standin.tensor(100), 100)
    standin.take()
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(100, device="cuda:0")
    graph = make_fx(lambda x: wrap_triton(tuned(bench))[(2,)](x, 100), tracing_mode="fake")(x)
    assert blocks_in(graph) == [(64,)] and not standin.take()


def test_tritons_own_tuners_are_left_alone():
    launch(kernel := tuned(bench := Bench()), bench)
    for tuner, expected in [(kernel, (32,)), (tuned(bench, autotune=triton.autotune), BLOCKS)]:
        graph = make_fx(caller(wrap_triton(tuner)), tracing_mode="fake")(torch.ones(100))
        assert blocks_in(graph) == [expected]
