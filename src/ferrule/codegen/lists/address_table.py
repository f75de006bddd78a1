"""The table that tells a kernel where its tensors are: 64-bit words, a row for each field and a column for each item.

Every launch gets a new table from PyTorch's allocator, filled on the launch's stream. So it needs no lock or event, and
lives exactly as long as any other temporary, in a CUDA graph too.
"""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from ferrule.codegen import emit, pdl
from ferrule.hardware.runtime import gpu
from ferrule.launch import plans
from ferrule.triton_api import JITFunction
from ferrule.triton_api.host_math import cdiv

Words = NDArray[np.int64]

# The driver queues a copy of up to this much pageable memory at once. A larger copy may wait for the stream.
_QUEUED_BYTES = 64 << 10
# The number of table words that one launch passes as kernel parameters.
_CARRIED = 256


@triton.jit
def cell(table: tl.tensor, items: tl.tensor, ROW: tl.constexpr, item: tl.tensor) -> tl.tensor:
    return tl.load(table + ROW * items + item)


@functools.cache
def carrier() -> JITFunction:
    """A kernel that stores its arguments. It is generated because Triton specializes on the integers in a tuple."""
    words = [f"word{index}" for index in range(_CARRIED)]
    return emit.define("write_table", emit.fill("lists/table", words=words), {})


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    return plans.allocator(device)[0]((size,), (1,), torch.int64)


def _carry(words: Words, device: torch.device) -> torch.Tensor:
    """Uploads under graph capture. A captured copy would reread host memory on replay; kernel arguments are kept."""
    size = cdiv(words.size, _CARRIED) * _CARRIED
    table, padded = _allocate(size, device), words.tolist() + [0] * (size - words.size)
    options = {"num_warps": 1, "enable_fp_fusion": True, **pdl.options(device)}
    for start in range(0, size, _CARRIED):
        carrier()[(1,)](table, start, *padded[start : start + _CARRIED], **options)
    return table


def upload(rows: Words, device: torch.device) -> torch.Tensor:
    """The caller must not change `rows` afterwards."""
    words = rows.reshape(-1)
    if device.type == "cpu":
        return torch.from_numpy(words)
    where = gpu(device.index)
    with where.made_current():
        if where.is_capturing():
            return _carry(words, device)
        host = torch.from_numpy(words)
        host = host.pin_memory() if words.nbytes > _QUEUED_BYTES else host
        return _allocate(words.size, device).copy_(host, non_blocking=True)
