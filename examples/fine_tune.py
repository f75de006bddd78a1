"""Fine-tune a language model on a text file with transformers' Trainer. ferrule adds one line.

pip install 'ferrule[models]' accelerate
python examples/fine_tune.py --text README.md
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ferrule


def main():
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="by default, this program")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save", type=Path, help="a folder for the result")
    options = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text(), return_tensors="pt").input_ids[0]
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(options.length) if len(row) == options.length]
    if not rows:
        parser.error(f"{options.text} has {len(tokens)} tokens, fewer than --length")

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ferrule.accelerate(model)  # the added line

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
        )
        Trainer(model, arguments, train_dataset=rows).train()
    if options.save:
        model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
