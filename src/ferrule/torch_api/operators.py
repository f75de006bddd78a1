"""The dispatcher's schemas and kernels, and the ATen operators that have no public name."""

from collections.abc import Callable
from typing import Any

import torch

schemas_of = torch._C._jit_get_schemas_for_operator
has_kernel = torch._C._dispatch_has_kernel
has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key
OpOverload = torch._ops.OpOverload
DispatchKey = torch._C.DispatchKey
DispatchKeySet = torch._C.DispatchKeySet

assert_async: Callable[..., Any] = torch._assert_async
prelu_kernel: Callable[..., Any] = torch.ops.aten._prelu_kernel


def schema_of(op: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = op._schema
    return schema


def call_composite(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike a boxed call, this releases the GIL. Copies are composites, and one may wait long for the GPU."""
    with torch._C.DisableTorchFunction():
        return op._op_dk(key, *args, **kwargs)


def unregister(library: torch.library.Library) -> None:
    library._destroy()
