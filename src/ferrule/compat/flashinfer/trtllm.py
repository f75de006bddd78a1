"""The forms of a KV cache that the two `trtllm` functions take."""

from typing import Any

from ferrule.attention.tensor_checks import tensor
from ferrule.errors import OperandError


def keys_and_values(kv_cache: Any) -> tuple[Any, Any]:
    """From a pair, or one tensor with both on axis 1. If that axis has one entry, the keys are also the values."""
    if not isinstance(kv_cache, tuple | list):
        members = tensor("kv_cache", kv_cache, 5).unbind(1)
        kv_cache = members * 2 if len(members) == 1 else members
    if len(kv_cache) != 2:
        raise OperandError(f"kv_cache must hold the keys and the values, but has {len(kv_cache)} members.")
    return kv_cache[0], kv_cache[1]
