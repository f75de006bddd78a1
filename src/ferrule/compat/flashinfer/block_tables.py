"""The arguments that the two `trtllm` functions share, as those of `attention.paged`."""

from typing import Any

import torch

from ferrule import attention
from ferrule.attention.tensor_checks import tensor
from ferrule.errors import UnsupportedError


def attend(
    query: torch.Tensor, kv_cache: Any, *batch: torch.Tensor | None, out_dtype: Any, sinks: Any, **options: Any
) -> Any:
    """A single cache tensor with one member holds both the keys and the values."""
    if not isinstance(kv_cache, tuple | list):
        members = tensor("kv_cache", kv_cache, 5).unbind(1)
        kv_cache = members * 2 if len(members) == 1 else members
    if len(kv_cache) != 2:
        raise UnsupportedError(f"kv_cache must hold the keys and the values, but has {len(kv_cache)} members.")
    return attention.paged(query, *kv_cache, *batch, o_data_type=out_dtype, sinks=sinks, **options)
