"""The decoder's logits, against transformers'."""

import pytest
import torch

pytest.importorskip("transformers")

import ferrule
from ferrule.decoder.passes import Decoder
from tests.decoder import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_gives_transformers_logits(family):
    model = tiny.build(family)
    sequences = tiny.prompts(model, [66, 4, 23])
    found = tiny.decoded_logits(Decoder(model), sequences, 3)
    torch.testing.assert_close(found, tiny.expected_logits(model, sequences, 3), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("lengths", [[66], [140, 3]])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_kernels_give_transformers_logits(family, lengths):
    model = tiny.build(family)
    sequences = tiny.prompts(model, lengths)
    with ferrule.settings(cpu_backend="interpreter"):
        found = tiny.decoded_logits(Decoder(model), sequences, 2)
    torch.testing.assert_close(found, tiny.expected_logits(model, sequences, 2), atol=3e-5, rtol=1e-4)
