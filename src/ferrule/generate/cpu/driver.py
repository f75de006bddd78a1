"""The Python side of driver.c: a loaded kernel, and the words that describe a walk to it."""

import ctypes
import functools
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from ferrule.locks import after_fork

# As in driver.c.
MEMORY, NUMBER, COUNTER = range(3)
FAILED = 2

_PF_FORKNOEXEC = 0x40

_thread_hooks: list[ctypes.c_void_p] = []
_forked = False


class Placement(NamedTuple):
    """Where a port's elements are. Offsets, strides and steps count elements."""

    kind: int
    word: int  # which of a call's words has its address or value
    offset: int
    itemsize: int
    strides: tuple[int, int]  # within a tile
    whole: tuple[bool, bool]  # along which axes it is as long as the tile
    steps: tuple[int, ...]  # from tile to tile, along each axis


class Walk(NamedTuple):
    sizes: tuple[int, int]  # of the two axes that a tile has
    sides: tuple[int, int]
    tiles: tuple[int, ...]  # how many there are along each axis
    grain: int  # the fewest that are worth a thread
    placements: tuple[Placement, ...]


def pack_walk(walk: Walk, spare: int) -> bytes:
    """`spare` is the entry point for tiles that the kernel refuses, or 0."""
    words = [spare, *walk.sizes, *walk.sides, walk.grain, len(walk.placements), len(walk.tiles)]
    for each in walk.placements:
        words += each.kind, each.word, each.offset, each.itemsize, *each.strides, *each.whole
    words += *walk.tiles, *(step for each in walk.placements for step in each.steps)
    return struct.pack(f"{len(words)}q", *words)


@functools.cache
def _parallel_for() -> int | None:
    """From torch's stable C interface. It keeps to `torch.get_num_threads()`, with the threads that eager uses."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


def _is_a_fork() -> bool:
    """By Linux's flags for the process, since the fork may have come before this module was imported."""
    try:
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)
    except OSError:
        return False


@after_fork
def _stay_on_one_thread() -> None:
    """OpenMP would wait for ever for the threads that the parent had."""
    global _forked
    _forked = True
    for hook in _thread_hooks:
        hook.value = None


class Library:
    """Loaded from a private copy, so that nothing that happens to the cache folder can reach it."""

    def __init__(self, code: bytes) -> None:
        with tempfile.NamedTemporaryFile(prefix=f"ferrule-{len(_thread_hooks)}-", suffix=".so") as file:
            file.write(code)
            file.flush()
            library = ctypes.CDLL(file.name)
        self.run = library.ferrule_run
        self.entry = ctypes.cast(library.ferrule_kernel_argv, ctypes.c_void_p).value or 0
        _thread_hooks.append(hook := ctypes.c_void_p.in_dll(library, "ferrule_parallel_for"))
        hook.value = None if _forked or _is_a_fork() else _parallel_for()
