"""The disk cache of schedules. Resetting Dynamo stands for a new process."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ferrule
from benchmarks import fusion_cases
from ferrule.fusion import graph_cache, plain_data
from ferrule.torch_api import aot, graph_keys
from tests.fusion import programs
from tests.fusion.test_running import gradients, in_pieces
from tests.ops.selection import some


@pytest.fixture
def is_hit(monkeypatch):
    """Captures a function anew, compares it with eager, and tells whether nothing was traced."""
    traces, trace = [], aot.trace
    monkeypatch.setattr(aot, "trace", lambda *args: traces.append(args) or trace(*args))

    def call(function, *inputs):
        torch.compiler.reset()
        traces.clear()
        fused = ferrule.fuse(function)
        assert_close(*(fusion_cases.values_and_gradients(each, inputs) for each in (fused, function)))
        return not traces

    return call


@pytest.mark.parametrize(("version", "advice"), [("", "ferrule[cpu]"), ("1.0", "Upgrade")])
def test_without_halide_the_cpu_is_left_to_pytorch_until_it_is_installed(monkeypatch, warnings_logged, version, advice):
    def kinds():
        torch.compiler.reset()
        with ferrule.settings(cpu_backend="auto"):
            return {step.kind for step in ferrule.fuse(lambda x: x.exp() * 2).explain(torch.ones(3)).forward}

    pytest.importorskip("halide")
    with monkeypatch.context() as patch:
        patch.setattr("ferrule.codegen.cpu.machine_code._halide_version", lambda: version)
        patch.setattr(graph_cache, "distributions", lambda name: [SimpleNamespace(version=version)] * bool(version))
        assert kinds() == {"torch"} and advice in warnings_logged()[0]
    assert kinds() == {"generated"}


def test_a_second_process_schedules_only_a_backward_that_is_new(captures):
    for used, scheduled in [((0,), 3), ((0,), 0), ((1,), 1), ((1,), 0), ((0, 1, 2), 0)]:
        torch.compiler.reset()
        captures.clear()
        fused, rows = ferrule.fuse(in_pieces), 3 + len(used) + scheduled
        assert_close(gradients(fused, used, rows), gradients(in_pieces, used, rows), equal_nan=True)
        assert len(captures) == scheduled
    assert "tanh_backward" not in str(explanation := fused.explain(*torch.rand(2, 3, 4).requires_grad_()))
    assert explanation.backward


@pytest.mark.parametrize("seed", some(range(100), 1, "cached programs"))
def test_a_random_program_with_unused_outputs(seed):
    sizes = [(3, 4, 6), (5, 7, 8)]
    source = programs.source_for(seed, sizes)
    calls = ferrule.fuse(programs.function_of(source)), programs.function_of(source, ferrule.ops.dropout)
    for used, each in zip((0, -1), sizes, strict=True):  # the second backward is made from the cached graphs
        torch.compiler.reset()
        inputs = programs.inputs_for(seed, each, torch.float64)
        outputs = [programs.seeded(call)(*inputs)[used] for call in calls]
        assert_close(*outputs, equal_nan=True, msg=source, rtol=1e-4, atol=1e-4)
        if outputs[1].requires_grad:
            found = [torch.autograd.grad(x.sin().sum(), inputs, allow_unused=True) for x in outputs]
            assert_close(*found, equal_nan=True, msg=lambda text: f"{text}\n{source}", rtol=1e-4, atol=1e-4)


def test_what_changes_a_trace_is_a_miss(is_hit):
    def project(x):
        return x @ x.t() * factor

    factor, x = 2, torch.rand(3, 4)
    assert not is_hit(project, x) and is_hit(project, torch.rand(5, 6))
    assert not is_hit(project, x.double()) and not is_hit(project, x.clone().requires_grad_())
    with torch.autocast("cpu", torch.bfloat16):
        assert not is_hit(project, x)
    with ferrule.settings(batch_invariant=True):
        assert not is_hit(project, x)
    with ferrule.settings(disable_caches=True):
        assert not is_hit(project, x) and not is_hit(project, x)
    factor = -0.0
    assert not is_hit(project, x)


def test_an_inner_autocast_follows_the_outer_dtype():
    def project(x):
        with torch.autocast("cpu"):
            return x @ x

    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype, enabled=False):
            assert ferrule.fuse(project)(torch.ones(2, 2)).dtype == dtype


def test_the_current_gpu_is_in_the_key(monkeypatch):
    def as_rank(rank):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "current_device", lambda: rank)
            return graph_keys._global_state()

    assert as_rank(0) == as_rank(0) != as_rank(1)


def test_the_guards_of_the_first_trace_hold_for_a_hit(monkeypatch):
    def lengths(function, *counts):
        return [function(torch.ones(each)).tolist() for each in counts]

    # A decomposition may branch on sizes, which Dynamo's graph does not show.
    table = {torch.ops.aten.cumsum.default: lambda x, dim: x.new_full((1,), 1 if x.shape[0] > 4 else 0)}
    monkeypatch.setattr("ferrule.fusion.decompositions.table", lambda: table)
    for counts in ([3], [2, 5], [6, 4]):
        torch.compiler.reset()
        assert lengths(ferrule.fuse(lambda x: x.cumsum(0)), *counts) == [[int(each > 4)] for each in counts]


def test_a_custom_operator_is_never_cached(is_hit):
    @torch.library.custom_op("cache_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    assert not any(is_hit(lambda x: twice(x), torch.ones(2)) for _ in range(2))


def test_damage_and_a_folder_that_cannot_be_made_are_misses(is_hit, cache_dir, tmp_path):
    def function(x):
        return F.relu(x) + 0.25

    is_hit(function, x := torch.ones(2))
    [file] = (cache_dir / "graphs").iterdir()
    file.write_text(file.read_text().replace("0.25", "0.75"))
    assert not is_hit(function, x) and is_hit(function, x)
    with ferrule.settings(cache_dir=file):
        assert not is_hit(function, x)


@pytest.mark.parametrize("code", ["open({!r}, 'w').close()", "torch.save(1, {!r})", "(math := torch).sym_not(1)"])
def test_stored_guards_run_no_code(is_hit, monkeypatch, tmp_path, code):
    def function(x):
        return x.cumsum(0)

    monkeypatch.setattr(graph_keys.Sizes, "guards", lambda _: f"not {code.format(str(tmp_path / 'made'))}")
    assert not any(is_hit(function, torch.ones(2)) for _ in range(2)) and not (tmp_path / "made").exists()


def test_the_oldest_files_are_dropped(is_hit, cache_dir, monkeypatch):
    monkeypatch.setattr(graph_cache, "MOST_FILES", 2)
    for rank in (1, 2, 3):
        is_hit(lambda x: x.cumsum(0), torch.ones([2] * rank))
    assert len(list((cache_dir / "graphs").iterdir())) == 1


def test_plain_data_names_no_other_function():
    value = [(-0.0, float("inf"), 1, True), {"a": torch.bfloat16}, torch.ops.aten.add.Tensor, torch.device("cuda:1")]
    assert repr(plain_data.decode(json.loads(json.dumps(plain_data.encode(value))))) == repr(value)
    with pytest.raises(plain_data.Unencodable):
        plain_data.encode(print)
    with pytest.raises(ValueError, match="unknown data"):
        plain_data.decode(["record", "builtins", "print"])
