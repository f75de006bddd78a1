"""GPT-2 over a paged KV cache: one prefill for several prompts, then a decoding step for each token.

python examples/paged_gpt2.py [PROMPT ...]    needs transformers; runs on a GPU if there is one, and else on the CPU
"""

import argparse
import random

import torch
import transformers

from ferrule import attention

PAGE = 8
PROMPTS = ["The tallest mountain in the world is", "Once upon a time, in a village by the sea, there lived", "Hello"]


class PagedGenerator:
    def __init__(self, model, pages, backend):
        self.model, self.device = model.transformer, model.device
        self.unembed, self.heads = model.lm_head, model.config.n_head
        self.dims = model.config.n_embd // self.heads
        self.caches = torch.empty(len(self.model.h), pages, 2, PAGE, self.heads, self.dims, device=self.device)
        self.free = random.Random(0).sample(range(pages), pages)
        workspace = torch.empty(16 << 20, dtype=torch.uint8, device=self.device)
        self.prefill = attention.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        self.decode = attention.BatchDecodeWithPagedKVCacheWrapper(workspace, backend=backend)

    def _ints(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def _step(self, new, lengths, pages, is_prefill):
        """Takes each request's new tokens, which `lengths` include, and gives its next one."""
        for length, own in zip(lengths, pages, strict=True):
            while len(own) * PAGE < length:
                own.append(self.free.pop())
        indptr, starts = (attention.get_indptr(self._ints(map(len, lists))) for lists in (pages, new))
        indices = self._ints(page for own in pages for page in own)
        last = self._ints((length - 1) % PAGE + 1 for length in lengths)
        sizes = self.heads, self.heads, self.dims, PAGE
        if is_prefill:
            self.prefill.plan(starts, indptr, indices, last, *sizes, causal=True, q_data_type=torch.float32)
        else:
            self.decode.plan(indptr, indices, last, *sizes, q_data_type=torch.float32)

        tokens = self._ints(token for each in new for token in each)
        requests, positions = attention.get_batch_indices_positions(starts, self._ints(lengths), len(tokens))
        x = self.model.wte(tokens) + self.model.wpe(positions)
        for block, cache in zip(self.model.h, self.caches, strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(x)).view(-1, 3, self.heads, self.dims).unbind(1)
            attention.append_paged_kv_cache(k, v, requests, positions, cache, indices, indptr, last)
            x = x + block.attn.c_proj((self.prefill if is_prefill else self.decode).run(q, cache).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        return self.unembed(self.model.ln_f(x[starts[1:] - 1])).argmax(1).tolist()

    def generate(self, prompts, count):
        texts, pages, new = [list(prompt) for prompt in prompts], [[] for _ in prompts], prompts
        for step in range(count):
            new = [[token] for token in self._step(new, list(map(len, texts)), pages, is_prefill=step == 0)]
            texts = [text + tokens for text, tokens in zip(texts, new, strict=True)]
        self.free += [page for own in pages for page in own]
        return texts


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.GPT2LMHeadModel.from_pretrained(options.model).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    prompts = [tokenizer.encode(prompt) for prompt in options.prompts]
    if options.tokens < 1 or not all(
        0 < len(prompt) <= model.config.n_positions - options.tokens for prompt in prompts
    ):
        parser.error(
            f"a prompt and its new tokens must each have at least 1, and together {model.config.n_positions} at most"
        )

    pages = sum((len(prompt) + options.tokens) // PAGE + 1 for prompt in prompts)
    texts = PagedGenerator(model, pages, options.backend).generate(prompts, options.tokens)
    for prompt, text in zip(prompts, texts, strict=True):
        print(repr(tokenizer.decode(text)))
        given = torch.tensor([prompt], device=model.device)
        theirs = model.generate(
            given, attention_mask=torch.ones_like(given), max_new_tokens=options.tokens, do_sample=False, pad_token_id=0
        )
        if text[: theirs.shape[1]] != theirs[0].tolist():  # transformers stops at the end of a text
            raise SystemExit(f"transformers gives {tokenizer.decode(theirs[0])!r}")
    print("These are the tokens that transformers gives.")


if __name__ == "__main__":
    main()
