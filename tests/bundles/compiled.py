"""A bundle's generated C++, built and called through its C interface. It takes arguments as a loaded bundle does."""

import ctypes
import json
import subprocess
from types import SimpleNamespace

import torch

from ferrule.bundles import foreign, loading

NUMBERS = {"bool": ctypes.c_bool, "int": ctypes.c_int64, "uint": ctypes.c_uint64, "float": ctypes.c_double}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
    )


def converted(parameter, value):
    if not parameter["is_tensor"]:
        return NUMBERS[parameter["type"]](value)
    if not parameter["is_measured"]:
        return ctypes.c_void_p(value.data_ptr())
    return Tensor(
        value.data_ptr(), value.ndim, *((ctypes.c_int64 * value.ndim)(*each) for each in (value.shape, value.stride()))
    )


def compile_bundle(folder, *flags):
    """Linked to the runtime that Python has, which saves building it again."""
    runtime = loading._runtime()
    command = [
        "c++",
        "-std=c++17",
        "-shared",
        "-fPIC",
        *flags,
        f"-I{folder}/include",
        f'-DFERRULE_BUNDLE_FOLDER="{folder}"',
    ]
    subprocess.run([*command, folder / "src/programs.cpp", runtime._name, "-o", folder / "library.so"], check=True)
    library, manifest = ctypes.CDLL(str(folder / "library.so")), json.loads((folder / "manifest.json").read_text())

    def function(described):
        def call(*values):
            held, device = [], next(each for each in values if isinstance(each, torch.Tensor)).get_device()
            queue = loading._Queue(
                foreign.current_stream(device), loading._allocate, None, (device, held), True, device
            )
            given = [converted(*pair) for pair in zip(described["parameters"], values, strict=True)]
            loading._check(library[f"{manifest['name']}_{described['name']}"](ctypes.byref(queue), *given), held)

        return call

    return SimpleNamespace(**{each["name"]: function(each) for each in manifest["functions"]})
