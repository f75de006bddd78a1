"""The decoder's logits, against transformers'."""

import copy

import pytest
import torch

import ferrule
from ferrule.decoder import model_passes, paged_cache, step_attention
from ferrule.decoder.model_passes import Decoder
from ferrule.errors import DimensionError, OperandError
from tests.decoder import checks, tiny
from tests.ops.selection import some


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-4)


@pytest.fixture
def short_chunks(monkeypatch):
    """A sliding layer's ring then has two pages."""
    for module in (paged_cache, model_passes):
        monkeypatch.setattr(module, "CHUNK", 40)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_gives_transformers_logits(family, short_chunks):
    model = tiny.build(family)
    sequences = tiny.prompts(model, [4, 23, 130])
    assert_same(tiny.decoded_logits(Decoder(model), sequences, 3), tiny.expected_logits(model, sequences, 3))


@pytest.mark.parametrize(("family", "dtype"), [("gemma3_text", torch.bfloat16), ("llama", torch.float16)])
def test_16_bits_are_as_close_to_float32_as_transformers(family, dtype):
    model = tiny.build(family, dtype)
    sequences = tiny.prompts(model, [20, 30])
    exact = tiny.expected_logits(copy.deepcopy(model).float(), sequences, 8)
    found, theirs = tiny.decoded_logits(Decoder(model), sequences, 8), tiny.expected_logits(model, sequences, 8)
    assert found.dtype == dtype and (found - exact).norm() <= 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("family", "lengths", "splits"),
    [
        *some([(family, [330], 2) for family in ("llama", "qwen3")], 1, "merged splits"),
        *some([(family, [3, 68], 1) for family in ("mistral", "qwen2", "gemma3_text")], 1, "windows"),
        *some([("gpt_oss", [66], 3), ("qwen3_moe", [3], 1)], 1, "experts"),
    ],
)
def test_a_step_on_the_kernels(family, lengths, splits, monkeypatch):
    """The second step reads what the first appended. For two requests, the down projection is split along K."""
    monkeypatch.setattr(step_attention, "splits_for", lambda *_: splits)
    model = tiny.build(family, vocab_size=20, intermediate_size=24 if len(lengths) == 1 else 200, hidden_size=24)
    sequences, decoder = tiny.prompts(model, lengths), Decoder(model)
    cache = decoder.new_cache(len(lengths))
    cache.reserve(lengths)
    decoder.prefill(torch.cat([each[:-2] for each in sequences]), [length - 2 for length in lengths], cache)
    with ferrule.settings(cpu_backend="interpreter"):
        found = [decoder.step(torch.stack([each[at] for each in sequences]), cache) for at in (-2, -1)]
    assert_same(torch.stack(found), tiny.expected_logits(model, sequences, 1))
    assert cache.lengths.tolist() == lengths


@pytest.mark.parametrize("invariant", some([False, True], 1, "prefill"))
def test_a_prefill_on_the_kernels(invariant):
    model = tiny.build("gemma3_text", vocab_size=20, num_attention_heads=2, num_key_value_heads=1)
    sequences = tiny.prompts(model, [2, 3])
    with ferrule.settings(cpu_backend="interpreter", batch_invariant=invariant):
        assert_same(tiny.decoded_logits(Decoder(model), sequences, 0), tiny.expected_logits(model, sequences, 0))


@pytest.mark.parametrize("rows", [1, 18])
@pytest.mark.parametrize(
    ("dtype", "depth", "sizes", "gate"),
    [(torch.bfloat16, 1100, [37], None), (torch.float16, 600, [9, 9], "silu"), (torch.float32, 7, [70, 3, 5], None)],
)
def test_the_product_kernels(rows, dtype, depth, sizes, gate):
    with ferrule.settings(cpu_backend="interpreter"):
        checks.check_product("cpu", dtype, rows, depth, sizes, gate)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_batch_invariance(family, short_chunks):
    checks.check_batch_invariance(tiny.build(family), [30, 5, 50, 9])


def test_low_bit_layers_beside_plain_ones():
    model = tiny.build("qwen2", hidden_size=128, intermediate_size=128)
    for name in ("0.self_attn.k_proj", "0.mlp.down_proj", "1.mlp.gate_proj", "1.mlp.up_proj"):
        layer = ferrule.quant.Linear.from_linear(model.model.layers.get_submodule(name), "int4")
        model.model.layers.set_submodule(name, layer)
    sequences = tiny.prompts(model, [12, 5])
    assert_same(tiny.decoded_logits(Decoder(model), sequences, 2), tiny.expected_logits(model, sequences, 2))


@pytest.mark.parametrize(
    ("family", "format"), some([("qwen2", "int4"), ("gemma3_text", "nvfp4"), ("llama", "fp8")], 1, "low bits")
)
def test_joined_low_bit_layers_take_the_norm_and_the_residual(family, format):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny.quantize(tiny.build(family, torch.bfloat16, **sizes, head_dim=128, vocab_size=20), format)
    before, [sequence] = copy.deepcopy(model.state_dict()), tiny.prompts(model, [5])
    decoder = Decoder(model)
    assert [len(each.attention.qkv + each.mlp.gate_up) for each in decoder.architecture.layers] == [2, 2]
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    decoder.prefill(sequence[:-1], [4], cache := decoder.new_cache(1))
    with ferrule.settings(cpu_backend="interpreter"):
        found = decoder.step(sequence[-1:], cache)
    expected = tiny.expected_logits(model, [sequence], 0)[0]
    assert (found - expected).norm() < (0.15 if format == "fp8" else 0.04) * expected.norm()


def test_an_update_in_place_takes_effect():
    model = tiny.build("gemma3_text")
    sequences, decoder = tiny.prompts(model, [9]), Decoder(model)
    tiny.decoded_logits(decoder, sequences, 1)
    model.load_state_dict({name: 1.3 * each for name, each in model.state_dict().items()})
    assert_same(tiny.decoded_logits(decoder, sequences, 1), tiny.expected_logits(model, sequences, 1))


def test_a_cache_goes_to_transformers_form_and_back(short_chunks):
    model = tiny.build("qwen2")
    sequences, decoder = tiny.prompts(model, [140, 6]), Decoder(model)
    cache, mask = decoder.new_cache(2), torch.arange(137) >= torch.tensor([[0], [134]])
    tiny.decoded_logits(decoder, [each[:-2] for each in sequences], 1, cache)  # one token more than the mask has
    layers = list(cache.unload(mask))
    assert cache.lengths.tolist() == cache.capacities == [0, 0]
    for at, sequence in enumerate(sequences):
        theirs = next(each for each in model(sequence[None, :-3]).values() if hasattr(each, "layers")).layers
        for (keys, values), layer in zip(layers, theirs, strict=True):
            assert_same(keys[at, :, -layer.keys.shape[2] :], layer.keys[0])
            assert_same(values[at, :, -layer.keys.shape[2] :], layer.values[0])
    assert [keys.shape[2] for keys, _ in layers] == [8, 137]
    cache.load(layers, mask)
    found = tiny.decoded_logits(decoder, [each[-3:] for each in sequences], 1, cache)
    assert_same(found, tiny.expected_logits(model, sequences, 1))


def test_a_sliding_layer_stops_growing():
    cache = Decoder(tiny.build("qwen2")).new_cache(2)
    cache.reserve([100_000, 10])
    assert [len(cache.layer(index)[0]) for index in (0, 1)] == [34 + 1, 1563 + 1]


def test_a_request_without_room_gets_nan_and_spares_the_others():
    model = tiny.build("mistral", vocab_size=20, intermediate_size=24, hidden_size=24, num_hidden_layers=1)
    sequences, decoder = tiny.prompts(model, [65, 66]), Decoder(model)
    cache, last = decoder.new_cache(2), torch.stack([each[-1] for each in sequences])
    decoder.prefill(torch.cat([each[:-1] for each in sequences]), [64, 65], cache)
    with pytest.raises(OperandError, match="full"):
        decoder.step(last, cache)
    with ferrule.settings(cpu_backend="interpreter"):
        logits = decoder.step(last, cache)
    assert logits[0].isnan().all()
    assert_same(logits[1], tiny.expected_logits(model, sequences, 0)[0, 1])


def test_bad_calls_change_nothing():
    decoder = Decoder(tiny.build("llama"))
    cache = decoder.new_cache(2)
    with pytest.raises(DimensionError, match="vocabulary has 101"):
        decoder.prefill(torch.tensor([1, 101]), [1, 1], cache)
    with pytest.raises(OperandError, match="at least one token"):
        decoder.prefill(torch.tensor([1, 2]), [2, 0], cache)
    with pytest.raises(OperandError, match=r"int64 \[2\]"):
        decoder.step(torch.tensor([1]), cache)
    with pytest.raises(OperandError, match="other layers"):
        Decoder(tiny.build("mistral")).step(torch.tensor([1, 2]), cache)
    assert cache.lengths.tolist() == cache.capacities == [0, 0]
