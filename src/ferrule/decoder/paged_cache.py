"""The keys and values of a batch of requests, in pages.

A layer's pages are one tensor, as `attention.paged` needs. To grow, the layers move to larger tensors one at a time. A
decode step finds them through `directory`, which never moves, so a captured step follows.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ferrule.decoder.parts import Architecture
from ferrule.errors import ArgumentError, OperandError
from ferrule.triton_api.host_math import cdiv

PAGE = 64
# The most tokens that one pass of a prefill takes. A sliding layer keeps this many beside its window.
CHUNK = 2048


@dataclass
class _Pages:
    """Which pages each request has, in all layers of one window. A sliding layer reuses its pages as a ring."""

    ids: list[list[int]]
    table: Tensor

    @property
    def count(self) -> int:
        return sum(map(len, self.ids))


class KVCache:
    """`lengths` is an int32 tensor on the device, with each request's number of tokens. It never moves.

    A caller may lower a length to drop tokens: any number of them, or with sliding layers up to CHUNK.
    All calls, and the replays of a captured step, must be ordered on one stream.
    """

    def __init__(self, architecture: Architecture, batch: int) -> None:
        if batch < 1:
            raise ArgumentError(f"A KV cache needs at least one request, not {batch}.")
        self.batch, self.device, self.dtype = batch, architecture.device, architecture.dtype
        self.windows = [layer.attention.window for layer in architecture.layers]
        self.page_shape = PAGE, architecture.kv_heads, architecture.head_dim
        with torch.inference_mode(False):
            self.lengths = torch.zeros(batch, dtype=torch.int32, device=self.device)
            # For each layer: the addresses of its keys, its values and its block table, and the table's width.
            self.directory = torch.zeros((len(self.windows), 4), dtype=torch.int64, device=self.device)
        self.clear()

    def suits(self, architecture: Architecture) -> bool:
        """Whether the cache has the layout that this model needs."""
        layout = architecture.device, architecture.dtype, (PAGE, architecture.kv_heads, architecture.head_dim)
        windows = [layer.attention.window for layer in architecture.layers]
        return (*layout, windows) == (self.device, self.dtype, self.page_shape, self.windows)

    @torch.inference_mode(False)
    def clear(self) -> None:
        """Empties the cache and frees its pages. A captured step stays valid, and serves the next batch."""
        self.capacities = [0] * self.batch
        nothing = self.lengths.new_empty((self.batch, 0))
        self._pages = {window: _Pages([[] for _ in range(self.batch)], nothing) for window in self.windows}
        self._layers = [self._new_layer(0)] * len(self.windows)
        self.lengths.zero_()
        self.directory.zero_()

    def _new_layer(self, pages: int) -> Tensor:
        return torch.zeros((2, pages, *self.page_shape), dtype=self.dtype, device=self.device)

    @torch.inference_mode(False)
    def reserve(self, tokens: int | Sequence[int]) -> None:
        """Makes room for so many tokens in all, in every request or in each. Call it outside of any capture.

        Growing copies the cache, one layer at a time, so grow by some hundred tokens. If memory runs out, the cache is
        left empty.
        """
        wanted = [tokens] * self.batch if isinstance(tokens, int) else tokens
        capacities = [max(cdiv(new, PAGE) * PAGE, old) for new, old in zip(wanted, self.capacities, strict=True)]
        if capacities != self.capacities:
            try:
                self._grow(capacities)
            except BaseException:
                self.clear()
                raise

    def _grow(self, capacities: list[int]) -> None:
        width = max(capacities) // PAGE
        for window, pages in self._pages.items():
            count, ring, rows = pages.count, width if window is None else cdiv(window + CHUNK, PAGE) + 1, []
            for ids, capacity in zip(pages.ids, capacities, strict=True):
                added = min(capacity // PAGE, ring) - len(ids)
                ids += range(count, count + added)
                count += added
                rows.append([ids[at % ring] for at in range(capacity // PAGE)] + [-1] * (width - capacity // PAGE))
            pages.table = torch.tensor(rows, dtype=torch.int32, device=self.device)
        counts, places = {window: pages.count for window, pages in self._pages.items()}, []
        for index, window in enumerate(self.windows):
            if (held := self._layers[index].shape[1]) < counts[window]:
                grown = self._new_layer(counts[window])
                if held:
                    grown[:, :held] = self._layers[index]
                self._layers[index] = grown
            places.append([*(each.data_ptr() for each in self.layer(index)), width])
        self.directory.copy_(torch.tensor(places, device="cpu"))
        self.capacities = capacities

    def layer(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """The keys and the values, [pages, PAGE, KV heads, D], and the block table. `reserve` replaces them."""
        keys, values = self._layers[index].unbind()
        return keys, values, self._pages[self.windows[index]].table

    def slots(self, index: int, requests: Tensor, positions: Tensor) -> Tensor:
        """Where a layer keeps these tokens, as the page times PAGE plus the place in the page."""
        return self._pages[self.windows[index]].table[requests, positions // PAGE].long() * PAGE + positions % PAGE

    def _locate(self, index: int, mask: Tensor, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """The requests, columns and slots of the tokens in the mask's last columns."""
        first = mask.shape[1] - columns
        requests, at = mask[:, first:].nonzero().unbind(1)
        return requests, at, self.slots(index, requests, mask.cumsum(1)[requests, first + at] - 1)

    def _read_mask(self, mask: Tensor) -> tuple[Tensor, list[int]]:
        if mask.ndim != 2 or len(mask) != self.batch:
            raise OperandError(f"The mask has the shape {list(mask.shape)}, but must be [{self.batch}, columns].")
        mask = mask.to(self.device, torch.bool)
        return mask, mask.sum(1).tolist()

    def _columns(self, index: int, mask: Tensor) -> int:
        """How many of the last columns a later query can see."""
        window = self.windows[index]
        return mask.shape[1] if window is None else min(mask.shape[1], window - 1)

    @torch.no_grad()
    def load(self, layers: Iterable[tuple[Tensor, Tensor]], mask: Tensor) -> None:
        """Replaces the contents by each layer's keys and values, [batch, KV heads, columns, D].

        `mask` is [batch, columns], and true where a request has a token. As in transformers, a sliding layer needs only
        the last `window - 1` columns. The window counts tokens, so padding must not lie between those that it covers.
        """
        mask, lengths = self._read_mask(mask)
        self.clear()
        self.reserve(lengths)
        for index, pair in zip(range(len(self.windows)), layers, strict=True):
            columns = self._columns(index, mask)
            requests, at, slots = self._locate(index, mask, columns)
            for pages, given in zip(self._layers[index], pair, strict=True):
                fits = given.ndim == 4 and (*given.shape[:2], given.shape[3]) == (self.batch, *self.page_shape[1:])
                if not fits or not columns <= given.shape[2] <= mask.shape[1]:
                    shape = [self.batch, self.page_shape[1], columns, self.page_shape[2]]
                    raise OperandError(f"Layer {index} of the cache has the shape {list(given.shape)}, not {shape}.")
                pages.flatten(0, 1)[slots] = given[requests, :, given.shape[2] - columns + at].to(self.dtype)
        self.lengths.copy_(mask.sum(1))

    def unload(self, mask: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the layers as `load` takes them, and frees each in turn. At the end the cache is empty.

        A request's first tokens go to its true columns. It may hold more, which are dropped. Padding gets zeros.
        """
        mask, wanted = self._read_mask(mask)
        lengths = self.lengths.tolist()
        if any(count > held for count, held in zip(wanted, lengths, strict=True)):
            raise OperandError(f"The mask asks for {wanted} tokens, but the cache holds {lengths}.")
        try:
            for index in range(len(self.windows)):
                columns = self._columns(index, mask)
                requests, at, slots = self._locate(index, mask, columns)
                pair = self._layers[index].new_zeros((2, self.batch, self.page_shape[1], columns, self.page_shape[2]))
                pair.transpose(2, 3)[:, requests, at] = self._layers[index].flatten(1, 2)[:, slots]
                self._layers[index] = self._new_layer(0)
                yield pair[0], pair[1]
        finally:
            self.clear()
