"""The tensors that a call writes: copied for trials, reset between them, and compared."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.errors import SettingError, suggest
from ferrule.launch.arguments import is_descriptor, leaves, pointers
from ferrule.launch.spans import Span, overlaps, span_of, whole_storage
from ferrule.tune import compare
from ferrule.tune.call import Call
from ferrule.tune.compare import CompareSpec, Grids, Relation, tolerance_name
from ferrule.tune.scratch import RED_ZONE, CannotTuneError, MemoryBudget, Scratch, storage_span
from ferrule.tune.write_analysis import RAW, effects_of_call, integer_addresses, parameter_of

Reference = Callable[[dict[str, Any]], Any]

# As floats these bytes are a NaN that no arithmetic produces; as integers, an unlikely value.
_FLOAT_MARKER, _INTEGER_MARKER = 0xFF, 0xA5


def _span(tensor: torch.Tensor) -> Span:
    return span_of(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.element_size())


def _has_gaps(tensor: torch.Tensor) -> bool:
    start, end = _span(tensor)
    elements = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return elements * tensor.element_size() < end - start


@dataclass
class Output:
    """The bytes that an output spans, or the red zone on one side of them."""

    name: str
    parameter: str
    tensor: torch.Tensor
    live: torch.Tensor  # bytes, in scratch
    kept: torch.Tensor  # bytes: a snapshot of an earlier run's result
    spec: CompareSpec
    has_snapshot: bool  # `spec.before` is a copy, from which every checked run starts

    def shaped(self, data: torch.Tensor) -> torch.Tensor:
        return data.view(self.tensor.dtype).as_strided(self.tensor.shape, self.tensor.stride())


class Outputs:
    """Raises CannotTuneError if a writable tensor cannot be copied. With `hooked`, every tensor is writable."""

    def __init__(self, call: Call, budget: MemoryBudget, *, hooked: bool, verifying: bool) -> None:
        tuner = call.tuner
        found = list(pointers(call.arguments))
        self._call, self._budget = call, budget
        self._effects = effects = effects_of_call(call.fn, call.arguments)
        addresses = {RAW, *integer_addresses(call.fn, call.arguments)}
        if addresses & effects.writes:
            raise CannotTuneError(
                "the kernel writes through addresses that it holds as integers, which trials cannot point at a copy. "
                "Pass those tensors as arguments or in a tuple, or put a config in kernel.cache"
            )
        declared = {*tuner.reset_to_zero, *tuner.restore_value}
        if unknown := sorted(declared - set(tuner.arg_names)):
            raise SettingError(
                f"{call.name}: reset_to_zero or restore_value names {unknown[0]!r}, which is no argument. "
                f"{suggest(unknown[0], tuner.arg_names)}"
            )
        written = [(name, value) for name, value in found if parameter_of(name) in effects.writes | declared]
        for name, value in written:
            if not isinstance(value, torch.Tensor):
                raise CannotTuneError(f"the kernel may write {name!r}, which is no torch tensor and cannot be copied")
        tensors = [(name, value) for name, value in found if isinstance(value, torch.Tensor)]
        for name, value in tensors:
            if value.numel() and _span(value)[1] > storage_span(value)[1]:
                raise CannotTuneError(f"the storage of {name!r} has been freed or shrunk")
        has_reference = verifying and getattr(getattr(tuner, "_ferrule_options", None), "reference", None)
        self.scratch = Scratch(budget, [value for _, value in tensors])
        for name, value in tensors if hooked or has_reference else written:
            self.scratch.add(name, value)
        # Aliasing is decided by address: one storage may hold an input and an output, and two storages may overlap.
        reads = effects.reads | declared
        self._read = [
            _span(t) for name, t in tensors if t.numel() and (parameter_of(name) in reads or addresses & reads)
        ]
        self._reused = None if hooked else self._read
        self._zeroed = [self.scratch.private(t) for name, t in tensors if parameter_of(name) in tuner.reset_to_zero]
        self._roundings = {*effects.roundings, *filter(None, (tolerance_name(value.dtype) for _, value in tensors))}
        self._inputs = [
            t for name, t in tensors if parameter_of(name) in reads and t.is_floating_point() and t.itemsize > 1
        ]
        compared = {id(value): (name, value) for name, value in reversed(written) if verifying and value.numel()}
        spans = [_span(value) for _, value in compared.values()]
        self.compared = [output for pair in reversed(compared.values()) for output in self._outputs(*pair, spans)]

    def _outputs(self, name: str, tensor: torch.Tensor, written: list[Span]) -> Iterator[Output]:
        """Yields the tensor, and then the red zones around it, which reveal out-of-bounds writes."""
        (start, end), size, dtype = _span(tensor), tensor.element_size(), tensor.dtype
        copy, at = self.scratch.locate(tensor)
        marker = _FLOAT_MARKER if tolerance_name(dtype) else _INTEGER_MARKER
        tolerance = compare.widest_tolerance(self._roundings, dtype)
        slack = int(bool(self._roundings) and dtype in (torch.int8, torch.uint8))

        live, marked = copy[at : at + end - start], not overlaps((start, end), self._read)
        before = whole_storage(tensor)[int(tensor.storage_offset()) * size :][: end - start]
        if has_snapshot := not marked and _has_gaps(tensor):  # another thread may be writing the gaps
            before = self._budget.like(live, name).copy_(before)
        spec = CompareSpec(before.view(dtype), marker if marked else None, tolerance, slack)
        yield Output(name, parameter_of(name), tensor, live, self._budget.like(live, name), spec, has_snapshot)

        # A red zone ends where the copy does, or where another output begins.
        room_below = min([RED_ZONE, at, *(start - last for first, last in written if first < start)])
        room_above = min(
            [RED_ZONE, len(copy) - at - len(live), *(first - end for first, last in written if last > end)]
        )
        below, above = (max(room, 0) // size * size for room in (room_below, room_above))
        is_read = overlaps(storage_span(tensor), self._read)
        for side, zone in (("before", copy[at - below : at]), ("after", copy[at + len(live) :][:above])):
            if len(zone):
                before = zone.clone()
                own = (len(zone) if side == "before" else storage_span(tensor)[1] - end) * is_read
                before[own:] = marker
                spec = CompareSpec(before.view(dtype), None, tolerance, slack)
                kept = torch.empty_like(zone)
                yield Output(f"the memory {side} {name}", parameter_of(name), tensor, zone, kept, spec, True)

    def check_private(self, arguments: dict[str, Any], is_temporary: Callable[[torch.Tensor], bool]) -> None:
        """Raises if the kernel would write outside scratch, to a tensor from a hook, a heuristic or a config."""
        writes = effects_of_call(self._call.fn, arguments).writes
        for parameter in writes & arguments.keys():
            for name, leaf in leaves(parameter, arguments[parameter]):
                pointer = leaf.base if is_descriptor(leaf) else leaf
                if not hasattr(pointer, "data_ptr") or self.scratch.holds(address := pointer.data_ptr()) or not address:
                    continue
                if not isinstance(pointer, torch.Tensor) or not is_temporary(pointer):
                    raise CannotTuneError(f"the kernel writes {name!r}, which a hook, a heuristic or a config supplies")

    def reset(self) -> None:
        """Prepare a timed run. Only the storages that the kernel also reads are copied again."""
        self.scratch.reset(self._reused)

    def mark(self) -> None:
        """Prepare a verification run: restore everything and fill write-only outputs with the marker."""
        self.scratch.reset()
        for output in self.compared:
            if output.has_snapshot:
                output.live.copy_(output.spec.before.view(torch.uint8))
        for output in self.compared:
            if output.spec.marker is not None:
                output.live.fill_(output.spec.marker)

    def zero(self) -> None:
        for tensor in self._zeroed:
            tensor.zero_()

    def keep(self) -> None:
        for output in self.compared:
            output.kept.copy_(output.live)

    def relate(self, grids: Grids) -> dict[str, Relation]:
        """Compare the kept run with the latest run, output by output."""
        relations = {}
        for output in self.compared:
            first, second = (data.view(output.tensor.dtype) for data in (output.kept, output.live))
            if output.parameter not in self._effects.varying:
                relation = compare.relate(first, second, output.spec, grids)
                if relation is not Relation.SAME and (floor := compare.cancellation_noise(self._inputs, output.tensor)):
                    relation = compare.relate(first, second, dataclasses.replace(output.spec, floor=floor), grids)
            elif output.spec.marker is None or output.parameter in self._effects.scattered:
                relation = Relation.SAME
            else:
                relation = compare.relate_coverage(first, second, output.spec.marker, grids)
            relations[output.name] = relation
        return relations

    def keep_expected(self, kernel: str, expected: Any) -> list[str]:
        """Store a reference's result as the kept run. Returns the names of the outputs that it covers."""
        by_name = {output.name: output for output in self.compared if parameter_of(output.name) == output.parameter}
        if expected is None:  # the reference wrote into the arguments
            self.keep()
            return list(by_name)
        if isinstance(expected, torch.Tensor) and len(by_name) == 1:
            expected = dict.fromkeys(by_name, expected)
        if not isinstance(expected, dict) or not expected or not set(expected) <= set(by_name):
            raise SettingError(f"{kernel}: reference must return a dict with tensors for some of {list(by_name)}.")
        for name, value in expected.items():
            output = by_name[name]
            if not isinstance(value, torch.Tensor) or value.shape != output.tensor.shape:
                got = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
                raise SettingError(f"{kernel}: reference gave {got} for {name!r}, not {tuple(output.tensor.shape)}.")
            output.shaped(output.kept).copy_(value)
        return list(expected)

    def mismatch(self, names: list[str]) -> str | None:
        """How the latest run differs from the reference, if it does."""
        for output in self.compared:
            if output.name in names:
                got, wanted = (output.shaped(data).reshape(-1) for data in (output.live, output.kept))
                before = output.shaped(output.spec.before).reshape(-1)
                if wrong := compare.count_apart(got, wanted, dataclasses.replace(output.spec, before=before)):
                    return f"{wrong} of the {got.numel()} elements of {output.name!r} differ"
        return None

    def release(self) -> None:
        self.compared, self._zeroed, self._inputs = [], [], []
        self.scratch.release()
