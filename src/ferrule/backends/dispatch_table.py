"""Handles a dispatched function's misses: selects a back end, and caches it for the fast path (csrc/choices.c)."""

from collections.abc import Callable
from typing import Any

import torch

from ferrule import log
from ferrule.backends.backend_selector import BackendSelection, BackendSelector
from ferrule.backends.binding import SINGLETONS, all_leaves, fingerprint
from ferrule.backends.guard_analysis import GuardSet, is_library
from ferrule.backends.race_key import facts_of
from ferrule.backends.rules import AUTO, OPTIONS, BoundCall, Rules
from ferrule.backends.tensor_reads import TensorReadTracker
from ferrule.launch.layers import Table, native
from ferrule.settings import current, guard
from ferrule.symbolic.trace import Inexpressible
from ferrule.torch_api.abi import address_of
from ferrule.torch_api.modes import is_function_mode_enabled

# How much of an argument goes into the cache key, in the order of `enum Depth` in csrc/choices.c.
_PLACE, _SIZE, _VALUE, _OPTION = range(4)
_MAX_GUARD_SETS = 32

native.configure_choices(torch.Tensor, SINGLETONS, lambda: address_of("get_layout"))


class DispatchTable(Table):
    """Lasts as long as the back ends stay the same. It keeps cache entries, but no call's arguments."""

    fingerprint = staticmethod(fingerprint)

    def __init__(self, rules: Rules, selector: BackendSelector | None) -> None:
        self.rules, self._selector = rules, selector
        self._guard_sets: dict[frozenset[type], GuardSet] = {}
        parameters = rules.parameters
        read = {"backend", "device", *(name for callback in rules.callbacks for name in callback.names)}
        # Defaults are not in the cache key, so they are guarded like globals. A default tensor is noticed when read.
        defaults = [value for name, value in parameters.defaults.items() if name in read]
        self._roots = [callback.function for callback in rules.callbacks]
        self._roots += [value for value in defaults if not isinstance(value, torch.Tensor)]
        raced = selector.options.key if selector else ()

        def depth(name: str | None) -> int:
            return _VALUE if name in read else _SIZE if name in raced else _PLACE

        declared = dict.fromkeys([*parameters.positional, *parameters.keywords])
        depths = {**{name: depth(name) for name in declared}, **{o: _OPTION for o in OPTIONS if o not in declared}}
        positions = {name: at for at, name in enumerate(depths) if name in (*parameters.keywords, *OPTIONS)}
        kinds = bytes([*depths.values(), max(depth(parameters.more_args), depth(parameters.more_kwargs))])
        super().__init__(self, tuple(depths), positions, kinds, (), len(parameters.positional), ())
        if selector:
            self.key_gradients()

    def _guard_set_of(self, seen: list[Any]) -> GuardSet:
        kinds = {value if isinstance(value, type) else type(value) for value in seen} if self.rules.callbacks else ()
        classes = frozenset(cls for cls in kinds if not is_library(cls.__module__))
        found = self._guard_sets.get(classes)
        if found is None or not found.hold():
            if len(self._guard_sets) >= _MAX_GUARD_SETS:
                self._guard_sets.clear()
            found = self._guard_sets[classes] = GuardSet(self._roots, classes)
        return found

    def resolve(
        self, key: bytes | None, seen: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Callable[..., Any]:
        """`seen` has the tensors and objects in the cache key. If there is no key, the last of them may be why."""
        rules, in_force = self.rules, guard(current())
        call = BoundCall(rules.parameters, args, kwargs or {})
        unchecked = call.skip_check and call.backend != AUTO
        guard_set = GuardSet(()) if unchecked else self._guard_set_of(seen)
        if call.place is None and any(isinstance(each, torch.Tensor) for _, each in all_leaves(call.arguments)):
            key = None  # meta tensors are checked against the current device, which the key lacks
        if key is None or guard_set.untracked:
            fitting, refusals = rules.sift(call)
            untracked = self._unkeyed_argument(seen) if key is None else guard_set.untracked
        else:
            keyed = [value for value in seen if isinstance(value, torch.Tensor)]
            with TensorReadTracker(keyed) as watch:
                watched = is_function_mode_enabled()
                fitting, refusals = rules.sift(call)
            untracked = watch.untracked or guard_set.marked(keyed)
            if watch.read_gradients and not any(key[:8]):  # the key's first word says whether it has requires_grad
                self.key_gradients()
                key = None
            key = key if watched else None  # with torch function modes disabled, no read was tracked
        if not fitting:
            raise rules.refusal(call, refusals)
        if untracked:
            log.warn_once(
                ("undecided", rules.name, untracked),
                f"{rules.name}: its checks run again on every call, because they read {untracked}. A decision is kept "
                "only if it rests on shapes, strides, dtypes, devices, alignment and values that cannot change.",
            )
        name, uses, verdicts, _ = BackendSelection(fitting[0])
        if selector := self._selector:
            facts = facts_of(selector.options.key, call.arguments)
            name, uses, verdicts, _ = selector.select(call.place, facts, fitting, call)
        runner = rules.runner(name, fitting, call)
        # The key holds these objects' addresses.
        kept = tuple(value for value in seen if isinstance(value, SINGLETONS))
        guards, sets = (in_force, *verdicts, *guard_set.guards), tuple(guard_set.sets)
        entry = native.Entry(runner, guards, uses=uses, names=sets, values=kept)
        self.remember(key if uses and not untracked else None, entry)
        return runner

    def trace(self, *miss: Any) -> Callable[..., Any]:
        """The checks run on the symbols, so the trace follows their branches. Nothing is cached."""
        call = BoundCall(self.rules.parameters, miss[2], miss[3] or {})
        fitting, refusals = self.rules.sift(call)
        if not fitting:
            raise self.rules.refusal(call, refusals)
        if self._selector and len(fitting) > 1:
            raise Inexpressible(f"{self.rules.name} races its back ends. Pass backend=")
        return self.rules.runner(fitting[0], fitting, call)

    @staticmethod
    def _unkeyed_argument(seen: list[Any]) -> str:
        if not seen or isinstance(seen[-1], (torch.Tensor, *SINGLETONS)) or fingerprint(seen[-1]) is not None:
            return ""
        return f"an argument of type {type(seen[-1]).__name__}"
