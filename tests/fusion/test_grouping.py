"""Which work shares a kernel, and what those kernels read and compute."""

import functools
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ferrule
from benchmarks import fusion_cases, fusion_patterns
from ferrule.codegen.rows import planner, tiling
from ferrule.fusion import matmul_race
from tests.launch.helpers import library_calls, python_calls
from tests.ops.selection import some
from tests.targets import collecting

from . import scenarios


@pytest.fixture(autouse=True)
def _as_on_a_gpu():
    with scenarios.as_on_a_gpu():
        yield


@pytest.mark.parametrize("scenario", some(scenarios.SCENARIOS, 4, "scenarios"))
def test_a_scenario(scenario):
    scenario("cpu")


def launches_of(function, inputs):
    """For one SM, so that partial sums are few."""
    with collecting("sm_90") as launches, mock.patch.object(planner, "processors_of", lambda device: 1):
        outputs = [x for x in fusion_cases.outputs_of(ferrule.fuse(function), inputs) if x.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])
    return launches


@pytest.mark.parametrize("function", some(fusion_cases.CASES, 2, "passes"))
def test_a_models_function_is_one_pass_each_way_with_nothing_wide_stored(function, monkeypatch):
    monkeypatch.setattr("ferrule.ops.indexed_reference.check_range", lambda *_: None)  # no kernel writes the labels
    inputs, large = fusion_cases.inputs_of(function, 40, fusion_cases.CASES[function].width, torch.bfloat16), []
    for launch in launches_of(function, inputs):
        tensors = [x for x in launch.args if isinstance(x, torch.Tensor) and 2 * x.numel() >= inputs[0].numel()]
        assert all(each.itemsize <= 2 for each in tensors), launch.kernel
        large += [launch.kernel.fn.__name__] * (bool(tensors) and "gather" not in launch.kernel.fn.__name__)
    assert len(large) == (2 if inputs[0].requires_grad else 1), large


def test_a_squares_backward_takes_no_general_power():
    [_, backward] = launches_of(lambda x: x.pow(2), [torch.ones(64, requires_grad=True)])
    assert not re.search("ex2|lg2", backward.compile("sm_90").asm["ptx"])


def test_a_table_is_read_in_vectors_and_its_indices_are_checked():
    inputs = fusion_patterns.inputs_of([fusion_patterns.IDS, (12, 256), (4, 256), (256,)], "cpu")
    with collecting("sm_90") as launches:
        ferrule.fuse(fusion_patterns.embedding_and_norm)(*inputs)
    [ptx] = (each.compile("sm_90").asm["ptx"] for each in launches)
    assert "__assertfail" in ptx and "ld.global.b16" not in ptx


def test_a_program_sums_whole_columns_when_there_are_many_batches(monkeypatch):
    monkeypatch.setattr(planner, "processors_of", lambda device: 1)
    inputs = scenarios.randn("cpu", (4, 3, tiling.TILE + 8), (4, 3), dtype=torch.bfloat16)
    fusion_cases.check(fusion_cases.mixed_experts, ferrule.fuse(fusion_cases.mixed_experts), inputs)


@pytest.mark.parametrize(("width", "block"), [(600, 128), (700, 256)])
def test_a_row_is_held_in_chunks_where_one_block_would_idle(width, block, monkeypatch):
    def normalized(x, weight):
        return F.layer_norm(x.softmax(-1) - x.amin(-1, True), weight.shape, weight, eps=1e-9)

    monkeypatch.setattr(tiling, "LARGE", 1)
    inputs = scenarios.randn("cpu", (3, width), (width,))
    fusion_cases.check(normalized, ferrule.fuse(normalized), inputs)
    assert {each.named("BLOCK") for each in launches_of(normalized, inputs)[:2]} == {block}


def test_a_biass_gradient_is_summed_where_its_rows_are_made():
    explanation = scenarios.checked(fusion_patterns.gelu_of_linear, scenarios.randn("cpu", (2, 3, 4), (5, 4), (5,)))
    assert [step.operators[-1] for step in explanation.backward if step.kind == "generated"] == ["sum"]


def test_log_probabilities_are_computed_only_where_they_are_picked():
    inputs = [torch.randn(3, 8), torch.tensor([[7], [0], [2]])]
    explanation = scenarios.checked(lambda logits, labels: logits.log_softmax(-1).gather(-1, labels), inputs)
    assert scenarios.kinds(explanation.forward) == ["generated"]


def test_new_sizes_of_a_cat_and_a_lookup_need_no_python():
    fused = ferrule.fuse(lambda x, table, ids: torch.cat([x * 2, F.embedding(ids, table) + x], -1))
    for rows in (3, 5, 6, 7):
        x, table, ids = torch.ones(rows, 2, 32), torch.ones(4, 32), torch.zeros(rows, 2, dtype=torch.int64)
        with python_calls() as calls:
            assert_close(fused(x, table, ids), torch.full((rows, 2, 64), 2.0))
    assert not [each for each in library_calls(calls) if re.search("region_kernels|persistent|overlap", str(each))]


def test_a_matmul_that_cannot_gain_is_not_raced():
    x, weight = torch.ones(17, 8, dtype=torch.bfloat16), torch.ones(8, 4, dtype=torch.bfloat16)
    before, matmul = ferrule.fuse(lambda x, weight: x.relu() @ weight).explain(x, weight).forward
    assert (before.kind, matmul.kind) == ("generated", "torch") and "repeat the prologue" in matmul.reason


@pytest.mark.parametrize("way", ["fused", "cuBLAS"])
def test_a_matmuls_chosen_way_runs_with_no_python(way, monkeypatch):
    function = fusion_patterns.gated_linear
    choose = functools.partial(matmul_race.fused_matmul, backend=way)
    monkeypatch.setattr(matmul_race._thread, "choose", choose, raising=False)
    fused = ferrule.fuse(function)
    for rows in (3, 9):  # only with the first is the prologue in the matmul's kernel
        inputs = fusion_patterns.inputs_of([(2, rows, 32), (2, rows, 32), (48, 32), (2, rows, 48)], "cpu")
        fusion_patterns.check(function, fused, inputs)
        with python_calls() as calls:
            fused(*inputs)
        assert not [each for each in calls if re.search("matmul_race|/backends/|gemm/(func|comp|def)", str(each))]
