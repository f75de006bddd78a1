"""The GEMM search spaces. Each family of problems has one, small enough to time exhaustively.

`num_stages` comes from an estimate of shared memory. The tuner checks each compiled binary against the real limit, and
every space ends with an unpipelined fallback.
"""

import functools
from typing import Any, NamedTuple

import torch

from ferrule.gemm.descriptors import shape_blocks
from ferrule.gemm.template import multiply
from ferrule.kernel.decorators import autotune
from ferrule.triton_api import Config
from ferrule.triton_api.host_math import next_power_of_2
from ferrule.tune.space import Space

Point = dict[str, int]
# The row class of every M above 128.
_MANY_ROWS = 256
_USUAL_SHARED_MEMORY = 96 << 10


class TileFamily(NamedTuple):
    architecture: str
    shared_memory: int | None
    dtypes: tuple[torch.dtype, ...]  # of a, b and the kernel's output
    rows: int  # the largest useful BM
    descriptors: bool
    packed: bool
    grouped: bool
    exact: bool  # IEEE fp32, without tensor cores
    invariant: bool
    sums_tokens: bool = False  # as in a weight's gradient, whose K changes with the batch

    @property
    def itemsize(self) -> int:
        return self.dtypes[0].itemsize

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")


def rows_for(M: int, *, packed: bool, invariant: bool) -> int:
    """M's row class. The bounds come first, so that in an export one branch covers every M beyond a bound."""
    return 64 if invariant else min(_MANY_ROWS, max(8 if packed else 16, next_power_of_2(M)))


def longest_step(*, packed: bool) -> int:
    """Every config's K per mainloop iteration divides this."""
    return 1024 if packed else 512


def _tile_axes(family: TileFamily) -> dict[str, list[int]]:
    """The candidate tile sizes. The first of each list is the default."""
    line = 128 // family.itemsize  # the elements in a cache line
    tallest = min(family.rows, 128)
    heights = [tallest] if family.grouped or tallest <= 32 else [tallest, tallest // 2]
    if family.exact:
        return {"BM": heights, "BN": [64, 32], "BK": [32]}
    if family.packed and tallest <= 32 and not family.is_amd:
        return {"BM": heights, "BN": [32, 64], "BK": [128, 256], "SLICES": [4, 8, 2, 1]}
    if family.packed:
        return {"BM": heights, "BN": [128, 64], "BK": [128, 256]}
    if tallest <= 32:
        return {"BM": heights, "BN": [64, 32, 128], "BK": [2 * line, 4 * line]}
    if tallest == 64:
        return {"BM": heights, "BN": [128, 64], "BK": [line, 2 * line]}
    depths = [line, 2 * line] if family.itemsize == 1 else [line]  # tensor cores idle after each fp8 iteration
    return {"BM": heights, "BN": [256, 128, 64] if family.descriptors else [128, 256, 64], "BK": depths}


def _has_efficient_b_tile(family: TileFamily, point: Point) -> bool:
    """Bounds b's tile per iteration: a smaller one is mostly overhead, a larger one leaves no room to pipeline."""
    weights = point["BN"] * point["BK"] * point["SLICES"]
    if family.packed:
        return 2**14 <= weights <= (2**15 if point["SLICES"] > 1 else 2**14) or (family.is_amd and weights < 2**14)
    return family.exact or 2**13 <= weights * family.itemsize <= 2**15


def _has_matching_warps(family: TileFamily, point: Point) -> bool:
    """One warp per slice, or else the fewest warps, at least 4, whose registers hold the accumulator."""
    acc_per_thread = 128 if family.itemsize == 2 and not family.packed else 32 if family.exact else 64
    warps = point["SLICES"] if point["SLICES"] > 1 else max(4, point["BM"] * point["BN"] // (32 * acc_per_thread))
    return point["num_warps"] == warps


def _has_matching_stages(family: TileFamily, point: Point) -> bool:
    """As many stages as fit in shared memory, at an occupancy of one program per SM or of several."""
    if family.is_amd:
        return point["num_stages"] == 2
    weight = 0.5625 if family.packed else family.itemsize  # 4 bits, and a share of a scale
    stage = point["BK"] * point["SLICES"] * (point["BM"] * family.itemsize + point["BN"] * weight)
    # A persistent kernel stages its output in shared memory while the pipeline is full.
    written = point["BM"] * point["BN"] * family.dtypes[2].itemsize // point["PIECES"] if point["RESIDENT"] else 0
    sharing = [point["RESIDENT"]] if point["RESIDENT"] else [1, 2, 3] if family.packed else [1, 2]
    rooms = [(family.shared_memory or _USUAL_SHARED_MEMORY) // programs - 1024 - written for programs in sharing]
    # With slices, one stage is in registers.
    counts = [min(int(room // stage) + (point["SLICES"] > 1), 8 if family.descriptors else 6) for room in rooms]
    return point["num_stages"] in counts and point["num_stages"] >= (3 if counts[0] >= 3 else 2)


def _suits_persistence(family: TileFamily, point: Point) -> bool:
    """Only large tiles gain from a persistent kernel, and two of the largest do not fit on one SM."""
    if not point["RESIDENT"]:
        return point["PIECES"] == 1
    return point["PIECES"] == 2 and point["BM"] == 128 and 128 <= point["BN"] <= 256 // point["RESIDENT"]


def _completed(family: TileFamily, chosen: Point) -> Point:
    return {"BM": family.rows, "SLICES": 1, "RESIDENT": 0, "PIECES": 1, **chosen}


def _suits(family: TileFamily, chosen: Point) -> bool:
    point = _completed(family, chosen)
    return all(rule(family, point) for rule in (_has_efficient_b_tile, _has_matching_warps, _suits_persistence))


def _fallback(family: TileFamily, default: Config) -> Config:
    """The one-stage config. Batch invariance keeps the default tile, since another might sum in another order."""
    tile, warps = dict(default.kwargs), default.num_warps
    if not family.invariant:
        depth = 128 if family.packed else 128 // family.itemsize
        small = {"BM": min(family.rows, 64), "BN": 64, "BK": depth, "SLICES": 1, "RESIDENT": 0, "PIECES": 1}
        tile, warps = {name: small[name] for name in tile}, 4
    return Config(tile, num_warps=warps, num_stages=1, pre_hook=default.pre_hook)


def space_of(family: TileFamily) -> list[Config]:
    """The default comes first, and the fallback last."""
    axes = _tile_axes(family)
    if family.invariant:  # only num_stages varies, which does not change the order of summation
        axes = {name: values[:1] for name, values in axes.items()}
    if family.grouped:  # the caller passes the token tile
        del axes["BM"]
    if family.descriptors:
        persists = family.rows == _MANY_ROWS
        axes |= {"RESIDENT": [1, 2, 0] if persists else [0], "PIECES": [2, 1]}
    axes |= {"num_warps": [2, 4, 8], "num_stages": [8, 7, 6, 5, 4, 3, 2]}
    hook = shape_blocks if family.descriptors else None
    space = Space(axes, constraints=functools.partial(_suits, family), pre_hook=hook)
    pipelined = [config for config in space if _has_matching_stages(family, _completed(family, config.all_kwargs()))]
    return [*pipelined, _fallback(family, space[0])]


def candidates(family: TileFamily) -> list[Config]:
    space = space_of(family)
    return space[:1] if family.architecture == "cpu" else space  # interpreter timings mean nothing


@functools.cache
def for_few_rows(rows: int, depth: int) -> Any:
    """The one config for repacked weights on Hopper. Tuning found little better, and would stall a first token."""
    return autotune([Config({"BM": rows, "BN": 32, "BK": depth, "SLICES": 4}, num_warps=4, num_stages=3)], [])(multiply)


@functools.cache
def untuned(kernel: Any, family: TileFamily, at: int = 0) -> Any:
    """With one config of the family's space: by default the first."""
    return autotune([space_of(family)[at]], [])(kernel)


@functools.cache
def tuned(family: TileFamily) -> Any:
    key = ["M", "N", "K", "batches", "splits", "GROUP_SLOTS", "A_ALONG_K", "B_ALONG_K"]
    strategy = dict.fromkeys(("M", "batches", *["K"] * family.sums_tokens), "log")
    return autotune(candidates(family), key, strategy=strategy, policy="race")(multiply)
