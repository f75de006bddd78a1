"""Passes outputs to a custom op as their bases, and rebuilds the views inside it.

PyTorch's functionalization rebuilds a written view by itself, and gets its offset wrong if that is symbolic or if the
base has an offset too. The write then lands elsewhere.
"""

from collections.abc import Sequence

import torch

from ferrule.torch_api.tensor_kinds import base_of, is_functionalized

_WHOLE = -1


def to_bases(outputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[int]]:
    """The distinct bases, and for each output a base's index, then `_WHOLE` or a rank, offset, sizes and strides."""
    bases: list[torch.Tensor] = []
    words: list[int] = []
    for output in outputs:
        base = base_of(output) if is_functionalized(output) else output
        base = base if base.dtype == output.dtype else output
        index = next((index for index, each in enumerate(bases) if each is base), len(bases))
        bases[index : index + 1] = [base]
        if base is output:
            words += [index, _WHOLE]
        else:
            offset = output.storage_offset() - base.storage_offset()
            words += [index, output.ndim, offset, *output.shape, *output.stride()]  # type: ignore[list-item]
    return bases, words


def from_bases(bases: Sequence[torch.Tensor], words: Sequence[int]) -> list[torch.Tensor]:
    outputs, remaining = [], iter(words)
    for index in remaining:
        base, rank = bases[index], next(remaining)
        if rank != _WHOLE:
            offset, *layout = (next(remaining) for _ in range(1 + 2 * rank))
            base = base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset)
        outputs.append(base)
    return outputs
