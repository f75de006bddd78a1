"""PyTorch's side of one overload: its schema and registrations in the dispatcher, and how to call its kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ferrule.torch_api.operators import DispatchKey, DispatchKeySet, call_composite, has_kernel_for, schema_of


class Overload:
    def __init__(self, name: str) -> None:
        packet, _, variant = name.partition(".")
        self.op = getattr(getattr(torch.ops.aten, packet), variant or "default")
        self.name: str = self.op.name()
        arguments = schema_of(self.op).arguments
        places = [(each.name if each.kwarg_only else at, each) for at, each in enumerate(arguments)]
        tensors = [(at, each) for at, each in places if str(each.type) in ("Tensor", "Optional[Tensor]")]
        # The positions and keywords at which a Python number may stand for a tensor.
        self.operands = tuple(at for at, each in tensors if not (each.kwarg_only and each.is_write))
        self.writes = any(each.is_write for each in arguments)
        # The written tensors whose versions the dispatcher advances. For lists it leaves that to the kernel.
        self.versioned = tuple(
            at for at, each in tensors if each.is_write and has_kernel_for(self.name, "ADInplaceOrView")
        )

    def can_be_routed(self, key: str) -> bool:
        """False for a composite, which would lose its gradient. The operators that it decomposes into are routed."""
        return self.serving_key(key) is not None

    def serving_key(self, key: str) -> str | None:
        """The dispatch key whose kernel serves `key`, or None."""
        keys = key, "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"
        return next((each for each in keys if has_kernel_for(self.name, each)), None)

    def present_kernel(self, key: str) -> Callable[..., Any]:
        """The kernel that serves `key` now. It takes wrapped numbers, not Python's."""
        serving = getattr(DispatchKey, self.serving_key(key) or key)
        if serving.name != key:
            return functools.partial(call_composite, self.op, serving)
        boxed = torch.library.get_kernel(self.op, key).call_boxed  # routing is about to replace it
        return functools.partial(boxed, DispatchKeySet(serving))
