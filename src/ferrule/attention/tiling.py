"""Tile sizes and configs for each back end, and the kernels that take them."""

import functools
from typing import Any

import numpy as np

from ferrule.attention.batch import Batch
from ferrule.attention.portable import attend
from ferrule.attention.problem import Problem
from ferrule.attention.schedule import Machine
from ferrule.attention.steps import padded
from ferrule.hardware import properties
from ferrule.kernel.decorators import autotune
from ferrule.triton_api import Config

UNTUNED = -1  # as the kernel's `load`: the config must not depend on timing
_TRIED = 3
# The interpreter has no processors. A few make it split as a GPU does.
_INTERPRETED_WIDTH = 8


def typical_rows(problem: Problem, batch: Batch) -> int:
    """Requests count by their keys, so that a long prompt among decoding steps decides."""
    weights = batch.key_counts + 1
    return int(np.average(batch.query_counts, weights=weights) * problem.group) if len(weights) else 0


def machine_for(backend: str, problem: Problem, rows: int, device: properties.Properties) -> Machine:
    processors = device.multiprocessors or _INTERPRETED_WIDTH
    if backend == "hopper":
        return Machine(64 if problem.is_latent else 128, processors, in_rounds=True)
    # The sums of a tile must fit its registers, and its queries a third of the shared memory.
    most = 128 if problem.value_dim <= 128 else 64
    head_bytes = sum(map(padded, filter(None, problem.parts))) * problem.q_dtype.itemsize
    while most > 16 and (
        3 * most * head_bytes > (device.shared_memory or 1 << 20) or most * problem.q_dtype.itemsize > 256
    ):
        most //= 2
    tile = min(padded(max(rows, 1)), most)
    return Machine(tile, processors * (1 if problem.is_latent else 2), in_rounds=False)


def _config(keys: int, warps: int, stages: int, *, ahead: bool = True, registers: int | None = None) -> Config:
    return Config({"KEYS": keys, "AHEAD": ahead}, num_warps=warps, num_stages=stages, maxnreg=registers)


# By the rows of a tile, the likeliest first. The last ones are for wide heads and small devices.
_SMALL = [_config(64, 4, 3), _config(64, 2, 2), _config(128, 4, 3), _config(32, 4, 3)]
_LAST = [_config(32, 4, 2), _config(16, 4, 2), _config(16, 4, 1)]
_CONFIGS = {
    16: [*_SMALL, *_LAST],
    32: [*_SMALL, *_LAST],
    64: [_SMALL[0], _config(64, 8, 3, ahead=False), _SMALL[3], *_LAST],
    128: [_config(64, 8, 3, ahead=False, registers=128), _config(64, 8, 3), _config(32, 8, 3), _config(16, 8, 1)],
}


def fitting_configs(arguments: dict[str, Any], device: properties.Properties) -> list[Config]:
    """At most a few, so that a first call is short. Shared memory is estimated from above."""
    rows, wide, stored = arguments["ROWS"], arguments["q"].dtype.itemsize, arguments["k"].dtype.itemsize
    head, value = (
        padded(arguments["FIRST"]) + (arguments["REST"] and padded(arguments["REST"])),
        padded(arguments["VALUE"]),
    )
    columns = head + (0 if arguments["LATENT"] else value)
    # Keys that are converted or turned pass through registers, and then through shared memory again.
    reworked = stored != wide or arguments["POSITIONS"] == "ROPE_LLAMA"
    plain = not reworked and wide == 2 and head <= 128 and arguments["MASK"] in ("none", "causal")

    def fits(config: Config) -> bool:
        keys, warps = config.kwargs["KEYS"], config.num_warps
        buffers = config.num_stages - (rows < 64 or not config.kwargs["AHEAD"])
        shared = rows * (head + keys) * wide + keys * columns * (max(buffers, 1) * stored + reworked * wide)
        # In 32-bit registers for each thread: the sums, and the block that passes through.
        registers = (rows * value + keys * columns * (wide == 4 or reworked or rows < 64) // (4 // wide)) // (
            32 * warps
        )
        if config.maxnreg and (device.vendor != "nvidia" or not plain):
            return False
        return bool(shared + 2048 <= (device.shared_memory or 1 << 20) and registers <= 176)

    found = [*filter(fits, _CONFIGS[rows])] or _CONFIGS[rows][-1:]
    return found[: 1 if arguments["load"] == UNTUNED or device.vendor == "cpu" else _TRIED]


def _prune(configs: list[Config], arguments: dict[str, Any], **keywords: Any) -> list[Config]:
    return fitting_configs(arguments | keywords, properties.device(arguments["q"]))


_KEY = [
    "load",
    "GROUP",
    "PAGE",
    "FIRST",
    "REST",
    "VALUE",
    "LATENT",
    "MASK",
    "POSITIONS",
    "WINDOW",
    "CAP",
    "UNIT",
    "ROWS",
]
_ALL = list({id(config): config for configs in _CONFIGS.values() for config in configs}.values())
tuned_attend = autotune(_ALL, _KEY, {"early_config_prune": _prune})(attend)


@functools.cache
def hopper_kernel() -> Any:
    """Each head dim has one config. Twelve warps start with 168 registers each, and then trade them."""
    from ferrule.attention.hopper.kernel import attend_on_hopper

    def prune(configs: list[Config], arguments: dict[str, Any], **_: Any) -> list[Config]:
        return [configs[arguments["FIRST"] + arguments["REST"] > 128]]

    configs = [Config({"KEYS": keys}, num_warps=4, maxnreg=168) for keys in (128, 64)]
    return autotune(configs, ["FIRST", "REST"], {"early_config_prune": prune})(attend_on_hopper)
