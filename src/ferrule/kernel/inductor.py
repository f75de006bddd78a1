"""Gives `torch.compile` the stored winner, or else the names of the tensors that its trials must not write.

Inductor copies a tuner's configs and times them itself, unless there is only one. So while a call is traced, the
tuner is swapped for a copy that holds just the winner. With no winner the copy has a longer `restore_value`. This leans
on torch's private tracer: if that changes, Inductor tunes as it would for Triton.
"""

import copy
import functools
import sys
from typing import Any

import torch

from ferrule import log
from ferrule.errors import FrozenError, summarize
from ferrule.launch import layers
from ferrule.triton_api import Autotuner, Config
from ferrule.tune.call import Call
from ferrule.tune.candidates import config_text
from ferrule.tune.effects import effects_of

_TRACER_MODULE = "torch._higher_order_ops.triton_kernel_wrap"


def _example(value: Any) -> Any:
    """The fake tensor, number or symbol that one of Dynamo's variables stands for."""
    if isinstance(value, tuple):
        return tuple(map(_example, value))
    if not hasattr(value, "is_python_constant"):
        return value
    if value.is_python_constant():
        return value.as_python_constant()
    if isinstance(getattr(value, "items", None), list):
        return tuple(map(_example, value.items))
    return value.as_proxy().node.meta["example_value"]


def _winner(call: Call) -> Config | None:
    tuner = call.tuner
    # Pruning on a symbol would tie the whole graph to that symbol's present value.
    decisive = call.passed.values() if call.is_pruned else [call.passed.get(name) for name in tuner.keys]
    symbolic = any(isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) for value in decisive)
    winner: Config | None = layers.node_of(tuner, layers.TUNER).chooser(call).for_tracing(call, symbolic=symbolic)
    return winner


def _narrowed(tuner: Autotuner, winner: Config) -> Autotuner:
    """One copy for each winner: torch keeps every kernel that it meets, and `wrap_triton` comes here on every call."""
    copies = vars(tuner).setdefault("_ferrule_narrowed", {})
    key = id(tuner), config_text(winner)  # a copy of the tuner shares this table
    if key not in copies:
        narrowed = copy.copy(tuner)
        narrowed.configs, narrowed.cache = [copy.deepcopy(winner)], {}
        narrowed.early_config_prune = narrowed.perf_model = None
        copies[key] = narrowed
    return copies[key]


def _guarded(call: Call) -> Autotuner:
    """Inductor tries its configs on clones of what `restore_value` names, and on the caller's tensors otherwise."""
    tuner = call.tuner
    tensors = frozenset(name for name, value in call.passed.items() if isinstance(value, torch.Tensor))
    written = tuple(sorted(effects_of(call.fn, tensors).writes & tensors - {*tuner.restore_value}))
    if not written:
        return tuner
    copies = vars(tuner).setdefault("_ferrule_guarded", {})
    key = id(tuner), written
    if key not in copies or copies[key].configs is not tuner.configs:
        copies[key] = copy.copy(tuner)
        copies[key].restore_value = [*tuner.restore_value, *written]
    return copies[key]


def _with_winner(tracer: Any, variable: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tuner = variable.kernel
    ours = isinstance(tuner, Autotuner) and getattr(type(tuner), "configs", None) is CONFIGS
    if not ours or len(tuner.configs) < 2:
        return variable
    stand_in = tuner
    try:
        call = Call(tuner, tuple(map(_example, args)), {name: _example(value) for name, value in kwargs.items()}, None)
        stand_in = _guarded(call)
        if (winner := _winner(call)) is not None:
            stand_in = _narrowed(tuner, winner)
    except FrozenError:
        raise
    except Exception as error:
        log.logger.info("%s: Inductor tunes this call itself: %s", tuner.base_fn.__name__, summarize(error))
    if stand_in is tuner:
        return variable
    variable = copy.copy(variable)
    tracer.init_variable(variable, stand_in, None, variable.grid)
    return variable


@functools.cache
def _join_tracer() -> None:
    tracer_class = getattr(sys.modules[_TRACER_MODULE], "TritonHOPifier", None)
    trace = getattr(tracer_class, "call_triton_kernel", None)
    if tracer_class is None or trace is None:
        return

    @functools.wraps(trace)
    def call_triton_kernel(self: Any, variable: Any, args: Any, kwargs: dict[str, Any], tx: Any) -> Any:
        return trace(self, _with_winner(self, variable, args, kwargs), args, kwargs, tx)

    tracer_class.call_triton_kernel = call_triton_kernel


def _get_configs(tuner: Autotuner) -> Any:
    # The tracer reads this before it traces a call, which saves importing Dynamo in programs that never use it.
    if hasattr(sys.modules.get(_TRACER_MODULE), "TritonHOPifier"):
        _join_tracer()
    try:
        return vars(tuner)["configs"]
    except KeyError:
        raise AttributeError(f"{type(tuner).__name__!r} object has no attribute 'configs'") from None


def _set_configs(tuner: Autotuner, configs: Any) -> None:
    vars(tuner)["configs"] = configs


CONFIGS = property(_get_configs, _set_configs)
