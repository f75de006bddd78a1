"""`ferrule.fuse` against eager, on the GPU's kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ferrule
from benchmarks import fusion_cases
from benchmarks.device import in_a_graph
from tests.fusion import programs, scenarios

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SIZES = [(3, 4, 6), (33, 17, 250), (2, 9, 1024)]


@pytest.mark.parametrize("seed", range(10))
def test_a_random_program(seed):
    programs.check(seed, SIZES, DEVICE)


@pytest.mark.parametrize("function", fusion_cases.CASES)
def test_a_models_function(function):
    fused, width = ferrule.fuse(function), fusion_cases.CASES[function].width
    for rows in (67, 450):  # in the second, rows are held in chunks
        fusion_cases.check(function, fused, fusion_cases.inputs_of(function, rows, width, torch.bfloat16, DEVICE))


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_a_scenario(scenario):
    scenario(DEVICE)


def test_many_batches_of_short_columns():
    function = fusion_cases.mixed_experts
    fusion_cases.check(
        function, ferrule.fuse(function), fusion_cases.inputs_of(function, 1500, 2056, torch.bfloat16, DEVICE)
    )


def test_a_cuda_graph_draws_a_new_mask_in_each_replay():
    x, fused = torch.ones(64, 512, device=DEVICE), ferrule.fuse(lambda x: F.dropout(x, 0.25) * 2)
    replay = in_a_graph(lambda: lambda: fused(x))
    first, second = replay() == 0, replay() == 0
    assert abs(first.float().mean() - 0.25) < 0.02 and not torch.equal(first, second)


def test_an_index_out_of_range_fails_an_assertion(run_python):
    source = """
        import torch
        import ferrule

        fused, table = ferrule.fuse(lambda table, ids: table[ids] * 2), torch.zeros(4, 64, device="cuda")
        for last in (-4, 2**40):
            fused(table, torch.tensor([0, last], device="cuda"))
            torch.cuda.synchronize()
            print("passed", last, flush=True)
    """
    done = run_python(source, check=False)
    assert "device-side assert" in done.stderr and "passed -4" in done.stdout and done.stdout.count("passed") == 1


def test_a_cuda_graph_replays_the_forward_and_the_backward():
    function, graph, stream = fusion_cases.residual_and_norm, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    fused = ferrule.fuse(function)
    with torch.cuda.stream(stream):
        inputs = fusion_cases.inputs_of(function, 300, 1024, device=DEVICE)
        fusion_cases.values_and_gradients(fused, inputs)
    with torch.cuda.graph(graph, stream=stream):
        found = fusion_cases.values_and_gradients(fused, inputs)
    with torch.no_grad():
        inputs[0].normal_()
    graph.replay()
    assert_close(found, fusion_cases.values_and_gradients(function, inputs), rtol=1e-4, atol=1e-4)
