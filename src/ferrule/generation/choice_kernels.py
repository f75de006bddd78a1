"""The kernels before and after the sampler in a decode step, each beside its form in PyTorch."""

import torch
import triton.language as tl
from torch import Tensor

from ferrule.kernel.decorators import jit
from ferrule.quant.reference import runs_on_torch
from ferrule.triton_api.host_math import cdiv

_BLOCK = 2048


@jit
def _penalize(
    scores: tl.tensor, logits: tl.tensor, row_stride: tl.tensor, seen: tl.tensor, is_end: tl.tensor,
    penalty: tl.tensor, banned_steps: tl.tensor, vocabulary: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, tokens = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, factor = tokens < vocabulary, tl.load(penalty)
    x = tl.load(logits + row * row_stride + tokens, inside).to(tl.float32)
    penalized = tl.where(x < 0, x * factor, tl.math.div_rn(x, factor))
    x = tl.where(tl.load(seen + row * vocabulary + tokens, inside) != 0, penalized, x)
    is_banned = (tl.load(is_end + tokens, inside) != 0) & (tl.load(banned_steps + row) > 0)
    tl.store(scores + row * vocabulary + tokens, tl.where(is_banned, float("-inf"), x), inside)


def penalize(logits: Tensor, seen: Tensor, is_end: Tensor, penalty: Tensor, banned_steps: Tensor) -> Tensor:
    """fp32 scores, with the repetition penalty, and without the end tokens in rows that have banned steps left."""
    if runs_on_torch(logits):
        x = logits.float()
        x = torch.where(seen.bool(), torch.where(x < 0, x * penalty, x / penalty), x)
        return x.masked_fill_(is_end.bool() & (banned_steps > 0)[:, None], -torch.inf)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    (rows, vocabulary), scores = logits.shape, logits.new_empty(logits.shape, dtype=torch.float32)
    _penalize[(cdiv(vocabulary, _BLOCK), rows)](
        scores, logits, logits.stride(0), seen, is_end, penalty, banned_steps, vocabulary, _BLOCK
    )
    return scores


@jit
def _advance(
    progress: tl.tensor, drawn: tl.tensor, scores: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, seen: tl.tensor,
    is_end: tl.tensor, pad: tl.tensor, banned_steps: tl.tensor, seeds: tl.tensor, is_broken: tl.tensor,
    vocabulary: tl.tensor,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    flag = progress + tl.num_programs(0) + row
    was_running = tl.load(flag) != 0
    choice = tl.load(drawn + row)
    score = tl.load(scores + row * row_stride + choice * stride).to(tl.float32)
    token = tl.where(was_running, choice, tl.load(pad))
    is_running = was_running & (tl.load(is_end + token) == 0)
    steps, seed = tl.load(banned_steps + row), tl.load(seeds + row)
    tl.debug_barrier()  # every thread reads the old values before one of them writes
    tl.store(progress + row, token)
    tl.store(flag, is_running.to(tl.int64))
    tl.store(seen + row * vocabulary + token, 1)
    tl.store(banned_steps + row, steps - 1)
    tl.store(seeds + row, seed + 1)
    tl.store(is_broken + row, 1, ~(tl.abs(score) < float("inf")))


def advance(
    progress: Tensor, drawn: Tensor, scores: Tensor, seen: Tensor, is_end: Tensor, pad: Tensor, banned_steps: Tensor,
    seeds: Tensor, is_broken: Tensor,
) -> None:  # fmt: skip
    """Moves each row on by its drawn token, or by `pad` if it has ended. Sets `is_broken` if the score is not finite.

    `progress` is int64 [2, rows]: each row's last token, and whether the row is still running.
    """
    if not runs_on_torch(drawn):
        state = seen, is_end, pad, banned_steps, seeds, is_broken
        _advance[(len(drawn),)](progress, drawn, scores, *scores.stride(), *state, len(is_end), num_warps=1)
        return
    tokens, running = progress
    tokens.copy_(torch.where(running.bool(), drawn, pad))
    running.mul_(is_end[tokens] == 0)
    seen.scatter_(1, tokens[:, None], 1)
    banned_steps.sub_(1)
    seeds.add_(1)
    is_broken |= ~scores.gather(1, drawn[:, None])[:, 0].isfinite()
