"""The layout of repacked 4-bit weights, which is the order in which the tensor cores take them.

The weight is padded to tiles of 16 rows and steps of 128 columns. A row tile is one row of each array:

data           int32 [tiles, 2 * steps, 8, 4, 4], flattened after the first axis: by 64 columns, by r, by q and by 16
               columns. A word has the rows r and r + 8, and of each the columns 2q, 2q + 1, 2q + 8 and 2q + 9. Its low
               half has the even columns. An FP4 code has its sign in the lowest bit
scales, zeros  [tiles, blocks, 8, groups, 2], flattened likewise. A block is 64 columns or one group, whichever is
               longer, and the last axis has the rows r and r + 8. Zeros are uint8
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

TILE_ROWS, STEP = 16, 128
# Weights that are repacked at a time, which bounds the temporaries.
_PANEL = 1 << 24


def _transposed_nibbles(words: torch.Tensor) -> torch.Tensor:
    """Swaps the nibbles 1 and 3 with 4 and 6, in place. That is its own inverse."""
    differences = (words >> 12).bitwise_xor_(words).bitwise_and_(0xF0F0)
    return words.bitwise_xor_(differences.mul_(0x1001))


def _rotated(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Rotates each nibble to the left."""
    low = (2**bits - 1) * 0x11111111
    return (words << bits).bitwise_and_(~low).bitwise_or_((words >> 4 - bits).bitwise_and_(low))


def _panels(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """The first tensor is the repacked one, and the second has TILE_ROWS times its rows."""
    tiles = max(_PANEL // (8 * tensors[0].shape[1]), 1)
    return zip(tensors[0].split(tiles), tensors[1].split(tiles * TILE_ROWS), strict=True)


def repack(pairs: torch.Tensor, *, is_fp4: bool) -> torch.Tensor:
    """From uint8 [N, K / 2], with the even column in the low nibble."""
    rows, width = pairs.shape
    steps = -(-width // (STEP // 2))
    data = pairs.new_empty((-(-rows // TILE_ROWS), steps * 256), dtype=torch.int32)
    for target, panel in _panels(data, pairs):
        panel = pad(panel, (0, -width % (STEP // 2), 0, -len(panel) % TILE_ROWS))
        ordered = panel.reshape(len(target), 2, 8, 2 * steps, 4, 2, 4).permute(0, 3, 2, 6, 4, 5, 1)
        target.view(torch.uint8).view(ordered.shape).copy_(ordered)
        _transposed_nibbles(target)
        if is_fp4:
            target.copy_(_rotated(target, 1))
    return data


def restore(data: torch.Tensor, rows: int, width: int, *, is_fp4: bool) -> torch.Tensor:
    """The inverse of `repack`."""
    pairs = data.new_empty((rows, width), dtype=torch.uint8)
    for panel, target in _panels(data, pairs):
        words = _transposed_nibbles(_rotated(panel, 3) if is_fp4 else panel.clone())
        ordered = words.view(torch.uint8).view(len(panel), -1, 8, 4, 4, 2, 2).permute(0, 6, 2, 1, 4, 5, 3)
        target.copy_(ordered.reshape(len(panel) * TILE_ROWS, -1)[: len(target), :width])
    return pairs


def repack_groups(values: torch.Tensor, group_size: int) -> torch.Tensor:
    """From scales or zeros, [N, groups]. `group_size` divides STEP."""
    rows, count = values.shape
    values = pad(values, (0, -count % (STEP // group_size), 0, -rows % TILE_ROWS))
    ordered = values.reshape(len(values) // TILE_ROWS, 2, 8, -1, max(64 // group_size, 1)).permute(0, 3, 2, 4, 1)
    return ordered.reshape(len(ordered), -1)


def restore_groups(values: torch.Tensor, group_size: int) -> torch.Tensor:
    """The inverse of `repack_groups`, with its padding."""
    ordered = values.view(len(values), -1, 8, max(64 // group_size, 1), 2).permute(0, 4, 2, 1, 3)
    return ordered.reshape(len(values) * TILE_ROWS, -1)
