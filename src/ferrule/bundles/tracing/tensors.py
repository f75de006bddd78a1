"""A tensor whose address, sizes and strides are symbols. It can be measured, viewed and allocated, but not read."""

import math
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ferrule.bundles.tracing.expressions import WORKSPACE
from ferrule.bundles.tracing.paths import Inexpressible, current, frame_outside, package_of
from ferrule.bundles.tracing.statements import Reserve
from ferrule.bundles.tracing.symbols import Symbol, every, is_symbol, never, node_of, require, select, some, value_of

Numbers = tuple[Any, ...]
WORKSPACE_ALIGNMENT = 256
DEVICE = torch.device("cuda", 0)


class Shape(tuple[Any, ...]):
    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found


def row_major(shape: Sequence[Any]) -> Numbers:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def lies_as(shape: Sequence[Any], strides: Sequence[Any], wanted: Sequence[Any]) -> Any:
    same = every((size == 1) | (a == b) for size, a, b in zip(shape, strides, wanted, strict=True))
    return same | (math.prod(shape) == 0)


def _sizes(given: tuple[Any, ...]) -> Numbers:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given


def _unsupported(function: Any) -> Inexpressible:
    name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", function)
    return Inexpressible(f"it calls torch's {name}, and only Triton kernels run without PyTorch")


class SymbolicTensor(torch.Tensor):
    """A subclass, so that checks for a tensor pass. Whatever is not defined here is refused."""

    _address: Any
    _shape: Shape
    _strides: Numbers
    _dtype: torch.dtype
    # The condition under which Python would have given it these strides. An operator's result is always row-major here.
    as_in_python: Any = True
    origin: object = None  # the run that allocated it

    @staticmethod
    def __new__(cls, address: Any, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Any:
        self: Any = torch.Tensor._make_wrapper_subclass(cls, (), device=torch.device("meta"))
        self._address, self._shape, self._strides, self._dtype = address, Shape(shape), tuple(strides), dtype
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _unsupported(function)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _unsupported(function)

    shape: Any = property(lambda self: self._shape)
    dtype: Any = property(lambda self: self._dtype)
    ndim: Any = property(lambda self: len(self._shape))
    itemsize: Any = property(lambda self: self._dtype.itemsize)
    nbytes: Any = property(lambda self: self.numel() * self.itemsize)
    data: Any = property(lambda self: self)
    T: Any = property(lambda self: self.permute(*reversed(range(self.ndim))))
    mT: Any = property(lambda self: self.transpose(-1, -2))
    device: Any = DEVICE
    layout: Any = torch.strided
    is_cuda: Any = True
    is_cpu = is_meta = is_nested = requires_grad = False

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor({self._address}, {list(self._shape)}, {self._dtype})"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __len__(self) -> Any:
        return int(self._shape[0])

    def data_ptr(self) -> Any:
        if self.origin and self.origin is not current().origin:
            raise Inexpressible("it keeps a new tensor from one call to the next. Pass it as an argument")
        return self._address

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> Any:
        return self._shape.numel()

    def dim(self) -> int:
        return len(self._shape)

    def element_size(self) -> int:
        return self._dtype.itemsize

    def is_floating_point(self) -> bool:
        return self._dtype.is_floating_point

    def is_neg(self) -> bool:
        return False

    def contiguity(self, memory_format: Any = torch.contiguous_format) -> Any:
        """As a condition, without a branch."""
        if memory_format is not torch.contiguous_format:
            raise Inexpressible(f"it asks for {memory_format}")
        return lies_as(self._shape, self._strides, row_major(self._shape))

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        return bool(self.contiguity(memory_format))

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Any:
        name = str(self._address).removesuffix(".data_ptr()")
        require(self.contiguity(memory_format), f"{name} must be contiguous")
        return self

    def detach(self) -> Any:
        return self

    def to(self, *args: Any, **options: Any) -> Any:
        """Only where there is nothing to do."""
        for each in (*args, *(value for name, value in options.items() if name != "non_blocking")):
            if each is not self._dtype and not _is_gpu(each):
                raise Inexpressible(f"it converts a {self._dtype} tensor to {each}, which takes PyTorch")
        return self

    def float(self) -> Any:
        return self.to(torch.float32)

    def _viewed(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0, dtype: Any = None) -> Any:
        view = SymbolicTensor(self._address + offset * self.itemsize, shape, strides, dtype or self._dtype)
        view.as_in_python, view.origin = self.as_in_python, self.origin
        return view

    def permute(self, *dims: Any) -> Any:
        order = _sizes(dims)
        if sorted(range(self.ndim)[axis] for axis in order) != list(range(self.ndim)):
            raise ValueError(f"{order} is no order of {self.ndim} axes")
        return self._viewed([self._shape[axis] for axis in order], [self._strides[axis] for axis in order])

    def transpose(self, dim0: int, dim1: int) -> Any:
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def t(self) -> Any:
        return self.T

    def view(self, *shape: Any) -> Any:
        if len(shape) == 1 and isinstance(shape[0], torch.dtype):
            if shape[0].itemsize != self.itemsize:
                raise Inexpressible(f"it views {self._dtype} as {shape[0]}, which has another size")
            return self._viewed(self._shape, self._strides, dtype=shape[0])
        sizes = _sizes(shape)
        if free := [axis for axis, size in enumerate(sizes) if not is_symbol(size) and size == -1]:
            others = [*sizes[: free[0]], *sizes[free[0] + 1 :]]
            sizes = (*others[: free[0]], self.numel() // math.prod(others), *others[free[0] :])
        fits = (math.prod(sizes) == self.numel()) & every(size >= 0 for size in sizes)
        require(fits, f"a tensor of the shape {self._shape} cannot be viewed as {sizes}")
        return self.contiguous()._viewed(sizes, row_major(sizes))

    reshape = view  # type: ignore[assignment]

    def view_as(self, other: Any) -> Any:
        return self.view(other.shape)

    reshape_as = view_as

    def squeeze(self, dim: int | None = None) -> Any:  # type: ignore[override]
        axes = range(self.ndim)
        dropped = [axis for axis in (axes if dim is None else [axes[dim]]) if self._shape[axis] == 1]
        return self[tuple(0 if axis in dropped else slice(None) for axis in axes)]

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        start, end = (range(max(self.ndim, 1))[each] for each in (start_dim, end_dim))
        return self.view(*self._shape[:start], math.prod(self._shape[start : end + 1]), *self._shape[end + 1 :])

    def unsqueeze(self, dim: int) -> Any:
        return self[(slice(None),) * range(self.ndim + 1)[dim] + (None,)]

    def __getitem__(self, index: Any) -> Any:
        items = list(index) if isinstance(index, tuple) else [index]
        at = next((place for place, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = [slice(None)] * (self.ndim - sum(item is not None and item is not ... for item in items))
        axes, kept, offset = list(zip(self._shape, self._strides, strict=True)), [], 0
        for item in items:
            if item is None:
                kept.append((1, axes[0][0] * axes[0][1] if axes else 1))
                continue
            size, stride = axes.pop(0)
            if isinstance(item, slice) and item.step is None:
                start, stop = _bound(item.start, 0, size), _bound(item.stop, size, size)
                kept.append((stop if item.start is None else select(stop < start, 0, stop - start), stride))
            elif isinstance(item, int) and not isinstance(item, bool):
                require((-size <= item) & (item < size), f"the index {item} is out of range")
                start = select(item < 0, item + size, item)
            else:
                raise Inexpressible(f"it indexes a tensor with {item!r}")
            offset += start * stride
        return self._viewed([size for size, _ in kept], [stride for _, stride in kept], offset)

    def new_empty(self, *size: Any, **options: Any) -> Any:
        return _empty(*size, **{**options, "dtype": options.get("dtype") or self._dtype})

    def new_zeros(self, *size: Any, **options: Any) -> Any:
        return self.new_empty(*size, **options).zero_()

    def zero_(self) -> Any:
        return self.fill_(0)

    def fill_(self, value: Any) -> Any:
        from ferrule.ops.copies import filled

        return filled(self, value, out=self)


def _bound(given: Any, default: Any, size: Any) -> Any:
    if given is None:
        return default
    place = select(given < 0, given + size, given)
    return select(place < 0, 0, select(place > size, size, place))


def allocate(shape: Sequence[Any], dtype: torch.dtype, strides: Sequence[Any] | None = None) -> SymbolicTensor:
    """The strides leave no gaps. It lies in the workspace, unless the function returns it."""
    require(every(size >= 0 for size in shape), f"a new tensor's shape {tuple(shape)} is negative")
    path = current()
    if (address := path.homes.get(len(path.allocated))) is None:
        start = value_of(path.workspace_end)
        blocks = (math.prod(shape) * dtype.itemsize + WORKSPACE_ALIGNMENT - 1) // WORKSPACE_ALIGNMENT
        address, path.workspace_end = Symbol(WORKSPACE) + start, node_of(start + blocks * WORKSPACE_ALIGNMENT)
        path.record(Reserve(path.workspace_end))
    tensor: SymbolicTensor = SymbolicTensor(address, shape, row_major(shape) if strides is None else strides, dtype)
    tensor.origin = path.origin
    path.allocated.append(tensor)
    return tensor


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and torch.device(device).type == "cuda")


def _check_options(options: dict[str, Any]) -> None:
    plain = {"layout": torch.strided, "memory_format": torch.contiguous_format}
    for name, value in options.items():
        if not (name == "device" and _is_gpu(value)) and value not in (None, False, plain.get(name)):
            raise Inexpressible(f"it allocates a tensor with {name}={value}")


def _empty(*sizes: Any, size: Any = None, dtype: torch.dtype | None = None, **options: Any) -> SymbolicTensor:
    _check_options(options)
    return allocate(_sizes(sizes) if size is None else size, dtype or torch.get_default_dtype())


def _empty_like(
    input: SymbolicTensor, dtype: torch.dtype | None = None, memory_format: Any = torch.preserve_format, **options: Any
) -> SymbolicTensor:
    """As in PyTorch, the axes lie in the same order as the model's."""
    if memory_format not in (None, torch.preserve_format) or input.ndim < 2:
        _check_options({**options, "memory_format": None if input.ndim < 2 else memory_format})
        return allocate(input.shape, dtype or input.dtype)
    _check_options(options)
    axes = list(enumerate(zip(input.shape, input.stride(), strict=True)))
    ordered = never(some((stride == 0) & (size > 1) for _, (size, stride) in axes))

    def is_inside(one: int, other: int) -> Any:
        a, b = input.stride(one), input.stride(other)
        return select(ordered, a <= b if one > other else a < b, one > other)

    strides = [math.prod(select(is_inside(j, i), size, 1) for j, (size, _) in axes if j != i) for i, _ in axes]
    made = allocate(input.shape, dtype or input.dtype, strides)
    made.as_in_python = input.as_in_python
    return made


def _full(size: Any, fill_value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    inferred = torch.bool if isinstance(fill_value, bool) else torch.int64 if isinstance(fill_value, int) else None
    return _empty(size, dtype=dtype or inferred, **options).fill_(fill_value)


_FACTORIES: dict[Any, Callable[..., Any]] = {
    torch.empty: _empty,
    torch.empty_like: _empty_like,
    torch.zeros: lambda *args, **kwargs: _empty(*args, **kwargs).zero_(),
    torch.zeros_like: lambda *args, **kwargs: _empty_like(*args, **kwargs).zero_(),
    torch.ones: lambda *args, **kwargs: _empty(*args, **kwargs).fill_(1),
    torch.ones_like: lambda *args, **kwargs: _empty_like(*args, **kwargs).fill_(1),
    torch.full: _full,
    torch.full_like: lambda input, fill_value, **kwargs: _empty_like(input, **kwargs).fill_(fill_value),
}
_MEASURES = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}


def _check_harmless(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
    """Work on a real GPU would be done once, at the export, and be missing from the bundle."""
    asker = frame_outside(("torch",), caller)
    if asker is None or package_of(asker) in ("ferrule", "triton") or function.__name__ in _MEASURES:
        return
    on_gpu = (isinstance(each, torch.Tensor) and each.is_cuda for each in (*args, *kwargs.values()))
    if _is_gpu(kwargs.get("device")) or any(on_gpu):
        raise _unsupported(function)


class Allocating(TorchFunctionMode):
    """Turns torch's allocations on the GPU into symbolic tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, caller = kwargs or {}, sys._getframe(1)
        if function not in _FACTORIES or not (types or _is_gpu(kwargs.get("device"))):
            _check_harmless(function, args, kwargs, caller)
            return function(*args, **kwargs)
        path = current()
        path.conversions = [each for each in path.conversions if each[:2] != (caller, caller.f_lasti)]
        return _FACTORIES[function](*args, **kwargs)
