"""Tunes reductions that are large and recur. The grid stays the rule's, so that a general plan still serves them."""

import dataclasses
from typing import Any

from ferrule.codegen.rows.emit import RowSpec
from ferrule.kernel.decorators import autotune
from ferrule.op.recording import is_exporting
from ferrule.settings import current
from ferrule.triton_api import Config, JITFunction

# In smaller problems, a few percent of the time would never repay the compiles.
LEAST_ELEMENTS = 1 << 24
PATIENCE = 200


def patience() -> int | None:
    """The launches before tuning in the background, 0 to tune at once, or None to keep the rule's tile."""
    settings = current()
    if settings.batch_invariant or is_exporting():
        return None
    if settings.tune_generated:
        return 0
    return PATIENCE if settings.mode in ("tune", "background") else None


def is_worth_it(spec: RowSpec, numbers: dict[str, int]) -> bool:
    """A split reduction is not tuned: its scratch holds floats as integers, which verification compares exactly."""
    return spec.phase in ("whole", "looped") and bool(numbers["rows"] * numbers["length"] >= LEAST_ELEMENTS)


def tuned_names(spec: RowSpec) -> tuple[str, ...]:
    """Only in a loop along contiguous rows may the block change."""
    return ("num_warps", "BLOCK") if spec.phase == "looped" and not spec.form.outer else ("num_warps",)


def tuner_for(kernel: JITFunction, tile: tuple[tuple[str, int], ...], launches: int) -> Any:
    """The rule's tile comes first, so that it serves until then, and in deterministic mode."""
    warps, block = dict(tile)["num_warps"], dict(tile).get("BLOCK")
    blocks = [{}] if block is None else [{"BLOCK": each} for each in (block, block // 2, block // 4)]
    counts = [each for each in (warps, warps // 2, 2 * warps, warps // 4) if 1 <= each <= max(warps, 16)]
    configs = [Config(each, num_warps=count) for each in blocks for count in counts]
    tuner = autotune(configs, ["rows", "length"], strategy={"rows": "log", "length": "log"})(kernel)
    tuner._ferrule_options = dataclasses.replace(tuner._ferrule_options, patience=launches)
    return tuner
