"""`cdiv` and `next_power_of_2` without the import that Triton's constexpr functions run on every host call."""

import copy
from typing import Any

import triton
from triton.runtime.jit import ConstexprFunction


class _Cdiv(ConstexprFunction):
    def __call__(self, x: Any, y: Any, _semantic: Any = None) -> Any:
        if type(x) is int and type(y) is int and _semantic is None:
            return (x + y - 1) // y
        return ConstexprFunction.__call__(self, x, y, _semantic=_semantic)


class _NextPowerOf2(ConstexprFunction):
    def __call__(self, n: Any, _semantic: Any = None) -> Any:
        if type(n) is int and _semantic is None:
            return self.fn(n)  # under torch.compile, int.bit_length would tie the graph to one size
        return ConstexprFunction.__call__(self, n, _semantic=_semantic)


def _recast(function: Any, cls: type) -> Any:
    twin = copy.copy(function)
    twin.__class__ = cls
    return twin


STOCK_CDIV = triton.cdiv
cdiv = _recast(triton.cdiv, _Cdiv)
next_power_of_2 = _recast(triton.next_power_of_2, _NextPowerOf2)

# Changing the class of Triton's own objects also reaches code that ran `from triton import cdiv` earlier.
HOST_MATH_PATCHES = [(triton.cdiv, "__class__", _Cdiv), (triton.next_power_of_2, "__class__", _NextPowerOf2)]
