"""Runs what a bundle launched on the stand-in, in Triton's interpreter, from the recorded bytes alone."""

import ctypes
import functools
import struct

import torch

from ferrule.bundles.tracing.launch_records import Binary
from ferrule.triton_api.interpreter import interpret

FORMATS = {"u1": "?", "i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f", "fp64": "d"}
DTYPES = {"fp16": "float16", "fp32": "float32", "u1": "bool", "u8": "uint8", "i32": "int32", "i64": "int64"}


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
            size = (storage.data_ptr() + storage.nbytes() - address) // dtype.itemsize * dtype.itemsize
            return (
                torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
                if size
                else torch.empty(0, dtype=dtype)
            )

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
