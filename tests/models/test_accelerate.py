"""What `accelerate` leaves unchanged, and `Trainer`."""

import copy
import inspect
import pickle
import runpy
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

import ferrule
from ferrule.models import acceleration, fused_layers, logits
from ferrule.summary import Counts
from tests.ops.selection import WHOLE

from . import scenarios, zoo

BATCH = zoo.batch_for("llama")


def attributes_of(model):
    return {name: set(vars(module)) for name, module in model.named_modules()}


@pytest.fixture
def used():
    """A model whose head has been changed too, as the first loss does, and its eager twin."""
    model, eager = zoo.pair("qwen3")
    with ferrule.settings(cpu_backend="auto"):
        model(**BATCH)
    return model, eager


def test_a_small_model_on_the_cpu_runs_as_it_was(used):
    assert used[0].ferrule.summary() == {
        "forward": Counts(0, {fused_layers.ON_CPU: 1, acceleration.NO_GAIN: 1}),
        "generate": Counts(),
    }


def test_parameters_and_files_are_unchanged(used, tmp_path):
    model, eager = used
    assert ferrule.accelerate(model) is model and type(model) is type(eager) and repr(model) == repr(eager)
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    files = []
    for each, folder in ((model, tmp_path / "ours"), (eager, tmp_path / "theirs")):
        each.save_pretrained(folder)
        files.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert files[0] == files[1]


def test_copies_are_plain_models(used):
    model, eager = used
    pickled = pickle.dumps(model)
    assert b"ferrule" not in pickled
    for each in (copy.deepcopy(model), pickle.loads(pickled)):
        assert attributes_of(each) == attributes_of(eager)
    assert "forward" not in vars(model._replicate_for_data_parallel()) and "forward" in vars(model)


def test_undo(used):
    model, eager = used
    (handle := model.ferrule).undo()
    assert attributes_of(model) == attributes_of(eager)
    assert ferrule.accelerate(model).ferrule is not handle
    handle.undo()
    assert model.ferrule.summary()["forward"] == Counts()


def test_a_later_wrapper_survives_copying_and_undo(used):
    """This is how Trainer's mixed precision wraps a forward."""
    model, eager = used
    function, handle = model.forward.__func__, model.ferrule
    model.forward = (lambda self, **batch: function(self, **batch).loss * 2).__get__(model)
    twin = copy.deepcopy(model)
    twin.model.norm.weight.data.zero_()
    assert_close(twin(**BATCH).item(), 2 * torch.tensor(zoo.VOCABULARY).log().item(), rtol=1e-5, atol=0)
    handle.undo()
    assert model(**BATCH) == 2 * eager(**BATCH).loss and not handle.summary()["forward"].routed


@pytest.mark.skipif(not WHOLE, reason="runs with OPS_TESTS=all")
def test_torch_compile_traces_the_plain_model(used):
    model, eager = used
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(**BATCH).loss, eager(**BATCH).loss)


def test_generate_on_transformers_path_fuses_nothing():
    (model, eager), before = zoo.pair("llama"), scenarios.captures()
    tokens = [each.generate(BATCH["input_ids"], max_new_tokens=4, use_cache=False) for each in (model, eager)]
    assert torch.equal(*tokens) and scenarios.captures() == before
    assert model.ferrule.summary() == {"forward": Counts(), "generate": Counts(0, {"use_cache is off": 1})}


@pytest.mark.parametrize("thing", ["gpt2", torch.nn.Linear(1, 1), transformers.LlamaForCausalLM])
def test_anything_else_is_refused(thing):
    with pytest.raises(ferrule.FerruleError, match="takes one transformers model"):
        ferrule.accelerate(thing)


def test_an_old_transformers_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.9.1")
    with pytest.raises(ImportError, match=r"5\.17 or later, not 5\.9\.1"):
        ferrule.accelerate(torch.nn.Linear(1, 1))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"ferrule\[models\]"):
        ferrule.accelerate(torch.nn.Linear(1, 1))


def losses_under_trainer(model, rows, folder, **options):
    options |= {"max_steps": 4, "logging_steps": 1, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(folder, save_strategy="no", use_cpu=True, **options)
    (trainer := transformers.Trainer(model, arguments, train_dataset=rows)).train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


@pytest.mark.parametrize("bf16", [False, True] if WHOLE else [False])
def test_trainer_never_reads_the_logits(bf16, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setattr(logits.Projection, "read", None)
    model, eager = zoo.pair("llama", num_hidden_layers=1)
    batch = zoo.batch_for("llama", rows=4, padded=True)
    rows = [{name: each[at] for name, each in batch.items()} for at in range(4)]
    curves = [losses_under_trainer(each, rows, tmp_path, bf16=bf16, learning_rate=0.01) for each in (model, eager)]
    assert_close(*curves, rtol=0.02 if bf16 else 1e-3, atol=0)
    assert model.ferrule.summary()["forward"] == Counts(8)


@pytest.mark.skipif(not WHOLE, reason="runs with OPS_TESTS=all")
def test_smollm2_follows_eagers_loss_curve(tmp_path, monkeypatch):
    """The interpreter is too slow for this size, so fusing is forced on the CPU's own back ends."""
    pytest.importorskip("accelerate")
    pytest.importorskip("halide")
    for module in (acceleration, fused_layers):
        monkeypatch.setattr(module, "runs_on_torch", lambda tensor: False)
    name, text = "HuggingFaceTB/SmolLM2-135M", inspect.getdoc(torch.optim.AdamW).partition("Args:")[2]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :128]
    rows, curves = [{"input_ids": each, "labels": each} for each in tokens.view(4, 32)], []
    for change in (lambda model: model, ferrule.accelerate):
        model = change(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
        with ferrule.settings(cpu_backend="auto"):
            curves.append(losses_under_trainer(model, rows, tmp_path, learning_rate=1e-4))
    assert_close(*curves, rtol=2e-3, atol=0)
    assert curves[0][-1] < 0.8 * curves[0][0] and model.ferrule.summary()["forward"] == Counts(8)


@pytest.mark.skipif(not WHOLE, reason="runs with OPS_TESTS=all")
def test_the_example(pytestconfig, monkeypatch, capsys):
    pytest.importorskip("accelerate")
    monkeypatch.setattr(sys, "argv", ["fine_tune.py", "--steps", "1", "--length", "16"])
    with ferrule.settings(cpu_backend="auto"):
        runpy.run_path(str(pytestconfig.rootpath / "examples" / "fine_tune.py"), run_name="__main__")
    assert "train_loss" in capsys.readouterr().out
