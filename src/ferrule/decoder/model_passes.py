"""`Decoder`: the prefill and the decode step of a transformers model."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ferrule.attention.block_tables import paged
from ferrule.attention.rope_append import rope_and_append
from ferrule.decoder import model_families, rehearsing, step_attention
from ferrule.decoder.cpu_attention import attend_request
from ferrule.decoder.paged_cache import CHUNK, PAGE, KVCache
from ferrule.decoder.parts import Architecture, Attention, Norm, widths_of
from ferrule.decoder.residual_stream import ResidualStream
from ferrule.decoder.stream_kernels import embed, widened
from ferrule.errors import DimensionError, OperandError
from ferrule.quant.reference import runs_on_torch
from ferrule.settings import current
from ferrule.symbolic.proxies import allocate

# `attention.paged` chooses its kernel by the number of queries. With this many spare rows it always chooses one.
_SPARE_ROWS = 128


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


class _Chunk(NamedTuple):
    """What attention needs to know of a chunk. `queries` is a buffer for all layers."""

    order: Tensor  # 0, 1, 2, ...
    indptr: Tensor
    lengths: Tensor
    queries: Tensor
    # For each layer: its keys and values, the block table of the chunk's requests, and the tokens' slots.
    layers: Sequence[tuple[Tensor, ...]]


def _factors(norm: Norm | None) -> Tensor | None:
    if norm is None or not norm.shift:
        return norm and norm.weight
    return norm.weight.float() + norm.shift


def _attend_chunk(chunk: _Chunk, part: Attention, layer: int, qkv: list[Tensor], cos_sin: Tensor) -> Tensor:
    (keys, values, table, slots), count = chunk.layers[layer], len(cos_sin)
    q, k, v = (each.unflatten(1, (each.shape[1] // keys.shape[3], keys.shape[3])) for each in qkv)
    rope_and_append(
        *(q, k, v, chunk.order, cos_sin, keys, values, slots),
        q_weight=_factors(part.q_norm),
        k_weight=_factors(part.k_norm),
        eps=part.q_norm.eps if part.q_norm else 1.0,
        out=chunk.queries[:count],
    )
    if runs_on_torch(cos_sin) and part.sinks is None:
        requests = zip(chunk.queries.split(chunk.indptr.diff().tolist()), table, chunk.lengths.tolist(), strict=True)
        return torch.cat([attend_request(part, rows, keys, values, *rest) for rows, *rest in requests]).flatten(1)
    out: Tensor = paged(
        *(chunk.queries, keys, values, table, chunk.lengths, chunk.indptr),
        sm_scale=part.scale,
        window_left=-1 if part.window is None else part.window - 1,
        sinks=part.sinks,
        disable_split_kv=True,
    )
    return out[:count].flatten(1)


def _run_chunk(model: Architecture, tokens: Tensor, positions: Tensor, chunk: _Chunk) -> ResidualStream:
    hidden, cos_sin = embed(model, tokens, positions, advance=False)
    stream = ResidualStream(hidden, is_prefill=True)
    stream.run(model.layers, cos_sin, functools.partial(_attend_chunk, chunk))
    return stream


def _run_step(model: Architecture, tokens: Tensor, cache: KVCache) -> ResidualStream:
    hidden, cos_sin = embed(model, tokens, cache.lengths, advance=True)
    stream = ResidualStream(hidden)
    stream.run(model.layers, cos_sin, functools.partial(step_attention.attend, cache))
    return stream


def _rehearse(model: Architecture, cache: KVCache) -> None:
    """A prefill of one page of tokens, and a step."""
    model, device = model._replace(layers=rehearsing.typical_layers(model.layers)), model.device
    integers = functools.partial(allocate, dtype=torch.int32, device=device)
    floats = functools.partial(allocate, dtype=model.dtype, device=device)
    tokens, slots = (allocate((PAGE,), torch.int64, device=device) for _ in range(2))
    layer = floats((2, *cache.page_shape)), floats((2, *cache.page_shape)), integers((1, 2)), slots
    queries = floats((PAGE + 1 + _SPARE_ROWS, model.q_heads, model.head_dim))
    chunk = _Chunk(integers((PAGE,)), integers((2,)), integers((1,)), queries, [layer] * len(model.layers))
    last = ResidualStream(floats((cache.batch, model.embedding.shape[1])))
    for stream in (_run_step(model, allocate((cache.batch,), torch.int64, device=device), cache), last):
        stream.project(model.norm, [model.head])
    _run_chunk(model, tokens, integers((PAGE,)), chunk)


class Decoder:
    """Runs a model's layers over its own parameters. Raises `Refusal` for a model that it cannot run exactly.

    Updates in place take effect, also in a captured step. After any other change, such as a new module, parameter,
    hook or config or `.to()`, make a new `Decoder`, which is cheap. `is_plain` says whether a module's hooks and its
    instance's `forward` leave its results alone. By default it may have neither.
    """

    def __init__(self, model: nn.Module, is_plain: Callable[[nn.Module], bool] = model_families.is_untouched) -> None:
        self.architecture = model_families.describe(model, is_plain)
        self.device, self.dtype = self.architecture.device, self.architecture.dtype
        [self.vocab_size] = widths_of(self.architecture.head)

    def new_cache(self, batch: int) -> KVCache:
        """An empty cache for so many requests."""
        return KVCache(self.architecture, batch)

    def precompile(self, cache: KVCache) -> None:
        """Starts the compiles that `prefill` and `step` will need for this batch, in parallel, and does not wait."""
        # Frozen mode has to see each compile that a launch needs.
        if self.device.type == "cuda" and current().mode != "frozen":
            rehearsing.compile_launches_of(lambda: _rehearse(self.architecture, cache))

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
        self._check_cache(cache)
        tokens, size = tokens.to(self.device, torch.int64), len(self.architecture.embedding)
        *held, least, most = torch.cat([cache.lengths, torch.stack(tokens.aminmax())]).tolist()
        if least < 0 or most >= size:
            raise DimensionError(f"The token ids go from {least} to {most}, but the vocabulary has {size}.")
        lengths = [old + new for old, new in zip(held, counts, strict=True)]
        cache.reserve(lengths)
        last, done = [], 0
        for pieces in _chunks(counts):
            spans = [_Piece(b, held[b] + start, held[b] + end) for b, start, end in pieces]
            size = sum(end - start for _, start, end in pieces)
            # A copy is aligned, as the binary expects.
            rows = self._extend(tokens[done : done + size].clone(), spans, cache)
            last += [row for row, (b, _, end) in zip(rows, pieces, strict=True) if end == counts[b]]
            done += size
        return self._logits(ResidualStream(torch.stack(last)))

    @torch.no_grad()
    def step(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """Appends one token to each request, and gives the logits, [batch, vocabulary] in the model's dtype.

        `tokens` is [batch], int64, on the device. On a GPU it never waits, and can be captured once it has run. The
        graph holds for this cache at any length, also after `reserve`, `clear` and `load`. The caller reserves the
        room: a request without any gets NaN logits on a GPU, and an error on the CPU.
        """
        self._check_cache(cache)
        if (tokens.shape, tokens.dtype, tokens.device) != ((cache.batch,), torch.int64, self.device):
            raise OperandError(
                f"step needs int64 [{cache.batch}] on {self.device}, not {tokens.dtype} {list(tokens.shape)} on "
                f"{tokens.device}."
            )
        if runs_on_torch(tokens) and any(map(operator.ge, cache.lengths.tolist(), cache.capacities)):
            raise OperandError("The KV cache is full. Call its `reserve` first.")
        return self._logits(_run_step(self.architecture, tokens.contiguous(), cache))

    def _check_cache(self, cache: KVCache) -> None:
        if not cache.suits(self.architecture):
            raise OperandError("The KV cache was made for other layers, or for another dtype or device.")

    def _extend(self, tokens: Tensor, spans: list[_Piece], cache: KVCache) -> Tensor:
        """Runs one chunk, whose pieces count from their requests' starts. Gives each piece's last hidden state."""
        model, device = self.architecture, self.device
        owners, starts, ends = torch.tensor(spans, dtype=torch.int32, device="cpu").unbind(1)
        indptr = torch.tensor([0, *itertools.accumulate((ends - starts).tolist())], dtype=torch.int32, device="cpu")
        order = torch.arange(len(tokens), dtype=torch.int32, device="cpu")
        requests, offsets = (each.repeat_interleave(ends - starts) for each in (owners, starts - indptr[:-1]))
        owners, ends, indptr, order, requests, positions = (
            each.contiguous().to(device, non_blocking=True, copy=True)
            for each in (owners, ends, indptr, order, requests, order + offsets)
        )
        firsts = {window: cache.windows.index(window) for window in set(cache.windows)}
        pagings = {
            window: (cache.layer(layer)[2][owners], cache.slots(layer, requests, positions))
            for window, layer in firsts.items()
        }
        layers = [(*cache.layer(layer)[:2], *pagings[window]) for layer, window in enumerate(cache.windows)]
        rows = len(tokens) + (0 if runs_on_torch(tokens) else len(spans) + _SPARE_ROWS)
        queries = torch.zeros((rows, model.q_heads, model.head_dim), dtype=self.dtype, device=device)
        stream = _run_chunk(model, tokens, positions, _Chunk(order, indptr, ends, queries, layers))
        cache.lengths[owners] = ends
        return stream.rows(indptr[1:] - 1, model.norm)

    def _logits(self, stream: ResidualStream) -> Tensor:
        model = self.architecture
        [logits] = stream.project(model.norm, [model.head])
        if model.soft_cap is None:
            return logits
        return (torch.tanh(widened(logits) / model.soft_cap) * model.soft_cap).to(self.dtype)
