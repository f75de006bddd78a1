"""Loads a binary on the current device, and launches it through Triton's launcher."""

import codecs
import os
import re
from collections.abc import Iterable
from typing import Any

from triton.compiler.compiler import max_shared_mem

from ferrule.locks import Lock
from ferrule.triton_api import CompiledKernel, OutOfResources, descriptor_arguments, driver, knobs

_TENSOR_MEMORY_COLUMNS = 512
# Above this, Triton adds a launch attribute that the native launcher does not have.
_LARGEST_PLAIN_SHARED_MEMORY = 228 * 1024

# A shorter one, such as /tmp, tells nothing, and might match instructions by chance.
_SHORTEST_PRIVATE_FOLDER = 6

_lock = Lock()
_metadata_classes: dict[tuple[str, ...], Any] = {}


class _LazyLauncher:
    """Triton 3.6 runs a C compiler to make each launcher. Most binaries never need theirs."""

    def __init__(self, binary: CompiledKernel) -> None:
        self._inputs = binary.src, binary.metadata
        self._launcher: Any = None

    def _real(self) -> Any:
        if self._launcher is None:
            self._launcher = driver.active().launcher_cls(*self._inputs)
        return self._launcher

    def __call__(self, *args: Any) -> Any:
        return self._real()(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real(), name)


class _ResidentKernel(CompiledKernel):
    def __del__(self) -> None:
        pass


def keep_loaded(binary: object) -> None:
    """From Triton 3.8 a binary unloads its module when it is collected. That invalidates a capture under way, and any
    graph that replays the kernel, so ferrule's stay loaded as they do on earlier versions."""
    if type(binary) is CompiledKernel and hasattr(CompiledKernel, "__del__"):
        binary.__class__ = _ResidentKernel


def load(binary: CompiledKernel, device: int) -> None:
    """Raises OutOfResources if the binary does not fit the device."""
    metadata = binary.metadata
    keep_loaded(binary)
    with _lock:
        if binary.module is None:
            # Triton makes a class for each binary: fifty objects, which bring a full garbage collection nearer.
            binary.metadata = _metadata_classes.setdefault(metadata._fields, type(metadata))(*metadata)
            if metadata.shared > max_shared_mem(device):
                raise OutOfResources(metadata.shared, max_shared_mem(device), "shared memory")
            if (getattr(metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
                binary._init_handles()  # Triton knows the exact limit
            else:
                _load_without_launcher(binary, device)
    threads = metadata.num_warps * metadata.target.warp_size
    if threads > binary.n_max_threads:
        raise OutOfResources(threads, binary.n_max_threads, "threads")


def _load_without_launcher(binary: CompiledKernel, device: int) -> None:
    about = binary.name, binary.metadata_group, binary.hash
    if knobs.runtime.kernel_load_start_hook is not None:
        knobs.runtime.kernel_load_start_hook(None, None, *about)
    loaded = driver.active().utils.load_binary(binary.name, binary.kernel, binary.metadata.shared, device)
    module, binary.function, binary.n_regs, binary.n_spills, binary.n_max_threads = loaded
    binary._run, binary._module_pid = _LazyLauncher(binary), os.getpid()
    binary.module = module  # last: other threads take it to mean that all is set
    if knobs.runtime.kernel_load_end_hook is not None:
        knobs.runtime.kernel_load_end_hook(module, binary.function, *about)


def _leaves(types: Iterable[Any]) -> list[str]:
    return [leaf for kind in types for leaf in (_leaves(kind) if isinstance(kind, tuple) else [kind])]


def _passed(binary: CompiledKernel) -> list[str]:
    return [leaf for leaf in _leaves(binary.src.signature.values()) if leaf != "constexpr"]


def beyond_native(binary: CompiledKernel) -> str | None:
    """The feature of this binary that only Triton's launcher supports, or None."""
    metadata = binary.metadata
    if metadata.target.backend != "cuda":
        return f"{metadata.target.backend} device"
    if unusual := descriptor_arguments.beyond_native(metadata):
        return unusual
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        return "scratch"
    if metadata.shared > _LARGEST_PLAIN_SHARED_MEMORY:
        return "oversized shared memory"
    return None


def launch_record(binary: CompiledKernel) -> dict[str, Any]:
    """The loaded binary's fields for a fast-path entry."""
    metadata, passed = binary.metadata, _passed(binary)
    return {
        "function": binary.function,
        "parameter_count": sum(not descriptor_arguments.is_descriptor_type(leaf) for leaf in passed),
        "encodings": descriptor_arguments.encodings(passed, metadata),
        "threads": 32 * metadata.num_warps,
        "shared": metadata.shared,
        "cluster": metadata.num_ctas,
        "cooperative": metadata.launch_cooperative_grid,
        "pdl": metadata.launch_pdl,
    }


def check_exportable(binary: CompiledKernel) -> None:
    metadata = binary.metadata
    if unusual := descriptor_arguments.beyond_native(metadata):
        raise NotImplementedError(f"C++ cannot pass {unusual}")
    if "gsan" in getattr(metadata, "instrumentation_mode", ""):
        raise NotImplementedError("C++ cannot pass the arguments of Triton's sanitizer")
    if (columns := getattr(metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise OutOfResources(columns, _TENSOR_MEMORY_COLUMNS, "tensor memory")


def portable_record(binary: CompiledKernel) -> dict[str, Any]:
    """All that it takes to launch a binary that is not loaded, as plain data."""
    metadata, passed = binary.metadata, _passed(binary)
    forms = descriptor_arguments.forms(passed, metadata)
    types = ("pointer" if name.startswith("*") else "u1" if name == "i1" else name for name in passed)
    scratch = (f"{use}_scratch_{fact}" for use in ("global", "profile") for fact in ("size", "align"))
    return {
        "capability": metadata.target.arch,
        "symbol": binary.name,
        "warps": metadata.num_warps,
        "shared": metadata.shared,
        "cluster": metadata.num_ctas,
        "cooperative": bool(metadata.launch_cooperative_grid),
        "pdl": bool(metadata.launch_pdl),
        **{name: getattr(metadata, name) for name in scratch},
        "parameters": [
            {"type": "descriptor", **forms[at]} if at in forms else {"type": name} for at, name in enumerate(types)
        ],
    }


def without_source_folders(binary: CompiledKernel) -> bytes:
    """The cubin, with the folders in its line table and its assertions overwritten by `.////`, of the same length."""
    image = bytes(binary.kernel)
    paths = re.findall(rb'^\s*\.file\s+\d+ "(.*)"', binary.asm["ptx"].encode(), re.MULTILINE)
    folders = {os.path.dirname(form) for path in paths for form in (path, codecs.escape_decode(path)[0])}
    for folder in sorted(folders, key=len, reverse=True):
        if len(folder) >= _SHORTEST_PRIVATE_FOLDER:
            image = re.sub(re.escape(folder) + rb"(?=[/\0])", b".".ljust(len(folder), b"/"), image)
    return image


def build_launcher(binary: CompiledKernel) -> None:
    """Builds the launcher now, which `launch_with_triton` would otherwise do on first use."""
    if isinstance(binary.run, _LazyLauncher):
        binary.run._real()


def launch_with_triton(binary: CompiledKernel, grid: tuple[int, int, int], device: int, values: Iterable[Any]) -> None:
    stream = driver.active().get_current_stream(device)
    values = tuple(values)
    hooks = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    about = binary.launch_metadata(grid, stream, *values)
    binary.run(*grid, stream, binary.function, binary.packed_metadata, about, *hooks, *values)
