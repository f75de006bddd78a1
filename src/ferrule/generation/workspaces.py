"""Keeps a model's graphs between calls, until the model's constants or the addresses of its tensors change."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule.decoder.model_passes import Decoder
from ferrule.generation.loops import Workspace
from ferrule.locks import Lock
from ferrule.lowbit.joined_linear import JoinedLinear
from ferrule.lowbit.linear_module import Linear
from ferrule.lowbit.products import packed_of
from ferrule.settings import current

_MOST_IDLE = 8


def _add_facts(part: Any, facts: list[Any]) -> list[Any]:
    """All that a graph fixes: constants, and the addresses and layouts of tensors."""
    for each in part:
        if isinstance(each, Tensor):
            facts += each.data_ptr(), each.dtype, each.shape, each.stride()
        elif isinstance(each, tuple):
            _add_facts(each, facts)
        elif isinstance(each, Linear | JoinedLinear):
            packed: Any = packed_of(each)
            _add_facts((packed.shape, packed.layout, packed.activations, *packed.parts.values()), facts)
            _add_facts(each.parameters(), facts)
        else:
            facts.append(each)
    return facts


class Workspaces:
    def __init__(self) -> None:
        self._lock = Lock()
        self._facts: list[Any] = []
        self._served = weakref.WeakSet[Decoder]()  # the decoders that are known to have these facts
        self._idle: list[tuple[Any, Workspace]] = []

    def clear(self) -> None:
        with self._lock:
            self._facts, self._idle = [], []
            self._served.clear()

    @contextlib.contextmanager
    def lend(self, decoder: Decoder, rows: int) -> Iterator[Workspace]:
        """Each thread gets a workspace of its own. One that met an error is not lent again."""
        stream = torch.cuda.current_stream(decoder.device).cuda_stream if decoder.device.type == "cuda" else None
        key = rows, stream, current(), torch.backends.cuda.matmul.fp32_precision
        with self._lock:
            if decoder not in self._served:
                if (facts := _add_facts(decoder.architecture, [decoder.device])) != self._facts:
                    self.clear()
                    self._facts = facts
                self._served.add(decoder)
            facts = self._facts
            found = next((at for at, each in enumerate(self._idle) if each[0] == key), None)
            workspace = None if found is None else self._idle.pop(found)[1]
        workspace = workspace or Workspace(decoder, rows)
        try:
            yield workspace
        finally:
            workspace.cache.clear()
            workspace.readback.drop()
        with self._lock:
            if facts is self._facts:
                self._idle = [(key, workspace), *self._idle[: _MOST_IDLE - 1]]
