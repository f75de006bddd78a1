"""The states of PyTorch in which an operator cannot simply launch its kernels."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ferrule.errors import OperandError
from ferrule.launch.tensors import is_intercepted
from ferrule.torch_api.autograd import in_forward_mode
from ferrule.torch_api.modes import are_transforms_active, dispatch_mode_count, is_jit_tracing
from ferrule.torch_api.tensor_kinds import is_functorch_wrapped

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_plain_call(tensors: Iterable[torch.Tensor]) -> bool:
    """A quick test that no mode, transform or tensor subclass is involved, so the two checks below can be skipped."""
    watched = dispatch_mode_count() or are_transforms_active() or is_jit_tracing() or in_forward_mode()
    return not watched and set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}


def is_intercepted_call(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a call must go through PyTorch's dispatcher: a mode is watching, or a tensor is a wrapper."""
    return bool(dispatch_mode_count()) or any(map(is_intercepted, tensors))


def refuse_transforms(operator: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuses transforms that would miss the launch and so give a wrong result. The keys name the tensors in errors."""
    if is_jit_tracing():
        raise OperandError(f"{operator}: torch.jit.trace cannot record it. Use torch.compile or torch.export.")
    dual = in_forward_mode()
    for name, tensor in tensors.items():
        if is_functorch_wrapped(tensor):
            raise OperandError(f"{operator}: {name} is under a torch.func transform, which is not supported.")
        if dual and forward_ad.unpack_dual(tensor).tangent is not None:
            raise OperandError(f"{operator}: {name} is a dual tensor, but forward mode is not supported.")


def untraced(function: _Function) -> _Function:
    """Breaks Dynamo's graph. `torch.compiler.disable` as a decorator would import Dynamo."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if is_dynamo_compiling() else function)(*args, **kwargs)

    return cast(_Function, call)
