"""Binds a dispatched call's arguments, flattens them, and passes them to checks.

Dynamo traces `bind`, `leaves`, `records_gradients`, `place_of` and `Callback.ask`, so they keep to plain Python.
"""

import dataclasses
import enum
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import torch

from ferrule.errors import ArgumentError, SettingError, suggest
from ferrule.hardware.properties import Properties
from ferrule.triton_api.code import MAX_NESTING

SCALARS = (type(None), bool, int, float, str)
# Immutable types whose instances are equal only to themselves.
SINGLETONS = (torch.dtype, torch.layout, torch.memory_format, enum.Enum, type)
_P = inspect.Parameter


def signature_of(owner: str, role: str, function: Any) -> inspect.Signature:
    if not callable(function):
        raise SettingError(f"{owner}: {role} must be a function, not {function!r}.")
    try:
        return inspect.signature(function)
    except ValueError:
        raise SettingError(f"{owner}: {role} has no signature. Wrap {function!r} in a lambda.") from None


class Parameters:
    """A declaration's parameters. Unlike `inspect`, this binds in a microsecond or two."""

    def __init__(self, owner: str, signature: inspect.Signature) -> None:
        every = signature.parameters.values()
        self.owner, self.names = owner, tuple(signature.parameters)
        self.positional = tuple(p.name for p in every if p.kind in (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD))
        self.keywords = tuple(p.name for p in every if p.kind in (_P.POSITIONAL_OR_KEYWORD, _P.KEYWORD_ONLY))
        self.defaults = {p.name: p.default for p in every if p.default is not p.empty}
        self.more_args = next((p.name for p in every if p.kind is _P.VAR_POSITIONAL), None)
        self.more_kwargs = next((p.name for p in every if p.kind is _P.VAR_KEYWORD), None)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value, in the order of the declaration."""
        count = len(self.positional)
        given = {self.positional[at]: value for at, value in enumerate(args[:count])}
        if self.more_args:
            given[self.more_args] = args[count:]
        elif len(args) > count:
            raise ArgumentError(f"{self.owner} takes {count} arguments by position, but was given {len(args)}.")
        others = {}
        for name, value in kwargs.items():
            if name in self.keywords:
                if name in given:
                    raise ArgumentError(f"{self.owner} was given {name!r} both by position and by keyword.")
                given[name] = value
            elif self.more_kwargs:
                others[name] = value
            else:
                known = {*self.keywords, "backend", "skip_check"}
                raise ArgumentError(f"{self.owner} takes no keyword {name!r}. {suggest(name, known)}")
        if self.more_kwargs:
            given[self.more_kwargs] = others
        for name in self.names:
            if name not in given and name not in self.defaults:
                raise ArgumentError(f"{self.owner} is missing the argument {name!r}.")
        return {name: given[name] if name in given else self.defaults[name] for name in self.names}

    def select(self, role: str, names: Any) -> tuple[str, ...]:
        """Checks that an option names parameters: one, or a list of them."""
        if not isinstance(names, str | list | tuple | set | frozenset):
            raise SettingError(f"{self.owner}: {role} must be a list of parameters' names, not {names!r}.")
        listed = [names] if isinstance(names, str) else list(names)
        for name in listed:
            if name not in self.names:
                advice = suggest(str(name), self.names)
                raise SettingError(f"{self.owner}: {role} names {name!r}, which is no parameter. {advice}")
        return tuple(name for name in self.names if name in listed)

    def check_implementation(self, role: str, function: Any) -> tuple[str, ...]:
        """Checks that a back end accepts every declared call. Returns the names of the defaults to pass to it."""
        signature = signature_of(self.owner, role, function)
        own = Parameters(self.owner, signature)
        by_position = [*self.positional, *["..."] * bool(self.more_args) * (len(own.positional) + 1)]
        only_by_position = [name for name in self.positional if name not in self.keywords]
        more = ["..."] if self.more_kwargs else []
        try:
            signature.bind(*by_position, **dict.fromkeys([*(n for n in self.keywords if n not in by_position), *more]))
            signature.bind(*only_by_position, **dict.fromkeys(self.keywords))
            if any(a != b and a in self.keywords for a, b in zip(self.positional, own.positional, strict=False)):
                raise TypeError("its parameters are in another order")
        except TypeError as error:
            raise SettingError(
                f"{self.owner}: {role} cannot take every call ({error}). "
                f"Give it the parameters that are declared: {', '.join(self.names)}."
            ) from None
        return tuple(name for name, value in self.defaults.items() if own.defaults.get(name, _P.empty) is not value)


class Callback:
    """A check or a ranking function. It receives only the arguments that it names, so no others affect it."""

    def __init__(self, parameters: Parameters, role: str, function: Callable[..., Any], leading: int = 0) -> None:
        """The function's first `leading` parameters are not arguments of the call."""
        own = Parameters(parameters.owner, signature_of(parameters.owner, role, function))
        if len(own.positional) < leading and not own.more_args:
            raise SettingError(f"{parameters.owner}: {role} must take the list of back ends that fit first.")
        wanted = [name for name in own.names if name not in (*own.positional[:leading], own.more_args, own.more_kwargs)]
        wanted = [name for name in wanted if name in parameters.names or name not in own.defaults]
        named = parameters.select(role, wanted)
        if any(name not in own.keywords for name in named) or (own.more_args and not own.more_kwargs):
            raise SettingError(
                f"{parameters.owner}: {role} is called with keywords. Name the parameters that it reads."
            )
        self.role, self.function = role, function
        self.names = parameters.names if own.more_kwargs else named
        self._spread = parameters.more_kwargs if own.more_kwargs and parameters.more_kwargs not in named else None

    def ask(self, arguments: dict[str, Any], *leading: Any) -> Any:
        named = {name: arguments[name] for name in self.names if name != self._spread}
        return self.function(*leading, **named, **(arguments[self._spread] if self._spread else {}))


def leaves(name: str, value: Any, depth: int = 0) -> list[tuple[str, Any]]:
    """The values inside tuples, lists and dicts, each with a name such as `cache[1]`."""
    if not isinstance(value, (tuple, list, dict)):
        return [(name, value)]
    if depth == MAX_NESTING:
        raise ArgumentError(f"The argument {name.partition('[')[0]!r} is nested more than {depth} levels deep.")
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, item in items for leaf in leaves(f"{name}[{key}]", item, depth + 1)]


def all_leaves(arguments: dict[str, Any]) -> list[tuple[str, Any]]:
    return [leaf for name, value in arguments.items() for leaf in leaves(name, value)]


def records_gradients(arguments: dict[str, Any]) -> bool:
    wanted = [value.requires_grad for _, value in all_leaves(arguments) if isinstance(value, torch.Tensor)]
    return torch.is_grad_enabled() and any(wanted)


def place_of(arguments: dict[str, Any]) -> Any:
    """The call's device, as `ferrule.device` takes it. A GPU wins over the CPU, whose tensors may hold lengths."""
    places = [value.device for _, value in all_leaves(arguments) if isinstance(value, torch.Tensor)]
    for place in places:
        if place.type != "cpu":
            return None if place.type == "meta" else place
    if places:
        return places[0]
    named = arguments.get("device")
    return named if isinstance(named, (torch.device, str, int, Properties)) and str(named) != "meta" else None


def fingerprint(value: Any) -> tuple[Any, ...] | None:
    """A value that, together with its type, identifies an immutable object. None for a mutable object."""
    if isinstance(value, torch.device):
        return value.type, value.index
    if getattr(vars(type(value)).get("__dataclass_params__"), "frozen", False):  # a plain subclass is not frozen
        slots = dataclasses.fields(value) if hasattr(value, "__slots__") else ()
        return *(getattr(value, field.name) for field in slots), getattr(value, "__dict__", None)
    if isinstance(value, frozenset):
        return tuple(value)
    if isinstance(value, numbers.Number | bytes | range):  # NumPy's scalars too
        return (repr(value),)
    return None
