"""Other libraries' spellings for what ferrule does."""

import importlib
from typing import TYPE_CHECKING, Any

from ferrule.compat.flaggems import LibTuner, libentry, libtuner
from ferrule.compat.pointwise_decorator import CodeGenConfig, pointwise_dynamic
from ferrule.compat.requirements import BackendSupportedError, backend_requirement, supported_compute_capability

if TYPE_CHECKING:
    from ferrule.compat import flashinfer as flashinfer

__all__ = [
    "BackendSupportedError",
    "CodeGenConfig",
    "LibTuner",
    "backend_requirement",
    "libentry",
    "libtuner",
    "pointwise_dynamic",
    "supported_compute_capability",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """`flashinfer` is imported on first use, since it loads attention and the operator library."""
        if name != "flashinfer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.flashinfer")
