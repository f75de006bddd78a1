"""The only package that touches Triton. It supports 3.6 to 3.9 by probing for features, never by version number."""

from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITCallable, JITFunction, KernelInterface, MockTensor, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

__all__ = [
    "STOCK_BENCH",
    "STOCK_GETITEM",
    "STOCK_HEURISTICS_RUN",
    "STOCK_JIT_RUN",
    "STOCK_PRUNE",
    "STOCK_TUNER_RUN",
    "VERSION",
    "Autotuner",
    "CompilationError",
    "CompileTimeAssertionFailure",
    "CompiledKernel",
    "Config",
    "GPUTarget",
    "Heuristics",
    "JITCallable",
    "JITFunction",
    "KernelInterface",
    "MockTensor",
    "OutOfResources",
    "TensorDescriptor",
    "TensorWrapper",
    "is_stock",
    "knobs",
    "stock_jit",
]

VERSION: str = triton.__version__


def is_stock(method: Any) -> bool:
    """Whether this is Triton's own function, and not one that a program has put in its place."""
    return str(getattr(method, "__globals__", {}).get("__name__")).startswith("triton.")


def _if_stock(method: Any) -> Any:
    """The method if it is Triton's. For one patched before ferrule's import, an object that equals nothing."""
    return method if is_stock(method) else object()


# Taken before ferrule.patch() can replace them.
stock_jit = triton.jit
STOCK_GETITEM = KernelInterface.__getitem__
STOCK_JIT_RUN = _if_stock(JITFunction.run)
STOCK_HEURISTICS_RUN = Heuristics.run
STOCK_TUNER_RUN = _if_stock(Autotuner.run)
STOCK_BENCH = _if_stock(Autotuner._bench)
STOCK_PRUNE = Autotuner.prune_configs
