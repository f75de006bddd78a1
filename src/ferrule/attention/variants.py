"""Attention variants: score mods, applied in order, and mask mods, all of which must let a key through.

A mod is a jit function that both GPU kernels call, and a class with its run-time arguments, its PyTorch form and, for
a mask, the KV range that a tile needs. docs/architecture.md shows how to add one.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ferrule import math
from ferrule.attention import positions
from ferrule.attention.batch import Batch, Ints
from ferrule.attention.custom_variant import find_variant
from ferrule.attention.kernel_groups import Mods, pickle_by_value
from ferrule.attention.mask_tiles import Tiles
from ferrule.attention.problem import Problem
from ferrule.attention.work_items import Rows, WorkItem, keys_at

LOG2_E = tl.constexpr(1.4426950408889634)  # The kernels' scores are multiplied by this, for a softmax in base 2.


class Context(NamedTuple):
    """The values that stay the same throughout a work item's mainloop."""

    work: WorkItem
    rows: Rows
    columns: tl.tensor  # 0 to KEYS
    scale: tl.tensor
    slopes: tl.tensor  # from `load_slopes`
    score_args: tl.tuple  # each mod's `arguments()`
    mask_args: tl.tuple


class Block(NamedTuple):
    """The keys of one mainloop iteration."""

    start: tl.tensor
    keys: tl.tensor  # their positions, as [1, KEYS]
    live: tl.tensor  # False past the end of the KV split


class TorchBlock(NamedTuple):
    """Indices for the `torch` back end. They broadcast to [request, KV head, head in its group, query, key]."""

    batch: Batch
    requests: list[int]
    queries: torch.Tensor
    positions: torch.Tensor
    keys: torch.Tensor

    def per_request(self, values: Ints) -> torch.Tensor:
        return torch.from_numpy(values[self.requests]).to(self.keys.device).view(-1, 1, 1, 1, 1)


pickle_by_value(Context, Block)


class Mod:
    function: Any  # the jit function, or its name in `apply_score_mods` or `apply_mask_mods`

    def arguments(self) -> tuple[Any, ...]:
        """The jit function's `args`: floats, tensors and `pack_int`s. A CUDA graph keeps those of its first plan."""
        return ()


class ScoreMod(Mod):
    """`function(scores, block, context, args)` returns the new scores, in base 2."""

    def on_torch(self, scores: torch.Tensor, block: TorchBlock) -> torch.Tensor:
        raise NotImplementedError

    def lse_shift(self, block: TorchBlock) -> torch.Tensor | float:
        """A term that `on_torch` left out of all scores of a row."""
        return 0.0


class MaskMod(Mod):
    """`function(block, context, args)` returns True where a row sees a key."""

    def on_torch(self, block: TorchBlock) -> torch.Tensor:
        raise NotImplementedError

    def bound(self, tiles: Tiles) -> None:
        """Narrows the tiles' KV ranges. By default every key is visited, and every block is masked."""
        tiles.narrow(unmasked_end=0)


def pack_int(value: int) -> int:
    """Triton specializes on each integer in a tuple. Packed, any int32 is an odd int64, so one binary serves all."""
    return value << 32 | (0xFFFFFFFF if value >= 0 else 1)


@triton.jit
def unpack_int(packed: tl.tensor) -> tl.tensor:
    return (packed >> 32).to(tl.int32)


@triton.jit
def alibi(scores: tl.tensor, block: Block, context: Context, SHIFTED: tl.constexpr) -> tl.tensor:
    origins = context.rows.positions if SHIFTED else context.rows.queries
    distances = block.keys - origins[:, None]
    # If the FMA took the softmax scale instead, a tiny bias could round equal huge scores apart.
    return tl.fma(context.slopes[:, None], distances.to(tl.float32), scores)


@dataclass
class Alibi(ScoreMod):
    """If no mod follows, distances are from the query's position. That only shifts the LSE, and keeps more bits."""

    slopes: np.ndarray  # as [KV head, head in its group, 1, 1]
    shifted: bool

    def __post_init__(self) -> None:
        self.function = "shifted_alibi" if self.shifted else "alibi"

    def on_torch(self, scores: torch.Tensor, block: TorchBlock) -> torch.Tensor:
        origins = block.positions if self.shifted else block.queries
        return scores + scores.new_tensor(self.slopes) * (block.keys - origins)

    def lse_shift(self, block: TorchBlock) -> torch.Tensor | float:
        return torch.tensor(self.slopes, device=block.keys.device) * (block.positions - block.queries) * self.shifted


@triton.jit
def soft_cap(scores: tl.tensor, args: tl.tuple, LAST: tl.constexpr) -> tl.tensor:
    """As the last mod, it leaves the multiplication by the cap to the softmax: see `softmax_scale`."""
    capped = math.tanh(scores * (1 / args[0]))
    return capped if LAST else capped * args[0]


@dataclass
class SoftCap(ScoreMod):
    cap: float
    function = "soft_cap"

    def arguments(self) -> tuple[float]:
        return (self.cap * LOG2_E.value,)

    def on_torch(self, scores: torch.Tensor, block: TorchBlock) -> torch.Tensor:
        return self.cap * torch.tanh(scores / self.cap)


@triton.jit
def causal(block: Block, context: Context) -> tl.tensor:
    """One comparison for each score tests both the diagonal and the end of the KV split."""
    last = tl.minimum(context.rows.positions, context.work.kv_end - 1)
    return context.columns[None, :] <= (last - block.start)[:, None]


class Causal(MaskMod):
    function = "causal"

    def on_torch(self, block: TorchBlock) -> torch.Tensor:
        return block.keys <= block.positions

    def bound(self, tiles: Tiles) -> None:
        tiles.narrow(kv_end=np.maximum(tiles.last_position + 1, 0), unmasked_end=tiles.first_position + 1)


@triton.jit
def multi_item(block: Block, context: Context, item_starts: tl.tensor) -> tl.tensor:
    rows, keys = context.rows, block.keys
    starts = tl.load(item_starts + rows.tokens, rows.valid, 0)[:, None]
    return block.live & (keys <= rows.positions[:, None]) & ((keys < context.work.prefix) | (keys >= starts))


class MultiItem(Causal):
    function = "multi_item"

    def on_torch(self, block: TorchBlock) -> torch.Tensor:
        batch, keys = block.batch, block.keys
        tokens = block.per_request(batch.query_starts) + block.queries
        starts = torch.from_numpy(batch.item_starts).to(keys.device)[tokens]
        return super().on_torch(block) & ((keys < block.per_request(batch.prefixes)) | (keys >= starts))

    def bound(self, tiles: Tiles) -> None:
        """The keys between the prefix and the tile's first item are skipped."""
        super().bound(tiles)
        if len(tiles.request):
            starts, prefix = tiles.batch.item_starts, tiles.batch.prefixes[tiles.request]
            first = np.minimum(np.minimum.reduceat(starts, tiles.first_token), starts[tiles.last_token])
            past_prefix = tiles.kv_start >= prefix
            tiles.prefix, tiles.gap = prefix, np.where(past_prefix, 0, np.maximum(first - prefix, 0))
            end = np.maximum(tiles.kv_end - tiles.gap, prefix)
            tiles.narrow(kv_start=first * past_prefix, kv_end=end, unmasked_end=prefix)


@triton.jit
def custom(block: Block, context: Context, packed_mask: tl.tensor) -> tl.tensor:
    rows, work = context.rows, context.work
    bits = rows.queries.to(tl.int64)[:, None] * work.key_count + block.keys
    packed = tl.load(packed_mask + work.mask_start + (bits >> 3), rows.valid[:, None] & block.live, 0)
    return (packed >> (bits & 7).to(tl.uint8)) & 1 != 0


class Custom(MaskMod):
    function = "custom"

    def on_torch(self, block: TorchBlock) -> torch.Tensor:
        batch, counts = block.batch, block.per_request(block.batch.key_counts)
        assert batch.mask is not None
        bits = block.queries * counts + block.keys * (block.keys < counts)
        return (batch.mask[block.per_request(batch.mask_starts) + bits // 8] >> bits % 8) & 1 == 1


@triton.jit
def window(block: Block, context: Context, args: tl.tuple) -> tl.tensor:
    return block.keys >= context.rows.positions[:, None] - unpack_int(args[0])


@dataclass
class Window(MaskMod):
    left: int
    function = "window"

    def arguments(self) -> tuple[int]:
        return (pack_int(self.left),)

    def on_torch(self, block: TorchBlock) -> torch.Tensor:
        return block.keys >= block.positions - self.left

    def bound(self, tiles: Tiles) -> None:
        tiles.narrow(kv_start=tiles.first_position - self.left, unmasked_start=tiles.last_position - self.left)


@dataclass
class UsersMod(ScoreMod, MaskMod):  # type: ignore[misc]
    """One of a `CustomVariant`. Its arguments come with each call, and it has no PyTorch form."""

    function: Any


class Variant(NamedTuple):
    scores: tuple[ScoreMod, ...]
    masks: tuple[MaskMod, ...]
    constants: np.ndarray  # words for the plan's table: ALiBi's slopes, or RoPE's frequencies

    def kernel_arguments(self, variant_args: tuple[Any, ...] = ()) -> dict[str, Any]:
        def arguments(mod: Mod) -> tuple[Any, ...]:
            return variant_args if isinstance(mod, UsersMod) else mod.arguments()

        scores, masks = (tuple(mod.function for mod in mods) for mods in (self.scores, self.masks))
        return {
            "score_args": tuple(map(arguments, self.scores)),
            "mask_args": tuple(map(arguments, self.masks)),
            **Mods(scores, masks, GAP="multi_item" in masks)._asdict(),
        }


_MASKS = {"causal": Causal(), "items": MultiItem(), "custom": Custom()}


@functools.lru_cache(maxsize=256)
def variant_of(problem: Problem) -> Variant:
    masks: list[MaskMod] = [] if problem.mask == "none" else [_MASKS[problem.mask]]
    if problem.window >= 0:
        masks.append(Window(problem.window))
    scores: list[ScoreMod] = [SoftCap(problem.cap)] if problem.cap else []
    if problem.variant:
        users = find_variant(problem.variant)
        scores += [UsersMod(users.score_hook)] if users.score_hook else []
        masks += [UsersMod(users.mask_hook)] if users.mask_hook else []
    constants = np.zeros(0, np.int32)
    if problem.positions == "ALIBI":
        slopes = positions.alibi_slopes(problem.q_heads).astype(np.float32)
        scores.insert(0, Alibi(slopes.reshape(problem.kv_heads, -1, 1, 1), shifted=not scores))
        constants = slopes.view(np.int32)
    elif problem.positions == "ROPE_LLAMA":
        constants = positions.frequency_words(problem.head_dim, problem.rope_scale, problem.rope_theta)
    return Variant(tuple(scores), tuple(masks), constants)


# The kernels' hooks. A mod that is passed by name keeps Python out of a warm launch, and the tuner can follow its call.


@triton.constexpr_function
def _has(mods: tuple[Any, ...], name: str) -> bool:
    return name in mods


@triton.jit
def _block_at(start: tl.tensor, context: Context, GAP: tl.constexpr) -> Block:
    visited = start + context.columns
    return Block(start, keys_at(visited, context.work, GAP)[None, :], (visited < context.work.kv_end)[None, :])


@triton.jit
def load_slopes(constants: tl.tensor, rows: Rows, MODS: tl.constexpr) -> tl.tensor:
    if _has(MODS.SCORE_MODS, "alibi") or _has(MODS.SCORE_MODS, "shifted_alibi"):
        return tl.load(constants + rows.q_heads).to(tl.float32, bitcast=True) * LOG2_E
    else:
        return 0.0


@triton.jit
def apply_score_mods(scores: tl.tensor, start: tl.tensor, context: Context, MODS: tl.constexpr) -> tl.tensor:
    """Takes q · k. The result times `softmax_scale` is the final score."""
    if len(MODS.SCORE_MODS) > 0:
        scores *= context.scale
    block = _block_at(start, context, MODS.GAP)
    for i in tl.static_range(len(MODS.SCORE_MODS)):
        if MODS.SCORE_MODS[i] == "alibi" or MODS.SCORE_MODS[i] == "shifted_alibi":
            scores = alibi(scores, block, context, MODS.SCORE_MODS[i] == "shifted_alibi")
        elif MODS.SCORE_MODS[i] == "soft_cap":
            scores = soft_cap(scores, context.score_args[i], i == len(MODS.SCORE_MODS) - 1)
        else:
            scores = MODS.SCORE_MODS[i](scores, block, context, context.score_args[i])
    return scores


@triton.jit
def apply_mask_mods(start: tl.tensor, context: Context, mask_data: tl.tensor, MODS: tl.constexpr) -> tl.tensor:
    """Which keys each row sees. `mask_data` points at the custom mask, or at the items' starts."""
    block = _block_at(start, context, MODS.GAP)
    visible = block.live
    for i in tl.static_range(len(MODS.MASK_MODS)):
        if MODS.MASK_MODS[i] == "causal":  # These three come first, and include `block.live`.
            visible = causal(block, context)
        elif MODS.MASK_MODS[i] == "multi_item":
            visible = multi_item(block, context, mask_data)
        elif MODS.MASK_MODS[i] == "custom":
            visible = custom(block, context, mask_data)
        elif MODS.MASK_MODS[i] == "window":
            visible &= window(block, context, context.mask_args[i])
        else:
            visible &= MODS.MASK_MODS[i](block, context, context.mask_args[i])
    return visible


@triton.jit
def bound_on_device(
    first: tl.tensor, last: tl.tensor, keys: tl.tensor, mask_args: tl.tuple, MASK_MODS: tl.constexpr
) -> tl.tuple:
    """The masks' `bound`, for tiles whose queries have the positions `first` to `last`."""
    kv_start, kv_end, unmasked_start, unmasked_end = 0 * keys, keys, 0 * keys, keys
    for i in tl.static_range(len(MASK_MODS)):
        if MASK_MODS[i] == "causal":
            kv_end, unmasked_end = tl.maximum(last + 1, 0), first + 1
        elif MASK_MODS[i] == "window":
            left = unpack_int(mask_args[i][0])
            kv_start, unmasked_start = tl.maximum(first - left, 0), last - left
        else:
            unmasked_end = 0 * keys
    return kv_start, kv_end, unmasked_start, unmasked_end


@triton.jit
def softmax_scale(context: Context, MODS: tl.constexpr) -> tl.tensor:
    """The positive factor that `apply_score_mods` leaves out, so that the softmax can fuse it into an FMA."""
    if len(MODS.SCORE_MODS) == 0:
        return context.scale
    elif MODS.SCORE_MODS[-1] == "soft_cap":
        return context.score_args[-1][0]
    else:
        return 1.0


@triton.jit
def shift_lse(row_max: tl.tensor, context: Context, MODS: tl.constexpr) -> tl.tensor:
    """In the epilogue, adds the term that the score mods left out of all scores of a row."""
    if _has(MODS.SCORE_MODS, "shifted_alibi"):
        row_max += context.slopes * (context.work.key_count - context.work.query_count)
    return row_max
