"""`ferrule.jit`, `ferrule.autotune` and `ferrule.heuristics`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ferrule import log, triton_api
from ferrule.errors import SettingError, suggest
from ferrule.kernel import inductor, methods
from ferrule.launch.layers import base_function
from ferrule.triton_api import Config
from ferrule.tune.buckets import resolve_buckets
from ferrule.tune.options import Options
from ferrule.tune.outputs import Reference
from ferrule.tune.policies import resolve_policy
from ferrule.tune.space import Space

_PRUNING_FIELDS = ("early_config_prune", "perf_model", "top_k")


def _listed(kernel: str, configs: Iterable[Config] | None) -> list[Config]:
    """The configs as a list. A list is not copied, because programs go on changing it."""
    if isinstance(configs, Config):
        raise SettingError(f"{kernel}: configs must be a list of ferrule.Config. Put this one in brackets.")
    listed = configs if isinstance(configs, list) else list(configs or ())
    for config in listed:
        if not hasattr(config, "all_kwargs"):
            raise SettingError(f"{kernel}: configs must be a list of ferrule.Config or a Space, but has {config!r}.")
    return listed


# The names are Triton's, because Triton and torch sometimes go by a class's name.
class JITFunction(triton_api.JITFunction):
    __getitem__ = methods.getitem
    run = methods.jit_run


class Heuristics(triton_api.Heuristics):
    __getitem__ = methods.heuristics_getitem
    run = methods.heuristics_run


class Autotuner(triton_api.Autotuner):
    __getitem__ = methods.getitem
    run = methods.tuner_run
    warmup = methods.tuner_warmup
    configs = inductor.CONFIGS

    def __init__(
        self,
        fn: Any,
        arg_names: list[str],
        configs: Iterable[Config] | None,
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None,
        restore_value: Sequence[str] | None,
        *args: Any,
        strategy: Any = None,
        policy: Any = None,
        verify: bool | None = None,
        reference: Reference | None = None,
        **kwargs: Any,
    ) -> None:
        name = base_function(fn).__name__
        for option, names in (("key", key), ("reset_to_zero", reset_to_zero), ("restore_value", restore_value)):
            if isinstance(names, str):
                raise SettingError(f"{name}: {option} must be a list of argument names, as in [{names!r}].")
        for field in kwargs.get("prune_configs_by") or ():
            if field not in _PRUNING_FIELDS:
                raise SettingError(f"{name}: prune_configs_by has no {field!r}. {suggest(field, _PRUNING_FIELDS)}")
        if reference is not None and (not callable(reference) or verify is False):
            raise SettingError(f"{name}: reference must be a function of the arguments, and needs verify on.")
        default_policy = "guided" if isinstance(configs, Space) else "race"
        listed = _listed(name, configs)
        super().__init__(fn, arg_names, listed, key, reset_to_zero, restore_value, *args, **kwargs)
        self._ferrule_options = Options(
            resolve_buckets(strategy, list(key), name),
            resolve_policy(default_policy if policy is None else policy, name),
            verify,
            reference,
        )
        for unknown in (argument for argument in key if argument not in arg_names):  # Triton 3.9 raises
            log.logger.warning("%s: key names %r, which is no argument. %s", name, unknown, suggest(unknown, arg_names))


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`triton.jit`, with the same options, launching natively."""

    def decorate(function: Callable[..., Any]) -> Any:
        if not callable(function):
            raise TypeError(f"ferrule.jit decorates a function, not {function!r}.")
        if triton_api.knobs.runtime.interpret:
            return triton_api.stock_jit(function, **options)
        return JITFunction(function, **options)

    return decorate if fn is None else decorate(fn)


def heuristics(values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Callable[[Any], Any]:
    """`triton.heuristics`: arguments computed from the others on every call."""

    def decorate(fn: Any) -> Heuristics:
        base_function(fn)
        return Heuristics(fn, fn.arg_names, values)

    return decorate


def autotune(
    configs: Iterable[Config] | None,
    key: Sequence[str],
    prune_configs_by: dict[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    strategy: Any = None,
    policy: Any = None,
    verify: bool | None = None,
    reference: Reference | None = None,
) -> Callable[[Any], Any]:
    """`triton.autotune`, with the same arguments, and these:

    configs    may be a `ferrule.Space`
    strategy   which key values share a tuning: a name, a function, a list with one for each key, or a dict by key
    policy     which configs are tried: "race", "descent", "guided", a registered name, a function, or (one, options)
    verify     overrides the `verify` setting for this kernel
    reference  takes the arguments by name and returns the right outputs by name
    """

    def decorate(fn: Any) -> Autotuner:
        base_function(fn)
        return Autotuner(
            fn,
            fn.arg_names,
            configs,
            key,
            reset_to_zero,
            restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
            strategy=strategy,
            policy=policy,
            verify=verify,
            reference=reference,
        )

    return decorate
