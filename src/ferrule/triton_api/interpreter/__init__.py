"""Runs a Triton kernel on CPU tensors.

The compiler's front end visits the kernel's source once per program, against a builder that computes with numpy.
Nothing in Triton or in the kernel's module is modified, so other threads may compile or interpret meanwhile.
"""

import itertools
from typing import Any

import numpy as np
import triton.language as tl
from triton import knobs
from triton.runtime.jit import JITFunction

from ferrule.triton_api.interpreter.builder import Builder
from ferrule.triton_api.interpreter.faults import Fault, Unsupported, explain
from ferrule.triton_api.interpreter.frame import Frame, Scopes
from ferrule.triton_api.interpreter.kernel_values import convert
from ferrule.triton_api.interpreter.semantic import Semantic

__all__ = ["interpret"]


def interpret(
    fn: JITFunction, arguments: dict[str, Any], grid: tuple[int, int, int], options: dict[str, Any] | None = None
) -> None:
    """Run every program of the grid in turn. `arguments` holds each parameter by name. Failures are LaunchErrors."""
    try:
        if not isinstance(tl.sum, JITFunction):
            raise Fault("TRITON_INTERPRET has replaced Triton's library. Unset it: CPU tensors do not need it.")
        if fn.is_gluon():
            raise Unsupported("a Gluon kernel")
        options = options or {}
        debug = bool(options.get("debug", fn.debug) or knobs.runtime.debug)
        builder = Builder(debug, options.get("sanitize_overflow", True))
        builder.set_grid_dim(*grid)
        semantic = Semantic(builder)
        scopes: Scopes = {}
        # A GPU overflows and divides by zero in silence, and often does so in lanes that are masked later.
        with np.errstate(all="ignore"):
            values = convert(fn, arguments, semantic)
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                builder.set_grid_idx(x, y, z)
                Frame(fn, dict(values), semantic, scopes).run()
    except Exception as error:
        raise explain(fn.__name__, error) from error
