"""`Decoder`: the prefill and the decode step of a transformers model."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ferrule.attention.block_tables import paged
from ferrule.attention.rope_append import rope_and_append
from ferrule.decoder import families
from ferrule.decoder.paged_cache import CHUNK, KVCache
from ferrule.decoder.parts import Dense, Experts, Linear, Norm, outputs_of
from ferrule.errors import DimensionError, OperandError
from ferrule.experts.gates import TORCH_GATES
from ferrule.experts.layer import moe
from ferrule.experts.router import moe_route


class _Piece(NamedTuple):
    """The tokens from `start` to `end` of one request's prompt."""

    request: int
    start: int
    end: int


def _chunks(counts: Sequence[int]) -> Iterator[list[_Piece]]:
    """A prompt is cut at multiples of CHUNK, whatever its batch. The pieces are packed in order."""
    pieces, room = list[_Piece](), CHUNK
    for request, count in enumerate(counts):
        for start in range(0, count, CHUNK):
            size = min(CHUNK, count - start)
            if size > room:
                yield pieces
                pieces, room = [], CHUNK
            pieces.append(_Piece(request, start, start + size))
            room -= size
    yield pieces


def _norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float() + norm.shift, norm.eps).to(x.dtype)


def _linear(x: Tensor, linear: Linear) -> Tensor:
    return F.linear(x, *linear) if isinstance(linear, Dense) else linear(x)


class Decoder:
    """Runs a model's layers over its own parameters. Raises `families.Refusal` for a model that it cannot run exactly.

    Updates in place take effect, also in a captured step. After any other change, such as a new module, parameter,
    hook or config or `.to()`, make a new `Decoder`, which is cheap. `is_plain` says whether a module's hooks and its
    instance's `forward` leave its results alone. By default it may have neither.
    """

    def __init__(self, model: nn.Module, is_plain: Callable[[nn.Module], bool] = families.is_untouched) -> None:
        self.architecture = families.describe(model, is_plain)
        self.device, self.dtype = self.architecture.device, self.architecture.dtype
        self.vocab_size = outputs_of(self.architecture.head)

    def new_cache(self, batch: int) -> KVCache:
        """An empty cache for so many requests."""
        return KVCache(self.architecture, batch)

    def precompile(self, cache: KVCache) -> None:
        """Starts the compiles that `prefill` and `step` will need for this batch, in parallel, and does not wait."""

    @torch.no_grad()
    def prefill(self, tokens: Tensor, counts: Sequence[int], cache: KVCache) -> Tensor:
        """Appends `counts[b]` tokens to request b, and gives the logits after the last, [batch, vocabulary].

        `tokens` is one vector with all requests' ids, unpadded. It reserves the room that it needs, and waits for the
        device to read the cache's lengths.
        """
        if len(counts) != cache.batch or min(counts) < 1 or tokens.shape != (sum(counts),):
            raise OperandError(
                f"prefill needs at least one token for each of {cache.batch} requests, in one vector. "
                f"It got the counts {list(counts)} and the shape {list(tokens.shape)}."
            )
        tokens = tokens.to(self.device, torch.int64).contiguous()
        *held, least, most = torch.cat([cache.lengths, torch.stack(tokens.aminmax())]).tolist()
        if least < 0 or most >= (size := len(self.architecture.embedding)):
            size = len(self.architecture.embedding)
            raise DimensionError(f"The token ids go from {least} to {most}, but the vocabulary has {size}.")
        lengths = [old + new for old, new in zip(held, counts, strict=True)]
        cache.reserve(lengths)
        last, done = [], 0
        for pieces in _chunks(counts):
            spans = [(b, held[b] + start, held[b] + end) for b, start, end in pieces]
            size = sum(end - start for _, start, end in pieces)
            hidden = self._run(tokens[done : done + size], spans, cache)
            last.append(hidden[[at for at, piece in enumerate(pieces) if piece.end == counts[piece.request]]])
            done += size
        cache.lengths.copy_(torch.tensor(lengths))
        return self._logits(torch.cat(last))

    @torch.no_grad()
    def step(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """Appends one token to each request, and gives the logits, [batch, vocabulary] in the model's dtype.

        `tokens` is [batch], int64, on the device. On a GPU it never waits, and can be captured once it has run. The
        graph holds for this cache at any length, also after `reserve`, `clear` and `load`. The caller reserves the
        room: a request without any gets NaN logits on a GPU, and an error on the CPU.
        """
        spans = [(b, length, length + 1) for b, length in enumerate(cache.lengths.tolist())]
        if any(end > cache.capacities[b] for b, _, end in spans):
            raise OperandError("The KV cache is full. Call its `reserve` first.")
        cache.lengths.add_(1)
        return self._logits(self._run(tokens, spans, cache))

    def _logits(self, hidden: Tensor) -> Tensor:
        model = self.architecture
        logits = _linear(_norm(hidden, model.norm), model.head)
        return logits if model.soft_cap is None else torch.tanh(logits / model.soft_cap) * model.soft_cap

    def _run(self, tokens: Tensor, spans: list[tuple[int, int, int]], cache: KVCache) -> Tensor:
        model, device = self.architecture, self.device
        rows, starts, ends = torch.tensor(spans, device=device).T.contiguous()
        positions = torch.cat([torch.arange(start, end, device=device) for _, start, end in spans])
        requests, indptr = rows.repeat_interleave(ends - starts), F.pad((ends - starts).cumsum(0), (1, 0))
        hidden = model.embedding[tokens]
        if model.embedding_scale is not None:
            hidden = hidden * model.embedding_scale.to(self.dtype)
        angles = [(positions[:, None] * rope.frequencies.float(), rope.magnitude) for rope in model.ropes]
        cos_sin = [torch.cat([each.cos(), each.sin()], 1) * magnitude for each, magnitude in angles]
        order = torch.arange(len(tokens), device=device)
        for index, layer in enumerate(model.layers):
            part, x = layer.attention, _norm(hidden, layer.attention_norm)
            q, k, v = (_linear(x, each).view(len(x), -1, model.head_dim) for each in part.qkv)
            keys, values, table = cache.layer(index)
            slots = cache.slots(index, requests, positions)
            q = rope_and_append(
                _norm(q, part.q_norm), _norm(k, part.k_norm), v, order, cos_sin[part.rope], keys, values, slots
            )
            window = -1 if part.window is None else part.window - 1
            x = paged(
                q, keys, values, table[rows], ends, indptr, sm_scale=part.scale, window_left=window, sinks=part.sinks
            )
            hidden = hidden + _norm(_linear(x.flatten(1), part.out), layer.attention_out_norm)
            mlp, x = layer.mlp, _norm(hidden, layer.mlp_norm)
            if isinstance(mlp, Experts):
                chosen = moe_route(_linear(x, mlp.router), mlp.top_k, renormalize=mlp.renormalize)
                x = moe(x, mlp.gate_up, mlp.down, *chosen, **dict(list(mlp._asdict().items())[5:]))
            else:
                x = _linear(TORCH_GATES[mlp.activation](*(_linear(x, each) for each in mlp.gate_up)), mlp.down)
            hidden = hidden + _norm(x, layer.mlp_out_norm)
        return hidden[indptr[1:] - 1]
