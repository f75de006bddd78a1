"""Tile sizes and configs for each back end, and the kernels that take them."""

import functools
from typing import Any

from ferrule.attention import resources
from ferrule.attention.kernel_groups import HeadShape
from ferrule.attention.online_softmax import padded
from ferrule.attention.portable_kernel import attend
from ferrule.attention.problem import Problem
from ferrule.attention.schedule import Machine
from ferrule.hardware import properties
from ferrule.kernel.decorators import autotune
from ferrule.triton_api import Config
from ferrule.triton_api.host_math import cdiv

UNTUNED = -1  # as the kernel's `load`: the config must not depend on timing
CROWDED = -2  # likewise, and with two stages, so that more programs fit a processor
_TRIED = 3  # configs beside the smallest, so that a first call is short
LEAST_ROWS = 16
# The interpreter has no processors. A few make it split as a GPU does.
_INTERPRETED_WIDTH = 8


def machine_for(backend: str, problem: Problem, rows: int, device: properties.Properties) -> Machine:
    processors = device.multiprocessors or _INTERPRETED_WIDTH
    if backend == "hopper":
        return Machine(64 if problem.is_latent else 128, processors, in_waves=True)
    # A tile's accumulator must fit the registers, and its queries a third of the shared memory.
    most = 128 if problem.value_dim <= 128 else 64
    head_bytes = sum(map(padded, filter(None, problem.parts))) * problem.mma_dtype.itemsize
    while most > LEAST_ROWS and (
        3 * most * head_bytes > resources.shared_memory(device) or most * problem.mma_dtype.itemsize > 256
    ):
        most //= 2
    tile = min(padded(max(rows, 1)), most)
    while tile > LEAST_ROWS and least_shortage(problem, tile, device):
        tile //= 2
    return Machine(tile, processors * (1 if problem.is_latent else 2), in_waves=False)


def _fits_three_programs(problem: Problem, machine: Machine, device: properties.Properties) -> bool:
    """With heads of 128 in 16 bits, Hopper's shared memory holds three programs of three stages, or four of two."""
    key_bytes = (problem.head_dim + problem.value_dim) * problem.kv_dtype.itemsize
    return device.matches("sm_90") and key_bytes == 512 and machine.rows == LEAST_ROWS


def filled(problem: Problem, requests: Any, machine: Machine, device: properties.Properties) -> Machine:
    """For a split on the device: a machine on which a middle-sized batch gives each processor three programs.

    The launch has spare programs. If it has work for only two on each processor, some get three and others one.
    """
    if not _fits_three_programs(problem, machine, device):
        return machine
    unsplit, processors = requests * problem.kv_heads, device.multiprocessors or 0
    width = 5 * processors // 2
    fits = (2 * unsplit > processors) & (unsplit <= processors) & (unsplit * cdiv(width, unsplit) <= 3 * processors)
    return machine._replace(width=width) if fits else machine


def is_crowded(problem: Problem, requests: Any, machine: Machine, device: properties.Properties) -> bool:
    """Whether requests of equal length need a fourth program on each processor, or else a second wave."""
    if not _fits_three_programs(problem, machine, device):
        return False
    unsplit, processors = requests * problem.kv_heads, device.multiprocessors or 0
    programs = unsplit * cdiv(machine.width, unsplit)
    return bool((programs > 3 * processors) & (programs <= 4 * processors))


def _config(keys: int, warps: int, stages: int, *, ahead: bool = True, registers: int | None = None) -> Config:
    return Config({"KEYS": keys, "AHEAD": ahead}, num_warps=warps, num_stages=stages, maxnreg=registers)


# By the rows of a tile, the likeliest first. The last is the smallest, on which every call can fall back.
_SMALL = [_config(64, 4, 3), _config(64, 2, 2), _config(128, 4, 3), _config(32, 4, 3)]
_LAST = [_config(32, 4, 2), _config(16, 4, 2), _config(16, 4, 1)]
_CONFIGS = {
    16: [*_SMALL, *_LAST],
    32: [*_SMALL, *_LAST],
    64: [_SMALL[0], _config(64, 8, 3, ahead=False), _SMALL[3], _config(32, 8, 2), *_LAST],
    128: [_config(64, 8, 3, ahead=False, registers=128), _config(64, 8, 3), _config(32, 8, 3), _config(16, 8, 1)],
}


@functools.lru_cache(maxsize=256)
def least_shortage(problem: Problem, rows: int, device: properties.Properties) -> str:
    """The device limit that even the smallest config for this tile exceeds, as text, or "" if it fits."""
    arguments, smallest = resources.usual_arguments(problem, rows, device), _CONFIGS[rows][-1]
    if resources.has_room_to_spare(arguments, smallest, device):
        return ""
    return resources.shortage(arguments, smallest, device)


def _with_stages(config: Config, stages: int) -> Config:
    return Config(config.kwargs, num_warps=config.num_warps, num_stages=stages, maxnreg=config.maxnreg)


def _invariant_config(arguments: resources.Arguments, configs: list[Config], device: properties.Properties) -> Config:
    """The first config that fits. Alignment changes a binary's size, and must not change a request's bits.

    So KEYS and the warps are chosen for aligned tensors. Unaligned ones can only lose stages, which changes no result.
    """
    usual = resources.aligned(arguments)
    config = next((each for each in configs if not resources.shortage(usual, each, device)), configs[-1])
    if not resources.shortage(arguments, config, device):
        return config
    return _with_stages(config, 1)


def fitting_configs(arguments: resources.Arguments, device: properties.Properties) -> list[Config]:
    """A few promising configs, and then the smallest. The tuner passes over any whose binary is too large."""
    *larger, smallest = _CONFIGS[arguments["ROWS"]]
    promising = [config for config in larger if resources.is_promising(arguments, config, device)]
    if device.vendor == "cpu":
        return promising[:1] or [smallest]
    if arguments["load"] in (UNTUNED, CROWDED):
        config = _invariant_config(resources.without_symbols(arguments), [*promising, smallest], device)
        return [_with_stages(config, 2) if arguments["load"] == CROWDED and config.num_stages > 2 else config]
    return [*promising[:_TRIED], smallest]


def _prune(configs: list[Config], arguments: dict[str, Any], **keywords: Any) -> list[Config]:
    options = {name: value for name, value in keywords.items() if name not in ("grid", "warmup")}
    return fitting_configs(arguments | options, properties.device(arguments["q"]))


_KEY = ["load", *HeadShape._fields, "SCORE_MODS", "MASK_MODS", "UNIT", "ROWS"]
_ALL = list({id(config): config for configs in _CONFIGS.values() for config in configs}.values())
tuned_attend = autotune(_ALL, _KEY, {"early_config_prune": _prune})(attend)
# A workload keeps the table up to the page ids as it is: its records are valid only as a whole.
attend._ferrule_schedule = "table", "pages_at"


@functools.cache
def hopper_kernel() -> Any:
    """Each head dim has one config. The three warpgroups start with 168 registers, then reallocate them."""
    from ferrule.attention.hopper.kernel import attend_on_hopper

    def prune(configs: list[Config], arguments: dict[str, Any], **_: Any) -> list[Config]:
        return [configs[arguments["FIRST"] + arguments["REST"] > 128]]

    attend_on_hopper._ferrule_schedule = attend._ferrule_schedule
    configs = [Config({"KEYS": keys}, num_warps=4, maxnreg=168) for keys in (128, 64)]
    return autotune(configs, ["FIRST", "REST"], {"early_config_prune": prune})(attend_on_hopper)
