"""The back end in plain PyTorch. It sorts each row, and treats odd scores and options as the kernels do."""

import math

import torch
from torch import Tensor

from ferrule.sampling.summaries import (
    LARGEST_LOGIT,
    LARGEST_PROBABILITY,
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    masked_score,
)

Option = Tensor | float


def _column(option: Option, scores: Tensor) -> Tensor:
    return torch.as_tensor(option, dtype=torch.float64, device=scores.device).expand(len(scores))[:, None]


def _cleaned(scores: Tensor, probs: bool) -> Tensor:
    masked, largest = masked_score(probs), LARGEST_PROBABILITY if probs else LARGEST_LOGIT
    return torch.where(scores > masked, scores.double().clamp(max=largest.value), masked)


def _masses(logits: Tensor, temperature: Option) -> Tensor:
    maximum = logits.amax(1, keepdim=True).clamp(min=-LARGEST_LOGIT.value)
    divisor = _column(temperature, logits).nan_to_num().clamp(MIN_TEMPERATURE.value, MAX_TEMPERATURE.value)
    return ((logits - maximum) / divisor).exp()


def softmax(out: Tensor, logits: Tensor, temperature: Option) -> None:
    masses = _masses(_cleaned(logits, False), temperature)
    out.copy_(masses / masses.sum(1, keepdim=True).clamp(min=1))


def sample(out: Tensor, scores: Tensor, key: Tensor, options: tuple[Option, ...], joint: bool, probs: bool) -> None:
    temperature, top_k, top_p, min_p = (_column(each, scores) for each in options)
    ranked, tokens = _cleaned(scores, probs).sort(dim=1, descending=True, stable=True)
    masses, vocabulary = ranked if probs else _masses(ranked, options[0]), scores.shape[1]
    # Tied tokens share the rank of the first, so a filter keeps all of them or none.
    ranks = torch.searchsorted(ascending := -ranked.contiguous(), ascending)
    kept = ranks < torch.where(top_k > 0, top_k, vocabulary)
    total = (masses if joint else masses * kept).sum(1, keepdim=True)
    above = (masses.cumsum(1) - masses).gather(1, ranks)
    kept &= (above < torch.where(top_p < 1, top_p * total, math.inf)) & ~(masses < min_p * masses[:, :1])
    cumulative = (masses * (kept | (ranks == 0))).cumsum(1)
    # The CPU's generator takes only 32 bits of a seed.
    generator = torch.Generator(scores.device).manual_seed(int(key) % (2**32 - 5))
    uniform = torch.rand(len(scores), 1, dtype=torch.float64, device=scores.device, generator=generator)
    chosen = torch.searchsorted(cumulative, (1 - uniform) * cumulative[:, -1:])
    out.copy_(tokens.gather(1, torch.where(temperature > 0, chosen, 0))[:, 0])
