"""From 4B on, Gemma 3's checkpoints hold a vision tower beside the decoder."""

import copy

import torch
import transformers

import ferrule
from tests.decoder import tiny
from tests.generation import scenarios


def test_text_takes_the_fast_path_and_images_do_not():
    text = tiny.build("gemma3_text")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes | {"image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=1, image_token_index=100
    )
    eager = transformers.AutoModelForCausalLM.from_config(config).eval()
    eager.model.language_model.load_state_dict(text.model.state_dict())
    eager.generation_config = transformers.GenerationConfig(pad_token_id=scenarios.PAD, max_new_tokens=4)
    model, inputs = ferrule.accelerate(copy.deepcopy(eager)), scenarios.batch(text)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    found, expected = scenarios.same(model, eager, inputs, return_dict_in_generate=True, output_logits=True)
    torch.testing.assert_close(found.logits, expected.logits, atol=3e-5, rtol=1e-4)
    scenarios.same(model, eager, inputs)
    tokens = torch.tensor([[5, 100, 7]])
    image = {"pixel_values": torch.randn(1, 3, 4, 4), "token_type_ids": (tokens == 100).long()}
    model.generate(input_ids=tokens, **image)
    assert any("was passed" in reason for reason in scenarios.counts_of(model).fallbacks)
