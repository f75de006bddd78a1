"""Runs what a bundle launched on the stand-in, in Triton's interpreter, from the recorded bytes alone."""

import ctypes
import functools
import struct

import torch

from ferrule.bundles.tracing.launch_records import Binary
from ferrule.triton_api.interpreter import interpret

FORMATS = {"u1": "?", "i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f", "fp64": "d"}
DTYPES = {"u1": "bool", "u8": "uint8", "bf16": "bfloat16", "fp8e4nv": "float8_e4m3fn"}
DTYPES |= {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)} | {
    f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)
}


def digest(image):
    """As the stand-in names a binary."""
    return f"{functools.reduce(lambda state, byte: (state ^ byte) * 0x100000001B3 % 2**64, image, 1):016x}"


class Replayer:
    def __init__(self, monkeypatch):
        self._unread, self._requests, record = [], {}, Binary.record
        monkeypatch.setattr(Binary, "record", lambda binary: self._unread.append(binary) or record(binary))

    def _request(self, name):
        while name not in self._requests:
            binary = self._unread.pop()
            self._requests[digest(binary.image)] = binary._request
        return self._requests[name]

    def run(self, launch, tensors):
        """Each address must lie in one of these tensors' storages."""
        request, words = self._request(launch.binary), iter(launch.parameters)
        signature, constants, _ = request._inputs

        def pointer(address, dtype):
            storage = next(
                s for s in (x.untyped_storage() for x in tensors) if 0 <= address - s.data_ptr() <= s.nbytes()
            )
            before = (address - storage.data_ptr()) // dtype.itemsize  # negative strides reach these elements
            count = before + (storage.data_ptr() + storage.nbytes() - address) // dtype.itemsize
            memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address - before * dtype.itemsize)
            return torch.frombuffer(memory, dtype=dtype)[before:] if count else torch.empty(0, dtype=dtype)

        def value(path, kind):
            if isinstance(kind, tuple):
                return tuple(value((*path, index), inner) for index, inner in enumerate(kind))
            if kind == "constexpr":
                return constants[path]
            if kind.startswith("*"):
                return pointer(int.from_bytes(next(words), "little"), getattr(torch, DTYPES[kind[1:]]))
            return struct.unpack(FORMATS[kind], next(words))[0]

        arguments = {name: value((at,), kind) for at, (name, kind) in enumerate(signature.items())}
        without_assembly = dict.fromkeys(arguments.keys() & {"PDL", "PTX"}, 0)
        interpret(request.fn, arguments | without_assembly, launch.grid)
