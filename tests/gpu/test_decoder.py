"""The decoder's kernels, as they overlap on a GPU and in a CUDA graph."""

import copy

import pytest
import torch

pytest.importorskip("transformers")

from ferrule.decoder.model_passes import Decoder
from tests.decoder import checks, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_config")]
DEVICE, BF16 = "cuda", torch.bfloat16
SIZES = {"hidden_size": 384, "intermediate_size": 1600, "head_dim": 128, "vocab_size": 1001}


@pytest.mark.parametrize(
    ("family", "dtype", "lengths", "changes"),
    [
        ("llama", BF16, [700], {"head_dim": 64}),
        ("qwen3", BF16, [2500], {}),
        ("qwen3", BF16, [300, 9, 65, 130] * 5, {}),
        ("qwen3", BF16, [300, 9, 65, 130] * 17, {}),
        ("qwen2", torch.float16, [200, 9], {"head_dim": 96, "sliding_window": 100}),
        ("gemma3_text", BF16, [300], {"head_dim": 256, "sliding_window": 130}),
        ("qwen3_moe", BF16, [70], {}),
        ("gpt_oss", BF16, [200, 12, 70], {"head_dim": 64}),
    ],
)
def test_logits_are_as_close_to_float32_as_transformers(family, dtype, lengths, changes):
    model = tiny.build(family, dtype, DEVICE, **SIZES | changes)
    sequences, decoder = tiny.prompts(model, lengths), Decoder(model)
    decoder.precompile(cache := decoder.new_cache(len(lengths)))
    exact = tiny.expected_logits(copy.deepcopy(model).float(), sequences, 8)
    ours, theirs = (
        (each - exact).norm(dim=2) / exact.norm(dim=2)
        for each in (tiny.decoded_logits(decoder, sequences, 8, cache), tiny.expected_logits(model, sequences, 8))
    )
    assert ours.median() <= 1.1 * theirs.median()
    # A rounding may choose another expert for a token.
    assert ours.max() <= (1 if family in ("qwen3_moe", "gpt_oss") else 1.5 * theirs.max())


@pytest.mark.parametrize("batch", [1, 3])
def test_one_graph_serves_every_length_and_the_next_batch(batch):
    model = tiny.build("qwen2", device=DEVICE)
    decoder, steps = Decoder(model), 70
    cache, tokens = decoder.new_cache(batch), torch.zeros(batch, dtype=torch.int64, device=DEVICE)
    assert decoder.step(tokens, cache).isnan().all()  # it has no room
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = decoder.step(tokens, cache)
    for length in (3, 2150):  # The second wraps around the sliding layer's ring.
        sequences = tiny.prompts(model, [length + steps + 20 * request for request in range(batch)])
        model.model.layers[1].mlp.down_proj.weight.mul_(1.5)
        cache.clear()
        found, counts = [], [len(each) - steps for each in sequences]
        decoder.prefill(torch.cat([each[:-steps] for each in sequences]), counts, cache)
        for step in range(steps):
            cache.reserve([count + step + 1 for count in counts])
            tokens.copy_(torch.stack([each[step - steps] for each in sequences]))
            graph.replay()
            found.append(logits.clone())
        expected = tiny.expected_logits(model, sequences, steps - 1)
        torch.testing.assert_close(torch.stack(found), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("batch", [1, 32])
def test_overlapping_kernels_give_the_bits_of_kernels_in_turn(batch, monkeypatch):
    """Layers of a real size, so that several kernels are resident at once."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    model = tiny.build("qwen3", BF16, DEVICE, **SIZES | sizes, num_hidden_layers=6)
    decoder, steps = Decoder(model), 200
    cache, tokens = decoder.new_cache(batch), torch.zeros(batch, dtype=torch.int64, device=DEVICE)
    cache.reserve(steps)

    def step():
        tokens.copy_((logits := decoder.step(tokens, cache)).argmax(1))
        return logits

    def answer(run):
        cache.lengths.zero_()
        tokens.copy_(torch.arange(batch))
        return torch.stack([run().clone() for _ in range(steps)])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()
    found = answer(lambda: graph.replay() or logits)
    monkeypatch.setattr("ferrule.codegen.pdl._EARLY", {"PDL": True})  # the same code, in ordinary launches
    assert torch.equal(found, answer(step)) and found.isfinite().all()


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("depth", "sizes", "gate"),
    [
        (14336, [4096], None),
        (2880, [1000, 1000], "silu"),
        (1024, [12288] * 2, "silu"),
        (1024, [4096, 1024, 1024], None),
    ],
)
def test_products_of_real_sizes(rows, depth, sizes, gate):
    checks.check_product(DEVICE, BF16, rows, depth, sizes, gate)


def test_batch_invariance():
    checks.check_batch_invariance(tiny.build("qwen3", BF16, DEVICE, **SIZES), [1100, 9, 1500, *[40] * 37])


@pytest.mark.parametrize(("format", "lengths"), [("int4", [40]), ("fp8", [40, 9])])
def test_low_bit_layers(format, lengths):
    model = tiny.quantize(tiny.build("qwen3", BF16, DEVICE, **SIZES | {"intermediate_size": 1536}), format)
    sequences = tiny.prompts(model, lengths)
    found, expected = tiny.decoded_logits(Decoder(model), sequences, 4), tiny.expected_logits(model, sequences, 4)
    assert (found - expected).norm() < (0.15 if format == "fp8" else 0.04) * expected.norm()
