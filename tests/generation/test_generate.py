import copy
import pickle
import sys
import weakref

import pytest
import torch
import transformers
from torch.testing import assert_close

import ferrule
from ferrule import ops
from ferrule.decoder.model_passes import Decoder
from ferrule.generation import choice_kernels, loops
from ferrule.generation.token_choice import Rules, Sampling, TokenChooser
from ferrule.models.prompts import CACHE
from ferrule.summary import Counts
from tests.decoder import tiny
from tests.generation import scenarios
from tests.generation.scenarios import batch, counts_of, pair, same
from tests.ops.selection import WHOLE


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_gives_transformers_tokens(family):
    same(*pair(family))


def test_the_norms_run_on_halide_when_asked(monkeypatch):
    pytest.importorskip("halide")
    rows, rms_norm = [], ops.rms_norm
    monkeypatch.setattr(ops, "rms_norm", lambda x, *rest: rows.append(x) or rms_norm(x, *rest))
    with ferrule.settings(cpu_backend="halide"):  # which refuses whatever Halide cannot run
        same(*pair("llama"))
    assert len(rows) > 12


def test_sampling_from_nan_logits_raises_and_leaves_the_model_usable(either_loop):
    scenarios.check_nan_logits(*pair())


def test_smollm2_gives_transformers_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = ferrule.from_pretrained(name, dtype=torch.float32, device_map="cpu")
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    chats = [[{"role": "user", "content": each}] for each in ("What is the capital of France?", "Count to five.")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    found = model.generate(**inputs, max_new_tokens=12)
    assert counts_of(model) == Counts(1) and "Paris" in tokenizer.decode(found[0])
    model.ferrule.undo()
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=12))


def test_ends_and_penalties(either_loop):
    scenarios.check_ends_and_penalties(*pair())


def test_the_kernels_around_the_sampler_match_pytorch():
    torch.manual_seed(0)
    logits, drawn = torch.randn(3, 2200).bfloat16()[:, :2100], torch.tensor([5, 2099, 7])
    state = torch.randint(2, (3, 2100), dtype=torch.uint8), torch.zeros(2100, dtype=torch.uint8), torch.tensor([9])
    state += torch.tensor([1, 0, -4]), torch.tensor([2**40, 0, 3]), torch.zeros(3, dtype=torch.uint8)
    logits[0, 5], logits[1, 0], logits[2, 7] = torch.nan, torch.nan, -torch.inf
    state[1][[7, 2099]], progress, results = 1, torch.tensor([[1, 2, 3], [1, 1, 0]]), []
    for backend in ("auto", "interpreter"):
        mine, (seen, is_end, *_) = copies = copy.deepcopy((progress, state))
        with ferrule.settings(cpu_backend=backend):
            scores = choice_kernels.penalize(logits, seen, is_end, torch.tensor([1.3]), state[3])
            choice_kernels.advance(mine, drawn, logits, *copies[1])
        results.append((scores, copies))
    assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert mine.tolist() == [[5, 2099, 9], [1, 0, 0]] and copies[1][-1].tolist() == [1, 0, 1]


def test_the_kernels_around_the_sampler_compile():
    words, flags, floats = torch.int64, torch.uint8, torch.float32
    launches = {
        choice_kernels._penalize: (floats, torch.bfloat16, 151936, flags, flags, floats, words, 151936, 2048),
        choice_kernels._advance: (words, words, floats, 151936, 1, flags, flags, words, words, words, flags, 151936),
    }
    for kernel, arguments in launches.items():
        assert ferrule.compile_async(kernel, *arguments, target="sm_90")[0].result().asm["cubin"]


@pytest.mark.parametrize("options", [{}, {"max_time": 1e6}])
def test_a_streamer_gets_the_same_calls(either_loop, options):
    scenarios.check_streamer(*pair(), **options)


@pytest.mark.parametrize("with_ends", [False, True])
def test_users_processors_and_criteria_see_the_same(either_loop, with_ends):
    scenarios.check_users_code(*pair(), with_ends)


def test_stop_strings_and_pipeline():
    (model, eager), tokenizer = pair(), scenarios.tokenizer()
    stops = [f"w{each}." for each in scenarios.ends_of(eager, batch(eager))]
    tokenizer.add_tokens(["abcdef"])  # StopStringCriteria measures tokens behind this prefix
    assert same(model, eager, stop_strings=stops, tokenizer=tokenizer)[0].shape[1] < 11 + 12
    pipelines = [transformers.pipeline("text-generation", each, tokenizer=tokenizer) for each in (model, eager)]
    texts = [each(["w3. w4.", "w9."], batch_size=2, do_sample=False, max_new_tokens=5) for each in pipelines]
    assert texts[0] == texts[1] and counts_of(model) == Counts(2)


@pytest.mark.parametrize(("family", "lengths"), [("qwen3", (5, 11, 1)), ("gemma3_text", (12, 3)), ("mistral", (2,))])
def test_continuing_from_a_returned_cache(captures, family, lengths):
    scenarios.check_continuing(*pair(family), lengths)


def test_a_users_cache_with_only_the_new_tokens_and_padding_between():
    results = []
    for each in (models := pair()):
        cache, first, second = transformers.DynamicCache(), batch(each, (4, 2)), batch(each, (1, 3))
        each(**first, position_ids=(first["attention_mask"].cumsum(1) - 1).clamp(min=0), **{CACHE: cache})
        mask = torch.cat([first["attention_mask"], second["attention_mask"]], 1)
        results.append(each.generate(second["input_ids"], attention_mask=mask, **{CACHE: cache}))
        results.append(each.generate(**first, **{CACHE: (empty := transformers.DynamicCache())}))
        results.append(empty.layers[1].values[0])
    assert_close(results[:3], results[3:], rtol=1e-4, atol=1e-4)
    assert counts_of(models[0]) == Counts(2)


@pytest.mark.parametrize("options", [{}, {"min_p": 0.3, "repetition_penalty": 1.5}, {"typical_p": 0.6}])
def test_samples_follow_transformers_distribution(options):
    scenarios.check_distribution(*pair(num_hidden_layers=1), **options)


def test_top_k_on_the_cpu_keeps_ties():
    chooser = TokenChooser(rows := 200, 9, torch.device("cpu"))
    chooser.start(Sampling(1.0, top_k=2), Rules(), [])
    chooser.choose(torch.tensor([0.9, 1, 0.9, 1, 0.9, 1.1, 0.9, 1, 0.9]).expand(rows, -1))
    assert chooser.tokens.unique().tolist() == [1, 3, 5, 7]


def test_a_seed_fixes_the_samples(either_loop):
    model, eager = pair()
    scenarios.check_seeds(model)
    state = torch.get_rng_state()
    same(model, eager)
    assert torch.equal(state, torch.get_rng_state())


def test_returned_scores_allow_the_sampled_tokens():
    model, _ = pair()
    output = model.generate(**batch(model), do_sample=True, top_k=3, return_dict_in_generate=True, output_scores=True)
    assert model.compute_transition_scores(output.sequences, output.scores).isfinite().all()
    assert (torch.stack(output.scores).isfinite().sum(2) == 3).all()


@pytest.mark.parametrize("do_sample", [False, True])
def test_batch_invariance(do_sample):
    scenarios.check_batch_invariance(model := pair()[0], do_sample=do_sample)
    with ferrule.settings(batch_invariant=True):
        assert len(model.generate(**batch(model, [4]), do_sample=True, num_return_sequences=3).unique(dim=0)) == 3


def test_threads(captures):
    scenarios.check_threads(*pair())


def test_one_capture_serves_all_lengths_and_options(captures, monkeypatch):
    monkeypatch.setattr(loops, "_GROWTH", 5)
    model, eager = pair()
    with torch.inference_mode():
        same(model, eager, batch(eager, (3, 4)))
    model.generate(**batch(eager, (9, 2)), do_sample=True, temperature=0.5, top_p=0.8, eos_token_id=[3, 4])
    model.load_state_dict(eager.state_dict())
    same(model, eager, batch(eager, (60, 4)), max_new_tokens=20)
    assert len(captures) == 1


@pytest.mark.parametrize("change", scenarios.CHANGES, ids=lambda each: each.__name__)
def test_a_change_takes_effect_on_the_next_call(captures, change):
    scenarios.check_change(*pair(), change)


def test_to_makes_new_graphs(captures):
    model, eager = pair()
    model.half().generate(**batch(model))
    same(model.float(), eager.half().float())
    same(model.to("cpu"), eager)
    assert len(captures) == 2


def test_to_frees_the_old_tensors():
    model, eager = pair()
    same(model, eager)
    old = weakref.ref(model.model.rotary_emb.inv_freq)
    model.half()
    assert old() is None


def test_changes_outside_the_modules_take_effect(monkeypatch):
    model, eager = pair("gemma3_text")
    same(model, eager)
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: None):
        same(model, eager, reason="hook")
    norm = type(model.model.norm)
    for owner, name in ((norm, "forward"), (sys.modules[norm.__module__], "rotate_half")):
        same(model, eager)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *args: args[-1])
            same(model, eager, reason=name)
    before = same(model, eager)[0]
    for each in (model, eager):
        each.config.layer_types.reverse()
    assert not torch.equal(model.generate(**batch(model)), before)


def test_a_lora_adapter_runs_on_transformers_until_it_is_merged():
    peft = pytest.importorskip("peft")
    models = pair()
    same(*models)
    wrapped = []
    for each in models:
        torch.manual_seed(0)
        wrapped.append(peft.get_peft_model(each, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)))
    same(*wrapped, reason="replaced")
    same(*(each.merge_and_unload() for each in wrapped))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted"),
        ({"cache_implementation": "static"}, "cache"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"position_ids": torch.tensor([[3, 5, 9, 20]])}, "position_ids"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 0]])}, "right"),
        ({"inputs_embeds": torch.ones(1, 4, 48)}, "inputs_embeds"),
        ({"eos_token_id": 5, "pad_token_id": -1}, "pad token"),
        ({"custom_generate": transformers.GenerationMixin._sample}, "custom_generate"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_the_fast_path_lacks_runs_on_transformers(options, reason):
    model, eager = pair()
    same(model, eager, batch(eager, [4]) | options, reason, max_new_tokens=4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_more_fallbacks():
    model, eager = pair("mistral")
    same(model, eager, batch(eager, [4]) | {"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "between")
    with torch.autocast("cpu"):
        same(model, eager, reason="autocast")
    model.generate(**batch(model), streamer=(streamer := scenarios.Recorder()), use_cache=False)
    assert len(streamer.calls) == 1 + 12 + 1
    model.train().gradient_checkpointing_enable()
    model.generate(**batch(model, [3]), max_new_tokens=1)
    assert "gradient checkpointing is on" in counts_of(model).fallbacks
    eager = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=101)).eval()
    same(ferrule.accelerate(copy.deepcopy(eager)), eager, reason="GPT2LMHeadModel", max_new_tokens=2)


def test_bad_arguments_get_transformers_errors():
    model, _ = pair()
    with pytest.raises(ValueError, match="max_tokens"):
        model.generate(**batch(model), max_tokens=3)
    with pytest.raises(IndexError):
        model.generate(torch.tensor([[101]]))


def test_running_out_of_memory_leaves_the_model_and_the_cache_usable(monkeypatch):
    model, eager = pair()
    first = same(model, eager, batch(eager, [4]), return_dict_in_generate=True)[0]

    def fail(*args):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(Decoder, "step", fail)
        model.generate(first.sequences, **{CACHE: first[CACHE]})
    assert torch.equal(model.generate(first.sequences, **{CACHE: first[CACHE]}), eager.generate(first.sequences))


def test_copies_and_undo_give_the_plain_model():
    model, eager = pair()
    wanted = same(model, eager)[1]
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.ferrule.undo()
    for each in (*copies, model):
        assert vars(each).keys() == vars(eager).keys() and torch.equal(each.generate(**batch(each)), wanted)


@pytest.mark.skipif(not WHOLE, reason="runs with OPS_TESTS=all")
def test_the_whole_loop_in_the_interpreter(captures):
    model, eager = pair(num_hidden_layers=1)
    with ferrule.settings(cpu_backend="interpreter", batch_invariant=True):
        options = {"max_new_tokens": 4, "min_new_tokens": 2, "eos_token_id": 9, "repetition_penalty": 1.3}
        same(model, eager, batch(eager, (3, 2)), do_sample=True, top_k=1, **options)
