"""`ferrule.accelerate`: the tiny models and scenarios of tests/models, and a bf16 model of a real width."""

import copy

import pytest
import torch

import ferrule
from ferrule.summary import Counts

pytest.importorskip("transformers")

from tests.models import scenarios, zoo

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_config")]

DEVICE = "cuda"
WIDE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "head_dim": 128, "vocab_size": 65536}


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_an_architecture(name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # for the ViT's convolution
        scenarios.check_architecture(name, DEVICE)


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_a_way_to_train(scenario):
    scenario(DEVICE)


def step(model, tokens):
    """All the gradients as one vector, and the memory that the step added at its peak."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(tokens, labels=tokens).loss.backward()
    peak = torch.cuda.max_memory_allocated() - before
    gradients = torch.cat([each.grad.float().flatten() for each in model.parameters()])
    model.zero_grad()
    return gradients, peak


def test_bf16_is_as_exact_as_eager_in_half_the_memory():
    eager = zoo.build("qwen3", DEVICE, noise=0.0, **WIDE).bfloat16()
    model, tokens = ferrule.accelerate(copy.deepcopy(eager)), torch.randint(1, 65536, (4, 1024), device=DEVICE)
    exact, _ = step(copy.deepcopy(eager).float(), tokens)
    step(model, tokens)
    (ours, our_peak), (theirs, their_peak) = step(model, tokens), step(eager, tokens)
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()
    assert our_peak < their_peak / 2 and model.ferrule.summary()["forward"] == Counts(2)


def test_logits_are_right_after_a_fused_optimizers_step():
    model, batch = ferrule.accelerate(zoo.build("llama", DEVICE)), zoo.batch_for("llama", DEVICE)
    expected = model(**batch).logits.detach().clone()
    (output := model(**batch)).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    torch.testing.assert_close(output.logits.detach(), expected)
    assert not torch.allclose(model(**batch).logits.detach(), expected)
