"""transformers' logits processors and stopping criteria: which can run on the device, and calling the others."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import EosTokenCriteria, LogitsProcessorList, MaxLengthCriteria

from ferrule.errors import OperandError
from ferrule.generation.token_choice import Rules, Sampling

# In the order in which `sample` applies them.
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


@dataclass(frozen=True)
class TokenPlan:
    sampling: Sampling
    rules: Rules | None  # None if the processors and criteria have to be called
    processors: Any  # the logits processors that `sampling` does not replace


def _split_warpers(processors: list[Any]) -> tuple[list[Any], Sampling]:
    """Takes from the end of the list what `sample` can do."""
    processors, options = list(processors), {"temperature": 1.0}
    for kind, name in reversed(_WARPERS.items()):
        last = processors[-1] if processors else None
        is_usual = getattr(last, "filter_value", -torch.inf) == -torch.inf
        if type(last) is kind and is_usual and getattr(last, "min_tokens_to_keep", 1) == 1:
            options[name] = getattr(processors.pop(), name)
    return processors, Sampling(**options)  # type: ignore[arg-type]


def _ids(tokens: Tensor, vocabulary: int) -> set[int]:
    return {int(each) for each in tokens.flatten().tolist() if 0 <= each < vocabulary}


def _penalized(processor: Any, ids: Tensor) -> Tensor:
    """The prompt's tokens that a repetition penalty sees. It ignores some columns, in all rows or in each."""
    ignored = torch.as_tensor(processor.prompt_ignore_length if processor.prompt_ignore_length is not None else 0)
    return ids.masked_fill(torch.arange(ids.shape[1], device="cpu") < ignored.cpu().reshape(-1, 1), -1)


def _rules(processors: list[Any], criteria: list[Any], ids: Tensor, pad: int, vocabulary: int) -> Rules | None:
    ends, width = set[int](), ids.shape[1]
    for each in criteria:
        if type(each) is EosTokenCriteria:
            ends |= _ids(each.eos_token_id, vocabulary)
        elif type(each) is not MaxLengthCriteria:
            return None
    banned_steps, penalty, penalized = 0, 1.0, None
    for each in processors:
        kind = type(each)
        if kind is transformers.RepetitionPenaltyLogitsProcessor and penalized is None:
            penalty, penalized = each.penalty, _penalized(each, ids)
            if not (penalized[:, -1] >= 0).all():  # it would ignore new tokens too
                return None
        elif kind is transformers.MinLengthLogitsProcessor and _ids(each.eos_token_id, vocabulary) == ends:
            banned_steps = max(banned_steps, each.min_length - width)
        elif kind is transformers.MinNewTokensLengthLogitsProcessor and _ids(each.eos_token_id, vocabulary) == ends:
            banned_steps = max(banned_steps, each.prompt_length_to_skip + each.min_new_tokens - width)
        else:
            return None
    return Rules(tuple(sorted(ends)), pad, banned_steps, penalty, penalized)


def most_steps(criteria: Any, columns: int) -> int:
    """transformers makes one token before it asks the criteria."""
    lengths = [each.max_length for each in criteria if type(each) is MaxLengthCriteria]
    return max(int(min([sys.maxsize, *lengths])) - columns, 1)


def plan_tokens(processors: Any, criteria: Any, config: Any, ids: Tensor, pad: int, vocabulary: int) -> TokenPlan:
    """`ids` is the padded prompt, on the host."""
    keeps_scores = config.return_dict_in_generate and config.output_scores
    if config.do_sample and not keeps_scores:
        processors, sampling = _split_warpers(processors)
    else:  # a token has to be drawn from the very scores that are returned
        sampling = Sampling(temperature=float(bool(config.do_sample)))
    is_watched = keeps_scores or (config.return_dict_in_generate and config.output_logits)
    rules = None if is_watched else _rules(processors, criteria, ids, pad, vocabulary)
    return TokenPlan(sampling, rules, LogitsProcessorList(processors))


class Sequences:
    """Calls the processors and the criteria with what transformers' loop would give them."""

    def __init__(self, ids: Tensor, plan: TokenPlan, criteria: Any, config: Any, pad: int) -> None:
        self._ids, self._processors, self._criteria = ids, plan.processors, criteria
        self._pad = pad if any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._running = torch.ones(len(ids), dtype=torch.int64, device=ids.device)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None

    def process(self, logits: Tensor) -> Tensor:
        raw = logits.to(self._ids.device, torch.float32, copy=True)
        scores: Tensor = self._processors(self._ids, raw)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (raw,)
        if scores.shape != logits.shape:
            raise OperandError(f"A logits processor turned {list(logits.shape)} scores into {list(scores.shape)}.")
        return scores.to(logits.device, torch.float32)

    def extend(self, progress: Tensor) -> None:
        tokens = progress[0].to(self._ids.device)
        if self._pad is not None:
            tokens = torch.where(self._running != 0, tokens, self._pad)
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._running = self._running & ~self._criteria(self._ids, self.scores)
        progress.copy_(torch.stack([tokens, self._running]))
