"""Writes each new variant of a kernel to a workload, as the program launches it."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ferrule import log
from ferrule.errors import summarize
from ferrule.hardware.runtime import Device, parse_target
from ferrule.launch.arguments import is_descriptor, leaves, pointers
from ferrule.launch.grids import evaluate_grid
from ferrule.launch.signature import bind
from ferrule.locks import Lock
from ferrule.store.json_files import FormatError
from ferrule.store.records import to_json
from ferrule.store.shipped import home_of
from ferrule.triton_api import STOCK_BENCH, Config, JITFunction
from ferrule.triton_api.binaries import specialization_of
from ferrule.triton_api.code import code_of, digest_of
from ferrule.triton_api.references import belongs_to_triton
from ferrule.tune.call import Call
from ferrule.tune.config_request import ConfigRequest
from ferrule.tune.config_selector import ConfigSelector
from ferrule.tune.policies import built_in_name
from ferrule.tune.request import Selection
from ferrule.tune.trials import custom_bench
from ferrule.tune.tuning_key import inner_heuristics
from ferrule.tune.write_analysis import RAW, effects_of_call, integer_addresses, parameter_of
from ferrule.workloads import grid_formulas, workload
from ferrule.workloads.decoding import Decoder
from ferrule.workloads.encoding import Encoder
from ferrule.workloads.function_source import UnrecordableError
from ferrule.workloads.load_analysis import usage_of
from ferrule.workloads.tensor_specs import Layouts, is_integer
from ferrule.workloads.workload import OPAQUE, RecordedConfig, Tuning, Variant

_NO_LIMITS = (2**63,) * 3
_MAX_SEEN = 1 << 14
# The target whose specializations identify a variant. Launches that differ on it differ on every target.
_ANY_GPU = parse_target("sm_90")
_IN_CAPTURE = "it was launched only during graph capture, when its index tensors cannot be read"


def _specialization(fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], device: Device) -> str:
    return specialization_of(fn, args, kwargs, device.target or _ANY_GPU)


def _identity(fn: JITFunction) -> tuple[str, ...]:
    return code_of(fn).digest, code_of(fn).salt, fn.cache_key


def _grid(fn: JITFunction, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    try:
        return list(evaluate_grid(fn.__name__, grid, bind(fn, args, kwargs), _NO_LIMITS))
    except Exception:
        return []


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, UnrecordableError) else summarize(error)


def _sizes(call: Call) -> tuple[object, ...]:
    found = [leaf for name, value in call.passed.items() for _, leaf in leaves(name, value)]
    layouts = [(leaf.shape, leaf.stride()) for leaf in found if isinstance(leaf, torch.Tensor)]
    return *layouts, *(leaf for leaf in found if isinstance(leaf, int))


class _Draft:
    """One variant while it is being encoded."""

    def __init__(
        self, fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], device: Device, *, contents: bool
    ) -> None:
        arguments = bind(fn, args, kwargs, partial=True)
        found = [(parameter_of(name), value) for name, value in pointers(arguments)]
        effects, capturing = effects_of_call(fn, arguments), device.is_capturing()
        read, written = (
            {id(each) for name, each in found if name in names} for names in (effects.reads, effects.writes)
        )
        has_integers = any(isinstance(each, torch.Tensor) and is_integer(each.dtype) for _, each in found)
        loads = None if contents else usage_of(fn, args, kwargs).loads if has_integers else {}
        self.layouts = Layouts() if capturing else Layouts(read, written, loads)
        self.encoder = Encoder(self.layouts)
        self.encoder.kernel(fn)
        self.fn, self.args, self.kwargs = fn, list(map(self.encoder.value, args)), self.mapping(kwargs)
        addresses = integer_addresses(fn, arguments)
        raw = addresses or self.encoder.has_opaque_pointer or RAW in effects.reads | effects.writes
        self.obstacle = "it uses addresses, which mean nothing in another process" if raw else _IN_CAPTURE * capturing

    def mapping(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.encoder.value(value) for name, value in values.items()}

    def variant(
        self, identity: str, code: str, grid: list[int], formulas: Any, tuning: Tuning | None = None
    ) -> Variant:
        program, storages = digest_of(to_json(self.encoder.objects)), self.layouts.storages
        parts = self.args, self.kwargs, storages, grid, self.obstacle if tuning else ""
        return Variant(identity, self.fn.__name__, code, program, *parts, tuning, formulas)


def _recorded_config(draft: _Draft, call: Call, name: str, config: Config, *, hooks: bool) -> RecordedConfig | None:
    try:
        lowered = call.lowered(config)
    except Exception:  # the tuner drops such a config too
        return None
    values, derived, descriptors = config.all_kwargs(), dict[str, Any](), dict[str, Any]()
    if lowered is None:
        return RecordedConfig(name, draft.mapping(values), {}, {}, [], None)
    given = {**call.passed, **values}
    for argument, value in {**dict(zip(call.tuner.arg_names, lowered[0], strict=False)), **lowered[1]}.items():
        if argument not in given or value is not given[argument]:
            shaped = argument in given and any(is_descriptor(leaf) for _, leaf in leaves(argument, value))
            (descriptors if shaped else derived)[argument] = value
    hook = draft.encoder.value(config.pre_hook) if hooks else None
    grid = _grid(call.fn, call.grid, *lowered)
    return RecordedConfig(name, draft.mapping(values), draft.mapping(derived), draft.mapping(descriptors), grid, hook)


def _options(draft: _Draft, call: Call, selector: ConfigSelector) -> dict[str, Any]:
    tuner, policy = call.tuner, selector.options.policy
    if type(tuner)._bench is not STOCK_BENCH:
        raise UnrecordableError(f"{type(tuner).__name__} times configs in its own way")
    search = getattr(policy.run, "func", policy.run)
    options = {
        "reset_to_zero": list(tuner.reset_to_zero),
        "restore_value": list(tuner.restore_value),
        "pre_hook": tuner.pre_hook if tuner.user_defined_pre_hook else None,
        "post_hook": tuner.post_hook if tuner.user_defined_post_hook else None,
        "do_bench": custom_bench(call) or tuner._do_bench,
        "reference": selector.options.reference,
        "policy": (built_in_name(search) or search, getattr(policy.run, "keywords", {})),
    }
    return draft.mapping(options)


def _timer(request: ConfigRequest) -> str:
    bench = custom_bench(request.call) or request.call.tuner._do_bench
    if bench and belongs_to_triton(bench):
        return "triton"
    return "own" if request.problem.family.timer == "do_bench" else "ferrule"


def _tuned(
    request: ConfigRequest, selector: ConfigSelector, identity: str, obstacle: str, *, contents: bool
) -> tuple[Variant, list[Any]]:
    """With an `obstacle`, the functions that only tuning needs are left out."""
    call, problem, options = request.call, request.problem, selector.options
    draft = _Draft(call.fn, call.args, call.kwargs, call.device, contents=contents)
    draft.obstacle = obstacle or draft.obstacle
    configs = [
        _recorded_config(draft, call, name, config, hooks=not obstacle) for name, config in request.allowed.items()
    ]
    tuning = Tuning(
        *(request.shown_key, home_of(call.fn), problem.key, problem.buckets, problem.dtypes, problem.constants),
        *(inner_heuristics(call), _timer(request), selector.search_name(request), options.verify),
        options.reference_name,
        {} if obstacle else _options(draft, call, selector),
        [config for config in configs if config],
    )
    general = None if obstacle else grid_formulas.encode(call.fn, call.tuner, call.grid, call.arguments)
    return draft.variant(identity, problem.family.code, [], general, tuning), draft.encoder.objects


class Recorder:
    """No error in recording fails a launch. With `contents`, small integer tensors are recorded unredacted."""

    def __init__(self, path: workload.File, *, contents: bool = False) -> None:
        self.path, self._contents = os.path.abspath(path), contents
        existing = workload.open_to_add(path)
        self._checked_programs: set[str] = set()
        self._written = {(each.variant, each.obstacle == _IN_CAPTURE) for each in existing.variants.values()}
        self._omitted = set(existing.omitted)
        self._seen: set[object] = set()
        self._lock = Lock()
        self._thread = threading.local()

    @contextlib.contextmanager
    def _guarded(self, fn: JITFunction) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except FormatError as error:
            log.warn_once(("record", self.path), f"Launches go unrecorded: {error}")
        except Exception as error:
            reason = _reason(error)
            log.warn_once(("record", fn.__name__), f"{fn.__name__} is left out of the workload: {reason}.")
            if fn.__name__ not in self._omitted:
                self._omitted.add(fn.__name__)
                with contextlib.suppress(FormatError):
                    workload.append(self.path, {"omitted": fn.__name__, "reason": reason})

    def _is_new(self, *launch: object) -> bool:
        new = launch not in self._seen
        if len(self._seen) >= _MAX_SEEN:  # only a cache, so it can be cleared
            self._seen.clear()
        self._seen.add(launch)
        return new

    def _add(
        self, fn: JITFunction, identity: str, capturing: bool, make: Callable[[], tuple[Variant, list[Any]]]
    ) -> None:
        if {(identity, False), (identity, capturing)} & self._written:
            return
        variant, objects = make()
        if variant.program not in self._checked_programs:
            copy = Decoder(objects).value({"object": 0})
            if _identity(copy) != _identity(fn):
                raise UnrecordableError("a copy made from its source is not the same kernel")
            self._checked_programs.add(variant.program)
        workload.append(self.path, dataclasses.asdict(variant), objects)
        self._written.add((identity, variant.obstacle == _IN_CAPTURE))

    def consulted(self, call: Call, selector: ConfigSelector, selection: Selection) -> None:
        """Called when a tuner has selected a config, just before the launch."""
        with self._guarded(call.fn):
            lowered = call.lowered(config := selection.config)
            # Pruning and heuristics may read any size, so with them each size may be a new variant.
            sizes = _sizes(call) if call.is_pruned or call.tuner.fn is not call.fn else None
            key, capturing = selector.keys.key(call), call.device.is_capturing()
            is_covered = lowered is not None and not selection.general  # a general binary bypasses `launching`
            if self._is_new(
                selector, key, sizes, capturing, lowered and _specialization(call.fn, *lowered, call.device)
            ):
                self._add_tuned(request := selector.request(call), selector, capturing)
                is_covered &= config in request.allowed.values()  # a key's winner is not pruned again
            self._thread.beneath_tuner = call.fn if is_covered else None

    def _add_tuned(self, request: ConfigRequest, selector: ConfigSelector, capturing: bool) -> None:
        call, problem, binaries = request.call, request.problem, {}
        for name, config in request.allowed.items():
            with contextlib.suppress(Exception):
                if lowered := call.lowered(config):
                    binaries[name] = _specialization(call.fn, *lowered, call.device)
        tuning = problem.key, problem.buckets, problem.dtypes, problem.constants, selector.search_name(request)
        identity = digest_of(problem.family.code, call.fn.cache_key, tuning, binaries)

        def make() -> tuple[Variant, list[Any]]:
            try:
                return _tuned(
                    request, selector, identity, "" if call.is_transparent else OPAQUE, contents=self._contents
                )
            except Exception as error:
                return _tuned(request, selector, identity, _reason(error), contents=self._contents)

        self._add(call.fn, identity, capturing, make)

    def launching(
        self, fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, device: Device
    ) -> None:
        if vars(self._thread).pop("beneath_tuner", None) is fn:
            return
        with self._guarded(fn):
            code = code_of(fn).digest
            # Triton's hash, and so the binary, also changes with comments and line numbers.
            identity = digest_of(code, fn.cache_key, _specialization(fn, args, kwargs, device))

            def make() -> tuple[Variant, list[Any]]:
                draft = _Draft(fn, args, kwargs, device, contents=self._contents)
                general = grid_formulas.encode(fn, None, grid, bind(fn, args, kwargs))
                return draft.variant(identity, code, _grid(fn, grid, args, kwargs), general), draft.encoder.objects

            if self._is_new(identity):
                self._add(fn, identity, False, make)
