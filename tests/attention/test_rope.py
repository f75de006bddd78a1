"""Scaled RoPE, and the kernel that also norms and appends."""

import re
from unittest import mock

import pytest
import torch

from ferrule import FerruleError, attention
from ferrule.attention import rope, rope_append
from ferrule.attention.rope_scaling import apply_llama31_rope_pos_ids
from tests.targets import collecting

from . import rope_cases

BOTH = pytest.mark.parametrize("backend", ["torch", "triton"])
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
CONTEXT = {"original_max_position_embeddings": 256}


@BOTH
@pytest.mark.parametrize(("dims", "interleave"), [(64, False), (24, True)])
def test_llama_3s_frequencies(backend, dims, interleave):
    rope_cases.llama3("cpu", backend, dims, interleave)


@BOTH
@pytest.mark.parametrize("layer", rope_cases.LAYERS)
def test_rope_and_append(backend, layer):
    rope_cases.rope_and_append("cpu", backend, layer)


@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "linear", "factor": 3.0},
        LLAMA3 | CONTEXT,
        LLAMA3 | CONTEXT | {"high_freq_factor": 1.0},
        YARN | CONTEXT,
        YARN | CONTEXT | {"truncate": False, "beta_fast": 8.0, "beta_slow": 2.0, "partial_rotary_factor": 0.5},
        YARN | CONTEXT | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | CONTEXT | {"attention_factor": 1.5},
    ],
)
def test_the_cache_has_transformers_frequencies(parameters):
    transformers = pytest.importorskip("transformers")
    parameters = {"rope_theta": 1e3, **parameters}
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=1024, rope_parameters=parameters)
    frequencies, magnitude = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[parameters["rope_type"]](
        config, "cpu"
    )
    angles = torch.arange(100)[:, None] * frequencies
    right = torch.cat([angles.cos(), angles.sin()], 1) * magnitude
    torch.testing.assert_close(attention.rope_cos_sin_cache(64, 100, config.rope_parameters), right, atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"rope_type": "dynamic"}, "rope_type"),
        ({"mrope_section": [2, 3]}, "has mrope_section, which"),
        (YARN, "original_max_position_embeddings"),
        (LLAMA3 | CONTEXT | {"low_freq_factor": 5}, "must not be below"),
        ({"partial_rotary_factor": 0.4}, "must be even, not 3"),
    ],
)
def test_parameters_that_are_not_understood_are_refused(parameters, message):
    with pytest.raises(FerruleError, match=message):
        attention.rope_cos_sin_cache(8, 4, {"rope_theta": 1e4, **parameters})


def test_a_band_without_width_needs_a_cache():
    x = torch.ones(1, 1, 4)
    with pytest.raises(FerruleError, match="must be above low_freq_factor"):
        apply_llama31_rope_pos_ids(x, x, torch.tensor([0]), high_freq_factor=1)


def test_an_engines_call_is_checked_once_for_all_sizes(monkeypatch):
    monkeypatch.setattr(rope, "_read_cached", checks := mock.Mock(wraps=rope._read_cached))
    table = attention.rope_cos_sin_cache(8, 16, {"rope_theta": 10})
    for tokens in range(2, 9):
        checks.reset_mock()
        q, k, _ = torch.ones(tokens, 48).split([32, 8, 8], 1)
        attention.apply_rope_with_cos_sin_cache_inplace(torch.arange(tokens), q, k, 8, table, backend="triton")
        cos, sin = table[:tokens].chunk(2, 1)
        torch.testing.assert_close(k, torch.cat([cos - sin, cos + sin], 1))
    assert not checks.called
    with pytest.raises(FerruleError, match=r"positions must have the shape \[8\]"):
        attention.apply_rope_with_cos_sin_cache_inplace(torch.arange(9), q, k, 8, table, backend="triton")


def small_call():
    q, k, v = torch.ones(3, 1, 2, 8)
    k_cache, v_cache = torch.zeros(2, 2, 4, 2, 8)
    indices = {"positions": torch.tensor([0]), "slots": torch.tensor([7])}
    return dict(q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, cos_sin_cache=torch.ones(1, 8), **indices)


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"slots": torch.tensor([8])}, "slots.0. is 8, but the cache has 8|past the end of the cache"),
        (lambda call: {"slots": torch.tensor([0, 1])}, r"slots must have the shape \[1\]"),
        (lambda call: {"k_weight": torch.ones(4)}, r"k_weight must have the shape \[8\]"),
        (lambda call: {"cos_sin_cache": torch.ones(1, 10)}, "width of cos_sin_cache"),
        (lambda call: {"v": call["v"].half()}, "v must be torch.float32"),
        (lambda call: {"v_cache": call["v_cache"][:1]}, "the cache for v must have the shape"),
        (lambda call: {"k_scale": 2}, "only where wider tokens are written into an FP8 cache"),
        (lambda call: {"out": call["k"]}, "'out' and 'k' refer to a single memory location"),
        (lambda call: {"v_cache": call["k_cache"]}, "single memory location"),
    ],
)
def test_a_bad_call_leaves_the_caches_alone(backend, change, message):
    call = small_call()
    with pytest.raises(FerruleError, match=message):
        attention.rope_and_append(**call | change(call), backend=backend)
    assert not call["k_cache"].any() and not call["v_cache"].any()


def test_a_warm_rope_and_append_is_not_checked_again(monkeypatch):
    monkeypatch.setattr(rope_append, "_read", checks := mock.Mock(wraps=rope_append._read))
    for _ in range(3):
        checks.reset_mock()
        rope_cases.rope_and_append("cpu", "triton", rope_cases.Layer(layout="HND"))
    assert not checks.called


def test_on_hopper_the_heads_move_in_whole_vectors():
    q, k, v = torch.zeros(2, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], 1)
    caches, weight = torch.zeros(2, 1, 16, 8, 128, dtype=q.dtype), torch.ones(128, dtype=q.dtype)
    places, table = torch.arange(2), torch.ones(2, 128)
    with collecting("sm_90") as launches:
        attention.apply_rope_with_cos_sin_cache_inplace(places, q, k, 128, table, False, backend="triton")
        attention.rope_and_append(q, k, v, places, table, *caches, places, k_weight=weight, backend="triton")
    assert len(launches) == 2
    for launch in launches:
        assert set(re.findall(r"st\.global\S*", launch.compile("sm_90").asm["ptx"])) == {"st.global.v4.b32"}
