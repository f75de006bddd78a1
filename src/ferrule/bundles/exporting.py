"""`ferrule.export`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ferrule
from ferrule import log, triton_api
from ferrule.bundles import building, cpp_names, cpp_sources, examples, manifest, workloads
from ferrule.bundles.building import Traced
from ferrule.bundles.functions import Function
from ferrule.bundles.parameters import Parameter
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.errors import ExportError, suggest
from ferrule.hardware.runtime import default_device, parse_target, target_name
from ferrule.store.current import current_store
from ferrule.store.shipped import shipped_devices
from ferrule.triton_api import GPUTarget
from ferrule.triton_api.binaries import compiler_build


@dataclass(frozen=True)
class Exported:
    """A summary of the bundle that `ferrule.export` wrote."""

    folder: Path
    functions: tuple[str, ...]  # each with its parameters
    targets: tuple[str, ...]
    binaries: int
    untuned: tuple[str, ...]  # examples with no stored winner, which got a neighbour's or the first config
    limits: tuple[str, ...]  # calls that Python would run, and for which the bundle gives an error


def _targets(given: Any) -> dict[GPUTarget, list[str]]:
    """The targets. The current GPU's comes with its model, and a named one with an empty list."""
    if given is None:
        here = default_device()
        if here.target is None:
            raise ExportError("There is no GPU to export for. Name a target, such as sm_90.")
        found = {here.target: [here.model]}
    else:
        targets = map(parse_target, [given] if isinstance(given, str | GPUTarget) else given)
        found = {each: [] for each in targets}
    if not found:
        raise ExportError("There are no targets. Name one, such as sm_90.")
    for target in found:
        if target.backend != "cuda":
            raise ExportError(f"A bundle runs on the CUDA driver, so {target_name(target)} cannot be a target.")
    return found


def _trace(functions: list[Function], target: GPUTarget, models: list[str], tracers: list[Tracer]) -> list[Traced]:
    """A trace for each model. The first also serves this architecture's GPUs that have no tuning results."""

    def traced_for(model: str) -> Traced:
        tracers.append(Tracer(target, model))
        return building.trace(functions, tracers[-1])

    if models:
        return list(map(traced_for, models))
    compiler = compiler_build(target)
    found = {model: traced_for(model) for model in sorted(current_store().devices(compiler)) or [target_name(target)]}
    shipped = {model for home in tracers[-1].homes for model in shipped_devices(home, compiler)}
    found |= {model: traced_for(model) for model in sorted(shipped - found.keys())}
    ranked = sorted(found.values(), key=lambda each: (not each.tracer.has_winners, len(each.tracer.untuned)))
    return ranked[:1] + [each for each in ranked[1:] if each.tracer.has_winners]


def _chosen(exports: Any, only: Iterable[str] | None, bundle: str) -> dict[str, list[examples.Source]]:
    only = None if only is None else [only] if isinstance(only, str) else list(only)
    if isinstance(exports, str | os.PathLike):
        return workloads.by_name(exports, only, bundle)
    named = examples.by_name(exports)
    for name in only or ():
        if name not in named:
            raise ExportError(f"There is no export named {name!r}. {suggest(name, named)}")
    return {name: given for name, given in named.items() if not only or name in only}


def export_with_progress(
    exports: Any,
    folder: Path,
    targets: Any,
    name: str,
    only: Iterable[str] | None,
    progress: Callable[[int, int], None] | None,
) -> Exported:
    cpp_names.check_name(name, "a bundle", "Give another name.")
    manifest.own_files(folder)
    named, places = _chosen(exports, only, name), _targets(targets)
    cpp_names.check_functions(name, list(named))
    first = next(iter(places))
    functions = [Function(*item, Tracer(first, target_name(first))) for item in named.items()]
    tracers: list[Tracer] = []
    try:
        traced = [each for place in places.items() for each in _trace(functions, *place, tracers)]
        contents, images = building.build(functions, traced, progress)
    finally:
        for tracer in tracers:
            tracer.pause_compiles()
    about = {"name": name, "ferrule": ferrule.__version__, "triton": triton_api.VERSION}
    manifest.write(folder, about | contents, images | cpp_sources.files_of(name, contents))
    described = contents["functions"]
    return Exported(
        folder,
        tuple(f"{each['name']}({', '.join(str(Parameter(**p)) for p in each['parameters'])})" for each in described),
        tuple(each["model"] for each in contents["targets"]),
        len(images),
        tuple(key for each in traced for key in each.tracer.untuned),
        tuple(f"{each['name']}: {limit}" for each in described for limit in each["limits"]),
    )


def export(
    exports: Any,
    folder: str | os.PathLike[str],
    *,
    targets: str | Iterable[str] | None = None,
    name: str = "kernels",
    only: Iterable[str] | None = None,
) -> Exported:
    """Write a bundle that C++ can launch without Python: binaries, a typed header and a CMake package.

    exports  `ferrule.Example`s, alone, in a list or in a dict by name; or the path of a recorded workload
    targets  such as "sm_90", which need not be present; by default the current GPU
    name     of the C++ namespace and the CMake package
    only     the names to export, if not all

    Nothing is tuned here. Winners come from the store.
    """
    exported = export_with_progress(exports, Path(folder), targets, name, only, None)
    for key in exported.untuned:
        log.logger.warning("Exported without a stored winner: %s.", key)
    for limit in exported.limits:
        log.logger.warning("The bundle refuses some calls of %s.", limit.rstrip("."))
    return exported
