"""The launches of a layer of experts, and the race between its token tiles.

The token tile decides how the pairs are grouped and how large both GEMMs' grids are, so no one kernel's tuner can
choose it. Each tile is a back end of a raced function, and the GEMMs tune the rest of their configs inside it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ferrule.backends.dispatcher import dispatch
from ferrule.codegen import pdl
from ferrule.experts.expert_gemv import launch_gemv, suits_gemv
from ferrule.experts.expert_kernels import combine_experts, group_pairs, multiply_experts
from ferrule.experts.expert_weights import ExpertWeights
from ferrule.gemm import spaces
from ferrule.gemm.planner import has_tf32, ptx_version, token_tile
from ferrule.gemm.quantized import BYTES
from ferrule.hardware import properties
from ferrule.kernel.decorators import autotune
from ferrule.op.plan_cache import RecordedFunction
from ferrule.op.recording import is_exporting
from ferrule.settings import current
from ferrule.symbolic.symbols import pinned, select
from ferrule.symbolic.trace import active
from ferrule.triton_api.host_math import cdiv, next_power_of_2

# A tile of 1 does no grouping. That saves a launch, but reads an expert's weights again for each of its tokens.
# A tile of 0 stands for the kernels of `expert_gemv`.
_TILES, _GEMV, _UNGROUPED, _MOST_UNGROUPED_PAIRS = (0, 1, 16, 32, 64, 128), 0, 1, 32
# For batch invariance, and for an export or a prefill, which serve any number of tokens.
_FIXED_TILE = 64
_LEAST_BM, _COMBINING_BLOCK = 16, 1024
# The block and the warps of the grouping kernel, by the tile: tall tiles are chosen for many pairs.
_GROUPING = {16: (1024, 4), 32: (4096, 8), 64: (8192, 16), 128: (8192, 16)}


@functools.cache
def tuned(family: spaces.TileFamily) -> Any:
    key = ["pairs", "experts", "N", "K", "weight_strides", "FORMAT", "GROUP", "TOP_K", "GROUP_SLOTS"]
    return autotune(spaces.candidates(family), key, strategy={"pairs": "log"}, policy="race")(multiply_experts)


def _grid(meta: dict[str, Any]) -> tuple[int]:
    """The number of row tiles is an upper bound: each expert in use may end in a tile with one row."""
    pairs, experts, tile = meta["pairs"], meta["experts"], _UNGROUPED if meta["order"] is None else meta["BM"]
    tiles_m = (pairs + select(pairs < experts, pairs, experts) * (tile - 1)) // tile
    return (tiles_m * cdiv(meta["N"], meta["BN"] if meta["ACTIVATION"] is None else meta["BN"] // 2),)


def launch_with_tile(
    tile: int, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *layer: Any, tunes: bool = True
) -> None:
    if tile == _GEMV:
        launch_gemv(out, x, ids, weights, *layer)
        return
    (gate_up, down), (activation, interleaved, allows_tf32) = ExpertWeights.pair_from(*layer[:3]), layer[3:]
    (tokens, hidden), (experts, _, intermediate), top_k = x.shape, down.shape, pinned("top-k", ids.shape[1])
    pairs, here, invariant = tokens * top_k, properties.device(x.device), current().batch_invariant
    early = {"PDL": False, **pdl.options(x.device)}
    order = offsets = None
    slots = 0
    if tile != _UNGROUPED:
        order, offsets = (x.new_empty(count, dtype=torch.int32) for count in (pairs, experts))
        slots, (block, warps) = pinned("the number of experts", next_power_of_2(experts)), _GROUPING[tile]
        group_pairs[(experts,)](order, offsets, ids, pairs, block, num_warps=warps, **early)

    tf32 = allows_tf32 and has_tf32(here)
    has_fp8 = "fp8" in here.features and here.vendor == "nvidia"
    activations, results = x.new_empty(pairs, intermediate), x.new_empty(pairs, hidden)
    for written, a, b, gate in ((activations, x, gate_up, activation), (results, activations, down, None)):
        (N, K), a_scales, data = (written.shape[1], a.shape[1]), None, b.data
        format, _, _, block_rows, group, divides = b.quantization or (None, 0, 0, 0, 0, False)
        if b.activations and (has_fp8 or x.is_cpu):
            a, a_scales = b.activations.quantize(a, {})
        if widens := data.dtype == torch.float8_e4m3fn and not (has_fp8 or x.is_cpu):
            data = data.view(torch.uint8)
        packed = format not in (None, BYTES)
        family = spaces.TileFamily(
            *(here.architecture, here.shared_memory, (a.dtype, b.data.dtype, x.dtype), max(tile, _LEAST_BM)),
            descriptors=False,
            packed=packed,
            grouped=True,
            exact=x.dtype == torch.float32 and not tf32,
            invariant=invariant,
        )
        multiple = next((step for step in (1024, 256, 64)[not packed :] if K % step == 0), 1)
        (tuned(family) if tunes else spaces.untuned(multiply_experts, family))[_grid](
            *(written, a, data, b.bias, ids, order, offsets, b.scales, b.zeros, b.row_scales, a_scales),
            *(pairs, experts, N, K, a.stride(), data.stride(), None if b.bias is None else b.bias.stride()),
            *(
                gate,
                interleaved,
                top_k,
                slots,
                multiple,
                "tf32" if tf32 else "ieee",
                format,
                block_rows,
                group,
                divides,
            ),
            *(a_scales is not None and b.activations.per == "group", widens, ptx_version(here) if packed else 0),
            BM=family.rows,
            enable_fp_fusion=not invariant,
            **early,
        )
    combine_experts[(tokens * cdiv(hidden, _COMBINING_BLOCK),)](
        *(out, results, ids, weights, experts, hidden, top_k, _COMBINING_BLOCK),
        sanitize_overflow=False,  # `debug` would also check every 32-bit sum and product
        **early,
    )


def _rank(names: list[str], x: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> list[str]:
    """The tiles that may win, the likeliest first."""
    pairs, experts = ids.numel(), down.shape[0]
    usual = max(token_tile(pairs, experts), _LEAST_BM)
    near_the_mean = [tile for tile in _GROUPING if min(pairs, 64 * experts) <= tile * experts <= 4 * pairs]
    tiles = [usual, *(tile for tile in near_the_mean if tile != usual)]
    if pairs <= _MOST_UNGROUPED_PAIRS:
        tiles.insert(0 if ids.shape[0] == 1 else 1, _UNGROUPED)
    if ids.is_cpu:  # interpreter timings mean nothing
        return [str(tiles[0])]
    if suits_gemv(x, ids, gate_up, down):
        tiles.insert(1, _GEMV)
    return list(map(str, tiles))


@dispatch(rank=_rank, race=True, key=["x", "ids", "gate_up", "down"], writes=["out"])
def experts_layer(
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    others: tuple[Any, ...],
    activation: str,
    interleaved: bool,
    allows_tf32: bool,
    /,
) -> None:
    """`out`, `ids` and `weights` are contiguous. `others` has the remaining fields of both ExpertWeights.

    A back end's name is its token tile.
    """


def _launch_flat(*arguments: Any) -> None:
    """`launch_with_tile`, with `others` spread out: a launch plan takes no tensor inside a tuple."""
    launch_with_tile(*arguments[:7], arguments[7:-3], *arguments[-3:])


_RECORDED = RecordedFunction("moe", _launch_flat, 8 + 2 * len(ExpertWeights._fields))


def _back_end(*arguments: Any) -> None:
    """A race cannot be part of a launch plan, so each tile has plans of its own."""
    (_launch_flat if active() else _RECORDED)(*arguments[:7], *arguments[7], *arguments[8:])


for _tile in _TILES:
    experts_layer.register(str(_tile))(functools.partial(_back_end, _tile))


def launch_layer(*arguments: Any, one_binary: bool) -> None:
    """Takes the arguments of `experts_layer`."""
    if one_binary or current().batch_invariant or is_exporting():
        launch_with_tile(_FIXED_TILE, *arguments, tunes=not one_binary)
    else:
        experts_layer(*arguments)
