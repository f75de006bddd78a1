"""ferrule in FlashInfer's place. The engine's tests need MINI_SGLANG: see benchmarks/engine_cases.py."""

import pytest
import torch

from benchmarks import engine_cases
from ferrule import attention
from ferrule.compat import flashinfer
from tests.attention import reference, rope_cases
from tests.compat import flashinfer_cases

pytestmark = pytest.mark.gpu

SIZES = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 768, "vocab_size": 1000}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
ENGINE = """
    import sys

    import torch

    from benchmarks import engine_cases

    folder, backend = sys.argv[1:]
    engine_cases.import_engine()
    options = {"max_extend_tokens": 512, "cuda_graph_bs": [4, 8], "num_page_override": 4096}
    llm = engine_cases.start("ferrule", folder, attention_backend=backend, **options)
    torch.save(engine_cases.probe(llm), f"{folder}/logits.pt")
    llm.shutdown()
"""


@pytest.mark.parametrize(("dtype", "rows", "width"), [(torch.bfloat16, 300, 4096), (torch.float16, 2, 40_000)])
def test_norms_and_activations(dtype, rows, width):
    flashinfer_cases.norms("cuda", dtype, rows, width)
    flashinfer_cases.activations("cuda", dtype, rows, width)


@pytest.mark.parametrize(("dims", "interleave"), [(64, False), (24, True)])
def test_llama_3s_frequencies(dims, interleave):
    rope_cases.llama3("cuda", "auto", dims, interleave)


@pytest.mark.parametrize("layer", rope_cases.LAYERS)
def test_rope_and_append(layer):
    rope_cases.rope_and_append("cuda", "auto", layer)


def test_a_captured_append_follows_its_slots():
    x, caches = torch.randn(1, 2, 64, device="cuda"), torch.zeros(2, 3, 4, 2, 64, device="cuda")
    slots, table = torch.tensor([-1], device="cuda"), attention.rope_cos_sin_cache(64, 1, {"rope_theta": 10}, "cuda")
    operands = x, x, x, torch.zeros_like(slots), table, *caches, slots
    attention.rope_and_append(*operands)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        attention.rope_and_append(*operands)
    slots.fill_(9)
    graph.replay()
    assert torch.equal(caches[:, 2, 1], x.expand(2, 2, 64)) and caches.count_nonzero() == 2 * x.count_nonzero()


def test_a_captured_decode_is_planned_without_waiting():
    cache, q = (
        flashinfer_cases.noise(*shape, dtype=torch.half, device="cuda") for shape in [(90, 2, 2, 64), (1, 4, 64)]
    )
    workspace, *buffers = (torch.zeros(size, dtype=torch.int32, device="cuda") for size in (1 << 20, 2, 90, 1))
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace, *buffers)
    ids = torch.arange(89, 9, -1, dtype=torch.int32, device="cuda")
    wrapper.plan(torch.tensor([0, 1]), ids, torch.tensor([1]), 4, 2, 64, 1)
    wrapper.run(q, cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = wrapper.run(q, cache)
    torch.cuda.set_sync_debug_mode("error")
    try:
        wrapper.plan(torch.tensor([0, 80]), ids, torch.tensor([1]), 4, 2, 64, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph.replay()
    right, _ = reference.attention(q, *cache[ids].unbind(1), 64**-0.5)
    torch.testing.assert_close(out.double(), right, atol=2e-3, rtol=2e-3)


def test_a_slot_past_the_cache_fails_an_assertion(run_python):
    source = """
        import torch
        from ferrule import attention

        x, caches = torch.ones(1, 1, 64, device="cuda"), torch.zeros(2, 3, 4, 1, 64, device="cuda")
        zero = torch.tensor([0], device="cuda")
        attention.rope_and_append(x, x, x, zero, x[0], *caches, zero + 12)
        torch.cuda.synchronize()
    """
    done = run_python(source, check=False)
    assert done.returncode and "a slot is past the end of the cache" in done.stdout + done.stderr


@pytest.mark.parametrize("backend", ["fi", "trtllm"])
def test_mini_sglang_has_transformers_logits(backend, run_python, tmp_path):
    """With chunked prefill, hits in the prefix cache, padded CUDA graphs and sampling."""
    if not engine_cases.checkout():
        pytest.skip(f"{engine_cases.VARIABLE} is not set")
    engine_cases.save_model(tmp_path, **SIZES, **HEADS)
    run_python(ENGINE, tmp_path, backend)
    engine_cases.Reference(tmp_path).check(torch.load(tmp_path / "logits.pt"))
