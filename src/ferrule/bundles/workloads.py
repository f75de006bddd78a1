"""A recorded workload's kernels as examples. Each becomes a C++ function with the kernel's own parameters."""

import json
import re
from typing import Any

from ferrule.bundles import cpp_names
from ferrule.bundles.examples import Source, kernel_source
from ferrule.bundles.functions import signature_of
from ferrule.bundles.tracing.tuners import Identity
from ferrule.errors import ExportError, FerruleError, suggest, summarize
from ferrule.kernel.decorators import autotune, heuristics
from ferrule.launch.signature import bind
from ferrule.triton_api import JITFunction
from ferrule.tune import buckets
from ferrule.tune.distances import is_log
from ferrule.tune.tuning_key import Keys
from ferrule.workloads import grid_formulas
from ferrule.workloads.replay import Programs, Replay
from ferrule.workloads.workload import OPAQUE, File, Workload

_NO_FORMULAS = "its grid function, heuristics or pruning read values that the workload does not have"


def _keys(replay: Replay) -> Keys:
    """The tuner's keys. A custom strategy is not recorded, so its buckets are compared with the raw values."""
    named = json.loads(replay.tuning.buckets)
    found = {
        key: buckets.find_bucket("log" if is_log(name) else name if name == "align32" else None, "")
        for key, name in named.items()
    }
    return Keys(list(json.loads(replay.tuning.key)), {key: bucket for key, bucket in found.items() if bucket})


class _Rebuilder:
    def __init__(self) -> None:
        self._functions: dict[tuple[str, str], JITFunction] = {}
        self._tuners: dict[str, Any] = {}
        self._formulas: dict[str, grid_formulas.Formulas] = {}

    def source(self, replay: Replay) -> Source:
        variant = replay.variant
        fn = self._functions.setdefault((variant.kernel, variant.code), replay.fn)
        shared = json.dumps([variant.kernel, variant.code, variant.formulas, variant.tuning and variant.tuning.buckets])
        if variant.formulas and shared not in self._formulas:
            self._formulas[shared] = grid_formulas.decode(variant.formulas)
        found = self._formulas.get(shared)
        if variant.tuning is None:
            args, kwargs = replay.lowered(None)
            return kernel_source(fn, args, kwargs, self._grid(found, replay, args, kwargs, variant.grid))
        call, configs = replay.call(None)
        if any(config.pre_hook is None and "pre_hook" in json.loads(name) for name, config in configs.items()):
            raise ExportError(f"its configs' hooks were not recorded: {variant.obstacle}")
        if found is None:
            call.tuner._ferrule_identity = Identity(variant.code, replay.tuning.home, configs, _keys(replay))
            return kernel_source(call.tuner, call.args, call.kwargs, call.grid, _NO_FORMULAS)
        if shared not in self._tuners:
            inner = fn
            for rules in reversed(found.rules):
                inner = heuristics(rules)(inner)
            pruning = found.prune and {"early_config_prune": found.prune}
            self._tuners[shared] = autotune(list(configs.values()), [], prune_configs_by=pruning)(inner)
            self._tuners[shared]._ferrule_identity = Identity(variant.code, replay.tuning.home, {}, _keys(replay))
        tuner = self._tuners[shared]
        known = tuner._ferrule_identity.configs
        known.update({name: config for name, config in configs.items() if name not in known})
        tuner.configs = list(known.values())
        grid = self._grid(found, replay, call.args, call.kwargs, replay.tuning.configs[0].grid)
        return kernel_source(tuner, call.args, call.kwargs, grid)

    @staticmethod
    def _grid(found: grid_formulas.Formulas | None, replay: Replay, args: Any, kwargs: Any, sizes: list[int]) -> Any:
        if found is None or found.grid is None:
            return tuple(sizes)
        return grid_formulas.rebound(found.grid, found.bindings, bind(replay.fn, args, kwargs, partial=True))


def _function_names(kernels: list[str], bundle: str) -> dict[str, str]:
    """A recorded kernel cannot be renamed, so one whose name C++ cannot have gets a prefix."""
    usable = list(filter(cpp_names.is_usable, kernels))
    kept = set(usable).difference(cpp_names.clashing(bundle, usable))
    return {
        each: each if each in kept else "kernel_" + re.sub(r"\W", "_", each, flags=re.ASCII)[:100] for each in kernels
    }


def by_name(file: File, only: list[str] | None, bundle: str) -> dict[str, list[Source]]:
    """A kernel's variants with other dtypes, constants or grid functions get the names kernel_2, kernel_3 and so on."""
    workload = Workload.read(file)
    kernels = {variant.kernel for variant in workload.variants.values()} | workload.omitted.keys()
    for name in only or ():
        if name not in kernels:
            raise ExportError(f"{file} has no kernel named {name!r}. {suggest(name, kernels)}")
    for kernel, why in workload.omitted.items():
        if not only or kernel in only:
            raise ExportError(
                f"{kernel} cannot be exported: it was not recorded, because {why}. Name the others to export."
            )
    stems = _function_names(sorted(only or kernels), bundle)
    programs, rebuilder = Programs(workload.programs), _Rebuilder()
    named: dict[str, list[Source]] = {}
    kinds: dict[str, object] = {}
    grids: dict[str, object] = {}
    for variant in workload.variants.values():
        # The launches of an opaque tuner are recorded as variants too.
        if variant.obstacle == OPAQUE or (only and variant.kernel not in only):
            continue
        try:
            source = rebuilder.source(programs.replay(variant))
            kind = variant.kernel, variant.code, signature_of(source)
        except Exception as error:
            why = f"it cannot be rebuilt from {file}: {summarize(error)}"
            why = str(error) if isinstance(error, FerruleError) else why
            raise ExportError(f"{variant.kernel} cannot be exported: {why.rstrip('.')}.") from error
        name, number = stems[variant.kernel], 1
        formula = source.formula  # a table, which has none, can share a name with any
        while kinds.setdefault(name, kind) != kind or (formula and grids.setdefault(name, formula) != formula):
            name = f"{stems[variant.kernel]}_{(number := number + 1)}"
        named.setdefault(name, []).append(source)
    if not named:
        raise ExportError(f"{file} has no launches, so there is nothing to export.")
    return named
