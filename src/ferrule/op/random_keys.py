"""The Philox key of a random operator's call. It is drawn from PyTorch's generator, so the kernel itself is pure.

The key is a tensor from `torch.randint`, which PyTorch already handles under seeds, checkpoints, CUDA graphs and
compilers. Python cannot use a generator's offset itself: it cannot be read during a capture, nor advanced atomically.
An exported function has no generator, and draws its keys from a seed and an offset in device memory.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
import triton.language as tl
from torch.compiler import is_dynamo_compiling

from ferrule.errors import ArgumentError, OperandError
from ferrule.kernel.decorators import jit
from ferrule.math import philox


class _Thread(threading.local):
    state: Callable[[], torch.Tensor] | None = None


_thread = _Thread()


@contextlib.contextmanager
def drawing_from(state: Callable[[], torch.Tensor]) -> Iterator[None]:
    """Replaces PyTorch's generators on this thread. `state()` holds the seed and the offset, as two int64."""
    before, _thread.state = _thread.state, state
    try:
        yield
    finally:
        _thread.state = before


@jit(do_not_specialize_on_alignment=["key", "state"])
def next_key(key: tl.tensor, state: tl.tensor) -> None:
    """The key is the seed's Philox stream at the offset, which then advances. So a graph's replays differ."""
    seed, offset = tl.load(state), tl.load(state + 1)
    tl.debug_barrier()  # every thread has read the offset
    tl.store(key, philox.random_pair(seed, offset.to(tl.uint64)).to(tl.int64))
    tl.store(state + 1, offset + 1)


def draw_key(name: str, device: torch.device, generator: torch.Generator | None) -> torch.Tensor:
    """Call it after all other checks, so that a refused call leaves the generator as it was."""
    if not is_dynamo_compiling() and _thread.state is not None:
        if generator is not None:
            raise ArgumentError(f"{name}: C++ has no torch.Generator. Leave it out, and pass `random_state` there.")
        state = _thread.state()
        next_key[(1,)](key := state.new_empty(()), state, num_warps=1)
        return key
    if generator is None:  # `generator=None` would choose an overload that Inductor does not know
        return torch.randint(2**63 - 1, (), device=device)
    if not isinstance(generator, torch.Generator):
        raise ArgumentError(f"{name}: generator must be a torch.Generator, not {type(generator).__name__}.")
    if device.type not in (generator.device.type, "meta"):
        raise OperandError(f"{name}: the generator is on {generator.device}, but the result is on {device}.")
    return torch.randint(2**63 - 1, (), device=device, generator=generator)
