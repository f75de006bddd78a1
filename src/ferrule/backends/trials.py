"""Runs implementations on private copies of one call's arguments."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule.backends.binding import SCALARS, SINGLETONS, all_leaves, fingerprint, leaves
from ferrule.backends.race_key import RaceOptions
from ferrule.backends.rules import BoundCall
from ferrule.errors import TuningError, summarize
from ferrule.hardware.runtime import Device
from ferrule.tune import timers
from ferrule.tune.candidates import Candidate
from ferrule.tune.crash_log import CrashLog
from ferrule.tune.isolation import on_trial, rewind
from ferrule.tune.scratch import CannotTuneError, MemoryBudget, Scratch
from ferrule.tune.trials import check_device

# A run's return values and writable arguments, by name.
Outcome = dict[str, Any]
RESULT = "the result"


def name_of(candidate: Candidate) -> str:
    return str(candidate.config.kwargs["backend"])


def _cannot_change(value: Any) -> bool:
    if isinstance(value, (*SCALARS, *SINGLETONS)):
        return True
    facts = fingerprint(value)
    return facts is not None and all(_cannot_change(leaf) for _, leaf in leaves("", facts))


class _Attach(torch.autograd.Function):
    """Makes a copy require gradients without being a leaf, so that it may still be written in place."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0].data


def _copied(value: Any, made: dict[int, torch.Tensor], scratch: Scratch) -> Any:
    """Copy an argument's containers and tensor objects, so that resizing, appending and version counters do not affect
    the caller's. Writable tensors are redirected to scratch."""
    if isinstance(value, torch.Tensor):
        if id(value) not in made:
            private = scratch.private(value)
            made[id(value)] = private.data
            if value.requires_grad and torch.is_grad_enabled():
                made[id(value)] = _Attach.apply(torch.empty(0, device="cpu", requires_grad=True), [private])
            vars(made[id(value)]).update(vars(value))
        return made[id(value)]
    if type(value) is dict:
        return {key: _copied(item, made, scratch) for key, item in value.items()}
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))(_copied(item, made, scratch) for item in value)
    if isinstance(value, list | dict):
        raise CannotTuneError(f"an argument of type {type(value).__name__} cannot be copied for trials")
    return value


def _autocast_now(device: Device) -> Callable[[], contextlib.AbstractContextManager[object]]:
    kind = "cuda" if device.target else "cpu"
    if not torch.is_autocast_enabled(kind):
        return contextlib.nullcontext
    return functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind), cache_enabled=False)


class Trials:
    """A context manager. It raises CannotTuneError if trials cannot be kept off the caller's data."""

    def __init__(
        self,
        owner: str,
        call: BoundCall,
        options: RaceOptions,
        device: Device,
        runners: Mapping[Candidate, Callable[..., Any]],
        crash_log: CrashLog,
    ) -> None:
        self._owner, self._crash_log = owner, crash_log
        self._request, self._device, self._runners = call, device, runners
        writable = call.arguments if options.writes is None else options.writes
        self._compared = [name for name in writable if name not in options.scratch]
        written = all_leaves({name: call.arguments[name] for name in writable})
        for name, value in written:
            if not isinstance(value, torch.Tensor | torch.Generator) and not _cannot_change(value):
                raise CannotTuneError(
                    f"a trial might change {name!r}, of type {type(value).__name__}, which cannot be saved. "
                    "Name the arguments that are written with writes="
                )
        self._written_tensors = [(name, value) for name, value in written if isinstance(value, torch.Tensor)]
        generators = [value for _, value in all_leaves(call.arguments) if isinstance(value, torch.Generator)]
        if device.target:
            generators += getattr(device.runtime, "default_generators", ())[device.index : device.index + 1]
        self._random = [(generator, generator.get_state()) for generator in (torch.default_generator, *generators)]

    def __enter__(self) -> "Trials":
        given = all_leaves(self._request.arguments)
        with contextlib.ExitStack() as stack:
            # Autocast affects a back end's results, so trials keep it on.
            self._autocast = _autocast_now(self._device)
            stack.enter_context(on_trial())
            self.budget = MemoryBudget(self._device, timers.flush_bytes(self._device))
            self._scratch = Scratch(self.budget, [value for _, value in given if isinstance(value, torch.Tensor)])
            stack.callback(self._release)
            for name, tensor in self._written_tensors:
                self._scratch.add(name, tensor)
            self._fresh()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _release(self) -> None:
        rewind(self._random)
        self._scratch.release()
        vars(self).pop("timer", None)

    @functools.cached_property
    def timer(self) -> timers.Timer:
        return timers.make_timer(self._device)

    def restore(self) -> None:
        self._scratch.reset()
        rewind(self._random)

    def _fresh(self) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
        """New copies of the arguments: positional, keyword, and all by name."""
        call = self._request
        return _copied((call.args, call.kwargs, call.arguments), {}, self._scratch)  # type: ignore[no-any-return]

    def before(self) -> Outcome:
        """The arguments that are compared, as the caller gave them."""
        self.restore()
        return self._written(self._fresh()[2])

    def _written(self, arguments: dict[str, Any]) -> Outcome:
        found = all_leaves({name: arguments[name] for name in self._compared})
        return {name: value for name, value in found if isinstance(value, torch.Tensor)}

    def run_with_gradients(self, candidate: Candidate) -> Outcome | None:
        # These hooks mask the caller's saved-tensor hooks, with which checkpointing counts saved tensors.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            return self.run(candidate)

    def run(self, candidate: Candidate, overwritten: Sequence[str] = ()) -> Outcome | None:
        """Run one back end. The outcome is valid until the next run. A back end that raises is dropped, giving None."""
        self.restore()
        args, kwargs, arguments = self._fresh()
        written = self._written(arguments)
        for name in overwritten:
            written[name].fill_(0.75)
        try:
            with self._crash_log.trial(candidate.text), self._autocast():
                result = self._runners[candidate](*args, **kwargs)
                self._device.synchronize()
        except Exception as error:
            self._check_device(candidate, error)
            candidate.drop("failed", summarize(error), error)
            return None
        return {**dict(leaves(RESULT, result)), **written}

    def _check_device(self, candidate: Candidate, raised: Exception) -> None:
        if not isinstance(raised, TuningError):
            return check_device(self._device, candidate, self._owner, "back end", repr(name_of(candidate)))
        try:
            return self._device.synchronize()
        except Exception as error:  # a tuning inside the back end has blamed one of its own candidates
            raise raised from error

    def sample(self, order: Sequence[Candidate]) -> list[float]:
        """One timing for each candidate, in this order."""
        copies: list[Any] = []

        def reset() -> None:
            self.restore()
            copies[:] = self._fresh()

        def launch(candidate: Candidate) -> None:
            with self._autocast():
                self._runners[candidate](*copies[0], **copies[1])

        return self.timer.time([(reset, functools.partial(launch, candidate)) for candidate in order])
