"""A config's state during a tuning, and its name in the store."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ferrule.compiler.compilation import Compilation
from ferrule.store.records import Status, Timing, to_json
from ferrule.store.transient import is_transient_error
from ferrule.triton_api import CompiledKernel, Config
from ferrule.triton_api.code import describe

_Error = TypeVar("_Error", bound=BaseException)


def plain(value: Any) -> Any:
    """A value in a form that JSON can hold. Values that the compiler distinguishes stay distinct."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) in (tuple, torch.Size):
        return [plain(item) for item in value]
    return {"is": describe(value)}


def config_text(config: Config) -> str:
    """A config's name in the store. It is only ever compared with live configs' names, never turned into one."""
    values = {name: plain(value) for name, value in config.all_kwargs().items()}
    if config.pre_hook is not None:
        values["pre_hook"] = getattr(config.pre_hook, "__name__", type(config.pre_hook).__name__)
    return to_json(values)


def label(config: Config) -> str:
    shown = {name: value for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)}
    return " ".join(f"{name}={value}" for name, value in shown.items())


def quantile(values: Sequence[float], share: float) -> float:
    ordered = sorted(values)
    position = share * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below if below == above else below + (above - below) * (position % 1)


def milliseconds(timing: Timing | None) -> list[float]:
    """The median and percentiles in milliseconds, as Triton's `do_bench` reports them."""
    figures = (timing.median_us, timing.low_us, timing.high_us) if timing and timing.status == "timed" else [None] * 3
    return [math.inf if figure is None else figure / 1e3 for figure in figures]


def without_frames(error: _Error) -> _Error:
    """Strip the tracebacks, which would keep the call's tensors alive until the next garbage collection."""
    link: BaseException | None = error
    while link is not None:
        link.__traceback__ = None
        link = link.__cause__ or link.__context__
    return error


@dataclass(eq=False)
class Candidate:
    config: Config
    text: str
    timing: Timing | None = None
    error: BaseException | None = None
    compilation: Compilation | None = None
    prepared: bool = False
    loaded: bool = False
    binary: CompiledKernel | None = None
    warp_free_key: str = ""  # equal for candidates whose compiles differ only in num_warps
    launch: Any = None  # equal for candidates that launch the same binary in the same way
    twin: "Candidate | None" = None  # a candidate with the same launch, which is timed instead
    settled: bool = False  # its timing comes from a finished sweep, and is not taken again
    samples: tuple[float, ...] = ()
    grid: tuple[int, ...] = (1, 1, 1)  # set by a verification run
    withheld: bool = False  # it may vote on results, but not win
    transient: bool = False  # dropped for a transient error, which is not stored

    @property
    def time(self) -> float:
        """Median microseconds, or infinity if the candidate is untimed, dropped or withheld."""
        timing = None if self.withheld else self.timing
        return timing.median_us if timing and timing.status == "timed" and timing.median_us is not None else math.inf

    def measured(self, *samples: float) -> None:
        self.samples = samples
        median, low, high = (quantile(samples, share) for share in (0.5, 0.2, 0.8))
        self.timing = Timing(self.text, "timed", median, low, high, len(samples))

    def abandon(self) -> None:
        if self.compilation:
            self.compilation.abandon()
            self.prepared, self.compilation = False, None

    def drop(self, status: Status, reason: str, error: BaseException | None = None) -> None:
        was = self.timing or Timing(self.text, status)
        self.timing = Timing(self.text, status, was.median_us, was.low_us, was.high_us, was.samples, reason)
        self.transient = self.timing.is_transient or is_transient_error(error)
        self.error = error and without_frames(error)


def name_configs(configs: Iterable[Config]) -> dict[str, Config]:
    """The configs by their names in the store, in order. Configs that differ only in their hooks are numbered."""
    named: dict[str, Config] = {}
    for config in configs:
        text = name = config_text(config)
        number = 1
        while name in named and named[name].pre_hook is not config.pre_hook:
            number += 1
            name = f'{text[:-1]},"#":{number}}}'
        named.setdefault(name, config)
    return named
