"""Starts a decoder's compiles together, by running its passes without data."""

from collections.abc import Callable
from typing import Any

import torch

from ferrule.decoder.parts import Layer
from ferrule.fusion.schedules import replaced
from ferrule.kernel.async_compile import compile_async
from ferrule.log import logger
from ferrule.op.rehearsal import Launch, Rehearsal
from ferrule.symbolic.proxies import SymbolicTensor
from ferrule.symbolic.trace import Inexpressible

_ALIGNMENT = 16


def _kind(layer: Layer) -> tuple[Any, ...]:
    return layer.attention.window, *map(type, layer.attention.qkv), type(layer.mlp), type(layer.mlp.down)


def typical_layers(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """One layer of each kind, twice over, since a layer's first kernel depends on the layer before it."""
    return tuple({_kind(layer): layer for layer in layers}.values()) * 2


def _stand_in(tensor: SymbolicTensor) -> torch.Tensor:
    """A binary depends only on a tensor's dtype and alignment."""
    skipped = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    return torch.empty(_ALIGNMENT, dtype=tensor.dtype, device=tensor.device)[skipped:]


def launches_of(run: Callable[[], object]) -> list[Launch]:
    """`run` allocates symbolic tensors. From a step that cannot be rehearsed on, kernels compile when launched."""
    rehearsal = Rehearsal()
    try:
        with rehearsal.activated():
            run()
    except Inexpressible as reason:
        logger.debug("Some of the decoder's kernels will compile one at a time: %r", reason)
    return [Launch(kernel, *replaced(SymbolicTensor, _stand_in, call)) for kernel, *call in rehearsal.launches]


def compile_launches_of(run: Callable[[], object]) -> None:
    for kernel, args, kwargs in launches_of(run):
        compile_async(kernel, *args, **kwargs)
