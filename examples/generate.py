"""Generate with an unmodified transformers model, before and after `ferrule.accelerate`.

pip install 'ferrule[models]'
python examples/generate.py

The weights are random, so nothing is downloaded. chat.py talks to a real model.
"""

import time

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import ferrule

NEW_TOKENS = 32


def timed(model, prompt, count):
    start = time.perf_counter()
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count)[0, -count:].tolist()
    return tokens, time.perf_counter() - start


def main():
    device, layers = ("cuda", 28) if torch.cuda.is_available() else ("cpu", 1)
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    torch.manual_seed(0)
    with torch.device(device):
        model = Qwen3ForCausalLM(Qwen3Config(vocab_size=8192, num_hidden_layers=layers, **sizes)).eval()
        prompt = torch.randint(8192, (1, 32))
    print(f"A Qwen3 with {model.num_parameters() / 1e6:.0f}M random fp32 weights on {device}.")
    timed(model, prompt, 2)
    expected, plain = timed(model, prompt, NEW_TOKENS)

    ferrule.accelerate(model)
    print(f"The first accelerated call took {timed(model, prompt, 2)[1]:.1f} s.")
    tokens, ours = timed(model, prompt, NEW_TOKENS)
    same = sum(a == b for a, b in zip(tokens, expected, strict=True))
    rates = f"transformers {NEW_TOKENS / plain:.0f}, ferrule {NEW_TOKENS / ours:.0f}"
    print(f"Tokens a second: {rates}. {same} of {NEW_TOKENS} tokens are the same.")
    if device == "cpu":
        print("The gain needs a GPU, where each token is one CUDA graph.")


if __name__ == "__main__":
    main()
