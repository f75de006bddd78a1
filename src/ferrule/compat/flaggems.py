"""FlagGems' `libentry`, `libtuner` and `LibTuner`."""

from collections.abc import Callable
from typing import Any, ClassVar

from ferrule.errors import SettingError, suggest
from ferrule.kernel.decorators import Autotuner, Heuristics
from ferrule.launch.layers import base_function
from ferrule.triton_api import Config
from ferrule.triton_api.code import describe
from ferrule.tune import buckets
from ferrule.tune.candidates import milliseconds
from ferrule.tune.policies import Policy
from ferrule.tune.search import Search


class LibEntry(Heuristics):
    """A layer that does nothing itself. Callers count on it being there, as in `kernel.fn.fn[grid]`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "fn":
            raise AttributeError(name)
        return getattr(self.fn, name)


def libentry() -> Callable[[Any], Any]:
    """Tune and launch the kernel beneath through ferrule, whoever's decorators made it."""

    def decorate(fn: Any) -> LibEntry:
        base_function(fn)
        layer = fn
        while layer is not None:
            if type(layer) is Autotuner.__base__:
                layer.__class__ = Autotuner
            layer = getattr(layer, "fn", None)
        # Beneath any of ferrule's layers, Triton's own heuristics and jit functions are launched natively.
        return LibEntry(fn, fn.arg_names, {})

    return decorate


class LibTuner(Autotuner):
    """A subclass may define `policy(self, bench, configs, args, kwargs)`, which returns `(best_config, timings)`."""

    _classes: ClassVar[dict[str, type["LibTuner"]]] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self).policy is not LibTuner.policy:
            kwargs["policy"] = Policy(describe(type(self).policy), self._search)
        super().__init__(*args, **kwargs)
        self.__name__ = self.base_fn.__name__

    def policy(
        self, bench: Callable[[Config], list[float]], configs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Config, dict[Config, Any]]:
        """Times every config. Unless a subclass overrides this, ferrule's race runs in its place."""
        timings = {config: bench(config) for config in configs}
        return min(timings, key=timings.__getitem__), timings

    def _search(self, search: Search) -> Config:
        def bench(config: Config) -> list[float]:
            search.measure([config])
            return milliseconds(search._find(config).timing)

        search._precompile()
        return self.policy(bench, search.configs, search._call.args, search._call.run_keywords)[0]

    @classmethod
    def register(cls, name: str) -> Callable[[type["LibTuner"]], type["LibTuner"]]:
        def decorate(subclass: type[LibTuner]) -> type[LibTuner]:
            cls._classes[name] = subclass
            return subclass

        return decorate

    @classmethod
    def get(cls, name: str) -> type["LibTuner"]:
        if name not in cls._classes:
            raise SettingError(f"{name!r} is not a registered LibTuner. {suggest(name, cls._classes)}")
        return cls._classes[name]

    @classmethod
    def register_policy(cls, name: str) -> Callable[[Callable[..., Any]], type["LibTuner"]]:
        """For a function `(bench, configs, args, kwargs) -> (best_config, timings)`."""
        return lambda function: cls.register(name)(type(name, (LibTuner,), {"policy": staticmethod(function)}))

    @staticmethod
    def register_strategy(name: str) -> Any:
        return buckets.register_strategy(name)

    @staticmethod
    def get_strategy(name: str | None) -> Callable[[Any], Any]:
        bucket = buckets.find_bucket(name, "LibTuner")
        return bucket.apply if bucket else lambda value: value


LibTuner.register("default")(LibTuner)


def libtuner(
    configs: Any,
    key: Any,
    prune_configs_by: Any = None,
    reset_to_zero: Any = None,
    restore_value: Any = None,
    pre_hook: Any = None,
    post_hook: Any = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Any = None,
    strategy: Any = "default",
    policy: str | type[LibTuner] = "default",
) -> Callable[[Any], Any]:
    """`ferrule.autotune`, where `policy` is a subclass of LibTuner or the name of one."""
    tuner_class = LibTuner.get(policy) if isinstance(policy, str) else policy
    if not (isinstance(tuner_class, type) and issubclass(tuner_class, LibTuner)):
        raise SettingError(f"libtuner's policy must be a subclass of LibTuner or the name of one, not {policy!r}.")
    hooks = {"pre_hook": pre_hook, "post_hook": post_hook, "prune_configs_by": prune_configs_by}
    timing = {"warmup": warmup, "rep": rep, "use_cuda_graph": use_cuda_graph, "do_bench": do_bench}
    return lambda fn: tuner_class(
        fn, fn.arg_names, configs, key, reset_to_zero, restore_value, strategy=strategy, **hooks, **timing
    )
