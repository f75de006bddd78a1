"""Private copies of the memory that trials write. The caller's tensors are only ever read."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.hardware import host
from ferrule.hardware.runtime import Device
from ferrule.launch.spans import Span, overlaps, whole_storage
from ferrule.settings import current
from ferrule.torch_api.tensor_kinds import make_subclass, set_conj, set_neg, storage_id

# Left free for loading binaries, local memory, red zones and the temporaries of a comparison.
RESERVE = 256 << 20
# Spare bytes after each copy on a GPU, so that a config that overruns the copy hits no other allocation.
RED_ZONE = 256 << 10
# A copy's address equals the original's modulo this, which is the alignment of torch's CUDA allocator.
_ALIGNMENT = 512
OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class CannotTuneError(Exception):
    """Trials would put the caller's data or memory at risk. The message says why."""


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """Turns an out-of-memory error in a trial into CannotTuneError, so that the caller's launch still runs."""
    try:
        yield
    except OUT_OF_MEMORY as error:
        raise CannotTuneError(f"its trials ran out of memory ({str(error).partition('. ')[0]})") from None


class MemoryBudget:
    """Accounts for the memory of copies, within `snapshot_budget`, `host_snapshot_budget` and the free memory."""

    def __init__(self, device: Device, set_aside: int) -> None:
        settings = current()
        self.on_gpu = device.target is not None
        self._device_left = settings.snapshot_budget
        self._host_left = settings.host_snapshot_budget
        if self.on_gpu:
            free = device.free_bytes(enough=RESERVE + set_aside + self._device_left)
            if free < RESERVE + set_aside:
                raise CannotTuneError(
                    f"{device} has {free >> 20} MiB free, and timing needs {RESERVE + set_aside >> 20}"
                )
            self._device_left = min(self._device_left, free - RESERVE - set_aside)

    def spend(self, size: int, name: str, *, host_will_do: bool) -> bool:
        """Counts a copy against a budget. Returns whether it may be on the device."""
        if size <= self._device_left and (self.on_gpu or size <= host.available_memory() // 2):
            self._device_left -= size
            return True
        if host_will_do and size <= min(self._host_left, host.available_memory() // 2):
            self._host_left -= size
            return False
        raise CannotTuneError(
            f"trials may write {name!r}, and a copy of its {size / 2**20:.1f} MiB does not fit the free memory within "
            f"snapshot_budget{' or host_snapshot_budget' * host_will_do}"
        )

    def like(self, original: torch.Tensor, name: str) -> torch.Tensor:
        """Allocate a tensor for a copy that is only compared, and so may be on the host."""
        on_device = self.spend(original.numel() * original.element_size(), name, host_will_do=True)
        return torch.empty_like(original, device=original.untyped_storage().device if on_device else "cpu")


def storage_span(tensor: torch.Tensor) -> Span:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@dataclass
class _Region:
    """A copy of one storage, or of several that overlap."""

    span: Span  # of the caller's memory
    copy: torch.Tensor  # bytes, with the red zone
    pairs: list[tuple[torch.Tensor, torch.Tensor]]  # each storage's bytes: the copy's, then the caller's


class Scratch:
    """Whole storages are copied, since a kernel may reach beyond the view that it is given."""

    def __init__(self, budget: MemoryBudget, tensors: Iterable[torch.Tensor]) -> None:
        """`tensors` are all the call's tensors. Any that aliases a copied tensor is redirected to the same copy."""
        self._budget = budget
        self._given = {id(tensor): tensor for tensor in tensors}
        self._sources = {storage_span(tensor): tensor for tensor in self._given.values()}
        self._regions: list[_Region] = []
        self._storages: dict[Span, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}  # the copy's, the caller's
        self._twins: dict[int, torch.Tensor] = {}  # by the original's id, so that `is` holds between copies too
        self._views: list[weakref.ref[torch.Tensor]] = []

    def add(self, name: str, tensor: torch.Tensor) -> None:
        start, end = span = storage_span(tensor)
        if start == end or self.holds(start) or self._region_of(span):
            return
        group = {span: tensor}
        while more := {s: t for s, t in self._sources.items() if s not in group and overlaps(s, group)}:
            group |= more
        start, end = min(first for first, _ in group), max(last for _, last in group)
        copy = self._allocate(name, tensor, start, end - start)
        pairs = [(copy[first - start : last - start], whole_storage(each)) for (first, last), each in group.items()]
        for private, source in pairs:
            private.copy_(source)
        self._regions.append(_Region((start, end), copy, pairs))

    def _allocate(self, name: str, like: torch.Tensor, address: int, size: int) -> torch.Tensor:
        place, on_gpu = like.untyped_storage().device, self._budget.on_gpu
        self._budget.spend(size, name, host_will_do=like.is_cpu)
        length = size + RED_ZONE * on_gpu  # the interpreter checks bounds itself
        pinned = on_gpu and place.type == "cpu" and like.is_pinned()
        block = torch.empty(length + _ALIGNMENT, dtype=torch.uint8, device=place, pin_memory=pinned)
        return block[(address - block.data_ptr()) % _ALIGNMENT :][:length]

    def _region_of(self, span: Span) -> _Region | None:
        return next((r for r in self._regions if r.span[0] <= span[0] < span[1] <= r.span[1]), None)

    def holds(self, address: int) -> bool:
        """Whether this address is in a copy."""
        return any(0 <= address - region.copy.data_ptr() <= len(region.copy) for region in self._regions)

    def locate(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The bytes of this tensor's copy, and the offset of its first element in them."""
        region = self._region_of(storage_span(tensor))
        assert region
        return region.copy, tensor.data_ptr() - region.span[0]

    def private(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same view of the copy. A tensor whose memory was not copied is returned as it is."""
        region = self._region_of(span := storage_span(tensor))
        if region is None:
            return tensor
        if id(tensor) in self._twins:
            return self._twins[id(tensor)]
        if span not in self._storages:  # of the original's size, so that offsets and bounds carry over
            start = int(region.copy.storage_offset()) + span[0] - region.span[0]
            own = region.copy.untyped_storage()[start : start + span[1] - span[0]]
            self._storages[span] = own, tensor.untyped_storage()
        storage = self._storages[span][0]
        view: Any = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        set_neg(view, tensor.is_neg())
        set_conj(view, tensor.is_conj())
        # Heuristics and hooks may look at a tensor's class, attributes and `requires_grad`.
        twin: torch.Tensor = make_subclass(type(tensor), view, tensor.requires_grad)
        vars(twin).update(vars(tensor))
        if tensor.is_leaf:
            twin.grad = tensor.grad
        if id(tensor) in self._given:
            self._twins[id(tensor)] = twin
        self.follow(twin)
        return twin

    def follow(self, view: torch.Tensor) -> None:
        """If user code keeps this view of a copy, `release` makes it a view of the caller's memory."""
        self._views.append(weakref.ref(view))

    def reset(self, only: Sequence[Span] | None = None) -> None:
        """Copy the caller's data in again: all of it, or the storages that meet these spans of the caller's memory."""
        for region in self._regions:
            if only is None or overlaps(region.span, only):
                for private, source in region.pairs:
                    private.copy_(source)

    def release(self) -> None:
        """Drop the copies now, since a traceback may outlive the trials and would keep them alive."""
        originals = {storage_id(own): original for own, original in self._storages.values()}
        self._given, self._sources, self._twins, self._regions, self._storages = {}, {}, {}, [], {}
        for view in (each() for each in self._views):
            if view is not None and (original := originals.get(storage_id(view.untyped_storage()))) is not None:
                # A failed `resize_` leaves a view that fits no storage.
                with contextlib.suppress(RuntimeError), torch.inference_mode(view.is_inference()), torch.no_grad():
                    view.set_(original, view.storage_offset(), view.shape, view.stride())
        self._views = []
