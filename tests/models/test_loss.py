"""The loss and the deferred logits. With the default back end for the CPU, the layers stay eager."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import ferrule
from ferrule.models import acceleration, logits

from . import zoo

BATCH = zoo.batch_for("llama", padded=True)


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """A list that grows whenever deferred logits are computed. Any size pays here, on the PyTorch back end."""
    monkeypatch.setattr(acceleration, "_FEWEST_CPU_TOKENS", 0)
    monkeypatch.setattr(acceleration, "_FEWEST_CPU_LOGITS", 0)
    read, found = logits.Projection.read, []
    monkeypatch.setattr(logits.Projection, "read", lambda self: found.append(1) or read(self))
    with ferrule.settings(cpu_backend="auto"):
        yield found


def pair(name="llama", **options):
    return zoo.pair(
        name, num_hidden_layers=1, **({"layer_types": ["full_attention"]} if name == "gemma3" else {}), **options
    )


def loss_reasons(model):
    return {each for each in zoo.reasons_of(model) if each.startswith("loss")}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "gemma3", "bert"])  # tied weights, a soft cap, a bias
def test_the_loss_needs_no_logits(name, autocast, reads):
    model, eager = pair(name)
    with torch.autocast("cpu", enabled=autocast):
        output = model(**BATCH)
    output.loss.backward()
    assert output.logits.float().shape == (2, 7, zoo.VOCABULARY) and output.logits.requires_grad and not reads
    zoo.compare(model, eager, BATCH, tolerance=0.05 if autocast else 1e-5, autocast=autocast)
    assert len(reads) == 1 and loss_reasons(model) == set()


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 31},
        {"num_items_in_batch": torch.tensor(31)},
        {"shift_labels": BATCH["labels"].flip(1)},
        {"ignore_index": int(BATCH["input_ids"][0, 3]), "labels": BATCH["input_ids"]},
        {"logits_to_keep": 3, "labels": BATCH["labels"][:, -3:]},
    ],
)
def test_the_options_of_the_loss(options):
    model, eager = pair()
    zoo.compare(model, eager, BATCH | options)
    assert loss_reasons(model) == set()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def read_first_without_gradients(x):
    with torch.inference_mode():
        x.argmax()
    return x


def write_after_deriving(x):
    half, flat = x / 2, x.view(-1, zoo.VOCABULARY)
    x.mul_(3)
    return half.flatten() + flat.flatten()


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[:, :-1].logsumexp(-1),
        lambda x: torch.cat([x, x.float()]),
        lambda x: functional.cross_entropy(x.view(14, -1), BATCH["labels"].flatten(), label_smoothing=0.1),
        lambda x: Square.apply(x / 2),
        read_first_without_gradients,
        write_after_deriving,
    ],
)
def test_the_logits_have_gradients(use):
    model, eager = pair("gemma3")
    zoo.compare(model, eager, BATCH, lambda output: output.loss + use(output.logits).square().mean())


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [lambda x: torch.tensor(x.tolist()), lambda x: x.data, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))],
)
def test_the_logits_leave_as_a_plain_tensor(read):
    model, eager = pair()
    found = read(model(**BATCH, return_dict=False)[1])
    assert type(found) is torch.Tensor and torch.equal(found, eager(**BATCH).logits)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.get_output_embeddings().weight.data[3, 5].add_(1e-6),
        lambda model: model.get_output_embeddings().bias.data.neg_(),
        lambda model: model.double(),
    ],
)
def test_logits_that_can_no_longer_be_computed_are_an_error(change):
    model, eager = pair("bert")
    read, unread = model(**BATCH), model(**BATCH)
    read.logits.detach()
    unread.loss.backward()
    change(model)
    assert torch.equal(read.logits, eager(**BATCH).logits)
    with pytest.raises(ferrule.FerruleError, match="have changed since"):
        unread.logits.sum()


def test_logits_are_right_after_an_optimizers_step(monkeypatch):
    model, eager = pair("bert")
    optimizer, held = torch.optim.AdamW(model.parameters(), fused=True), model(**BATCH)
    held.loss.backward()
    optimizer.step()
    assert torch.equal(held.logits, eager(**BATCH).logits)
    monkeypatch.setattr("ferrule.models.logits.Projection.copy_weights", lambda *_: pytest.fail("nobody holds them"))
    model(**BATCH).loss.backward()
    optimizer.step()


def test_a_gradient_that_would_be_missed_is_an_error():
    with pytest.raises(ferrule.FerruleError, match="does not pass through its logits"):
        pair()[0](**BATCH).logits.retain_grad()
    (changed := pair()[0](**BATCH).logits).mul_(2)
    with pytest.raises(ferrule.FerruleError, match="changed in place"):
        Square.apply(changed).sum().backward()


def own_loss(model):
    model.loss_function = lambda logits, labels, **options: logits.square().mean()


def parametrized(model):
    nn.utils.parametrizations.weight_norm(model.lm_head)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (own_loss, acceleration.FOREIGN_LOSS),
        (parametrized, acceleration.FOREIGN_HEAD),
        (lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head, nn.Tanh())), acceleration.FOREIGN_HEAD),
        (lambda model: setattr(model.lm_head, "_is_fsdp_managed_module", True), acceleration.FOREIGN_HEAD),
        (lambda model: model.lm_head.register_forward_hook(lambda _, args, x: x + 1), acceleration.HOOKED_HEAD),
    ],
)
def test_a_loss_is_left_as_it_was(change, reason):
    model, eager = pair()
    model(**BATCH)
    for each in (model, eager):
        change(each)
    assert type(zoo.compare(model, eager, BATCH)[0].logits) is torch.Tensor and loss_reasons(model) == {reason}


def test_scaled_logits_are_computed(monkeypatch):
    monkeypatch.setitem(zoo.ARCHITECTURES, "granite", ("GraniteForCausalLM", zoo.ARCHITECTURES["llama"][1]))
    model, eager = pair("granite", logits_scaling=3.0)
    zoo.compare(model, eager, BATCH)
    assert loss_reasons(model) == {acceleration.UNKNOWN_LOSS}


def test_a_resized_vocabulary():
    model, _ = pair()
    model(**BATCH)
    model.resize_token_embeddings(64, mean_resizing=False)
    zoo.compare(model, copy.deepcopy(model), BATCH)
    assert loss_reasons(model) == set()


def test_on_the_cpu_logits_that_were_read_are_not_deferred_again():
    model, _ = pair()
    model(**BATCH).logits.sum()
    assert type(model(**BATCH).logits) is torch.Tensor and loss_reasons(model) == {acceleration.NO_GAIN}
