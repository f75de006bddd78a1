"""Users' own score and mask functions, as mods of the kernels."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ferrule.errors import ArgumentError, OperandError
from ferrule.op import registry
from ferrule.triton_api import JITFunction

MOST_ARGUMENTS = 4
NO_ARGUMENTS = (None,) * MOST_ARGUMENTS
ARGUMENT_NAMES = tuple(f"variant_args[{at}]" for at in range(MOST_ARGUMENTS))
_LN_2 = tl.constexpr(math.log(2))
_INDICES = "request, head, position, key"


@triton.jit
def _indices(block: tl.tuple, context: tl.tuple) -> tl.tuple:
    """A tile's padding repeats the request's last position, so a function that loads by these stays in bounds."""
    work, rows, last = context.work, context.rows, context.work.key_count - 1
    heads, positions = rows.q_heads.to(tl.int32)[:, None], tl.minimum(rows.positions, last)[:, None]
    return work.request, heads, positions, tl.minimum(block.keys, last)


def _score_hook(function: JITFunction) -> JITFunction:
    @triton.jit
    def users_score(scores: tl.tensor, block: tl.tuple, context: tl.tuple, args: tl.tuple) -> tl.tensor:
        request, head, position, key = _indices(block, context)
        changed = function(scores * _LN_2, request, head, position, key, *args)
        return tl.broadcast(changed.to(tl.float32), scores)[0] * (1 / _LN_2)

    return users_score


def _mask_hook(function: JITFunction) -> JITFunction:
    @triton.jit
    def users_mask(block: tl.tuple, context: tl.tuple, args: tl.tuple) -> tl.tensor:
        request, head, position, key = _indices(block, context)
        return function(request, head, position, key, *args) != 0

    return users_mask


def _extra_arguments(name: str, function: Any, leading: str) -> int:
    if not isinstance(function, JITFunction):
        raise ArgumentError(f"CustomVariant: {name} must be a @triton.jit function, not {function!r}.")
    extra = len(function.arg_names) - len(leading.split())
    if not 0 <= extra <= MOST_ARGUMENTS:
        raise ArgumentError(
            f"CustomVariant: {name} must take ({leading}) and up to {MOST_ARGUMENTS} more arguments, "
            f"but takes ({', '.join(function.arg_names)})."
        )
    return extra


class CustomVariant:
    """A score function, a mask function or both, for the option `variant`. Make it once, not for each call.

    Both are elementwise jit functions. `score_mod(score, request, head, position, key, *variant_args)` returns the new
    score, and `mask_mod(request, head, position, key, *variant_args)` whether the query at `position` sees the key.
    """

    name, backward = "attention.CustomVariant", None

    def __init__(self, score_mod: JITFunction | None = None, mask_mod: JITFunction | None = None) -> None:
        mods = {"score_mod": (score_mod, f"score, {_INDICES}"), "mask_mod": (mask_mod, _INDICES)}
        given = {name: mod for name, mod in mods.items() if mod[0] is not None}
        counts = {_extra_arguments(name, *mod) for name, mod in given.items()}
        if len(counts) != 1:
            raise ArgumentError("CustomVariant needs a score_mod, a mask_mod, or both with the same variant_args.")
        self.argument_count = counts.pop()
        self.score_hook = None if score_mod is None else _score_hook(score_mod)
        self.mask_hook = None if mask_mod is None else _mask_hook(mask_mod)
        # Options and traced graphs hold this name, as they hold an operator's.
        self.handle = registry.register_users([function for function, _ in given.values()], self)  # type: ignore[arg-type]


def handle_of(variant: Any) -> str:
    if variant is not None and not isinstance(variant, CustomVariant):
        raise ArgumentError(f"variant must be an attention.CustomVariant, not {variant!r}.")
    return "" if variant is None else variant.handle


def find_variant(handle: str) -> CustomVariant:
    found: CustomVariant = registry.find(handle)
    return found


def spread_arguments(variant_args: Any) -> tuple[Any, ...]:
    """As a fixed number of operands, with None for those that are not used."""
    if not isinstance(variant_args, tuple | list) or len(variant_args) > MOST_ARGUMENTS:
        raise ArgumentError(f"variant_args must be a tuple of up to {MOST_ARGUMENTS} tensors and numbers.")
    return (*variant_args, *NO_ARGUMENTS[len(variant_args) :])


def check_arguments(handle: str, spread: tuple[Any, ...], device: torch.device) -> None:
    count = find_variant(handle).argument_count if handle else 0
    if [each is not None for each in spread] != [at < count for at in range(MOST_ARGUMENTS)]:
        taken = f"the variant's functions take {count}" if handle else "there is no variant"
        raise ArgumentError(f"There are {sum(each is not None for each in spread)} variant_args, but {taken}.")
    for at, each in enumerate(spread[:count]):
        if not isinstance(each, torch.Tensor | int | float | torch.SymInt | torch.SymFloat):
            raise ArgumentError(f"variant_args[{at}] must be a tensor or a number, not a {type(each).__name__}.")
        if isinstance(each, torch.Tensor) and (each.device != device or not each.is_contiguous()):
            raise OperandError(f"variant_args[{at}] becomes a pointer, so it must be contiguous and on {device}.")
