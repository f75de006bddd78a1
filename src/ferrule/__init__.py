"""A runtime for Triton kernels. Only the names in `__all__` and the modules in `_MODULES` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from ferrule.errors import FerruleError
from ferrule.settings import settings

if TYPE_CHECKING:
    from ferrule import attention as attention
    from ferrule import compat as compat
    from ferrule import math as math
    from ferrule import ops as ops
    from ferrule import quant as quant
    from ferrule import sampling as sampling
    from ferrule.backends.dispatcher import dispatch
    from ferrule.bundles.examples import Example
    from ferrule.bundles.exporting import export
    from ferrule.bundles.loading import load_bundle
    from ferrule.codegen.pointwise import pointwise
    from ferrule.codegen.reduction import reduction, scan
    from ferrule.experts.layer import moe
    from ferrule.experts.router import moe_route
    from ferrule.fusion.fused import fuse
    from ferrule.gemm.function import matmul
    from ferrule.hardware.properties import device
    from ferrule.kernel.async_compile import compile_async
    from ferrule.kernel.decorators import autotune, heuristics, jit
    from ferrule.kernel.patching import patch
    from ferrule.models.accelerating import accelerate
    from ferrule.models.pretrained import from_pretrained
    from ferrule.op.buffers import StridedBuffer
    from ferrule.routing.switch import enable
    from ferrule.triton_api import Config
    from ferrule.triton_api.host_math import cdiv, next_power_of_2
    from ferrule.tune.buckets import register_strategy
    from ferrule.tune.policies import register_policy
    from ferrule.tune.space import Space
    from ferrule.workloads.warming import warm

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Example",
    "FerruleError",
    "Space",
    "StridedBuffer",
    "accelerate",
    "autotune",
    "cdiv",
    "compile_async",
    "device",
    "dispatch",
    "enable",
    "export",
    "from_pretrained",
    "fuse",
    "heuristics",
    "jit",
    "load_bundle",
    "matmul",
    "moe",
    "moe_route",
    "next_power_of_2",
    "patch",
    "pointwise",
    "reduction",
    "register_policy",
    "register_strategy",
    "scan",
    "settings",
    "warm",
]

_MODULES = ("attention", "compat", "math", "ops", "quant", "sampling")
# Imported on first use, so that compile workers and `ferrule --help` do not pay for torch.
_HOMES = {
    "Config": "triton_api",
    "Example": "bundles.examples",
    "Space": "tune.space",
    "StridedBuffer": "op.buffers",
    "accelerate": "models.accelerating",
    "autotune": "kernel.decorators",
    "cdiv": "triton_api.host_math",
    "compile_async": "kernel.async_compile",
    "device": "hardware.properties",
    "dispatch": "backends.dispatcher",
    "enable": "routing.switch",
    "export": "bundles.exporting",
    "from_pretrained": "models.pretrained",
    "fuse": "fusion.fused",
    "heuristics": "kernel.decorators",
    "jit": "kernel.decorators",
    "load_bundle": "bundles.loading",
    "matmul": "gemm.function",
    "moe": "experts.layer",
    "moe_route": "experts.router",
    "next_power_of_2": "triton_api.host_math",
    "patch": "kernel.patching",
    "pointwise": "codegen.pointwise",
    "reduction": "codegen.reduction",
    "register_policy": "tune.policies",
    "register_strategy": "tune.buckets",
    "scan": "codegen.reduction",
    "warm": "workloads.warming",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"ferrule.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"ferrule.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
