"""Tensors in a workload: their layouts and how they share memory, and the contents that a replay needs."""

import base64
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ferrule.codegen.dtypes import short_name
from ferrule.hardware.runtime import Device
from ferrule.launch.spans import reach, whole_storage
from ferrule.torch_api.tensor_kinds import storage_id
from ferrule.tune.compare import INTEGER_OF_SIZE
from ferrule.workloads import redaction
from ferrule.workloads.load_analysis import Load

MAX_CONTENT_BYTES = 256 << 10
_ALIGNMENT = 16
# A prime, so that no stride reads the same values over and over.
_PATTERN_LENGTH = 65521


def _length(shape: Any, strides: Any, dtype: torch.dtype) -> int:
    """The bytes that a tensor spans."""
    return (reach(shape, strides)[1] + 1) * dtype.itemsize if all(shape) else 0


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _encoded(contents: bytes | None) -> dict[str, Any]:
    return {"contents": base64.b64encode(contents).decode()} if contents else {}


class Layouts:
    """Describes the tensors of one call. `read` and `written` hold the ids of the tensors that the kernel reads and
    writes.

    `loads` says how the kernel uses their values, and so which may be recorded. With None, nothing is redacted.
    """

    def __init__(
        self, read: Container[int] = (), written: Container[int] = (), loads: Mapping[int, Sequence[Load]] | None = None
    ) -> None:
        self.storages: list[dict[str, Any]] = []
        self._numbers: dict[object, int] = {}
        self._read, self._written, self._loads = read, written, loads
        # The unredacted elements, by storage and dtype. A replay writes views in turn, so later views repeat them.
        self._kept: dict[object, redaction.Array] = {}

    def _fill(self, tensor: torch.Tensor, data: torch.Tensor) -> bytes | None:
        """The value that an output is filled with, if any. Configs may rely on it, as one that adds to zeros does."""
        size = tensor.element_size()
        if id(tensor) not in self._written or size not in INTEGER_OF_SIZE:
            return None
        least, most = data.view(INTEGER_OF_SIZE[size]).aminmax()
        return data[:size].cpu().numpy().tobytes() if least == most else None

    def _contents(self, tensor: torch.Tensor, number: int, start: int) -> dict[str, Any]:
        length = _length(tensor.shape, tensor.stride(), tensor.dtype)
        if tensor.is_meta or not length or not (id(tensor) in self._read or id(tensor) in self._written):
            return {}
        data = whole_storage(tensor)[start : start + length]
        is_small_input = id(tensor) in self._read and is_integer(tensor.dtype) and length <= MAX_CONTENT_BYTES
        if self._loads is None:
            return _encoded(data.cpu().numpy().tobytes() if is_small_input else self._fill(tensor, data))
        if (fill := self._fill(tensor, data)) and redaction.is_initial_value(fill, tensor.dtype):
            return _encoded(fill)
        if not is_small_input:
            return _encoded(fill and redaction.other_fill(fill, tensor))
        first, kept = start // tensor.element_size(), self._kept.get((number, tensor.dtype), np.arange(0))
        redacted = redaction.redact(tensor, data.cpu().numpy(), self._loads.get(id(tensor), ()), kept - first)
        if redacted is None:
            return _encoded(fill and bytes(len(fill)))
        self._kept[number, tensor.dtype] = np.union1d(kept, redacted.kept + first)
        flags = {"gaps": length > tensor.numel() * tensor.element_size(), "collides": redacted.collides}
        return _encoded(redacted.data) | {name: True for name, is_set in flags.items() if is_set}

    def describe(self, tensor: torch.Tensor) -> dict[str, Any]:
        storage, size = tensor.untyped_storage(), tensor.element_size()
        start = int(tensor.storage_offset()) * size
        skew = (tensor.data_ptr() - start) % _ALIGNMENT if tensor.numel() else 0  # memory that torch did not allocate
        number = self._numbers.setdefault((str(tensor.device), storage_id(storage)), len(self.storages))
        if number == len(self.storages):
            self.storages.append({"bytes": storage.nbytes() + skew, "dtype": short_name(tensor.dtype)})
        described = {
            "storage": number,
            "dtype": short_name(tensor.dtype),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "offset": (start + skew) // size,
        }
        return described | self._contents(tensor, number, start)


def allocate(size: int, device: Device) -> torch.Tensor:
    """Uninitialized memory, since a kernel's scratch memory is allocated while the kernel is timed."""
    return torch.empty(size, dtype=torch.uint8, device=str(device))


def _pattern(dtype: torch.dtype, seed: int, *, positive: bool) -> torch.Tensor:
    """Floats are small and only a third are negative, so that long sums neither overflow nor cancel. Wide integers may
    be indices, for which only zero is safe."""
    draws = torch.rand(2, _PATTERN_LENGTH, generator=torch.Generator().manual_seed(seed), device="cpu")
    values, signs = draws[0], draws[1]
    try:
        if dtype.is_floating_point:
            sizes = values / 4 + 1 / 64
            return (sizes if positive else sizes.where(signs > 1 / 3, -sizes)).to(dtype).view(torch.uint8)
    except RuntimeError:  # a packed type, which torch cannot convert to
        pass
    return (values < (0.5 if dtype.itemsize == 1 else 0)).view(torch.uint8)


def _repeat(pattern: torch.Tensor, buffer: torch.Tensor) -> None:
    pattern, whole = pattern.to(buffer.untyped_storage().device), len(buffer) - len(buffer) % len(pattern)
    buffer[:whole].view(-1, len(pattern)).copy_(pattern)
    buffer[whole:].copy_(pattern[: len(buffer) - whole])


class Storages:
    """Rebuilds the tensors of one call: with made-up data on a device, or as meta tensors without one.

    `positive` has the numbers of the storages that get no negative floats.
    """

    def __init__(self, storages: list[dict[str, Any]], device: Device | None, positive: Container[int] = ()) -> None:
        self._storages, self._device, self._positive = storages, device, positive
        self._buffers: dict[int, torch.Tensor] = {}
        self.made: list[tuple[torch.Tensor, int]] = []  # with the number of each one's storage
        self.colliding: list[torch.Tensor] = []  # made-up integers that may send two stores to one place

    def _made_up(self, dtype: torch.dtype, number: int) -> torch.Tensor:
        return _pattern(dtype, number, positive=number in self._positive)

    def _new_buffer(self, number: int) -> torch.Tensor:
        storage = self._storages[number]
        size = -(-storage["bytes"] // _ALIGNMENT) * _ALIGNMENT
        if self._device is None:
            return torch.empty(size, dtype=torch.uint8, device="meta")
        _repeat(self._made_up(getattr(torch, storage["dtype"]), number), buffer := allocate(size, self._device))
        return buffer

    def tensor(self, described: dict[str, Any]) -> torch.Tensor:
        number, dtype = described["storage"], getattr(torch, described["dtype"])
        if number not in self._buffers:
            self._buffers[number] = self._new_buffer(number)
        buffer, layout = self._buffers[number], (described["shape"], described["strides"])
        span = buffer[described["offset"] * dtype.itemsize :][: _length(*layout, dtype)]
        if self._device and "contents" in described:
            contents = torch.frombuffer(bytearray(base64.b64decode(described["contents"])), dtype=torch.uint8)
            if described.get("gaps"):  # the gaps may hold another argument's elements
                is_own = torch.from_numpy(redaction.own_elements(*layout)).repeat_interleave(dtype.itemsize)
                contents = contents.where(is_own, span.cpu())
            _repeat(contents, span)
        elif self._device and described["dtype"] != self._storages[number]["dtype"]:  # a part of a workspace
            _repeat(self._made_up(dtype, number), span)
        tensor = buffer.view(dtype).as_strided(*layout, described["offset"])
        is_zeroed = len(span) and "contents" not in described and is_integer(dtype) and dtype.itemsize > 1
        if is_zeroed or described.get("collides"):
            self.colliding.append(tensor)
        self.made.append((tensor, number))
        return tensor
