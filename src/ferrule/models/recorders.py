"""The forward hooks that transformers adds for `output_attentions` and the like, and never removes."""

import inspect
from typing import Any

from torch import nn
from transformers.utils import output_capturing

from ferrule.models.thread_state import thread
from ferrule.torch_api.modules import forward_hooks


class _Recorder:
    """One such hook, which a fused layer skips, since Dynamo cannot trace it."""

    def __init__(self, hook: Any, number: int) -> None:
        self.hook, self.number, self.output = hook, number, inspect.getclosurevars(hook).nonlocals["key"]

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return None if thread.is_in_fused_layer else self.hook(module, args, output)


def _is_bare_recorder(hook: Any) -> bool:
    home = getattr(hook, "__module__", None) == output_capturing.__name__
    return home and inspect.isfunction(hook) and "key" in hook.__code__.co_freevars


def are_idle(module: nn.Module) -> bool:
    """Whether the module's forward hooks are all recorders, with nothing to record in this call."""
    hooks = forward_hooks(module)
    if not all(isinstance(hook, _Recorder) for hook in hooks.values()):
        if not all(isinstance(hook, _Recorder) or _is_bare_recorder(hook) for hook in hooks.values()):
            return False
        restore(module)
        # Dynamo guards on the keys, so they have to be the same in every layer. transformers keeps no handles.
        for at, number in enumerate(list(hooks)):
            hooks[-1 - at] = _Recorder(hooks.pop(number), number)
    wanted = output_capturing._active_collector.get() or ()
    return not any(hook.output in wanted for hook in hooks.values())


def restore(module: nn.Module) -> None:
    hooks = forward_hooks(module)
    for number in list(hooks):
        hook = hooks.pop(number)
        hooks |= {hook.number: hook.hook} if isinstance(hook, _Recorder) else {number: hook}
