"""Makes wrapped numbers: the 0-dim tensors that stand for Python's, as the 2 in `x * 2`.

The dispatcher unwraps them for a Python kernel, but PyTorch's kernels want them back, since they promote unlike other
0-dim tensors. Python has no way to wrap one. Autograd does show one that it saved, and `.data` copies the mark.
"""

import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes

Number = bool | int | float | complex


@functools.cache
def templates() -> dict[torch.dtype, torch.Tensor]:
    """Must first be called outside any kernel, where autograd can still be switched on."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableFuncTorch():
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.ones((), requires_grad=True)
            products = [leaf * number for number in (True, 1, 2**63, 1.0, 1j)]
            saved = [product.grad_fn._saved_other for product in products]  # type: ignore[union-attr]
        return {tensor.dtype: tensor for tensor in saved}


def _dtype(number: Number) -> torch.dtype:
    if type(number) is int:
        return torch.int64 if number < 2**63 else torch.uint64
    return {bool: torch.bool, float: torch.float64, complex: torch.complex128}[type(number)]


@functools.lru_cache(maxsize=256, typed=True)
def _wrap(number: Number, spelling: object) -> torch.Tensor:
    dtype = _dtype(number)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        value, wrapped = torch.tensor(number, dtype=dtype, device="cpu"), templates()[dtype].data
        wrapped.set_(value.untyped_storage(), 0, (), ())
    return wrapped


def wrap(number: Number) -> torch.Tensor:
    """No kernel writes to one, so they are shared."""
    # Zeros of either sign are equal as keys.
    return _wrap(number, None if number and type(number) is not complex else repr(number))
