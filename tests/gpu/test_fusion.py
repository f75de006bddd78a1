"""`ferrule.fuse` against eager, on the GPU's kernels."""

import pytest
import torch
from torch.testing import assert_close

import ferrule
from benchmarks import fusion_cases
from tests.fusion import programs

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SIZES = [(3, 4, 6), (33, 17, 250), (2, 9, 1024)]


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program(seed):
    function = programs.function_of(source := programs.source_for(seed, SIZES))
    fused = ferrule.fuse(function)
    for sizes in SIZES:
        fusion_cases.check(function, fused, programs.inputs_for(seed, sizes, torch.float32, DEVICE), source)


@pytest.mark.parametrize("function", fusion_cases.CASES)
def test_a_models_function(function):
    fused, width = ferrule.fuse(function), fusion_cases.CASES[function].width
    for rows in (67, 300):
        fusion_cases.check(function, fused, fusion_cases.inputs_of(function, rows, width, torch.bfloat16, DEVICE))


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
