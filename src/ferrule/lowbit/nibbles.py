"""4-bit integers, eight to an int32 along the last axis. Nibble 0 is the lowest."""

import torch
from torch.nn.functional import pad

# Rows that are unpacked at a time, which bounds the temporaries.
_PANEL = 1024


def unpack(words: torch.Tensor) -> torch.Tensor:
    """A uint8 for each nibble."""
    pairs = words.reshape(-1).contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape[:-1], 8 * words.shape[-1])


def pack(codes: torch.Tensor) -> torch.Tensor:
    """The inverse of `unpack`. Zeros fill the last word of each row."""
    codes = pad(codes, (0, -codes.shape[-1] % 8))
    pairs = codes[..., 0::2] | codes[..., 1::2] << 4
    return pairs.reshape(-1).view(torch.int32).view(*codes.shape[:-1], codes.shape[-1] // 8)


def add(words: torch.Tensor, amount: int) -> torch.Tensor:
    """Adds to each nibble modulo 16. Adding to whole words would carry."""
    return pack((unpack(words) + amount % 16) & 15)


def from_awq_order(words: torch.Tensor) -> torch.Tensor:
    """An AWQ word holds the columns 0, 2, 4, 6, 1, 3, 5, 7."""
    return pack(unpack(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3))


def to_awq_order(words: torch.Tensor) -> torch.Tensor:
    return pack(unpack(words).unflatten(-1, (-1, 4, 2)).mT.flatten(-3))


def from_awq_weight(qweight: torch.Tensor) -> torch.Tensor:
    """[K, N / 8] in AWQ's order becomes [N, K / 8] in plain order."""
    return torch.cat([pack(unpack(from_awq_order(part)).T) for part in qweight.split(_PANEL // 8, 1)])


def to_awq_weight(data: torch.Tensor, in_features: int) -> torch.Tensor:
    return to_awq_order(pack(unpack(data)[:, :in_features].T))


def permute(words: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Nibble i of each row becomes what nibble `order[i]` was. Those past the end of `order` stay."""
    order = torch.cat([order, torch.arange(len(order), 8 * words.shape[1], device=order.device)])
    return torch.cat([pack(unpack(rows).index_select(1, order)) for rows in words.split(_PANEL)])
