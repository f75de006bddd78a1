"""Chat with a language model. Each line of the input is a message.

pip install 'ferrule[models]'
python examples/chat.py --model Qwen/Qwen3-8B --quantize int4
"""

import argparse
import sys

from transformers import AutoTokenizer, TextStreamer

import ferrule


def main():
    parser = argparse.ArgumentParser(description="Chat with a language model.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--quantize", choices=["fp8", "int4", "nvfp4"])
    parser.add_argument("--max-new-tokens", type=int, default=512)
    options = parser.parse_args()

    model = ferrule.from_pretrained(options.model, quantize=options.quantize)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs.to(model.device), max_new_tokens=options.max_new_tokens, streamer=streamer)
        answer = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    print(model.ferrule.summary())


if __name__ == "__main__":
    main()
