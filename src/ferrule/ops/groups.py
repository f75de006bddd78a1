"""The decorators by which elementwise operators enter the table."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule.ops.kernels import Function, Rules, make_kernel
from ferrule.ops.overloads import Overloads, in_place
from ferrule.ops.table import Entry, register

Decorator = Callable[[Function], Function]


def find(path: str) -> Function:
    """What a name such as "torch.special.entr" stands for."""
    found: Any = functools.reduce(getattr, path.split(".")[1:], torch)
    return found  # type: ignore[no-any-return]


class Group:
    """Operators under one heading of the manual, whose originals are in `module` unless they say otherwise."""

    def __init__(self, title: str, module: str = "torch") -> None:
        self.title, self.module = title, module

    def kernel(self, name: str, promotion: str = "DEFAULT", **rules: Any) -> Decorator:
        """For a scalar function that a `function` of this name calls. The options are those of `Rules`."""
        path = f"{self.module}.{name}"
        return lambda scalar: make_kernel(name, scalar, Rules(promotion, **rules), _on_demand(path))

    def function(
        self,
        *,
        module: str | None = None,
        aten: str | None = None,
        core: Function | None = None,
        aliases: str = "",
        overloads: Mapping[str, Function] | None = None,
        exceptions: Sequence[str] = (),
    ) -> Decorator:
        """For a function with the signature of PyTorch's.

        aten       the name of ATen's operator, if it is another
        core       takes ATen's arguments and `out=`, if the function does not
        overloads  where they cannot be derived from that
        """

        def decorate(function: Function) -> Function:
            name, home, served = function.__name__, module or self.module, core or function
            packet = aten or ("special_" * (home == "torch.special") + name)
            updates = torch._C._jit_get_schemas_for_operator(f"aten::{packet}_")
            update = in_place(f"{name}_", served) if updates else None
            kernels = overloads or Overloads(packet, served, update)
            register(Entry(name, self.title, f"{home}.{name}", function, kernels, exceptions, update, aliases.split()))
            return function

        return decorate

    def operator(self, promotion: str = "DEFAULT", **options: Any) -> Decorator:
        """For a scalar function that is the whole operator. It takes the options of both `kernel` and `function`."""
        listing = {key: options.pop(key) for key in set(options) - set(Rules.__annotations__)}

        def decorate(scalar: Function) -> Function:
            path = f"{listing.get('module', self.module)}.{scalar.__name__}"
            kernel = make_kernel(scalar.__name__, scalar, Rules(promotion, **options), _on_demand(path))
            return self.function(**listing)(kernel)

        return decorate


def _on_demand(path: str) -> Function:
    return lambda *args, **kwargs: find(path)(*args, **kwargs)
