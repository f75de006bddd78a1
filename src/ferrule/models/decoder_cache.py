"""Keeps a model's `Decoder` until the model changes. Comparing a snapshot takes a fraction of reading the model."""

import operator
import sys
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ferrule.decoder.lowbit_experts import ExpertList
from ferrule.decoder.model_passes import Decoder
from ferrule.locks import Lock
from ferrule.lowbit.products import packed_of
from ferrule.models import overrides, recorders
from ferrule.torch_api.modules import buffer_table, forward_hooks, has_global_hooks, has_other_hooks, member_tables

_TENSOR_FACTS = Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype")


def _is_plain(module: nn.Module) -> bool:
    if has_other_hooks(module) or (forward_hooks(module) and not recorders.are_idle(module)):
        return False
    return overrides.is_unwrapped(module, "forward")


class _Snapshot:
    """Every attribute, member and hook of the modules, their classes' code, the config, and each tensor's place."""

    def __init__(self, model: Any) -> None:
        self._modules, self._config = list(model.modules()), model.config.get_text_config()
        self._classes: list[Any] = list(set(map(type, self._modules)))
        # Low-bit experts may be tens of thousands of layers. Their stacks tell when a layer has loaded or moved.
        lists = [each for each in self._modules if isinstance(each, ExpertList)]
        inner = dict.fromkeys(module for each in lists for expert in each for module in expert.modules())
        outer = [each for each in self._modules if each not in inner]
        self._stacks = [stack for each in lists for stack in each.stacks() or ()]
        self._inner_attributes = list(map(vars, inner))
        self._tables: list[Any] = [vars(sys.modules[type(model).__module__]), vars(self._config), *map(vars, outer)]
        self._tables += [*map(buffer_table, outer), *chain.from_iterable(map(member_tables, self._modules))]
        self._tensors = [*model.parameters(), *(each for module in outer for each in module.buffers(recurse=False))]
        self._objects, self._values = self._read_objects(), self._read_values()

    def _read_objects(self) -> list[Any]:
        members = chain.from_iterable(map(dict.values, filter(None, self._tables)))
        code = [*map(type, self._modules), *(kind.forward for kind in self._classes)]
        return [*code, *(packed_of(each) for each in self._stacks), *members]

    def _read_values(self) -> list[Any]:
        nested = repr([each for each in vars(self._config).values() if isinstance(each, list | dict)])
        facts = [list(map(fact, self._tensors)) for fact in _TENSOR_FACTS]
        return [has_global_hooks(), nested, list(map(len, self._inner_attributes)), *facts]

    def holds(self) -> bool:
        objects = self._read_objects()
        is_same = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return is_same and self._read_values() == self._values


class DecoderCache:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._lock = model, Lock()
        self._entry: tuple[_Snapshot, Decoder] | None = None

    def clear(self) -> None:
        self._entry = None

    def get(self) -> Decoder:
        """Raises `Refusal` if the model, as it is now, has no decoder."""
        with self._lock:  # reading a model joins its low-bit layers, which two threads must not do at once
            if (entry := self._entry) is None or not entry[0].holds():
                entry = self._entry = None
                decoder = Decoder(self._model, _is_plain)
                entry = self._entry = _Snapshot(self._model), decoder
            return entry[1]
