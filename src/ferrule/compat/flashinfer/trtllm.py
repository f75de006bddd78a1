"""What the two `trtllm` functions share."""

from typing import Any

import torch
from torch import Tensor

from ferrule import attention
from ferrule.attention.tensor_checks import tensor
from ferrule.errors import OperandError


def _keys_and_values(kv_cache: Any) -> tuple[Any, Any]:
    """From a pair, or one tensor with both on axis 1. If that axis has one entry, the keys are also the values."""
    if not isinstance(kv_cache, tuple | list):
        members = tensor("kv_cache", kv_cache, 5).unbind(1)
        kv_cache = members * 2 if len(members) == 1 else members
    if len(kv_cache) != 2:
        raise OperandError(f"kv_cache must hold the keys and the values, but has {len(kv_cache)} members.")
    return kv_cache[0], kv_cache[1]


def attend(query: Tensor, kv_cache: Any, batch: tuple[Any, ...], out: Any, out_dtype: Any, **options: Any) -> Any:
    """`batch` is the block table, the lengths and the query starts. FlashInfer takes them as uint32 too."""
    signed = [x.view(torch.int32) if isinstance(x, Tensor) and x.dtype == torch.uint32 else x for x in batch]
    dtype = out.dtype if out_dtype is None and isinstance(out, Tensor) else out_dtype
    return attention.paged(query, *_keys_and_values(kv_cache), *signed, o_data_type=dtype, out=out, **options)
