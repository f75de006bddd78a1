import importlib.util

import pytest

import ferrule
from tests.ops.selection import WHOLE
from tests.routing import scenarios


def test_training_follows_eagers_loss():
    scenarios.training(scenarios.Gated, "cpu", steps=50 if WHOLE else 8)


@pytest.mark.services
def test_gpt2_gives_eagers_logits(gpt2):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2, attn_implementation="eager")
    # The routing is what is tested, and the interpreter would take several times as long.
    with ferrule.settings(cpu_backend="halide" if importlib.util.find_spec("halide") else "interpreter"):
        logits = scenarios.same_logits(model, tokenizer("Thank you very", return_tensors="pt").input_ids, "cpu")
    assert tokenizer.decode(logits[0, -1].argmax()) == " much"
