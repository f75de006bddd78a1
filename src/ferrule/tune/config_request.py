"""A request to select a config for one call of a tuned kernel."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ferrule import log
from ferrule.launch import activity
from ferrule.store.records import Timing
from ferrule.triton_api import Config, knobs
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate, label, milliseconds
from ferrule.tune.config_cache import CacheKey
from ferrule.tune.request import TuneRequest
from ferrule.tune.sweep import none_left
from ferrule.tune.tuning_key import Keys, fixes_sizes


def announce(call: Call, shown_key: str, config: Config, source: str, seconds: float) -> None:
    log.logger.info("%s [%s]: %s (%s, %.2f s)", call.name, shown_key, label(config), source, seconds)
    activity.listener.chose(call.fn, shown_key, label(config), source, seconds)


@dataclass(frozen=True)
class ConfigRequest(TuneRequest):
    call: Call
    keys: Keys
    cache_key: CacheKey
    shape: object = None  # in background mode: equal for calls that need the same binaries

    @property
    def is_exact(self) -> bool:
        return fixes_sizes(self.problem, self.call.fn, self.call.arguments)

    @property
    def shown_key(self) -> str:
        return self.keys.show(self.call)

    def announce(self, config: Config, source: str, seconds: float | None = None) -> None:
        announce(self.call, self.shown_key, config, source, self.elapsed if seconds is None else seconds)

    def tell_triton(self, best: Config, timings: Iterable[tuple[Config, Timing | None]], seconds: float | None) -> None:
        """Set the attributes and call the listener as Triton's autotuner would. A stored winner has no `seconds`."""
        call, tuner, key = self.call, self.call.tuner, self.cache_key.key
        tuner.configs_timings = {known: milliseconds(timing) for known, timing in timings if timing}
        if seconds is not None:
            tuner.bench_time = seconds
            if knobs.autotuning.print:
                took = f"ferrule autotuning of {call.name} for key {key} took {seconds:.2f}s"
                print(f"{took}; best config selected: {best};")
        if listener := getattr(knobs.autotuning, "listener", None):
            facts = {"configs_timings": tuner.configs_timings, "duration": seconds, "cache_hit": seconds is None}
            listener(fn=call.fn, key=key, best_config=best, **facts)

    def all_rejected(self, rejections: dict[str, Timing]) -> Exception:
        return none_left(self.call.name, [Candidate(c, name, rejections.get(name)) for name, c in self.allowed.items()])

    def unbucketed(self) -> "ConfigRequest":
        """The request for this exact key, for when no config can be trusted with its whole bucket."""
        keys = Keys(self.keys.names, {})
        cache_key = CacheKey(self.cache_key.model, keys.key(self.call), "unbucketed")
        return replace(self, keys=keys, cache_key=cache_key, problem=keys.problem(self.call, self.known.family))

    def narrowed(self) -> "ConfigRequest":
        """The request for a winner among just the allowed configs, for when the key's winner does not suit the call."""
        problem = self.problem.narrowed(self.allowed)
        return replace(self, cache_key=replace(self.cache_key, subset=problem.subset), problem=problem)

    def seeds(self) -> list[Config]:
        return [self.allowed[name] for name in self.known.seeds(self.problem, self.allowed)]
