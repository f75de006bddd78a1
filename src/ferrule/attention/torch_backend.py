"""The `torch` back end: dense matmuls in float32, batched over requests of similar size."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import torch

from ferrule.attention import positions, variants
from ferrule.attention.batch import Batch, Ints
from ferrule.attention.problem import Problem

# Elements of the gathered keys, and of the scores, that are held at once.
_BUDGET = 1 << 24


def _groups(problem: Problem, batch: Batch, invariant: bool) -> Iterator[list[int]]:
    """Requests with equally many queries, and keys within a factor of two."""
    alike = collections.defaultdict(list)
    for request, (queries, keys) in enumerate(zip(batch.query_counts.tolist(), batch.key_counts.tolist(), strict=True)):
        if queries:
            alike[queries, keys.bit_length()].append(request)
    for (queries, bits), requests in alike.items():
        size = max(problem.kv_heads * problem.head_dim, problem.q_heads * queries) << bits
        step = 1 if invariant else max(_BUDGET // size, 1)
        yield from (requests[start : start + step] for start in range(0, len(requests), step))


def _take(x: torch.Tensor, index: Any) -> torch.Tensor:
    """`x[index]` as float32. PyTorch does not index FP8 on every device."""
    return (x.view(torch.uint8)[index].view(x.dtype) if x.itemsize == 1 else x[index]).float()


class _Group:
    """Tensors have the axes request, KV head, head within its group, query and key or dim."""

    def __init__(self, problem: Problem, batch: Batch, requests: list[int], page_ids: torch.Tensor) -> None:
        self.problem, self.batch, self.requests, self.device = problem, batch, requests, page_ids.device
        self.query_count = int(batch.query_counts[requests[0]])
        self.key_counts, self.first_queries = self._each(batch.key_counts), self._each(batch.query_starts)
        self.keys = torch.arange(int(batch.key_counts[requests].max()), device=self.device)
        # Slots past a request's end or behind its window may hold NaN, so its last key is read in their place.
        counts = self.key_counts[:, 0, 0, 0]
        keys = torch.minimum(self.keys, counts - 1)
        if problem.window >= 0:
            keys = torch.where(keys < counts - self.query_count - problem.window, counts - 1, keys)
        size, first = problem.page_size, self._each(batch.first_pages)[:, 0, 0, 0]
        self.places = (page_ids[first + keys // size], keys % size) if size else (first + keys, 0 * keys)

    def _each(self, values: Ints) -> torch.Tensor:
        return torch.from_numpy(values[self.requests]).to(self.device).view(-1, 1, 1, 1, 1)

    def gather(self, cache: torch.Tensor) -> torch.Tensor:
        """As [request, KV head, key, dim]."""
        return _take(cache, self.places).transpose(1, 2)

    def rows_of(self, x: torch.Tensor) -> torch.Tensor:
        """From [request, query, head, dim]."""
        return torch.unflatten(x.float(), 2, (self.problem.kv_heads, -1)).permute(0, 2, 3, 1, 4)

    def rotated(self, x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        problem = self.problem
        if problem.positions != "ROPE_LLAMA":
            return x
        first, second = x.chunk(2, -1)
        cos, sin = positions.cos_sin(places, problem.head_dim, problem.rope_scale, problem.rope_theta)
        return torch.cat(positions.rotate(first, second, cos, sin), -1)

    def apply_mods(
        self, scores: torch.Tensor, queries: torch.Tensor, places: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """The final scores, and the term that each row's scores lack and its LSE needs."""
        variant = variants.variant_of(self.problem)
        block = variants.TorchBlock(self.batch, self.requests, queries, places, self.keys)
        visible = self.keys < self.key_counts
        for mod in variant.scores:
            scores = mod.on_torch(scores, block)
        for mask in variant.masks:
            visible = visible & mask.on_torch(block)
        return scores.masked_fill(~visible, -math.inf), sum(mod.lse_shift(block) for mod in variant.scores)


def _softmax(scores: torch.Tensor, others: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The probabilities and the LSE. Dividing by the sum is exact where subtracting a huge LSE would not be.

    Each of the `others` is one more score for each row, and follows those of the keys.
    """
    if others:
        scores = torch.cat([scores, *(each.expand(*scores.shape[:-1], 1) for each in others)], -1)
    row_max = scores.amax(-1, keepdim=True) if scores.shape[-1] else scores.new_zeros(*scores.shape[:-1], 1)
    probs = (scores - row_max.masked_fill(row_max == -math.inf, 0)).exp_()
    row_sum = probs.sum(-1, keepdim=True)
    return probs.div_(row_sum.masked_fill(row_sum == 0, 1)), row_max + row_sum.log()


@torch.no_grad()
def attend_in_torch(
    problem: Problem,
    batch: Batch,
    page_ids: torch.Tensor,
    invariant: bool,
    operands: tuple[Any, ...],
    scales: tuple[float, float, float, float],
    sinks: torch.Tensor | None = None,
    prefix: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> None:
    """`operands` are q, its positional part, both caches, out, and the LSE as [query, head].

    `prefix` is the state over a shared prefix, which joins that of each request with keys.
    """
    q, q_rest, k, v, out, lse = operands
    scale, rest_scale, out_scale, lse_scale = scales
    with torch.autocast(q.device.type, enabled=False):
        for requests in _groups(problem, batch, invariant):
            group = _Group(problem, batch, requests, page_ids)
            keys, values = group.rotated(group.gather(k), group.keys[:, None]), group.gather(v)
            if problem.is_latent:
                keys, values = torch.cat([keys, values * rest_scale], -1), keys
            step = max(_BUDGET // (len(requests) * problem.q_heads * max(len(group.keys), 1)), 1)
            for queries in torch.arange(group.query_count, device=q.device)[:, None].split(step):
                tokens = (group.first_queries + queries)[:, 0, 0, :, 0]
                places = queries + group.key_counts - group.query_count
                rows = torch.cat([_take(each, tokens) for each in (q, q_rest) if each is not None], -1)
                rows = group.rotated(group.rows_of(rows), places)
                qk = (rows.flatten(2, 3) @ keys.mT).unflatten(2, rows.shape[2:4])
                scores, shift = group.apply_mods(qk * scale, queries, places)
                others = [] if sinks is None else [sinks.float().view(problem.kv_heads, -1, 1, 1) - shift]
                if joins := prefix if len(group.keys) else None:
                    others.append(group.rows_of(joins[1][tokens, :, None]) * math.log(2))
                probs, logs = _softmax(scores, others)
                acc = (probs[..., : len(group.keys)].flatten(2, 3) @ values).unflatten(2, rows.shape[2:4]) * out_scale
                if joins:
                    acc += probs[..., -1:] * group.rows_of(joins[0][tokens])
                out[tokens] = acc.flatten(1, 2).transpose(1, 2).to(out.dtype)
                if lse is not None:
                    lse[tokens] = ((logs + shift) * lse_scale)[..., 0].flatten(1, 2).transpose(1, 2)
