import json
import logging
import re
import runpy
import sys

import pytest
import torch
from typer.testing import CliRunner

from ferrule.cli import app
from ferrule.models import footprint
from tests.generation import scenarios
from tests.ops.selection import WHOLE


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A folder with a chat model, and the model."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (_, model), tokenizer = scenarios.pair(), scenarios.tokenizer()
    tokenizer.chat_template = "w7. {{ messages[0].content }}{% if add_generation_prompt %} w8.{% endif %}"
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    return tmp_path, model


def run(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False)


def refusal(*arguments):
    result = run(*arguments)
    lines = [each for each in result.stderr.splitlines() if each and not each.startswith("Loading weights")]
    assert (result.exit_code, result.stdout, len(lines)) == (1, "", 1), result.stderr
    return result.stderr


def test_it_streams_the_answer_to_the_chat_and_then_its_speed(saved):
    folder, model = saved
    result = run(folder, "w3. w4.", "--max-new-tokens", 6, "--temperature", 0)
    wanted = model.generate(torch.tensor([[7, 3, 4, 8]]), max_new_tokens=6)[0, 4:]
    assert result.stdout == scenarios.tokenizer().decode(wanted, skip_special_tokens=True) + "\n"
    assert "runs on the CPU" in result.stderr
    assert re.search(
        r"6 tokens, the first after \d+ ms, then [\d.]+ tokens/s. The limit .* tokens/s.\n$", result.stderr
    )
    assert run(folder, "w3.", "--max-new-tokens", 1, "--temperature", 0.7, "--quantize", "int4").exit_code == 0


def test_each_failure_is_one_line(saved, monkeypatch):
    folder, _ = saved
    assert "neither a folder nor a model" in refusal(folder / "absent", "w3.")
    assert "int4" in refusal(folder, "w3.", "--quantize", "int3")
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "Cannot load" in refusal(folder, "w3.")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 1 << 36}))
    assert re.search(r"too large: it needs [\d.]+ GiB, and cpu has", refusal(folder, "w3."))
    (folder / "config.json").unlink()
    assert "Cannot read the config" in refusal(folder, "w3.")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "ferrule[models]" in refusal(folder, "w3.")


def test_files_that_do_not_fit_each_other_are_one_line(saved, caplog, monkeypatch):
    folder, model = saved
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    config, tokenizer = json.loads((folder / "config.json").read_text()), scenarios.tokenizer()
    for change, cause in (
        ({"intermediate_size": 72}, "down_proj.weight is [48, 80] in the weights, but [48, 72] by the config"),
        ({"num_hidden_layers": 3, "layer_types": None}, "needs model.layers.2.input_layernorm.weight"),
    ):
        (folder / "config.json").write_text(json.dumps(config | change))
        assert cause in refusal(folder, "w3.")
    assert "LOAD REPORT" not in caplog.text
    model.resize_token_embeddings(8)
    model.save_pretrained(folder)
    assert "the token 8, but the embedding has 8 rows" in refusal(folder, "w3.")
    tokenizer.chat_template = "{{ raise_exception('A system message must come first') }}"
    tokenizer.save_pretrained(folder)
    assert "chat template failed: A system message must come first" in refusal(folder, "w3.")


def test_the_limit_counts_the_weights_that_a_token_reads(monkeypatch):
    monkeypatch.setattr(footprint, "_host_bandwidth", lambda tensors: 1e9)
    model, _ = scenarios.pair("qwen3_moe")
    unread = 101 * 48 + 2 * 3 * 32 * 48  # the embedding, and two experts of four
    floats = model.num_parameters() + sum(each.numel() for each in model.buffers()) - unread
    assert footprint.token_rate_limit(model) == pytest.approx(1e9 / (4 * floats))


@pytest.mark.skipif(not WHOLE, reason="runs with OPS_TESTS=all")
def test_the_example(pytestconfig, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["chat.py", "--max-new-tokens", "8"])
    monkeypatch.setattr(sys, "stdin", iter(["What is the capital of France?\n", "And of Italy?\n"]))
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "chat.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "Paris" in output and "Rome" in output and re.search(r"generate +2 +0", output)
