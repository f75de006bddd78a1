"""The thread's interceptors of operators: dispatch and function modes, functorch, `torch.jit.trace` and autocast."""

from typing import Any

import torch
from torch.utils import _python_dispatch

dispatch_mode_count = torch._C._len_torch_dispatch_stack
pre_dispatch_mode_count = torch._ops._len_torch_dispatch_stack_pre_dispatch
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
are_transforms_active = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
is_deterministic = torch._C._get_deterministic_algorithms
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
fp32_precision = torch._C._get_fp32_precision_getter

# Unlike `with mode`, these set no flags that all threads share.
push_mode = _python_dispatch._push_mode
pop_mode = _python_dispatch._pop_mode
get_jit_trace = torch._C._get_tracing_state
set_jit_trace: Any = torch._C._set_tracing_state  # type: ignore[attr-defined]

# Context managers.
disable_current_modes = _python_dispatch._disable_current_modes
disable_torch_function = torch._C.DisableTorchFunction
disable_torch_dispatch = torch._C._DisableTorchDispatch
disable_functorch = torch._C._DisableFuncTorch
disable_autocast = torch._C._DisableAutocast


class EagerDispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode whose first operator does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
