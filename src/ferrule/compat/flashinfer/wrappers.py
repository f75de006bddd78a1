"""What engines use of FlashInfer's wrappers beyond `plan` and `run`: private state, and the older methods."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ferrule.attention.backend_choice import ALIASES, read_backend
from ferrule.attention.plan_sizing import Request
from ferrule.attention.plan_table import pages_at
from ferrule.attention.problem import Problem, read_problem
from ferrule.attention.tensor_checks import integers
from ferrule.attention.wrapper import PlanArguments, Wrapper
from ferrule.errors import ArgumentError
from ferrule.op.torch_states import untraced
from ferrule.torch_api.operators import assert_async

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


def _others(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _FORWARDED}


def _with_options(request: Request, changed: dict[str, Any]) -> Problem:
    """The request's problem, with the options of `forward` in place of its own."""
    old, options = request.problem, _FORWARDED | changed
    is_causal, is_decode = options.pop("causal"), request.fixed_rows is not None
    if is_causal and is_decode:
        raise ArgumentError("A decode wrapper has no option 'causal'.")
    mask = old.mask if is_decode or old.mask in ("custom", "items") else "causal" if is_causal else "none"
    options |= {"q_data_type": old.q_dtype, "kv_data_type": old.kv_dtype, "o_data_type": old.out_dtype}
    sizes = (old.q_heads, old.kv_heads), (old.head_dim, old.value_dim), old.page_size
    return read_problem(*sizes, old.layout, mask, options)._replace(sm_scale=old.sm_scale, variant=old.variant)


def by_keyword(order: str, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """`options`, and `args` under the names that `order` lists."""
    names = order.split()
    if len(args) > len(names):
        raise ArgumentError(f"There are too many positional arguments. Pass those after {names[-1]} by keyword.")
    given = dict(zip(names, args, strict=False))
    if twice := [name for name in given if name in options]:
        raise ArgumentError(f"{twice[0]} was passed both by position and by keyword.")
    return given | options


def engine_plan(native: Callable[..., None], order: str, page_ids: str = "") -> Callable[..., None]:
    """ferrule's `plan` with FlashInfer's positional `order`. `page_ids` names the argument that has them."""

    @functools.wraps(native)
    @untraced
    def plan(self: "EngineFacing", /, *args: Any, **options: Any) -> None:
        options = by_keyword(order, args, options) if args else options
        if self._forwarded is not None:
            options = _others(options) | self._forwarded
        pages, ids = self._graphs.captured_cache if self._graphs else math.inf, options.get(page_ids)
        if pages < math.inf and isinstance(ids, torch.Tensor) and ids.device == self.device:
            _plan_without_waiting(self, options, page_ids, min(pages, options.get("num_pages") or pages))
        else:
            native(self, **options)
        self._planning = options

    return plan


def _plan_without_waiting(wrapper: Any, options: dict[str, Any], name: str, pages: Any) -> None:
    """Once a capture has shown the cache's size, page ids on the GPU are checked there, by an assertion.

    ferrule's own wrappers read their range, and that wait would keep an engine from preparing a step during the last.
    """
    ids = integers(name, options[name])
    arguments = wrapper._read(**options | {name: np.zeros(len(ids), np.int8)})  # checks all but the ids
    starts = arguments.copied["kv_indptr"]
    used = ids[starts[0] : starts[-1]]
    assert_async((used.clamp(0, pages - 1) == used).all(), f"a page id in {name} is outside the captured cache")
    batch = arguments.request.batch._replace(page_ids=ids[: starts[-1]], pages_needed=pages)
    wrapper._adopt(arguments._replace(request=arguments.request._replace(batch=batch)))


def graph_buffer(role: str) -> Any:
    """A property for one of the constructor's buffers, which is None outside graph mode."""
    return property(lambda self: self._graphs and self._graphs.buffers[role][1])


def _planned_option(name: str, read: Callable[[Problem], Any]) -> Any:
    """An engine's own `plan` sets these. A graph would not follow another value."""

    def get(self: Wrapper) -> Any:
        return read(self._planned().problem)

    def confirm(self: Wrapper, value: Any) -> None:
        if value != get(self):
            raise ArgumentError(f"_{name} cannot be set to {value}, as the plan has {get(self)}. Pass it to plan().")

    return property(get, confirm)


class EngineFacing(Wrapper):
    """Goes before one of ferrule's wrappers among the bases."""

    plan: Callable[..., None]
    _one_binary = True  # A compile or a tuning for a new class of batch would hold up an engine's requests for seconds.
    _planning: dict[str, Any]  # the latest plan's arguments
    _forwarded: dict[str, Any] | None = None  # in graph mode, the options of `forward` that every plan takes
    # Engines share these and pass them back. ferrule needs neither.
    _int_workspace_buffer = _pin_memory_int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
    _float_workspace_buffer = property(lambda self: self._workspace)

    @property
    def _backend(self) -> str:
        return next((theirs for theirs, ours in ALIASES.items() if ours == self._backend_name), self._backend_name)

    @_backend.setter
    def _backend(self, name: str) -> None:
        self._backend_name = read_backend(name)

    _window_left = _planned_option("window_left", lambda problem: problem.window)
    _sm_scale = _planned_option("sm_scale", lambda problem: problem.sm_scale)
    _logits_soft_cap = _planned_option("logits_soft_cap", lambda problem: problem.cap)
    _causal = _planned_option("causal", lambda problem: problem.mask == "causal")

    def _module(self, plan: Callable[..., None]) -> SimpleNamespace | None:
        """FlashInfer's compiled module, whose `plan` takes the three workspaces first. It reads the graph's buffers."""
        if not (self._graphs and self._plan):
            return None
        return SimpleNamespace(plan=lambda _floats, _ints, _pinned, *args: plan(*args))


class Forwarding(EngineFacing):
    """The decode and prefill wrappers."""

    _forward_order: str  # the names of `forward`'s positional arguments

    def forward(self, *given: Any, **options: Any) -> Any:
        """`run`, with options that replace the plan's. If they differ from the plan's, it plans again."""
        options = by_keyword(self._forward_order, given, options)
        problem, sm_scale = self._planned().problem, options.pop("sm_scale", None)
        if (wanted := _changed(options)) != _changed(self._planning):
            self._plan_again(wanted)
        others = _others(options)
        ratio = (problem.head_dim**-0.5 if sm_scale is None else sm_scale) / problem.sm_scale
        q_scale = others.pop("q_scale", None)
        return self.run(q_scale=ratio if q_scale is None else ratio * q_scale, **others)

    @untraced
    def _plan_again(self, wanted: dict[str, Any]) -> None:
        """A graph replays what `forward` asked for, so in graph mode later plans keep those options."""
        plan = self._planned()
        problem, first_page = _with_options(plan.request, wanted), pages_at(plan.problem, plan.frame)
        if self._graphs:
            self._graphs.start_again()
        # The batch comes from the plan and its table, since the caller may have reused its index vectors.
        batch = plan.batch._replace(page_ids=self._table[first_page : first_page + len(plan.batch.page_ids)])
        request = plan.request._replace(problem=problem, batch=batch)
        self._adopt(PlanArguments(request, {}, declared=self._declared))
        self._planning, self._forwarded = _others(self._planning) | wanted, wanted if self._graphs else None

    def forward_return_lse(self, *given: Any, **options: Any) -> Any:
        return self.forward(*given, return_lse=True, **options)

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer: a plan holds until the next."""
