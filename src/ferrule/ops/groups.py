"""The decorators by which elementwise operators enter the table."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule.ops.elementwise import Function, Rules, make_kernel
from ferrule.ops.overloads import Overloads, in_place
from ferrule.ops.table import Entry, register
from ferrule.torch_api.operators import schemas_of

Decorator = Callable[[Function], Function]


def find(path: str) -> Function:
    """The object that a name such as "torch.special.entr" refers to."""
    found: Any = functools.reduce(getattr, path.split(".")[1:], torch)
    return found  # type: ignore[no-any-return]


class Group:
    """The operators under one heading of the manual. By default PyTorch's originals are in `module`."""

    def __init__(self, title: str, module: str = "torch") -> None:
        self.title, self.module = title, module

    def kernel(self, name: str, promotion: str = "DEFAULT", **rules: Any) -> Decorator:
        """Decorates a scalar function that the `function` of this name calls. The options are those of `Rules`."""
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
        """Registers a function that has the signature of PyTorch's.

        aten       the name of ATen's operator, if it differs
        core       takes ATen's arguments and `out=`, if the function does not
        overloads  ATen's overloads, if they cannot be derived from the function
        """

        def decorate(function: Function) -> Function:
            name, home, served = function.__name__, module or self.module, core or function
            packet = aten or ("special_" * (home == "torch.special") + name)
            updates = schemas_of(f"aten::{packet}_")
            update = in_place(f"{name}_", served) if updates else None
            kernels = overloads or Overloads(packet, served, update)
            register(Entry(name, self.title, f"{home}.{name}", function, kernels, exceptions, update, aliases.split()))
            return function

        return decorate

    def operator(self, promotion: str = "DEFAULT", **options: Any) -> Decorator:
        """Decorates a scalar function that is the whole operator. Takes the options of `kernel` and `function`."""
        listing = {key: options.pop(key) for key in set(options) - set(Rules.__annotations__)}

        def decorate(scalar: Function) -> Function:
            path = f"{listing.get('module', self.module)}.{scalar.__name__}"
            kernel = make_kernel(scalar.__name__, scalar, Rules(promotion, **options), _on_demand(path))
            return self.function(**listing)(kernel)

        return decorate


def _on_demand(path: str) -> Function:
    return lambda *args, **kwargs: find(path)(*args, **kwargs)
