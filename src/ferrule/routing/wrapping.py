"""Makes wrapped numbers: the 0-dim tensors that stand for Python's, as the 2 in `x * 2`.

The dispatcher unwraps them for a Python kernel, but PyTorch's kernels want them back, since they promote unlike other
0-dim tensors. Python has no way to wrap one. But autograd exposes one that it saved, and `.data` copies the flag.
"""

import functools

import torch

from ferrule.torch_api import autograd, modes

Number = bool | int | float | complex


@functools.cache
def templates() -> dict[torch.dtype, torch.Tensor]:
    """Must first be called outside any kernel, where autograd can still be switched on."""
    with modes.disable_torch_function(), modes.disable_current_modes(), modes.disable_functorch():
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.ones((), requires_grad=True)
            products = [leaf * number for number in (True, 1, 2**63, 1.0, 1j)]
            saved = list(map(autograd.saved_other, products))
        return {tensor.dtype: tensor for tensor in saved}


def _dtype(number: Number) -> torch.dtype:
    if type(number) is int:
        return torch.int64 if number < 2**63 else torch.uint64
    return {bool: torch.bool, float: torch.float64, complex: torch.complex128}[type(number)]


@functools.lru_cache(maxsize=256, typed=True)
def _wrap(number: Number, spelling: object) -> torch.Tensor:
    dtype = _dtype(number)
    with modes.disable_torch_function(), modes.disable_torch_dispatch():
        value, wrapped = torch.tensor(number, dtype=dtype, device="cpu"), templates()[dtype].data
        wrapped.set_(value.untyped_storage(), 0, (), ())
    return wrapped


def wrap(number: Number) -> torch.Tensor:
    """The result is cached and shared, since no kernel writes to a wrapped number."""
    # 0.0 and -0.0 are equal as cache keys, so the repr tells them apart.
    return _wrap(number, None if number and type(number) is not complex else repr(number))
