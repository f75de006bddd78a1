"""What engines use of FlashInfer's wrappers beyond `plan` and `run`: private state, and the older methods."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ferrule.attention.backend_choice import read_backend
from ferrule.attention.wrapper import Wrapper
from ferrule.errors import ArgumentError

# The options that `forward` may change, each with its default. `sm_scale` needs no new plan, and is not among them.
_FORWARDED = {
    "causal": False,
    "pos_encoding_mode": "NONE",
    "window_left": -1,
    "logits_soft_cap": None,
    "rope_scale": None,
    "rope_theta": None,
}


def _changed(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `forward`'s options that are not at their defaults. A cap of 0 is none."""
    given = {**options, "logits_soft_cap": options.get("logits_soft_cap") or None}
    return {name: given[name] for name, default in _FORWARDED.items() if given.get(name, default) != default}


def by_keyword(order: str, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """`options`, and `args` under the names that `order` lists."""
    names = order.split()
    if len(args) > len(names):
        raise ArgumentError(f"There are too many positional arguments. Pass those after {names[-1]} by keyword.")
    given = dict(zip(names, args, strict=False))
    if twice := [name for name in given if name in options]:
        raise ArgumentError(f"{twice[0]} was passed both by position and by keyword.")
    return given | options


def remembering(plan: Callable[..., None], required: int, order: str) -> Callable[..., None]:
    """A wrapper's `plan`, which keeps its arguments for `forward`. `order` names those after the `required` ones."""

    @functools.wraps(plan)
    def remember(self: "EngineFacing", /, *args: Any, **options: Any) -> None:
        if len(args) > required:
            args, options = args[:required], by_keyword(order, args[required:], options)
        plan(self, *args, **options)
        self._planning = args, options

    return remember


class EngineFacing(Wrapper):
    """Goes before one of ferrule's wrappers among the bases."""

    plan: Callable[..., None]
    _one_binary = True  # A compile or a tuning for a new class of batch would hold up an engine's requests for seconds.
    _forward_order: str  # the names of `forward`'s positional arguments
    _planning: tuple[tuple[Any, ...], dict[str, Any]] = (), {}  # the latest plan's arguments
    _int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device="cpu")  # Engines share it. ferrule needs none.

    @property
    def _backend(self) -> str:
        return self._backend_name

    @_backend.setter
    def _backend(self, name: str) -> None:
        self._backend_name = read_backend(name)

    _window_left = property(lambda self: self._planned().problem.window)
    _sm_scale = property(lambda self: self._planned().problem.sm_scale)
    _logits_soft_cap = property(lambda self: self._planned().problem.cap)
    _causal = property(lambda self: self._planned().problem.mask == "causal")

    def forward(self, *given: Any, **options: Any) -> Any:
        """`run`, with options that replace the plan's. If they differ from the plan's, it plans again."""
        options = by_keyword(self._forward_order, given, options)
        (args, planned), problem, sm_scale = self._planning, self._planned().problem, options.pop("sm_scale", None)
        if (wanted := _changed(options)) != _changed(planned):
            self.plan(*args, **{name: value for name, value in planned.items() if name not in _FORWARDED}, **wanted)
        others = {name: value for name, value in options.items() if name not in _FORWARDED}
        ratio = (problem.head_dim**-0.5 if sm_scale is None else sm_scale) / problem.sm_scale
        q_scale = others.pop("q_scale", None)
        return self.run(q_scale=ratio if q_scale is None else ratio * q_scale, **others)

    def forward_return_lse(self, *given: Any, **options: Any) -> Any:
        return self.forward(*given, return_lse=True, **options)

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer: a plan holds until the next."""
