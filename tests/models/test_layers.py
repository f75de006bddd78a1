"""Fused layers, against eager. The interpreter, which the tests choose, makes a model on the CPU fuse."""

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

import ferrule
from ferrule.models import fused_layers, kv_cache
from tests.ops.selection import some

from . import scenarios, zoo


@pytest.mark.parametrize("name", some(zoo.ARCHITECTURES, 1, "architectures"))
def test_an_architecture(name):
    scenarios.check_architecture(name, "cpu")


@pytest.mark.parametrize("scenario", some(scenarios.ALL, 1, "scenarios"))
def test_a_way_to_train(scenario):
    scenario("cpu")


def wrap(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs) * 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda mlp: mlp.register_forward_pre_hook(lambda module, args: args[0] * 2), fused_layers.HOOKED),
        (lambda mlp: mlp.register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,)), fused_layers.HOOKED),
        (wrap, fused_layers.WRAPPED),
        (lambda mlp: setattr(mlp, "packed", torch.nn.Parameter(torch.ones(1).char(), False)), fused_layers.NOT_PLAIN),
    ],
)
def test_a_layer_is_left_as_it_was(change, reason):
    model, eager = zoo.pair("llama", num_hidden_layers=1)
    for each in (model, eager):
        change(each.model.layers[0].mlp)
    zoo.compare(model, eager, zoo.batch_for("llama"))
    assert zoo.reasons_of(model) == {reason}


def test_attentions_are_recorded_before_and_after_undo():
    model, eager = zoo.pair("llama", attn_implementation="eager")
    tokens = zoo.batch_for("llama")["input_ids"]
    expected = eager(tokens, output_attentions=True).attentions
    assert_close(model(tokens, output_attentions=True).attentions, expected)
    assert zoo.reasons_of(model) == {fused_layers.HOOKED}
    model.ferrule.undo()
    assert_close(model(tokens, output_attentions=True).attentions, expected)


def test_a_deferred_cache_is_up_to_date_for_any_other_use():
    cache, keys = DynamicCache(), torch.randn(1, 2, 3, 4)
    deferred = kv_cache.DeferredCache(cache)
    deferred.update(keys, keys, 0)
    assert kv_cache.is_empty(cache) and deferred.get_seq_length() == 3 and not kv_cache.is_empty(cache)
    assert deferred.update(keys, keys, 0)[0].shape[2] == 6
    deferred.shared = 1
    deferred.close()
    assert cache.shared == 1
    (deferred := kv_cache.DeferredCache(cache)).update(keys, keys, 0)
    with pytest.raises(ferrule.FerruleError, match="layer 0 of the KV cache twice"):
        deferred.close()
