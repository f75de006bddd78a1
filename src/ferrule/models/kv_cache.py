"""Keeps the KV cache out of a layer's graph, which would otherwise be captured again for each `layer_idx`."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ferrule.errors import UnsupportedError


def is_empty(cache: Any) -> bool:
    """Whether the first `update` of each layer is known to return the keys and values that it is given."""
    plain = DynamicLayer, DynamicSlidingWindowLayer
    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and cache.layer_class_to_replicate in (None, *plain)
        and all(type(layer) in plain and not layer.get_seq_length() for layer in cache.layers)
    )


class DeferredCache(DynamicCache):
    """Stands for an empty cache in one layer. It holds the first update back, until any other use or `close`."""

    def __init__(self, cache: DynamicCache) -> None:
        self._cache, self._is_direct = cache, False
        self._pending: tuple[Any, ...] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self._is_direct or self._pending is not None:
            return self._flushed().update(key_states, value_states, layer_idx, *args, **kwargs)
        # Dynamo guards on a number that is stored as an attribute, but not on one inside a tuple.
        self._pending = key_states, value_states, layer_idx, args, kwargs
        return key_states, value_states

    def _flushed(self) -> Any:
        pending, self._pending, self._is_direct = self._pending, None, True
        if pending is not None:
            keys, values, index, args, kwargs = pending
            if self._cache.update(keys, values, index, *args, **kwargs)[0].shape != keys.shape:
                raise UnsupportedError(
                    f"ferrule.accelerate: one forward wrote to layer {index} of the KV cache twice. "
                    "Pass use_cache=False, or call model.ferrule.undo()."
                )
        return self._cache

    def __getattr__(self, name: str) -> Any:
        """Every inherited method comes here for `layers`."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._flushed(), name)

    def close(self) -> None:
        """Also hands over any attribute that the layer has set."""
        for name in vars(self).keys() - {"_cache", "_is_direct", "_pending"}:
            setattr(self._cache, name, getattr(self, name))
            delattr(self, name)
        self._flushed()
