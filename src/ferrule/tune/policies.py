"""Policies decide which configs are tried. The final race and the verification follow any of them."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import SettingError, suggest
from ferrule.triton_api import Config
from ferrule.triton_api.code import describe
from ferrule.tune.guided import guided, initial_design
from ferrule.tune.lattice import bulkiest_first, coordinates
from ferrule.tune.search import Search

PolicyFunction = Callable[..., Config | None]
# Given the configs, the seeds and the number of workers: the configs that a policy compiles whatever the timings.
Opening = Callable[[list[Config], list[Config], int], list[Config]]

# A move must gain more than a brief timing's noise.
_WORTH_A_MOVE = 0.99


def race(search: Search) -> None:
    """Try every config."""
    search.measure(search.configs)


def _race_opening(configs: list[Config], seeds: list[Config], width: int) -> list[Config]:
    return bulkiest_first(configs)[: 2 * width]


def descent(search: Search, *, radius: int = 1, joint: bool = True) -> None:
    """From the nearest winner, move one parameter up to `radius` steps while that helps; when stuck, two at once."""
    if type(radius) is not int or radius < 1:
        raise SettingError(f"The descent policy's radius must be a whole number of at least 1, not {radius!r}.")
    configs, points = search.configs, coordinates(search.configs)
    rows = {id(config): row for row, config in enumerate(configs)}
    here = rows[id(search.seeds[0])] if search.seeds else 0
    moved = 1
    while moved <= (2 if joint else 1):
        offsets = np.abs(points - points[here])
        near = np.flatnonzero(((offsets > 0).sum(axis=1) <= moved) & (offsets.max(axis=1, initial=0) <= radius))
        times = dict(zip(near.tolist(), search.measure(configs[row] for row in near), strict=True))
        best = min(times, key=times.__getitem__)
        if times[best] < times[here] * _WORTH_A_MOVE:
            here, moved = best, 1
        elif times[best] == math.inf and (untried := [row for row, c in enumerate(configs) if search.time(c) is None]):
            here = min(untried, key=lambda row: offsets[row].sum())  # nothing around here runs
        else:
            moved += 1


@dataclass(frozen=True)
class Policy:
    name: str  # a stored winner is searched for again when this changes
    run: PolicyFunction
    opening: Opening | None = None


_policies: dict[str, PolicyFunction] = {"race": race, "descent": descent, "guided": guided}
_BUILT_IN = tuple(_policies)
_OPENINGS: dict[str, Opening] = {"race": _race_opening, "guided": initial_design}


def built_in_name(function: PolicyFunction) -> str | None:
    return next((name for name in _BUILT_IN if _policies[name] is function), None)


def register_policy(name: str, policy: PolicyFunction | None = None) -> Any:
    """Register a search policy for `policy=`. Also a decorator.

    The policy is called with a `Search`. It returns the winner, or None to let the fastest measured config win.
    """
    if not isinstance(name, str) or name in _BUILT_IN:
        raise SettingError(f"A policy needs a name of its own, not {name!r}. Built in: {', '.join(_BUILT_IN)}.")
    if policy is None:
        return lambda function: register_policy(name, function)
    if not callable(policy):
        raise SettingError(f"The policy {name!r} must be a function of one search, not {policy!r}.")
    _policies[name] = policy
    return policy


def resolve_policy(policy: Any, kernel: str) -> Policy:
    """The policy for a name, a function, or a pair of either and a dict of options."""
    if isinstance(policy, Policy):
        return policy
    choice, options = policy if isinstance(policy, tuple) and len(policy) == 2 else (policy, {})
    if not callable(choice) and (not isinstance(choice, str) or choice not in _policies):
        raise SettingError(f"{kernel}: {choice!r} is not a policy. {suggest(str(choice), _policies)}")
    function = choice if callable(choice) else _policies[choice]
    try:
        inspect.signature(function).bind(None, **options)
    except TypeError as error:
        raise SettingError(f"{kernel}: the policy {choice!r} cannot be called with {options!r}: {error}.") from None
    name = choice if choice in _BUILT_IN else describe(getattr(function, "func", function))
    return Policy(f"{name}{describe(options)}", functools.partial(function, **options), _OPENINGS.get(name))
