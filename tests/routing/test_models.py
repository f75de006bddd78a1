import importlib.util

import pytest

import ferrule
from tests.ops.selection import WHOLE
from tests.routing import scenarios

GPT2 = "openai-community/gpt2"


def test_training_follows_eagers_loss():
    scenarios.training(scenarios.Gated, "cpu", steps=50 if WHOLE else 8)


@pytest.mark.services
def test_gpt2_gives_eagers_logits(lacking):
    try:
        import transformers
    except ImportError:
        lacking("transformers, from the `services` extra")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
        model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager")
    except OSError as error:
        lacking(f"the weights of {GPT2}: {error}")
    # The routing is what is tested, and the interpreter would take several times as long.
    with ferrule.settings(cpu_backend="halide" if importlib.util.find_spec("halide") else "interpreter"):
        logits = scenarios.same_logits(model, tokenizer("Thank you very", return_tensors="pt").input_ids, "cpu")
    assert tokenizer.decode(logits[0, -1].argmax()) == " much"
