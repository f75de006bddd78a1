"""Detects whether checks read tensor properties that the cache key lacks. Such a decision is not cached."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ferrule.backends.binding import leaves

_IN_THE_KEY = frozenset(
    """
    __len__ device dim dtype element_size get_device is_complex is_contiguous is_cpu is_cuda is_floating_point is_meta
    is_signed is_sparse itemsize layout nbytes ndim ndimension nelement numel requires_grad result_type shape size
    stride
    """.split()  # noqa: SIM905
)
_TRANSPOSES = frozenset(("T", "mT", "permute", "t", "transpose"))
_ALIGNMENT = 16
_WHOLE_ADDRESS = "more of an address than its 16-byte alignment"


class _Address(int):
    """A tensor's address. The cache key holds it modulo 16, so any other use of it is reported."""

    report: Callable[[], None]
    reduced = False

    def __mod__(self, divisor: int) -> int:
        if not (isinstance(divisor, int) and divisor and _ALIGNMENT % divisor == 0):
            self.report()
        self.reduced = True
        return int.__mod__(self, divisor)

    def __and__(self, mask: int) -> int:
        if not (isinstance(mask, int) and 0 <= mask < _ALIGNMENT):
            self.report()
        self.reduced = True
        return int.__and__(self, mask)


def _reporting(name: str) -> Callable[..., Any]:
    def method(self: _Address, *others: Any) -> Any:
        self.report()
        return getattr(int, name)(self, *others)

    return method


for _name in set(vars(int)) - {*vars(_Address), "__new__", "__getattribute__"}:
    if _name.startswith("__") and callable(getattr(int, _name)):
        setattr(_Address, _name, _reporting(_name))


class TensorReadTracker(TorchFunctionMode):
    """`untracked` names the first tensor property that was read and is not in the cache key."""

    def __init__(self, keyed: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._keyed = {id(tensor): tensor for tensor in keyed}
        self._addresses: list[_Address] = []
        self.untracked, self.read_gradients = "", False

    def _report(self, what: str) -> None:
        self.untracked = self.untracked or what

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        self.read_gradients |= name == "requires_grad"
        tensors = [
            value for each in (*args, kwargs) for _, value in leaves("", each) if isinstance(value, torch.Tensor)
        ]
        if any(id(tensor) not in self._keyed for tensor in tensors):
            self._report("a tensor that is no argument")
        elif name in _TRANSPOSES:
            self._keyed[id(result)] = result
        elif name == "data_ptr":
            result = _Address(result)
            result.report = functools.partial(self._report, _WHOLE_ADDRESS)
            self._addresses.append(result)
        elif tensors and name not in _IN_THE_KEY:
            self._report(f"a tensor's {name}")
        return result

    def __exit__(self, *exception: Any) -> None:
        if not all(address.reduced for address in self._addresses):  # C code, such as math.gcd, can read one undetected
            self._report(_WHOLE_ADDRESS)
        self._keyed.clear()
        self._addresses.clear()
        super().__exit__(*exception)
