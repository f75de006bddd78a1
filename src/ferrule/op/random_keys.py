"""The Philox key of a random operator's call. It is drawn from PyTorch's generator, so the kernel itself is pure.

The key is a tensor from `torch.randint`, which PyTorch already handles under seeds, checkpoints, CUDA graphs and
compilers. Python cannot use a generator's offset itself: it cannot be read during a capture, nor advanced atomically.
"""

import torch

from ferrule.errors import ArgumentError, OperandError


def draw_key(name: str, device: torch.device, generator: torch.Generator | None) -> torch.Tensor:
    """Call it after all other checks, so that a refused call leaves the generator as it was."""
    if generator is None:  # `generator=None` would choose an overload that Inductor does not know
        return torch.randint(2**63 - 1, (), device=device)
    if not isinstance(generator, torch.Generator):
        raise ArgumentError(f"{name}: generator must be a torch.Generator, not {type(generator).__name__}.")
    if device.type not in (generator.device.type, "meta"):
        raise OperandError(f"{name}: the generator is on {generator.device}, but the result is on {device}.")
    return torch.randint(2**63 - 1, (), device=device, generator=generator)
