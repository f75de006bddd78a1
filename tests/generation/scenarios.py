"""Comparisons with transformers' own `generate`, which the GPU's tests share."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import ferrule
from ferrule.models.prompts import CACHE
from ferrule.summary import Counts
from tests.decoder import tiny

PAD = 0


def pair(family="qwen3", device="cpu", dtype=torch.float32, **changes):
    """An accelerated model and its eager twin."""
    eager = tiny.build(family, dtype, device, **changes)
    eager.generation_config = transformers.GenerationConfig(pad_token_id=PAD, max_new_tokens=12)
    return ferrule.accelerate(copy.deepcopy(eager)), eager


def batch(model, lengths=(5, 11, 1)):
    rows = [each.clamp(min=1) for each in tiny.prompts(model, lengths)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def tokenizer():
    """A word for each of the tiny models' tokens."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}.": at for at in range(101)}, "w1."))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0.", padding_side="left")


def counts_of(model):
    return model.ferrule.summary()["generate"]


def same(model, eager, inputs=None, reason=None, **options):
    """Both give the same result, on the fast path unless there is a reason. Returns both results."""
    inputs, before = inputs or batch(eager), counts_of(model)
    found, wanted = (each.generate(**inputs, **options) for each in (model, eager))
    assert type(found) is type(wanted)
    assert_close(*(getattr(each, "sequences", each) for each in (found, wanted)), rtol=0, atol=0)
    after = counts_of(model)
    if reason is None:
        assert after == before + Counts(1)
    else:
        assert [reason in why for why, count in after.fallbacks.items() if count > before.fallbacks.get(why, 0)] == [
            True
        ]
    return found, wanted


def ends_of(eager, inputs, steps=(2, 7, 4), **options):
    """End tokens that the rows reach at different steps."""
    new = eager.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
    return [int(row[step]) for row, step in zip(new, steps, strict=True)]


class Recorder:
    """A streamer."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.tolist(), tokens.dtype, tokens.device))

    def end(self):
        self.calls.append("end")


def check_ends_and_penalties(model, eager):
    inputs = batch(eager)
    ends = ends_of(eager, inputs)
    assert same(model, eager, eos_token_id=ends)[0].shape[1] < 11 + 12
    same(model, eager, eos_token_id=ends[0], pad_token_id=ends[0])
    same(model, eager, eos_token_id=ends, min_new_tokens=5)
    same(model, eager, eos_token_id=ends, min_length=14, repetition_penalty=1.7)
    same(model, eager, repetition_penalty=0.6)
    same(model, eager, eos_token_id=ends, no_repeat_ngram_size=1, bad_words_ids=[[ends[0] + 1]])
    same(model, eager, max_new_tokens=1)


def check_streamer(model, eager, **options):
    inputs, streamers = batch(eager), (Recorder(), Recorder())
    ends = ends_of(eager, inputs, **options)
    for each, streamer in zip((model, eager), streamers, strict=True):
        each.generate(**inputs, streamer=streamer, eos_token_id=ends, **options)
    assert streamers[0].calls == streamers[1].calls and not counts_of(model).fell_back


def check_users_code(model, eager, with_ends):
    inputs, seen = batch(eager), ([], [])
    options = {"eos_token_id": ends_of(eager, inputs)[:1]} if with_ends else {}
    results = []
    for each, log in zip((model, eager), seen, strict=True):

        def process(ids, scores, log=log):
            log.append((ids, scores.clone()))
            scores[:, ids.shape[1]] += 1.5
            return scores

        def stop(ids, scores, log=log):
            log.append((ids, scores))
            return ids.shape[1] >= torch.tensor([18, 13, 15], device=ids.device)

        hooks = {"logits_processor": [process], "stopping_criteria": [stop]}
        outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        results.append(each.generate(**inputs, **hooks, **outputs, **options, repetition_penalty=1.2))
    # On a GPU transformers may run one step more, and undo it.
    assert len(seen[0]) == 2 * len(results[0].scores)
    assert_close(seen[0], seen[1][: len(seen[0])], rtol=1e-3, atol=1e-3)
    for name in ("sequences", "scores", "logits"):
        assert_close(results[0][name], results[1][name], rtol=1e-3, atol=1e-3)
    assert not counts_of(model).fell_back


def check_continuing(model, eager, lengths):
    inputs = batch(eager, lengths)
    ends = ends_of(eager, inputs, [4] * len(lengths))
    firsts = same(model, eager, inputs, return_dict_in_generate=True, eos_token_id=ends)
    ids = torch.cat([firsts[0].sequences, inputs["input_ids"][:, -1:].expand(-1, 3)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - max(lengths)), value=1)
    wanted = eager.generate(ids, attention_mask=mask, use_cache=False)
    for first in firsts:  # either model goes on from either cache
        assert first[CACHE].get_seq_length() == first.sequences.shape[1] - 1
        for each in (model, eager):
            cache = copy.deepcopy(first[CACHE])
            assert torch.equal(each.generate(ids, attention_mask=mask, **{CACHE: cache}), wanted)
            assert cache.get_seq_length() == wanted.shape[1] - 1
    assert counts_of(model) == Counts(3)


def check_distribution(model, eager, **options):
    """Of the second token, which a decode step draws, after the likeliest first one."""
    inputs, options = batch(eager, [6]), {"do_sample": True, "temperature": 0.7, "top_k": 6, "top_p": 0.9, **options}
    torch.manual_seed(0)
    drawn = torch.cat(
        [model.generate(**inputs, **options, max_new_tokens=2, num_return_sequences=64) for _ in range(20)]
    )
    prefix = torch.cat([inputs["input_ids"][0], drawn[:, -2].cpu().mode().values[None].to(drawn.device)])
    reference = eager.generate(
        prefix[None], **options, max_new_tokens=1, return_dict_in_generate=True, output_scores=True
    )
    wanted, tokens = reference.scores[0][0].softmax(0), drawn[drawn[:, -2] == prefix[-1], -1]
    found = tokens.bincount(minlength=len(wanted)) / len(tokens)
    assert ((found - wanted).abs() <= 4 * (wanted / len(tokens)).sqrt()).all() and not counts_of(model).fell_back


def check_nan_logits(model, eager):
    weight = model.model.norm.weight.detach()
    weight[0] = torch.nan
    for options in ({}, {"top_k": 0}, {"eos_token_id": 0, "min_new_tokens": 12}, {"suppress_tokens": [0]}):
        with pytest.raises(RuntimeError, match="logits were NaN"):
            model.generate(**batch(model), do_sample=True, **options)
    assert not model.generate(**batch(model), max_new_tokens=2)[:, -2:].any()  # argmax gives the first NaN
    weight.copy_(eager.model.norm.weight.detach())
    same(model, eager, do_sample=True, top_k=1)


def check_seeds(model):
    def run(seed, **options):
        torch.manual_seed(seed)
        return model.generate(**batch(model), do_sample=True, top_p=0.9, temperature=1.3, **options)

    first = run(1)
    assert torch.equal(first, run(1)) and not torch.equal(first, run(2))
    assert torch.equal(first, run(1, max_time=1e6))
    assert not torch.equal(first, model.generate(**batch(model), do_sample=True, top_p=0.9, temperature=1.3))


def check_batch_invariance(model, **options):
    def run(inputs):
        torch.manual_seed(3)
        return model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]

    inputs = batch(model, (5, 70, 1))
    with ferrule.settings(batch_invariant=True):
        alone = [run({"input_ids": row[row != PAD][None]}) for row in inputs["input_ids"]]
        assert torch.equal(run(inputs), torch.cat(alone))


def check_threads(model, eager):
    inputs = [batch(eager, (3 + at, 9)) for at in range(6)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda each: model.generate(**each), inputs))
    assert_close(found, [eager.generate(**each) for each in inputs], rtol=0, atol=0)
    assert counts_of(model) == Counts(6)


def _load_others(model):
    model.load_state_dict({name: each.flip(-1) for name, each in model.state_dict().items()})


def _assign_others(model):
    model.load_state_dict({name: each.flip(-1) for name, each in model.state_dict().items()}, assign=True)


def _step(model):
    model.requires_grad_(True)
    for each in model.parameters():
        each.grad = each.detach().flip(0)
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def _replace_layer(model):
    old = model.model.layers[0].mlp.up_proj
    model.model.layers[0].mlp.up_proj = new = copy.deepcopy(old)
    new.weight.data = old.weight.flip(0) * 3


def _set_data(model):
    model.lm_head.weight.data = model.lm_head.weight.flip(0)


def _change_scaling(model):
    model.model.layers[0].self_attn.scaling = 3.0


def _drop_layer(model):
    model.config.num_hidden_layers, model.config.layer_types = 1, model.config.layer_types[:1]


def _hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 5)


def _wrap_forward(model):
    forward = model.model.layers[1].forward
    model.model.layers[1].forward = lambda *args, **kwargs: -forward(*args, **kwargs)


def _adapt(model):
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Softmin(-1))


# Each with the reason for which transformers then has to run the model.
CHANGES = {
    _load_others: None,
    _assign_others: None,
    _step: None,
    _replace_layer: None,
    _set_data: None,
    _change_scaling: None,
    _drop_layer: "layers",
    _hook: "hook",
    _wrap_forward: "forward",
    _adapt: "replaced",
}


def check_change(model, eager, change):
    before = same(model, eager)[0]
    change(model), change(eager)
    assert not torch.equal(same(model, eager, reason=CHANGES[change])[0], before)
