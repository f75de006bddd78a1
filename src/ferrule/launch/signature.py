"""A kernel's parameters, as the native launcher and the error messages need them."""

import inspect
from typing import Any

from ferrule.errors import ArgumentError, suggest
from ferrule.triton_api import JITFunction
from ferrule.triton_api.guards import MISSING

# In the order of `enum Kind` in csrc/native.h.
_KINDS = ["", "constexpr", "*", "u1", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"]
_KINDS += ["fp16", "bf16", "fp32", "fp64", "unsupported"]
_KEEP_ONE = 0x80
INFERRED, CONSTEXPR, SIZE = map(_KINDS.index, ("", "constexpr", "i64"))


def _kind(parameter: Any, declared: inspect.Parameter) -> int:
    name = "constexpr" if parameter.is_constexpr else parameter.annotation_type
    name = "*" if name.startswith("*") else name
    if name not in _KINDS or declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
        name = "unsupported"
    return _KINDS.index(name) | (_KEEP_ONE if parameter.do_not_specialize else 0)


def native_signature(fn: JITFunction) -> tuple[tuple[str, ...], dict[str, int], bytes, tuple[Any, ...], int]:
    """Names, their positions, kinds, defaults, and how many may be passed by position."""
    declared = list(fn.signature.parameters.values())
    return (
        tuple(p.name for p in declared),
        {p.name: position for position, p in enumerate(declared)},
        bytes(_kind(*pair) for pair in zip(fn.params, declared, strict=True)),
        tuple(MISSING if p.default is p.empty else p.default for p in declared),
        sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in declared),
    )


def bind(fn: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], *, partial: bool = False) -> dict[str, Any]:
    """Every parameter's value by name, in the order of declaration. Launch options are left out."""
    declared = fn.signature.parameters
    bound = {}
    remaining = list(reversed(args))
    for name, parameter in declared.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            bound[name], remaining = tuple(reversed(remaining)), []
        elif remaining and parameter.kind is not parameter.KEYWORD_ONLY:
            if name in kwargs:
                raise ArgumentError(
                    f"{fn.__name__} got multiple values for argument {name!r}: one by position, and one by keyword "
                    "or from a config or heuristic. Pass it once."
                )
            bound[name] = remaining.pop()
        elif name in kwargs or parameter.default is not parameter.empty:
            bound[name] = kwargs.get(name, parameter.default)
    if remaining:
        raise ArgumentError(
            f"{fn.__name__} takes {len(args) - len(remaining)} positional arguments ({', '.join(declared)}), "
            f"but got {len(args)}."
        )
    if len(bound) < len(declared) and not partial:
        missing = ", ".join(repr(name) for name in declared if name not in bound)
        raise ArgumentError(f"{fn.__name__} is missing the argument {missing}. Pass it by position or by keyword.")
    return bound


def check_keywords(fn: JITFunction, kwargs: dict[str, Any], options: set[str]) -> None:
    for name in kwargs:
        if name not in fn.signature.parameters and name not in options:
            advice = suggest(name, [*fn.arg_names, "num_warps", "num_stages"])
            raise UnknownArgumentError(f"{fn.__name__} has no argument or launch option {name!r}. {advice}")


class UnknownArgumentError(ArgumentError, KeyError):
    """Triton raises KeyError here."""

    __str__ = ArgumentError.__str__
