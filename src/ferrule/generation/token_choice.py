"""Chooses each row's next token on the device. Every option is a tensor there, so one graph serves all their values."""

import hashlib
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from ferrule.errors import OperandError
from ferrule.generation import choice_kernels
from ferrule.generation.step_graphs import capture_lock
from ferrule.quant.reference import runs_on_torch
from ferrule.sampling.samplers import sample
from ferrule.settings import current


@dataclass(frozen=True)
class Sampling:
    """`sample`'s options. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Rules:
    """When a row ends, and what changes its logits."""

    ends: tuple[int, ...] = ()
    pad: int = 0  # follows an end token
    banned_steps: int = 0  # how many tokens come before any end token
    penalty: float = 1.0
    penalized: Tensor | None = None  # [rows, columns]: tokens that count as seen, with -1 for none


def _request_seeds(seed: int, prompts: list[Tensor]) -> list[int]:
    """Each depends on its own prompt alone. Copies of a prompt are numbered, so that they get different samples."""
    seeds, copies = [], Counter[bytes]()
    for prompt in prompts:
        text = repr((seed, prompt.tolist())).encode()
        copies[text] += 1
        seeds.append(int.from_bytes(hashlib.sha256(b"%d%b" % (copies[text], text)).digest()[:7]))
    return seeds


class TokenChooser:
    def __init__(self, rows: int, vocabulary: int, device: torch.device) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.progress = zeros(torch.int64, 2, rows)
        self.tokens = self.progress[0]
        self._temperature, self._top_p, self._min_p = (zeros(torch.float32, rows) for _ in range(3))
        self._top_k, self._banned_steps, self._seeds = (zeros(torch.int64, rows) for _ in range(3))
        self._pad, self._penalty = zeros(torch.int64, 1), zeros(torch.float32, 1)
        self._seen, self._is_end = zeros(torch.uint8, rows, vocabulary), zeros(torch.uint8, vocabulary)
        self._is_broken = zeros(torch.uint8, rows)  # whether a drawn token's score was not finite
        self._sampling, self._ends = Sampling(), tuple[int, ...]()
        self._penalizes = self._draws_by_row = False

    @property
    def variant(self) -> tuple[bool, bool]:
        """All that decides which kernels `choose` launches."""
        return self._penalizes, self._draws_by_row

    def start(self, sampling: Sampling, rules: Rules, prompts: list[Tensor]) -> None:
        """`prompts` are on the host, without padding. A greedy call leaves PyTorch's generator alone."""
        if sampling != self._sampling:
            self._temperature.fill_(sampling.temperature)
            self._top_k.fill_(min(sampling.top_k, len(self._is_end)))
            self._top_p.fill_(sampling.top_p)
            self._min_p.fill_(sampling.min_p)
        if rules.ends != self._ends:
            self._is_end.zero_()[list(rules.ends)] = 1
        self._sampling, self._ends = sampling, rules.ends
        self.progress[1].fill_(1)
        self._pad.fill_(rules.pad)
        self._is_broken.zero_()
        self._penalizes = rules.banned_steps > 0 or rules.penalty != 1
        if self._penalizes:
            self._penalty.fill_(rules.penalty)
            self._banned_steps.fill_(rules.banned_steps)
        if rules.penalized is not None:
            rows, columns = (rules.penalized >= 0).nonzero().unbind(1)
            self._seen.zero_()[rows, rules.penalized[rows, columns]] = 1
        self._draws_by_row = sampling.temperature > 0 and current().batch_invariant
        if sampling.temperature > 0:
            with capture_lock:
                self._seeds[:1].random_(2**62)
        if self._draws_by_row:
            self._seeds.copy_(torch.tensor(_request_seeds(int(self._seeds[0]), prompts), device="cpu"))

    def _draw(self, scores: Tensor) -> Tensor:
        """On the CPU `sample` sorts each row, so it gets only the scores that top-k keeps, with their ties."""
        if runs_on_torch(scores) and not self._sampling.temperature:
            return scores.argmax(1)
        if runs_on_torch(scores) and 0 < (count := self._sampling.top_k) < scores.shape[1]:
            count = max(count, int((scores >= scores.topk(count).values[:, -1:]).sum(1).max()))
            tokens = scores.topk(count).indices.sort().values
            return tokens.gather(1, self._sample(scores.gather(1, tokens))[:, None])[:, 0]
        return self._sample(scores)

    def _sample(self, scores: Tensor) -> Tensor:
        options = self._temperature, self._top_k, self._top_p, self._min_p
        if not self._draws_by_row:
            return sample(scores, *options, seed=self._seeds[:1])
        # A row's random numbers depend on its index, so each row is drawn as the first.
        first = [each[:1] for each in options]
        rows = zip(scores.split(1), self._seeds.split(1), strict=True)
        return torch.cat([sample(row, *first, seed=seed) for row, seed in rows])

    def choose(self, logits: Tensor) -> None:
        """Writes `progress`. It never waits for the device."""
        if self._penalizes:
            logits = choice_kernels.penalize(logits, self._seen, self._is_end, self._penalty, self._banned_steps)
        state = self._seen, self._is_end, self._pad, self._banned_steps, self._seeds, self._is_broken
        choice_kernels.advance(self.progress, self._draw(logits), logits, *state)

    def check(self) -> None:
        """Sampling from a broken model raises, as in transformers. A NaN in a hidden state reaches every logit."""
        if self._sampling.temperature and self._is_broken.any():
            raise OperandError(
                "generate: the logits were NaN, infinite or all masked, so there is no distribution to sample from."
            )
