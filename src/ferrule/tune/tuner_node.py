"""Handles a tuner's misses: turns the selector's result into a guarded entry for the fast path."""

import contextlib
import functools
import threading
from typing import Any

from ferrule.compiler.compilation import Compilation
from ferrule.launch import activity, layers
from ferrule.launch.arguments import check_memory
from ferrule.launch.launcher import known_options
from ferrule.launch.layers import Node, native
from ferrule.launch.signature import check_keywords
from ferrule.locks import Lock, start_thread
from ferrule.settings import current, generation, guard
from ferrule.store.current import current_store
from ferrule.triton_api import Autotuner, Config
from ferrule.triton_api.code import code_of
from ferrule.triton_api.guards import Guard, all_hold, watch, watch_size
from ferrule.tune import startup
from ferrule.tune.call import Call
from ferrule.tune.compile_fallback import CompileFallback
from ferrule.tune.config_selector import ConfigSelector
from ferrule.tune.options import options_of
from ferrule.tune.request import Selection

_CONFIG_FIELDS = ("kwargs", "num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook", "ir_override")
_USES_OF_A_WAITING_ENTRY = 25


def _config_guards(config: Config) -> list[Guard]:
    """Configs are mutable, and Triton reads them anew on each call."""
    fields = [watch(vars(config), name) for name in _CONFIG_FIELDS]
    return [*fields, watch_size(config.kwargs), *(watch(config.kwargs, name) for name in config.kwargs)]


def start_compiles(call: Call, configs: list[Config]) -> list[Compilation | None]:
    with call.device.made_current():
        return [call.start_compile(config) for config in configs]


class TunerNode(Node):
    def __init__(self, tuner: Autotuner) -> None:
        fn = layers.base_function(tuner)
        self._key_names = [name for name in tuner.keys if name in fn.arg_names]
        super().__init__(tuner, fn, tuple(map(fn.arg_names.index, self._key_names)))
        self._lock = Lock()
        self._selector: ConfigSelector | None = None
        self._basis: Any = None
        self._shape_guards: list[Guard] = []
        self._buckets: tuple[Any, ...] = ()
        self._patience = options_of(tuner).patience
        self._preparing: dict[str, threading.Thread | None] = {}  # by the model of device

    def selector(self, call: Call) -> ConfigSelector:
        tuner = call.tuner
        with self._lock:
            basis = code_of(call.fn).digest, generation(), tuple(map(id, tuner.configs))
            if self._selector is None or basis != self._basis or not all_hold(self._shape_guards):
                if self._selector:
                    self._selector.retire()
                    self.forget()
                if len(tuner.configs) > 1:
                    startup.begin(call)
                self._selector = ConfigSelector(tuner, options_of(tuner))
                self._basis = basis
                self._shape_guards = [watch(vars(tuner), name) for name in ("configs", "cache")]
                if isinstance(tuner.configs, list):
                    self._shape_guards += [watch_size(tuner.configs), watch(tuner.configs, 0)]
            return self._selector

    def resolve(
        self, tuner: Any, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        call = Call(tuner, args, kwargs, grid, warmup)
        if not warmup:
            check_memory(call.name, call.passed)
        guards = [guard(current()), *code_of(call.fn).guards]
        if self._patience > 0 or (options_of(tuner).patience and not self._is_prepared(call)):
            # Calls that differ in alignment, say, have separate entries, so each takes only part of the launches left.
            self._patience -= (uses := min(options_of(tuner).patience, _USES_OF_A_WAITING_ENTRY))
            return self._entry(call, key, Selection(tuner.configs[0], uses), guards, self._one_entry())
        selector = self.selector(call)
        guards += self._shape_guards
        if call.is_transparent:
            check_keywords(call.fn, kwargs, known_options(None) | known_options(call.device.target))
        buckets: tuple[Any, ...]
        if len(tuner.configs) == 1 and not selector.options.reference:
            selection, buckets = Selection(tuner.configs[0]), self._one_entry()
        else:
            raw = selector.keys.key(call, raw=True)
            pinned = selector.cache.pinned(raw) or selector.cache.pinned(selector.keys.key(call))
            with call.device.made_current(), call.device.beside_captures():
                if warmup and not pinned:
                    start_compiles(call, list(selector.allowed(call).values()))
                before = None if pinned else selector.verdicts(call)
                selection = Selection(pinned) if pinned else selector.select(call, self._shape(call, selector))
                if before:
                    guards.append(before)  # if this call's tuning adds a verdict, the next call selects again
                if activity.recorder:
                    key = None  # the recorder must see every call, so nothing is cached
                    if not (pinned or warmup or activity.is_on_trial()):
                        activity.recorder.consulted(call, selector, selection)
                if selection.general:
                    return CompileFallback.launch_general(call, selection.config)
            buckets = () if pinned else self._native_buckets(call, selector)
            if type(tuner.cache) is dict:
                keys = dict.fromkeys([selector.keys.key(call), *(() if buckets else [raw])])
                guards += [watch(tuner.cache, name) for name in keys] + [watch_size(tuner.cache)] * bool(buckets)
            else:
                key = None  # guards work only on a plain dict
        return self._entry(call, key, selection, guards, buckets)

    def _is_prepared(self, call: Call) -> bool:
        """Opens the store and reads the kernel's results on a thread, so that no call of a patient tuner waits."""

        def prepare(idle: Call) -> None:
            with contextlib.suppress(Exception):  # a later call meets it again
                current_store().open()
                self.selector(idle).known(idle)

        if (model := call.device.model) not in self._preparing:
            work = functools.partial(prepare, call.without_data(keep_device=True))
            self._preparing[model] = start_thread("prepare", work, daemon=False)
        return not ((thread := self._preparing[model]) and thread.is_alive())

    def _one_entry(self) -> tuple[Any, ...]:
        """Buckets in which all values of the key share an entry."""
        return tuple(callable for _ in self._key_names)

    def _entry(
        self, call: Call, key: bytes | None, selection: Selection, guards: list[Guard], buckets: tuple[Any, ...]
    ) -> Any:
        if buckets != self._buckets:
            self._buckets, key = buckets, None  # the cache key was made with the old buckets
            self.set_buckets(buckets)
        config = selection.config
        call.check_conflicts(config)
        values = config.all_kwargs()
        entry = native.Entry(
            config,
            (*guards, *_config_guards(config)),
            uses=selection.uses,
            names=tuple(values),
            values=tuple(values.values()),
            pre_hook=config.pre_hook,
        )
        return self.remember(key if selection.uses else None, entry)

    def _native_buckets(self, call: Call, selector: ConfigSelector) -> tuple[Any, ...]:
        """One entry serves a whole bucket, unless the exact value could change which configs can be used."""
        exact = call.is_pruned or layers.role_of(call.tuner.fn) != layers.JIT or selector.cache.has_pins()
        exact = exact or selector.known(call).rule.has_verdicts
        return selector.keys.native_buckets(self._key_names) if selector.keys.buckets and not exact else ()

    @staticmethod
    def _shape(call: Call, selector: ConfigSelector) -> object:
        if not selector.is_in_background():
            return None
        with contextlib.suppress(Exception):
            if request := call.request(call.tuner.configs[0]):
                return call.device.index, request.key
        return call.device.index
