"""The two decode loops. Each yields the rows' tokens, step by step, on the host."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.decoder.model_passes import Decoder
from ferrule.generation import step_graphs
from ferrule.generation.token_choice import TokenChooser

# Steps that are queued behind the one that the host waits for. They are wasted once every row has ended.
_STEPS_AHEAD = 2
# The cache grows by room for this many steps.
_GROWTH = 256


class Hooks(NamedTuple):
    """The caller's code between two steps."""

    scores: Callable[[Tensor], Tensor]  # from the logits, which the next step overwrites
    progress: Callable[[Tensor], None]  # gets the drawn tokens in row 0, and writes the tokens and the running flags


class Workspace:
    """The memory that a batch's graphs are bound to. It serves one call at a time."""

    def __init__(self, decoder: Decoder, rows: int) -> None:
        with torch.inference_mode(False):
            self.cache = decoder.new_cache(rows)
            self.chooser = TokenChooser(rows, decoder.vocab_size, decoder.device)
            self.readback = step_graphs.Readback(self.chooser.progress, _STEPS_AHEAD + 1)
        self.graphs = step_graphs.Graphs(decoder.device)
        if step_graphs.has_graphs(decoder.device):  # the sampler compiles while the decoder's kernels do
            decoder.precompile(self.cache)
            self.chooser.choose(torch.zeros((rows, decoder.vocab_size), dtype=decoder.dtype, device=decoder.device))


class Loop:
    """One call. `lengths` are the rows' numbers of tokens with their prompts, and `steps` the most new tokens."""

    def __init__(self, decoder: Decoder, workspace: Workspace, lengths: list[int], steps: int) -> None:
        self._decoder, self._workspace, self._lengths, self._steps = decoder, workspace, lengths, steps
        self._appended = self._room = 0
        self._has_autocast = torch.is_autocast_enabled(decoder.device.type)

    def _precise(self) -> contextlib.AbstractContextManager[object]:
        """The decoder chooses its own dtypes, but the caller's hooks keep their autocast."""
        is_on = self._has_autocast
        return torch.autocast(self._decoder.device.type, enabled=False) if is_on else contextlib.nullcontext()

    def _grow(self) -> None:
        self._room = min(self._room + _GROWTH, self._steps - 1)
        self._workspace.cache.reserve([length + self._room for length in self._lengths])

    def prefill(self, tokens: Tensor, counts: list[int]) -> Tensor:
        self._grow()
        with self._precise():
            return self._decoder.prefill(tokens, counts, self._workspace.cache)

    def _logits(self) -> Tensor:
        return self._decoder.step(self._workspace.chooser.tokens, self._workspace.cache)

    def _tokens(self) -> None:
        self._workspace.chooser.choose(self._logits())

    def _step(self, key: object, step: Callable[[], Tensor | None]) -> Tensor:
        if self._appended == self._room:
            self._grow()
        self._appended += 1
        with self._precise():
            return self._workspace.graphs.run(key, step)  # type: ignore[no-any-return]

    def on_device(self, logits: Tensor) -> Iterator[list[int]]:
        """A step is one graph, which also chooses the token and tests for the end."""
        chooser, readback = self._workspace.chooser, self._workspace.readback
        ahead = _STEPS_AHEAD if step_graphs.has_graphs(self._decoder.device) else 0
        chooser.choose(logits)
        readback.post()
        for step in range(self._steps):
            # The first token is not held up by a capture.
            while step and self._appended < min(step + ahead, self._steps - 1):
                self._step(chooser.variant, self._tokens)
                readback.post()
            tokens, running = readback.take()
            yield tokens
            if not any(running):
                return

    def with_hooks(self, logits: Tensor, hooks: Hooks) -> Iterator[list[int]]:
        """A graph gives the logits. It starts before the host knows whether they are needed, but no hook does."""
        chooser, readback = self._workspace.chooser, self._workspace.readback
        is_ahead = step_graphs.has_graphs(self._decoder.device)
        for step in range(self._steps):
            if self._appended < step:
                logits = self._step("logits", self._logits)
            scores = hooks.scores(logits)
            chooser.progress[1].fill_(1)  # the hook decides what a row that has ended gets
            chooser.choose(scores)
            hooks.progress(chooser.progress)
            readback.post()
            if is_ahead and 0 < step < self._steps - 1:
                logits = self._step("logits", self._logits)
            tokens, running = readback.take()
            yield tokens
            if not any(running):
                return
