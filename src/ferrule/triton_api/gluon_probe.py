"""Whether this release's Gluon has what a kernel uses. Its names change between releases."""

import functools
import importlib

from ferrule.errors import summarize


@functools.cache
def gluon_refusal(module: str) -> str:
    """Why the module of a Gluon kernel cannot be imported, or an empty string."""
    try:
        importlib.import_module(module)
    except (ImportError, AttributeError) as error:
        return f"this Triton's Gluon lacks an operation that it uses ({summarize(error)})"
    return ""
