"""PyTorch's own side of one overload: what the dispatcher knows of it, and how to call its kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def _has_kernel(name: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


def _call_composite(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike a boxed call, this lets go of the GIL. Copies are of this kind, and one may wait long for the GPU."""
    with torch._C.DisableTorchFunction():
        return op._op_dk(key, *args, **kwargs)


class Overload:
    def __init__(self, name: str) -> None:
        packet, _, variant = name.partition(".")
        self.op = getattr(getattr(torch.ops.aten, packet), variant or "default")
        self.name: str = self.op.name()
        arguments = self.op._schema.arguments
        places = [(each.name if each.kwarg_only else at, each) for at, each in enumerate(arguments)]
        tensors = [(at, each) for at, each in places if str(each.type) in ("Tensor", "Optional[Tensor]")]
        # Where a Python number stands for a tensor.
        self.operands = tuple(at for at, each in tensors if not (each.kwarg_only and each.is_write))
        self.writes = any(each.is_write for each in arguments)
        # Where the dispatcher advances the versions of what is written. For lists it leaves that to the kernel.
        self.versioned = tuple(
            at for at, each in tensors if each.is_write and _has_kernel(self.name, "ADInplaceOrView")
        )

    def can_be_routed(self, key: str) -> bool:
        """A kernel for one that only decomposes would take its gradient away. Its pieces are routed in its place."""
        return self.serving_key(key) is not None

    def serving_key(self, key: str) -> str | None:
        """Where the kernel is registered that serves this key."""
        keys = key, "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"
        return next((each for each in keys if _has_kernel(self.name, each)), None)

    def present_kernel(self, key: str) -> Callable[..., Any]:
        """The one that serves this key now. It takes wrapped numbers, not Python's."""
        serving = getattr(torch._C.DispatchKey, self.serving_key(key) or key)
        if serving.name != key:
            return functools.partial(_call_composite, self.op, serving)
        boxed = torch.library.get_kernel(self.op, key).call_boxed  # routing is about to take that place
        return functools.partial(boxed, torch._C.DispatchKeySet(serving))
