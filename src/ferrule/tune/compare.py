"""Compares what two runs left in one output."""

import enum
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

_CHUNK = 1 << 22
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Relative to an element's size plus the output's typical size: a few roundings in the narrowest type on the way.
TOLERANCES = {"float64": 1e-9, "float32": 5e-4, "float16": 8e-3, "bfloat16": 4e-2, "float8": 0.26}


class Relation(enum.Enum):
    SAME = enum.auto()
    FIRST_LACKS = enum.auto()  # equal where both wrote, but the first left part unwritten
    SECOND_LACKS = enum.auto()
    REGROUPED = enum.auto()  # differs as partial results for each block would
    DIFFERENT = enum.auto()


def tolerance_name(dtype: torch.dtype) -> str | None:
    name = str(dtype).removeprefix("torch.")
    return ("float8" if dtype.itemsize == 1 else name) if dtype.is_floating_point else None


@dataclass(frozen=True)
class Yardstick:
    """`before` is what the caller had there. `marker` is the byte that both runs found there instead, if any."""

    before: torch.Tensor
    marker: int | None
    tolerance: float
    slack: int = 0  # for integers that may have been rounded from floats


def _chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    device = tensors[0].untyped_storage().device
    for start in range(0, tensors[0].numel(), _CHUNK):
        yield [tensor[start : start + _CHUNK].to(device) for tensor in tensors]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bool or not tensor.dtype.is_floating_point:
        return tensor.view(torch.uint8).float() if tensor.dtype in (torch.bool, torch.uint8) else _bits(tensor).double()
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _typical_size(values: torch.Tensor) -> torch.Tensor:
    """The mean size of what is finite and not zero."""
    sizes = values.abs().nan_to_num(0.0, 0.0, 0.0)
    return sizes.sum(dtype=torch.float64) / (sizes > 0).sum().clamp(min=1)


def _apart(first: torch.Tensor, second: torch.Tensor, tolerance: float, slack: int) -> torch.Tensor:
    """Which elements differ by more than rounding. NaN equals NaN."""
    if not first.dtype.is_floating_point and not slack:
        return _bits(first) != _bits(second)
    a, b = _numbers(first), _numbers(second)
    scale = torch.minimum(_typical_size(a), _typical_size(b))
    allowed = slack or tolerance * (torch.minimum(a.abs(), b.abs()) + scale.to(a.dtype))
    return ~(((a - b).abs() <= allowed) | (a == b) | (a.isnan() & b.isnan()))


def _marker_bits(marker: int, tensor: torch.Tensor) -> int:
    return int.from_bytes([marker] * tensor.element_size(), signed=True)


def count_apart(got: torch.Tensor, wanted: torch.Tensor, yardstick: Yardstick) -> int:
    """How many elements differ from a reference. The caller's zeros need not be written again."""
    count = 0
    for a, b, before in _chunks(got, wanted, yardstick.before):
        apart = _apart(a, b, yardstick.tolerance, yardstick.slack)
        if yardstick.marker is not None:
            unwritten = _bits(a) == _marker_bits(yardstick.marker, a)
            apart &= ~(unwritten & (_bits(before) == 0) & (_numbers(b) == 0))
        count += int(apart.sum())
    return count


def relate_coverage(first: torch.Tensor, second: torch.Tensor, marker: int, programs: tuple[int, int]) -> Relation:
    """For random values, where all that can be compared is which elements were written."""
    counts = []
    for b, a in _chunks(second, first):
        wrote_a, wrote_b = (_bits(side) != _marker_bits(marker, side) for side in (a, b))
        counts.append(torch.stack([mask.sum() for mask in (wrote_a, wrote_b, wrote_a & wrote_b)]).tolist())
    written_a, written_b, both = map(sum, zip(*counts, strict=True))
    # A random integer may equal the marker by chance.
    if not first.dtype.is_floating_point or written_a * programs[1] == written_b * programs[0]:
        return Relation.SAME
    if written_a == both < written_b:
        return Relation.FIRST_LACKS
    return Relation.SECOND_LACKS if written_b == both < written_a else Relation.SAME


def _close_throughout(first: torch.Tensor, second: torch.Tensor, yardstick: Yardstick) -> bool:
    """The usual case, in half the work: both wrote the same elements, and differ only by rounding."""
    for b, a, before in _chunks(second, first, yardstick.before):
        start = _bits(before) if yardstick.marker is None else _marker_bits(yardstick.marker, a)
        one_sided = (_bits(a) != start) != (_bits(b) != start)
        if (one_sided | _apart(a, b, yardstick.tolerance, yardstick.slack)).any():
            return False
    return True


def relate(first: torch.Tensor, second: torch.Tensor, yardstick: Yardstick, programs: tuple[int, int]) -> Relation:
    """`first` and `second` are flat, and `second` is on the device. `programs` are the runs' grid sizes."""
    marker, tolerance, slack = yardstick.marker, yardstick.tolerance, yardstick.slack
    if all(torch.equal(_bits(a), _bits(b)) for b, a in _chunks(second, first)):
        return Relation.SAME
    if _close_throughout(first, second, yardstick):
        return Relation.SAME
    totals = []
    for b, a, before in _chunks(second, first, yardstick.before):
        start = _bits(before) if marker is None else _marker_bits(marker, a)
        wrote_a, wrote_b = _bits(a) != start, _bits(b) != start
        apart = _apart(a, b, tolerance, slack)
        x, y = _numbers(a), _numbers(b)
        only_a, only_b, both = wrote_a & ~wrote_b, wrote_b & ~wrote_a, wrote_a & wrote_b
        if marker is None:
            only_a, only_b = only_a & apart, only_b & apart
        else:  # writing zeros over the caller's zeros changes nothing
            blank = _bits(before) == 0
            only_a, only_b = only_a & ~(blank & (x == 0)), only_b & ~(blank & (y == 0))
        gap = torch.where(both, x - y, 0).nan_to_num(0.0, 0.0, 0.0).double()
        counts = [mask.sum() for mask in (only_a, only_b, apart & both, wrote_a, wrote_b)]
        extremes = [torch.where(both, x, math.inf).min(), torch.where(both, x, -math.inf).max()]
        totals.append(torch.stack([v.double() for v in (*counts, gap.sum(), gap.square().sum(), *extremes)]).tolist())
    columns = list(zip(*totals, strict=True))
    extra_a, extra_b, conflicts, written_a, written_b, net_gap, squared_gap = map(sum, columns[:7])
    if conflicts:
        same_total = abs(net_gap) <= max(tolerance, 1e-3) * math.sqrt(squared_gap) and squared_gap > 0
        return Relation.REGROUPED if extra_a or extra_b or same_total else Relation.DIFFERENT
    if not extra_a and not extra_b:
        return Relation.SAME
    # On constant data, results for each block agree as far as they overlap.
    per_program = min(columns[7]) == max(columns[8]) and written_a * programs[1] == written_b * programs[0]
    if per_program or (extra_a and extra_b):
        return Relation.REGROUPED
    return Relation.FIRST_LACKS if extra_b else Relation.SECOND_LACKS


@functools.cache
def load_kernels(device: torch.device) -> None:
    """CUDA loads each of torch's kernels on first use. Those of the usual comparison take 0.2 s."""
    before, first, second = (torch.full((8,), value, dtype=torch.float32, device=device) for value in (0, 1, 1.0001))
    relate(first, second, Yardstick(before, None, TOLERANCES["float32"]), (1, 1))


def widest_tolerance(roundings: Iterable[str], output: torch.dtype) -> float:
    """Narrow inputs are widened exactly, so their errors are those of the type that the kernel computes in."""
    own = tolerance_name(output)
    return max((TOLERANCES["bfloat16" if r == "float8" != own else r] for r in roundings), default=0.0)
