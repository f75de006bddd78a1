"""The Python side of tile_loop.c: loads a kernel, and packs the description of its loop over tiles."""

import ctypes
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

from ferrule.locks import after_fork
from ferrule.torch_api import abi

# As in tile_loop.c.
MEMORY, NUMBER, COUNTER = range(3)
FAILED = 2

_PF_FORKNOEXEC = 0x40

_thread_hooks: list[ctypes.c_void_p] = []
_forked = False


class Placement(NamedTuple):
    """Where a port's elements are. Offsets, strides and steps count elements."""

    kind: int
    word: int  # the index of the argument word with its address or value
    offset: int
    itemsize: int
    strides: tuple[int, int]  # within a tile
    whole: tuple[bool, bool]  # for each tile axis, whether it spans the tile
    steps: tuple[int, ...]  # from tile to tile, along each axis


class Walk(NamedTuple):
    sizes: tuple[int, int]  # of the two axes that a tile has
    sides: tuple[int, int]
    tiles: tuple[int, ...]  # the number of tiles along each axis
    grain: int  # the fewest tiles that are worth a thread
    placements: tuple[Placement, ...]


def pack_walk(walk: Walk, spare: int) -> tuple[int, ...]:
    """`spare` is the entry point for tiles that the kernel refuses, or 0."""
    words = [spare, *walk.sizes, *walk.sides, walk.grain, len(walk.placements), len(walk.tiles)]
    for each in walk.placements:
        words += each.kind, each.word, each.offset, each.itemsize, *each.strides, *each.whole
    words += *walk.tiles, *(step for each in walk.placements for step in each.steps)
    return tuple(words)


@functools.cache
def _parallel_for() -> int | None:
    """The address of torch's stable-ABI parallel_for, which uses eager's threads and `torch.get_num_threads()`."""
    return ctypes.cast(abi.library().torch_parallel_for, ctypes.c_void_p).value


def _is_a_fork() -> bool:
    """Reads Linux's process flags, since the fork may have come before this module was imported."""
    try:
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)
    except OSError:
        return False


@after_fork
def _stay_on_one_thread() -> None:
    """In a forked child, OpenMP would wait forever for the parent's threads."""
    global _forked
    _forked = True
    for hook in _thread_hooks:
        hook.value = None


class Library:
    """A kernel's shared library, loaded from a private copy so that changes to the cache folder cannot affect it."""

    def __init__(self, code: bytes) -> None:
        with tempfile.NamedTemporaryFile(prefix=f"ferrule-{len(_thread_hooks)}-", suffix=".so") as file:
            file.write(code)
            file.flush()
            library = ctypes.CDLL(file.name)
        self.run = ctypes.cast(library.ferrule_run, ctypes.c_void_p).value
        self.entry = ctypes.cast(library.ferrule_kernel_argv, ctypes.c_void_p).value or 0
        _thread_hooks.append(hook := ctypes.c_void_p.in_dll(library, "ferrule_parallel_for"))
        hook.value = None if _forked or _is_a_fork() else _parallel_for()
