"""Tensors in a workload: their layouts and how they share memory, with contents only where a kernel depends on them."""

import base64
from collections.abc import Container
from typing import Any

import torch

from ferrule.generate.dtypes import short_name
from ferrule.hardware.devices import Device
from ferrule.launch.spans import reach
from ferrule.tune.compare import INTEGER_OF_SIZE
from ferrule.tune.snapshots import whole_storage

MAX_CONTENT_BYTES = 256 << 10
_ALIGNMENT = 16
# A prime, so that no stride meets the same values again.
_PATTERN_LENGTH = 65521


def _length(shape: Any, strides: Any, dtype: torch.dtype) -> int:
    """The bytes that a tensor spans."""
    return (reach(shape, strides)[1] + 1) * dtype.itemsize if all(shape) else 0


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


class Layouts:
    """Describes the tensors of one call. `read` and `written` have the ids of those that the kernel uses so."""

    def __init__(self, read: Container[int] = (), written: Container[int] = ()) -> None:
        self.storages: list[dict[str, Any]] = []
        self._numbers: dict[object, int] = {}
        self._read, self._written = read, written

    def _contents(self, tensor: torch.Tensor, start: int) -> torch.Tensor | None:
        length, size = _length(tensor.shape, tensor.stride(), tensor.dtype), tensor.element_size()
        if tensor.is_meta or not length:
            return None
        if id(tensor) in self._read and _is_integer(tensor.dtype) and length <= MAX_CONTENT_BYTES:
            return whole_storage(tensor)[start : start + length]
        if id(tensor) in self._written and size in INTEGER_OF_SIZE:
            # Configs may rely on what the caller filled an output with: one stores a sum where another adds to zeros.
            data = whole_storage(tensor)[start : start + length]
            least, most = data.view(INTEGER_OF_SIZE[size]).aminmax()
            return data[:size] if least == most else None
        return None

    def describe(self, tensor: torch.Tensor) -> dict[str, Any]:
        storage, size = tensor.untyped_storage(), tensor.element_size()
        start = int(tensor.storage_offset()) * size
        skew = (tensor.data_ptr() - start) % _ALIGNMENT if tensor.numel() else 0  # memory that torch did not allocate
        number = self._numbers.setdefault((str(tensor.device), storage._cdata), len(self.storages))
        if number == len(self.storages):
            self.storages.append({"bytes": storage.nbytes() + skew, "dtype": short_name(tensor.dtype)})
        described = {
            "storage": number,
            "dtype": short_name(tensor.dtype),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "offset": (start + skew) // size,
        }
        if (contents := self._contents(tensor, start)) is not None:
            described["contents"] = base64.b64encode(contents.cpu().numpy().tobytes()).decode()
        return described


def allocate(size: int, device: Device) -> torch.Tensor:
    """Not cleared, since a kernel's scratch memory is allocated while it is timed."""
    return torch.empty(size, dtype=torch.uint8, device=str(device))


def _pattern(dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Floats are small and positive, so that sums neither overflow nor cancel. Wide integers may be indices, for which
    only zero is safe."""
    values = torch.rand(_PATTERN_LENGTH, generator=torch.Generator().manual_seed(seed), device="cpu")
    try:
        if dtype.is_floating_point:
            return (values / 4 + 1 / 64).to(dtype).view(torch.uint8)
    except RuntimeError:  # a packed type, which torch cannot convert to
        pass
    return (values < (0.5 if dtype.itemsize == 1 else 0)).view(torch.uint8)


def _repeat(pattern: torch.Tensor, buffer: torch.Tensor) -> None:
    pattern, whole = pattern.to(buffer.untyped_storage().device), len(buffer) - len(buffer) % len(pattern)
    buffer[:whole].view(-1, len(pattern)).copy_(pattern)
    buffer[whole:].copy_(pattern[: len(buffer) - whole])


class Memory:
    """Makes the tensors of one call again: with made-up data on a device, or without a device as meta tensors."""

    def __init__(self, storages: list[dict[str, Any]], device: Device | None) -> None:
        self._storages, self._device = storages, device
        self._buffers: dict[int, torch.Tensor] = {}
        self.zeroed: list[torch.Tensor] = []  # the wide integers that were not recorded

    def _new_buffer(self, number: int) -> torch.Tensor:
        storage = self._storages[number]
        size = -(-storage["bytes"] // _ALIGNMENT) * _ALIGNMENT
        if self._device is None:
            return torch.empty(size, dtype=torch.uint8, device="meta")
        _repeat(_pattern(getattr(torch, storage["dtype"]), number), buffer := allocate(size, self._device))
        return buffer

    def tensor(self, described: dict[str, Any]) -> torch.Tensor:
        number, dtype = described["storage"], getattr(torch, described["dtype"])
        if number not in self._buffers:
            self._buffers[number] = self._new_buffer(number)
        buffer, layout = self._buffers[number], (described["shape"], described["strides"])
        span = buffer[described["offset"] * dtype.itemsize :][: _length(*layout, dtype)]
        if self._device and "contents" in described:
            _repeat(torch.frombuffer(bytearray(base64.b64decode(described["contents"])), dtype=torch.uint8), span)
        elif self._device and described["dtype"] != self._storages[number]["dtype"]:  # a part of a workspace
            _repeat(_pattern(dtype, number), span)
        tensor = buffer.view(dtype).as_strided(*layout, described["offset"])
        if len(span) and "contents" not in described and _is_integer(dtype) and dtype.itemsize > 1:
            self.zeroed.append(tensor)
        return tensor
