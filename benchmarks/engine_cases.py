"""mini-sglang on a Qwen3 with random weights: starting it, and checking its logits against transformers'.

The engine is no part of this repository. MINI_SGLANG names a checkout of github.com/sgl-project/mini-sglang.
"""

import os
import random
import sys
from pathlib import Path
from unittest import mock

import torch

DEVICE = "cuda"
VARIABLE = "MINI_SGLANG"
_DECODED, _TOP_K = 6, 20


def checkout() -> Path | None:
    if not (folder := os.environ.get(VARIABLE)):
        return None
    if not (source := Path(folder, "python")).joinpath("minisgl").is_dir():
        raise FileNotFoundError(f"{VARIABLE} is {folder}, which has no python/minisgl.")
    return source


def _prompts() -> list[list[list[int]]]:
    """Two rounds of sequences, each a prompt and its forced answer. The second shares prefixes with the first."""
    chance = random.Random(0)

    def tokens(count: int) -> list[int]:
        return chance.choices(range(1, 1000), k=count)

    first = [tokens(length + _DECODED) for length in (1, 17, 700, 130, 64)]
    return [first, [first[2][:300] + tokens(40), first[3][:129] + tokens(_DECODED + 1), tokens(30)]]


def distance(logits: torch.Tensor, others: torch.Tensor) -> float:
    """That of the worst row, relatively."""
    return float(((logits - others).norm(dim=1) / others.norm(dim=1)).max())


class Reference:
    """transformers' logits for the sequences of `probe`."""

    def __init__(self, folder: Path) -> None:
        from transformers import Qwen3ForCausalLM

        sequences = [torch.tensor([each[:-1]], device=DEVICE) for batch in _prompts() for each in batch]
        logits = {}
        for dtype in (torch.float32, torch.bfloat16):
            model = Qwen3ForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).requires_grad_(False)
            logits[dtype] = torch.cat([model(each, logits_to_keep=_DECODED).logits[0].cpu() for each in sequences])
        self._exact = logits[torch.float32]
        self.own_error = distance(logits[torch.bfloat16], self._exact)

    def check(self, logits: torch.Tensor) -> float:
        """Rounding errors grow through the layers, so transformers' own in bfloat16 set the limit."""
        if not (error := distance(logits, self._exact)) <= 1.5 * self.own_error:
            raise AssertionError(f"The logits are {error:.3g} from float32's, and transformers' {self.own_error:.3g}.")
        return error


def save_model(folder: Path, **sizes: int) -> None:
    """Writes a checkpoint and a tokenizer."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3Config(max_position_embeddings=4096, tie_word_embeddings=False, **sizes)
    with torch.device(DEVICE):
        model = transformers.Qwen3ForCausalLM(config).requires_grad_(False).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:  # With all ones, a norm that dropped its weight would pass.
            weight.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, unk_token="end"))
    # Without a chat template, the engine would look for one on the hub.
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", chat_template=" ").save_pretrained(
        folder
    )


def import_engine() -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    sys.path.insert(0, str(checkout()))
    import minisgl.llm  # noqa: F401


def start(library: str, folder: str, **options: object):
    """The engine's offline `LLM`, on "ferrule" or "flashinfer". A process can start one, before it uses CUDA."""
    from minisgl.engine import EngineConfig
    from minisgl.llm import LLM

    if library == "ferrule":
        import ferrule.compat.flashinfer

        ferrule.compat.flashinfer.install()
    # Its one rank meets itself at a fixed port, which only one engine at a time could have.
    with mock.patch.object(EngineConfig, "distributed_addr", Path(folder, f"rendezvous-{os.getpid()}").as_uri()):
        llm = LLM(folder, **options)
    if (sys.modules["flashinfer"].__name__ == "flashinfer") != (library == "flashinfer"):
        raise AssertionError(f"The engine runs on {sys.modules['flashinfer']}, not on {library}.")
    return llm


def probe(llm) -> torch.Tensor:
    """The logits of each step for fixed sequences. Each sampled token is checked, then replaced by the fixed one."""
    from minisgl.core import SamplingParams

    engine, found = llm.engine, []
    forward, sample = engine.forward_batch, engine.sampler.sample
    for sequences in _prompts():
        places, seen = [], {}

        def note_places(batch, options, places=places):
            places[:] = [(request.uid, request.device_len) for request in batch.reqs]
            return forward(batch, options)

        def force(logits, options, places=places, seen=seen, sequences=sequences):
            drawn = sample(logits, options)
            if not ((logits > logits.gather(1, drawn[:, None].long())).sum(1) < _TOP_K).all():
                raise AssertionError(f"A sampled token is not among the {_TOP_K} likeliest.")
            seen.update(zip(places, logits.to("cpu", torch.float32, copy=True), strict=True))
            return drawn.new_tensor([sequences[uid][length] for uid, length in places])

        options = {"temperature": 0.8, "top_k": _TOP_K, "top_p": 0.9, "ignore_eos": True, "max_tokens": _DECODED}
        with (
            mock.patch.object(engine, "forward_batch", note_places),
            mock.patch.object(engine.sampler, "sample", force),
        ):
            llm.generate([each[:-_DECODED] for each in sequences], SamplingParams(**options))
        found += [seen[uid, len(each) - back] for uid, each in enumerate(sequences) for back in range(_DECODED, 0, -1)]
    return torch.stack(found)
