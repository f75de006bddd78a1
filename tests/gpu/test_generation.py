"""`generate` on CUDA graphs. Tokens are compared in fp32, where they do not depend on the order of sums."""

import copy
import gc
import warnings

import pytest
import torch

import ferrule
from ferrule.summary import Counts

pytest.importorskip("transformers")

from ferrule.generation import loops, step_graphs
from tests.decoder import tiny
from tests.generation import scenarios
from tests.generation.scenarios import batch, counts_of, same
from tests.generation.test_loading import mxfp4_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_config")]
DEVICE = "cuda"


def pair(family="qwen3", **changes):
    return scenarios.pair(family, DEVICE, **changes)


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], step_graphs._capture
    monkeypatch.setattr(step_graphs, "_capture", lambda step: made.append(None) or capture(step))
    return made


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_other_families_and_their_caches(family):
    scenarios.check_continuing(*pair(family), (5, 11, 1))


def test_ends_penalties_streamers_and_users_code():
    scenarios.check_ends_and_penalties(*pair())
    scenarios.check_streamer(*pair())
    scenarios.check_streamer(*pair(), max_time=1e6)
    scenarios.check_users_code(*pair(), with_ends=True)


def test_sampling():
    scenarios.check_seeds(pair()[0])
    scenarios.check_distribution(*pair(), min_p=0.3, repetition_penalty=1.5)


def test_nan_logits():
    scenarios.check_nan_logits(*pair())


def test_batch_invariance():
    scenarios.check_batch_invariance(pair()[0], do_sample=True)


def test_threads_and_streams():
    scenarios.check_threads(*pair())
    model, eager = pair()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        same(model, eager)


def test_changes_take_effect():
    for change in scenarios.CHANGES:
        scenarios.check_change(*pair(), change)
    model, eager = pair()
    same(model, eager)
    same(model.cpu().to(DEVICE), eager)


def test_one_capture_serves_all_lengths_and_options(captures):
    model, eager = pair(max_position_embeddings=1024)
    with torch.inference_mode():
        same(model, eager)
    model.generate(**batch(eager, (9, 2, 70)), do_sample=True, temperature=0.5, top_p=0.8, eos_token_id=[3, 4])
    # Memory that a graph wrongly relies on would be overwritten here.
    [torch.full((1 << size,), torch.nan, device=DEVICE) for size in range(7, 20) for _ in range(20)]
    inputs = batch(eager, (60, 4, 33))
    found = model.generate(**inputs, max_new_tokens=loops._GROWTH + 80)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, loops._GROWTH + 80), value=1)
    logits = eager(found, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, 59:-1]
    assert (logits.amax(2) - logits.gather(2, found[:, 60:, None])[..., 0]).max() < 1e-3
    assert len(captures) == 1


def test_only_events_are_waited_for_between_tokens():
    model, _ = pair()

    def waits(tokens):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model.generate(**inputs, max_new_tokens=tokens, do_sample=True, repetition_penalty=1.1)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(each.message) for each in caught)

    inputs = batch(model)
    waits(8)
    assert 0 < waits(40) <= waits(8)


def test_memory_is_given_back_also_when_it_runs_out(monkeypatch):
    model, eager = pair()
    same(model, eager)
    gc.collect()
    held = torch.cuda.memory_allocated()
    model.generate(**batch(model), max_new_tokens=100)
    assert torch.cuda.memory_allocated() == held
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(step_graphs.Graphs, "run", lambda *args: torch.empty(1 << 42, device=DEVICE))
        model.generate(**batch(model))
    same(model, eager)


@pytest.mark.parametrize(("family", "format"), [("qwen3", "int4"), ("qwen3_moe", "fp8"), ("gpt_oss", None)])
def test_from_pretrained_loads_low_bit_weights_onto_the_gpu(tmp_path, family, format):
    if format:
        tiny.build(family, hidden_size=128, intermediate_size=256).save_pretrained(tmp_path)
    else:
        mxfp4_checkpoint(tmp_path)
    model = ferrule.from_pretrained(tmp_path, quantize=format, dtype=torch.bfloat16)
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {DEVICE}
    inputs = batch(model, (9, 9))
    found = model.generate(**inputs, max_new_tokens=8, eos_token_id=None)
    logits = copy.deepcopy(model)(found).logits[:, 8:-1].float()
    assert (logits.amax(2) - logits.gather(2, found[:, 9:, None])[..., 0]).max() < 0.5
    assert counts_of(model) == Counts(1)
