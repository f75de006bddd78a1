"""FlagGems' `pointwise_dynamic` and `CodeGenConfig`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ferrule.codegen.pointwise import pointwise


@dataclass
class CodeGenConfig:
    max_tile_size: int
    max_grid_size: tuple[int, int, int]
    max_num_warps_per_cta: int
    prefer_block_pointer: bool = False  # a preference that cannot be met: Triton has removed block pointers
    prefer_1d_tile: bool = False


def pointwise_dynamic(f: Any = None, *, config: Any = None, **options: Any) -> Any:
    """`ferrule.pointwise`, whose `config` may also be a `CodeGenConfig`, ferrule's or FlagGems' own."""
    if not isinstance(config, Mapping) and hasattr(config, "prefer_1d_tile"):
        config = {
            "max_tile_size": config.max_tile_size,
            "max_grid_size": config.max_grid_size[0],
            "max_num_warps": config.max_num_warps_per_cta,
            "prefer_flat": bool(config.prefer_1d_tile),
        }
    return pointwise(f, config=config, **options)
