"""The decoder's attention on the CPU, where PyTorch's fused kernel is faster than `attention.paged`'s reference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.decoder.paged_cache import PAGE
from ferrule.decoder.parts import Attention
from ferrule.triton_api.host_math import cdiv


def attend_request(part: Attention, q: Tensor, keys: Tensor, values: Tensor, pages: Tensor, length: int) -> Tensor:
    """`q` is [tokens, heads, D] for the last of a request's `length` tokens, and `pages` its row of the block table.

    With sinks it takes only one token.
    """
    count, window = len(q), part.window or length
    low = max(length - count + 1 - window, 0)
    pages, seen = pages[low // PAGE : cdiv(length, PAGE)], slice(low % PAGE, low % PAGE + length - low)
    k, v = (each.index_select(0, pages).flatten(0, 1)[seen] for each in (keys, values))
    mask, is_causal = None, 1 < count == length <= window
    if part.sinks is not None:  # a sink is the score of one more key, whose value is zero
        mask = F.pad(part.sinks.float().view(1, -1, 1, 1), (len(k), 0))
        k, v = (F.pad(each, (0, 0, 0, 0, 0, 1)) for each in (k, v))
    elif count > 1 and not is_causal:
        mask = q.new_ones(count, len(k), dtype=torch.bool).tril_(len(k) - count).triu_(len(k) - count - window + 1)
    dtype = q.dtype if count > 1 else torch.float32  # in 16 bits, packing the keys costs more than one query gains
    query, k, v = (each.transpose(0, 1)[None].to(dtype) for each in (q, k, v))
    out = F.scaled_dot_product_attention(query, k, v, mask, is_causal=is_causal, scale=part.scale, enable_gqa=True)
    return out[0].transpose(0, 1).to(q.dtype)
