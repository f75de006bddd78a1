"""A repeated layer on `ferrule.fuse`. Layers of one class run one function, and so share its graphs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Cache

from ferrule.fusion.extra_guards import refusal
from ferrule.fusion.fused import fuse
from ferrule.lowbit.linear_module import Linear
from ferrule.models import kv_cache, overrides, recorders
from ferrule.models.thread_state import Call, thread
from ferrule.op.torch_states import is_plain_call
from ferrule.quant.reference import runs_on_torch
from ferrule.torch_api.autograd import in_backward
from ferrule.torch_api.modules import forward_hooks, has_global_hooks, has_other_hooks, own_parameters, survey

ON_CPU = "layers: on the CPU"
WRAPPED = "layers: another library has replaced a forward"
HOOKED = "layers: a hook is inside, or an inner output is recorded"
NOT_PLAIN = "layers: quantized or sharded parameters, or a mode or transform"
EXPERTS = "layers: the experts would run in a loop on the host"
CACHED = "layers: the KV cache is not an empty DynamicCache"


@functools.lru_cache(maxsize=64)
def _fused(forward: Callable[..., Any]) -> Callable[..., Any]:
    """As a partial it is traced in a frame of its own, apart from the user's `torch.compile` of the same code."""
    fused: Callable[..., Any] = fuse(functools.partial(forward))
    return fused


def _checkpoints(forward: Any) -> bool:
    """Newer releases of transformers checkpoint in a wrapper around `forward`, and older ones in `__call__`."""
    return inspect.isfunction(forward) and forward.__code__.co_name == "forward_with_checkpointing"


def _loops_over_experts(module: nn.Module, weight: torch.Tensor) -> bool:
    """While it is traced, transformers replaces `grouped_mm` with such a loop for any dtype but bf16."""
    kind = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return kind == "eager" or (kind == "grouped_mm" and weight.dtype != torch.bfloat16)


def _refusal(layer: nn.Module) -> str | None:
    """The layer's own hooks run outside its forward. Inner ones would see tensors that fusing does away with."""
    if has_global_hooks():
        return HOOKED
    if reason := refusal():
        return f"layers: {reason}"
    marked, parameters = survey(layer, {"forward", "is_transposed", "quantization_config"})
    for module in marked:
        if isinstance(module, Linear):
            return NOT_PLAIN
        if module is not layer:
            if has_other_hooks(module) or (forward_hooks(module) and not recorders.are_idle(module)):
                return HOOKED
            if overrides.has_foreign_forward(module):
                return WRAPPED
        own = own_parameters(module)
        if own and hasattr(module, "is_transposed") and _loops_over_experts(module, own[0]):  # transformers' experts
            return EXPERTS
    is_plain = is_plain_call(parameters) and all(map(torch.Tensor.is_floating_point, parameters))
    return None if is_plain else NOT_PLAIN


def _was_empty(cache: Any, call: Call | None) -> bool:
    if call and id(cache) not in call.empty_caches:
        call.empty_caches[id(cache)] = kv_cache.is_empty(cache)
    return call is not None and call.empty_caches[id(cache)]


def _run_fused(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before, thread.is_in_fused_layer = thread.is_in_fused_layer, True
    try:
        return function(*args, **kwargs)
    finally:
        thread.is_in_fused_layer = before


class FusedLayer:
    def __init__(self, layer: Any) -> None:
        self._layer, self.is_active = layer, True
        self._refusal: str | None = None
        overrides.set_method(layer, "forward", self._forward)

    def undo(self) -> None:
        self.is_active = False
        overrides.remove_all(self._layer)
        for module in self._layer.modules():
            recorders.restore(module)

    def _forward(self, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.is_generating or not self.is_active:
            return eager(*args, **kwargs)
        layer, call, arguments = self._layer, thread.call, (*args, *kwargs.values())
        first = next((each for each in arguments if isinstance(each, torch.Tensor)), None)
        if not in_backward():  # a checkpoint has to be recomputed in the way that it was computed
            self._refusal = ON_CPU if first is None or runs_on_torch(first) else _refusal(layer)
        reason, checkpointing = self._refusal, layer.gradient_checkpointing and layer.training
        caches = [] if reason else [each for each in arguments if isinstance(each, Cache)]
        if caches and (checkpointing or len(caches) > 1 or not _was_empty(caches[0], call)):
            reason = CACHED
        if reason:
            if call:
                call.reasons.add(reason)
            return eager(*args, **kwargs)

        if call:
            call.routed = True
        outer = type(layer).forward
        inner = inspect.unwrap(outer, stop=lambda each: not _checkpoints(each))
        run = functools.partial(_run_fused, _fused(inner), layer)
        if checkpointing and inner is not outer and torch.is_grad_enabled():
            return layer._gradient_checkpointing_func(functools.partial(run, **kwargs), *args)
        if not caches:
            return run(*args, **kwargs)
        deferred = kv_cache.DeferredCache(caches[0])
        args = tuple(deferred if each is caches[0] else each for each in args)
        result = run(*args, **{name: deferred if each is caches[0] else each for name, each in kwargs.items()})
        deferred.close()
        return result
