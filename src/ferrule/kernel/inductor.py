"""Tells `torch.compile` which configs may run, and which tensors its trials must not write.

Inductor copies a tuner's configs and times them itself, unless there is only one. So while a call is traced, the
tuner is swapped for a copy: one that holds just the winner, or else one with the trusted configs and a longer
`restore_value`. This leans on torch's private tracer: if that changes, Inductor tunes as it would for Triton.
"""

import contextlib
import contextvars
import copy
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ferrule import log
from ferrule.errors import FrozenError, TuningError, summarize
from ferrule.launch import layers
from ferrule.launch.arguments import pointers, with_tensors
from ferrule.settings import current
from ferrule.torch_api import kernel_tracing
from ferrule.torch_api.tensor_kinds import unset_fake_temporarily
from ferrule.triton_api import Autotuner, Config, Heuristics, TensorDescriptor
from ferrule.triton_api.code import digest_of
from ferrule.tune import fitting
from ferrule.tune.call import Call
from ferrule.tune.candidates import config_text, label, name_configs
from ferrule.tune.config_selector import ADVICE, ConfigSelector
from ferrule.tune.eligibility import Eligibility
from ferrule.tune.selector import is_deterministic
from ferrule.tune.write_analysis import RAW, effects_of_call, parameter_of

# Counters that compiled graphs are guarded on.
EPOCHS = SimpleNamespace()


@dataclass(frozen=True)
class _Limits:
    """The restrictions on Inductor's tuning of a call that has no winner."""

    tuner_class: type  # ferrule's tuner class, for a graph that runs without Inductor
    clones: tuple[str, ...] = ()  # the arguments that trials write
    may_time: bool = False
    distrusted: tuple[str, ...] = ()  # configs, the least trusted last
    example: Call | None = None  # shows whether a config fits the device


# The tracer rebuilds a tuner that has pruning or heuristics, without its `restore_value`, and traces that one instead.
_limits: contextvars.ContextVar[_Limits | None] = contextvars.ContextVar("limits", default=None)


_example = functools.partial(kernel_tracing.example_of, descriptor=TensorDescriptor.from_tensor)


def _for_compiling(call: Call) -> Call:
    def blank(value: Any) -> Any:
        value = kernel_tracing.hint_of(value)
        return with_tensors(value, lambda tensor: torch.empty(0, dtype=tensor.dtype, device="meta"))

    return Call(call.tuner, blank(call.args), {name: blank(each) for name, each in call.kwargs.items()}, None, True)


def _first_that_fits(example: Call | None, configs: list[Config]) -> Config:
    """The first config that fits the device. If that is unknown, the first config, whose error Inductor reports."""
    with contextlib.suppress(Exception):
        if example and len(configs) > 1:
            with unset_fake_temporarily():
                return fitting.first_that_fits(example, configs)
    return configs[0]


def _is_symbolic(call: Call) -> bool:
    # Pruning on a symbol would tie the whole graph to that symbol's present value.
    decisive = call.passed.values() if call.is_pruned else [call.passed.get(name) for name in call.tuner.keys]
    return any(isinstance(value, kernel_tracing.SYMBOLS) for value in decisive)


def _class_of(tuner: Autotuner) -> type:
    return next(cls for cls in type(tuner).__mro__ if vars(cls).get("configs") is CONFIGS)


def _limits_of(call: Call, rule: Eligibility, example: Call) -> _Limits:
    writes = effects_of_call(call.fn, call.passed).writes
    written = [name for name, _ in pointers(call.passed) if parameter_of(name) in writes]
    # Inductor clones only the arguments that are tensors themselves.
    can_clone = RAW not in writes and all(isinstance(call.passed.get(name), torch.Tensor) for name in written)
    # Inductor verifies nothing, so it must not tune a kernel whose configs have disagreed.
    may_time = can_clone and not rule.has_verdicts and not is_deterministic() and current().mode != "frozen"
    names = [*name_configs(call.tuner.configs), *rule.named()]
    distrusted = rule.ranked(dict.fromkeys(name for name in names if not rule.trusts(name)), None)
    return _Limits(_class_of(call.tuner), tuple(sorted(written)), may_time, tuple(distrusted), example)


def _copy(tuner: Autotuner, configs: Iterable[Config], clones: tuple[str, ...] = ()) -> Autotuner:
    """A copy of the tuner with these configs. It is cached: torch keeps every kernel that it sees, and `wrap_triton`
    calls this on every launch."""
    configs, copies = list(configs), vars(tuner).setdefault("_ferrule_copies", {})
    key = id(tuner), tuple(map(config_text, configs)), clones  # a copy of the tuner shares this table
    if key not in copies:
        twin = copies[key] = copy.copy(tuner)
        twin.restore_value = list(dict.fromkeys([*tuner.restore_value, *clones]))
        if len(configs) < len(tuner.configs):
            twin.configs, twin.cache = copy.deepcopy(configs), {}
            twin.early_config_prune = twin.perf_model = None
    return copies[key]


def _limited(tuner: Autotuner, limits: _Limits) -> Autotuner:
    """Apply the limits to a tuner that the tracer will not rebuild. Its configs may include heuristics' values."""

    def distrust(config: Config) -> int:
        values = json.loads(config_text(config)).items()
        places = (place for place, name in enumerate(limits.distrusted, 1) if json.loads(name).items() <= values)
        return max(places, default=0)

    if not isinstance(tuner, limits.tuner_class):  # the tracer has just made it
        tuner.__class__ = limits.tuner_class
    configs = sorted(tuner.configs, key=distrust)
    trusted = [config for config in configs if not distrust(config)]
    if limits.may_time and trusted:
        return _copy(tuner, trusted, limits.clones)
    example = limits.example and Call(tuner, limits.example.args, limits.example.kwargs, None, warmup=True)
    return _copy(tuner, [_first_that_fits(example, configs)])


def _guard_graph(rule: Eligibility, names: list[str]) -> None:
    """Have Dynamo trace the graph again once a verdict has gone against one of these configs."""
    if (translator := kernel_tracing.current_translator()) is None:
        return

    def verdicts() -> object:
        return rule.distrusted(names), rule.is_disputed()

    seen, mark = [verdicts()], f"graphs_{digest_of(id(rule), names)}"

    def notice() -> None:
        if (now := verdicts()) != seen[0]:
            seen[0] = now
            setattr(EPOCHS, mark, getattr(EPOCHS, mark) + 1)

    vars(EPOCHS).setdefault(mark, 0)
    rule.listeners.setdefault(mark, notice)
    kernel_tracing.guard_attribute(translator, __name__, "EPOCHS", mark)


def _decide(tuner: Autotuner, args: Any, kwargs: dict[str, Any]) -> Config | _Limits:
    try:
        call = Call(tuner, tuple(map(_example, args)), {name: _example(value) for name, value in kwargs.items()}, None)
        selector: ConfigSelector = layers.node_of(tuner, layers.TUNER).selector(call)
        example, rule = _for_compiling(call), selector.known(call).rule
        configs = None if _is_symbolic(call) else selector.for_tracing(call)
        decision = _first_that_fits(example, configs) if configs else _limits_of(call, rule, example)
        chosen = [decision] if isinstance(decision, Config) else tuner.configs
        rule.announce_dispute(label(chosen[0]), ADVICE)
        _guard_graph(rule, list(map(config_text, chosen)))
    except (FrozenError, TuningError):
        raise
    except Exception as error:
        log.logger.info("%s: Inductor gets the first config: %s", tuner.base_fn.__name__, summarize(error))
        return _Limits(_class_of(tuner))
    return decision


def _trace(trace: Any, tracer: Any, variable: Any, args: Any, kwargs: dict[str, Any], tx: Any) -> Any:
    tuner, limits = kernel_tracing.kernel_of(variable), _limits.get()
    ours = getattr(type(tuner), "configs", None) is CONFIGS
    if not isinstance(tuner, Autotuner) or len(tuner.configs) < 2 or not (ours or limits):
        return trace(tracer, variable, args, kwargs, tx)
    decision = limits or _decide(tuner, args, kwargs)
    if isinstance(decision, Config):
        stand_in = _copy(tuner, [decision])
    elif isinstance(tuner.fn, Heuristics) or tuner.early_config_prune or tuner.perf_model:
        stand_in = tuner
    else:
        stand_in = _limited(tuner, decision)
    if stand_in is not tuner:
        variable = kernel_tracing.with_kernel(tracer, variable, stand_in)
    token = _limits.set(decision if isinstance(decision, _Limits) else None)
    try:
        return trace(tracer, variable, args, kwargs, tx)
    finally:
        _limits.reset(token)


def _get_configs(tuner: Autotuner) -> Any:
    # The tracer reads `configs` before it traces a call. Hooking in here avoids importing Dynamo until it is used.
    kernel_tracing.intercept_launches(_trace)
    try:
        return vars(tuner)["configs"]
    except KeyError:
        raise AttributeError(f"{type(tuner).__name__!r} object has no attribute 'configs'") from None


def _set_configs(tuner: Autotuner, configs: Any) -> None:
    vars(tuner)["configs"] = configs


CONFIGS = property(_get_configs, _set_configs)
