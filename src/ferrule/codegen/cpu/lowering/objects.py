"""Compiles a kernel to an object file. Run as a script, it reads a pickled job from standard input."""

import functools
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import halide as hl

from ferrule.codegen.cpu.kernel_specs import KernelSpec
from ferrule.codegen.cpu.lowering.formats import constant
from ferrule.codegen.cpu.lowering.operations import evaluate
from ferrule.codegen.cpu.lowering.pipelines import build
from ferrule.errors import CompileError, SettingError
from ferrule.triton_api.graphs import Graph

_ENTRY = "ferrule_kernel"
# Target features allowed besides the host's instruction sets. They change code generation, and need no hardware.
_OPTIONS = ("enable_llvm_loop_opt", "large_buffers", "strict_float", "no_asserts", "no_bounds_query", "no_neon")


@functools.cache
def resolved_target(setting: str) -> str:
    """The full target string, with `host` expanded to this machine's features."""
    host = hl.get_host_target().to_string()
    known = {"host", *host.split("-"), *_OPTIONS}
    # Check before Halide parses it: a feature such as "cuda" would start a driver, and may abort.
    if foreign := [word for word in setting.split("-") if word not in known and not word.startswith("tune_")]:
        raise SettingError(
            f"The setting cpu_target is {setting!r}, but this machine is {host}, without {foreign[0]}. Try 'host'."
        )
    if not hl.Target.validate_target_string(setting):
        raise SettingError(f"The setting cpu_target is {setting!r}, which Halide does not know. Try 'host'.")
    return str(hl.Target(setting).to_string())


def check(graph: Graph) -> None:
    """Raises UntranslatableError if the graph cannot be lowered."""
    evaluate(graph, lambda name, dtype: constant(0, dtype))


def _autoschedule(pipeline: Any, target: Any, setting: str) -> None:
    name, *flags = setting.split()
    hl.load_plugin(str(next(Path(hl.install_dir()).glob(f"lib*/libautoschedule_{name.lower()}.*"))))
    options = {"parallelism": str(len(os.sched_getaffinity(0))), **dict(flag.split("=", 1) for flag in flags)}
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(name, options))


def write_object(kernel: KernelSpec, target_name: str, path: str) -> None:
    """An autoscheduler may assume a minimum tile size, so its kernel keeps Halide's asserts and can refuse a tile."""
    features = ["StrictFloat", "NoBoundsQuery", *(() if kernel.schedule.autoscheduler else ("NoRuntime", "NoAsserts"))]
    target = hl.Target(target_name)
    target.set_features([getattr(hl.TargetFeature, name) for name in features])
    try:
        pipeline, arguments = build(kernel, target.natural_vector_size(hl.Float(32)))
        if kernel.schedule.autoscheduler:
            target = target.without_feature(hl.TargetFeature.NoAsserts)
            _autoschedule(pipeline, target, kernel.schedule.autoscheduler)
        pipeline.compile_to_object(path, arguments, _ENTRY, target)
    except hl.HalideError as error:
        raise CompileError(f"Halide failed: {' '.join(str(error).split())[:400]}") from None


if __name__ == "__main__":
    write_object(*pickle.load(sys.stdin.buffer))
