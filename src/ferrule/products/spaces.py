"""The tiles that are searched. Each family of problems has a space of its own, which is small enough to race whole."""

import functools
from typing import Any, NamedTuple

import torch

from ferrule.kernel.decorators import autotune
from ferrule.products.descriptors import shape_blocks
from ferrule.products.template import multiply
from ferrule.triton_api.host_math import next_power_of_2
from ferrule.tune.space import Space

Point = dict[str, int]
# Stands for every M above 128.
_MANY_ROWS = 256
_USUAL_SHARED_MEMORY = 96 << 10


class Family(NamedTuple):
    architecture: str
    shared_memory: int | None
    dtypes: tuple[torch.dtype, ...]  # of a, b and what is written
    rows: int  # the tallest tile that is of use
    descriptors: bool
    packed: bool
    grouped: bool
    exact: bool  # fp32 without the matrix units
    invariant: bool

    @property
    def itemsize(self) -> int:
        return self.dtypes[0].itemsize

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")


def rows_for(M: int, *, packed: bool, invariant: bool) -> int:
    """The bounds come first, so that in an export a size at a bound stands for all that lie beyond it."""
    return 64 if invariant else min(_MANY_ROWS, max(8 if packed else 16, next_power_of_2(M)))


def longest_step(*, packed: bool) -> int:
    """Every config's step along K divides this."""
    return 1024 if packed else 512


def _tile_axes(family: Family) -> dict[str, list[int]]:
    """The first of each list is the default."""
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
    depths = [line, 2 * line] if family.itemsize == 1 else [line]  # the matrix unit idles after each step of fp8
    return {"BM": heights, "BN": [256, 128, 64] if family.descriptors else [128, 256, 64], "BK": depths}


def _takes_a_fair_step(family: Family, point: Point) -> bool:
    """A step of fewer weights is mostly overhead, and one of more leaves no room for a pipeline."""
    weights = point["BN"] * point["BK"] * point["SLICES"]
    if family.packed:
        return 2**14 <= weights <= (2**15 if point["SLICES"] > 1 else 2**14) or (family.is_amd and weights < 2**14)
    return family.exact or 2**13 <= weights * family.itemsize <= 2**15


def _has_its_warps(family: Family, point: Point) -> bool:
    """One for each slice, or else the fewest from four among which the sums fit in registers."""
    sums = 128 if family.itemsize == 2 and not family.packed else 32 if family.exact else 64
    warps = point["SLICES"] if point["SLICES"] > 1 else max(4, point["BM"] * point["BN"] // (32 * sums))
    return point["num_warps"] == warps


def _has_its_stages(family: Family, point: Point) -> bool:
    """As many as shared memory holds, with one program on a multiprocessor and with several."""
    if family.is_amd:
        return point["num_stages"] == 2
    weight = 0.5625 if family.packed else family.itemsize  # 4 bits, and a share of a scale
    stage = point["BK"] * point["SLICES"] * (point["BM"] * family.itemsize + point["BN"] * weight)
    # A persistent program writes a tile while its stages are full.
    written = point["BM"] * point["BN"] * family.dtypes[2].itemsize // point["PIECES"] if point["RESIDENT"] else 0
    sharing = [point["RESIDENT"]] if point["RESIDENT"] else [1, 2, 3] if family.packed else [1, 2]
    rooms = [(family.shared_memory or _USUAL_SHARED_MEMORY) // programs - 1024 - written for programs in sharing]
    # With slices, one stage is in registers.
    counts = [min(int(room // stage) + (point["SLICES"] > 1), 8 if family.descriptors else 6) for room in rooms]
    return point["num_stages"] in counts and point["num_stages"] >= (3 if counts[0] >= 3 else 2)


def _persists_usefully(family: Family, point: Point) -> bool:
    """Only large tiles do, and two of the largest do not fit a multiprocessor."""
    if not point["RESIDENT"]:
        return point["PIECES"] == 1
    return point["PIECES"] == 2 and point["BM"] == 128 and 128 <= point["BN"] <= 256 // point["RESIDENT"]


def _suits(family: Family, chosen: Point) -> bool:
    point = {"BM": family.rows, "SLICES": 1, "RESIDENT": 0, "PIECES": 1, **chosen}
    return all(
        rule(family, point) for rule in (_takes_a_fair_step, _has_its_warps, _has_its_stages, _persists_usefully)
    )


def space_of(family: Family) -> Space:
    axes = _tile_axes(family)
    if family.invariant:  # the number of stages is left, and does not change what is added to what
        axes = {name: values[:1] for name, values in axes.items()}
    if family.grouped:  # the caller passes the token tile
        del axes["BM"]
    if family.descriptors:
        persists = family.rows == _MANY_ROWS
        axes |= {"RESIDENT": [1, 2, 0] if persists else [0], "PIECES": [2, 1]}
    axes |= {"num_warps": [2, 4, 8], "num_stages": [8, 7, 6, 5, 4, 3, 2]}
    hook = shape_blocks if family.descriptors else None
    return Space(axes, constraints=functools.partial(_suits, family), pre_hook=hook)


@functools.cache
def tuned(family: Family) -> Any:
    space = space_of(family)
    configs = [space[0]] if family.architecture == "cpu" else space  # the interpreter's times say nothing
    key = ["M", "N", "K", "batches", "splits", "GROUP_SLOTS", "A_ALONG_K", "B_ALONG_K"]
    return autotune(configs, key, strategy={"M": "log", "batches": "log"}, policy="race")(multiply)
