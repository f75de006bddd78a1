"""A tensor whose address, sizes and strides are symbols. It can be measured, viewed and allocated, but not read."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.symbolic.symbols import every, is_symbol, require, select
from ferrule.symbolic.trace import Inexpressible, current
from ferrule.torch_api.tensor_kinds import make_wrapper_subclass

Numbers = tuple[Any, ...]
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


def sizes_of(given: tuple[Any, ...]) -> Numbers:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given


def unsupported(function: Any) -> Inexpressible:
    name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", function)
    return Inexpressible(f"it calls torch's {name}, and only Triton kernels run without PyTorch")


class SymbolicTensor(torch.Tensor):
    """A tensor subclass, so that isinstance checks pass. Any method that is not defined here is refused."""

    _address: Any
    _shape: Shape
    _strides: Numbers
    _dtype: torch.dtype
    # The condition under which eager would give these strides too. An operator's result is always row-major here.
    as_in_python: Any = True
    origin: object = None  # the run that allocated it

    @staticmethod
    def __new__(
        cls,
        address: Any,
        shape: Sequence[Any],
        strides: Sequence[Any],
        dtype: torch.dtype,
        device: torch.device = DEVICE,
    ) -> Any:
        self: Any = make_wrapper_subclass(cls, (), device=torch.device("meta"))
        self._address, self._shape, self._strides, self._dtype = address, Shape(shape), tuple(strides), dtype
        self.device = device
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.result_type:
            raise unsupported(function)
        # Only dtypes and ranks count.
        return function(
            *(torch.empty([1] * x.ndim, dtype=x.dtype, device="meta") if type(x) is cls else x for x in args)
        )

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise unsupported(function)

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
    is_cuda: Any = property(lambda self: self.device.type == "cuda")
    is_cpu: Any = property(lambda self: self.device.type == "cpu")
    is_meta = is_nested = requires_grad = negated = inference = False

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
        return self.negated

    def is_inference(self) -> bool:
        return self.inference

    def contiguity(self, memory_format: Any = torch.contiguous_format) -> Any:
        """`is_contiguous` as a symbolic condition, without a branch."""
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
        """Supported only as a no-op."""
        for each in (*args, *(value for name, value in options.items() if name != "non_blocking")):
            if each is not self._dtype and not (self.is_cuda and is_gpu(each)):
                raise Inexpressible(f"it converts a {self._dtype} tensor to {each}, which takes PyTorch")
        return self

    def float(self) -> Any:
        return self.to(torch.float32)

    def _viewed(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0, dtype: Any = None) -> Any:
        view = SymbolicTensor(self._address + offset * self.itemsize, shape, strides, dtype or self._dtype, self.device)
        view.as_in_python, view.origin = self.as_in_python, self.origin
        view.negated, view.inference = self.negated, self.inference
        return view

    def permute(self, *dims: Any) -> Any:
        order = sizes_of(dims)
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
        sizes = sizes_of(shape)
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

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> Any:
        axis, shape, strides = range(self.ndim)[dim], self._shape, self._strides
        fits = (math.prod(sizes) == shape[axis]) & every(size >= 0 for size in sizes)
        require(fits, f"an axis of {shape[axis]} elements cannot be split into {tuple(sizes)}")
        steps = (step * strides[axis] for step in row_major(sizes))
        return self._viewed(
            (*shape[:axis], *sizes, *shape[axis + 1 :]), (*strides[:axis], *steps, *strides[axis + 1 :])
        )

    def narrow(self, dim: int, start: Any, length: Any) -> Any:
        require((start >= 0) & (length >= 0) & (start + length <= self._shape[dim]), "it narrows an axis past its end")
        return self[(slice(None),) * range(self.ndim)[dim] + (slice(start, start + length),)]

    def expand(self, *sizes: Any) -> Any:  # type: ignore[override]
        shape = sizes_of(sizes)
        axes = list(zip(self._shape, self._strides, shape[len(shape) - self.ndim :], strict=True))
        require(every((new >= 0) & ((size == new) | (size == 1)) for size, _, new in axes), f"it expands to {shape}")
        strides = (select(size == new, stride, 0) for size, stride, new in axes)
        return self._viewed(shape, (*[0] * (len(shape) - self.ndim), *strides))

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

    def new_empty(self, *sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Any:
        check_options(options)
        return allocate(sizes_of(sizes) if size is None else size, dtype or self._dtype, device=self.device)

    def new_full(self, size: Any, fill_value: Any, **options: Any) -> Any:
        return self.new_empty(size, **options).fill_(fill_value)

    def new_zeros(self, *size: Any, **options: Any) -> Any:
        return self.new_empty(*size, **options).zero_()

    def zero_(self) -> Any:
        return self.fill_(0)

    def fill_(self, value: Any) -> Any:
        return current().fill(self, value)

    def copy_(self, other: Any, non_blocking: bool = False) -> Any:
        return current().copy(self, other)


def _bound(given: Any, default: Any, size: Any) -> Any:
    if given is None:
        return default
    place = select(given < 0, given + size, given)
    return select(place < 0, 0, select(place > size, size, place))


def is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and torch.device(device).type == "cuda")


def check_options(options: dict[str, Any]) -> None:
    plain = {"layout": torch.strided, "memory_format": torch.contiguous_format}
    for name, value in options.items():
        if not (name == "device" and is_gpu(value)) and value not in (None, False, plain.get(name)):
            raise Inexpressible(f"it allocates a tensor with {name}={value}")


def allocate(
    shape: Sequence[Any], dtype: torch.dtype, strides: Sequence[Any] | None = None, device: torch.device = DEVICE
) -> SymbolicTensor:
    require(every(size >= 0 for size in shape), f"a new tensor's shape {tuple(shape)} is negative")
    tensor: SymbolicTensor = current().allocate(shape, row_major(shape) if strides is None else strides, dtype, device)
    return tensor
