"""Compares the contents of one output after two runs."""

import enum
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

_CHUNK = 1 << 22
_SAMPLED = 1021
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Relative to an element's magnitude plus the output's mean magnitude. Each allows a few roundings in that type.
TOLERANCES = {"float64": 1e-9, "float32": 5e-4, "float16": 8e-3, "bfloat16": 4e-2, "float8": 0.26}

Grids = tuple[Sequence[int], Sequence[int]]  # of the two runs


class Relation(enum.Enum):
    SAME = enum.auto()
    FIRST_LACKS = enum.auto()  # equal where both wrote, but the first left part unwritten
    SECOND_LACKS = enum.auto()
    REGROUPED = enum.auto()  # differs in the way that per-block partial results would
    DIFFERENT = enum.auto()


def tolerance_name(dtype: torch.dtype) -> str | None:
    name = str(dtype).removeprefix("torch.")
    return ("float8" if dtype.itemsize == 1 else name) if dtype.is_floating_point else None


@dataclass(frozen=True)
class CompareSpec:
    """How to compare an output. `before` is the caller's data, and `marker` the byte that replaced it, if any."""

    before: torch.Tensor
    marker: int | None
    tolerance: float
    slack: int = 0  # for integers that may have been rounded from floats
    floor: float = 0.0  # floats that differ by no more than this agree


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
    """The mean magnitude of the finite, non-zero values."""
    sizes = values.abs().nan_to_num(0.0, 0.0, 0.0)
    return sizes.sum(dtype=torch.float64) / (sizes > 0).sum().clamp(min=1)


def _apart(first: torch.Tensor, second: torch.Tensor, spec: CompareSpec) -> torch.Tensor:
    """Which elements differ by more than rounding. NaN equals NaN."""
    if not first.dtype.is_floating_point and not spec.slack:
        return _bits(first) != _bits(second)
    a, b = _numbers(first), _numbers(second)
    scale = torch.minimum(_typical_size(a), _typical_size(b))
    scale = scale + spec.floor / spec.tolerance if spec.floor else scale
    allowed = spec.slack or spec.tolerance * (torch.minimum(a.abs(), b.abs()) + scale.to(a.dtype))
    return ~(((a - b).abs() <= allowed) | (a == b) | (a.isnan() & b.isnan()))


def cancellation_noise(inputs: Sequence[torch.Tensor], output: torch.Tensor) -> float:
    """An estimate of the absolute rounding error of a sum whose terms cancel, which scales with the terms."""
    terms = max(inputs, key=torch.Tensor.numel, default=None)
    if terms is None or not output.is_floating_point() or terms.numel() < 2 * output.numel():
        return 0.0
    places = torch.arange(_SAMPLED, device="cpu") * (terms.numel() - 1) // (_SAMPLED - 1)
    typical = float(terms.detach().take(places.to(terms.untyped_storage().device)).abs().double().nanmedian())
    rounding = torch.finfo(torch.float64 if terms.dtype == torch.float64 else torch.float32).eps
    noise = 128 * rounding * typical * math.sqrt(terms.numel() / output.numel())
    return noise if math.isfinite(noise) else 0.0


def _marker_bits(marker: int, tensor: torch.Tensor) -> int:
    return int.from_bytes([marker] * tensor.element_size(), signed=True)


def count_apart(got: torch.Tensor, wanted: torch.Tensor, spec: CompareSpec) -> int:
    """How many elements differ from a reference. An unwritten element passes if it was zero and should be zero."""
    count = 0
    for a, b, before in _chunks(got, wanted, spec.before):
        apart = _apart(a, b, spec)
        if spec.marker is not None:
            unwritten = _bits(a) == _marker_bits(spec.marker, a)
            apart &= ~(unwritten & (_bits(before) == 0) & (_numbers(b) == 0))
        count += int(apart.sum())
    return count


def _follows_the_grid(written: tuple[float, float], grids: Grids) -> bool:
    """Whether the runs wrote the same number of elements for each block, along some axes on which the grids differ."""
    axes = [pair for pair in zip(*grids, strict=True) if pair[0] != pair[1]]
    return any(
        written[0] * math.prod(b for _, b in some) == written[1] * math.prod(a for a, _ in some)
        for count in range(1, len(axes) + 1)
        for some in itertools.combinations(axes, count)
    )


def relate_coverage(first: torch.Tensor, second: torch.Tensor, marker: int, grids: Grids) -> Relation:
    """Compare only which elements were written. For outputs with random values."""
    counts = []
    for b, a in _chunks(second, first):
        wrote_a, wrote_b = (_bits(side) != _marker_bits(marker, side) for side in (a, b))
        counts.append(torch.stack([mask.sum() for mask in (wrote_a, wrote_b, wrote_a & wrote_b)]).tolist())
    written_a, written_b, both = map(sum, zip(*counts, strict=True))
    # A random integer may equal the marker by chance.
    if not first.dtype.is_floating_point or _follows_the_grid((written_a, written_b), grids):
        return Relation.SAME
    if written_a == both < written_b:
        return Relation.FIRST_LACKS
    return Relation.SECOND_LACKS if written_b == both < written_a else Relation.SAME


def _close_throughout(first: torch.Tensor, second: torch.Tensor, spec: CompareSpec) -> bool:
    """A cheaper test for the usual case: both runs wrote the same elements, and differ only by rounding."""
    for b, a, before in _chunks(second, first, spec.before):
        start = _bits(before) if spec.marker is None else _marker_bits(spec.marker, a)
        one_sided = (_bits(a) != start) != (_bits(b) != start)
        if (one_sided | _apart(a, b, spec)).any():
            return False
    return True


def relate(first: torch.Tensor, second: torch.Tensor, spec: CompareSpec, grids: Grids) -> Relation:
    """`first` and `second` are flat, and `second` is on the device."""
    marker, tolerance = spec.marker, spec.tolerance
    if all(torch.equal(_bits(a), _bits(b)) for b, a in _chunks(second, first)):
        return Relation.SAME
    if _close_throughout(first, second, spec):
        return Relation.SAME
    totals = []
    for b, a, before in _chunks(second, first, spec.before):
        start = _bits(before) if marker is None else _marker_bits(marker, a)
        wrote_a, wrote_b = _bits(a) != start, _bits(b) != start
        apart = _apart(a, b, spec)
        x, y = _numbers(a), _numbers(b)
        only_a, only_b, both = wrote_a & ~wrote_b, wrote_b & ~wrote_a, wrote_a & wrote_b
        if marker is None:
            only_a, only_b = only_a & apart, only_b & apart
        else:  # writing zeros over the caller's zeros changes nothing
            blank = _bits(before) == 0
            only_a, only_b = only_a & ~(blank & (x == 0)), only_b & ~(blank & (y == 0))
        counts = [mask.sum() for mask in (only_a, only_b, apart & both, wrote_a, wrote_b)]
        extremes = [torch.where(both, x, math.inf).min(), torch.where(both, x, -math.inf).max()]
        p, q = (v if marker is None else torch.where(wrote, v, 0) for v, wrote in ((x, wrote_a), (y, wrote_b)))
        p, q = (v.nan_to_num(0.0, 0.0, 0.0).double() for v in (p, q))
        gaps = [total for gap in (p - q, p.square() - q.square()) for total in (gap.sum(), gap.square().sum())]
        totals.append(torch.stack([v.double() for v in (*counts, *gaps, *extremes)]).tolist())
    columns = list(zip(*totals, strict=True))
    extra_a, extra_b, conflicts, written_a, written_b, *sums = map(sum, columns[:9])
    per_block = _follows_the_grid((written_a, written_b), grids)
    if conflicts:
        same_total, same_squares = (
            abs(net) <= max(tolerance, 1e-3) * math.sqrt(squared) for net, squared in (sums[:2], sums[2:])
        )
        # Partial sums preserve the total. If the sum of squares is preserved too, values only moved or changed sign.
        regrouped = (same_total and not same_squares) or (per_block and bool(extra_a or extra_b))
        return Relation.REGROUPED if regrouped else Relation.DIFFERENT
    if not extra_a and not extra_b:
        return Relation.SAME
    # On constant data, per-block results agree wherever both runs wrote.
    if per_block and (min(columns[9]) == max(columns[10]) or (extra_a and extra_b)):
        return Relation.REGROUPED
    if extra_a and extra_b:
        return Relation.DIFFERENT
    return Relation.FIRST_LACKS if extra_b else Relation.SECOND_LACKS


@functools.cache
def load_kernels(device: torch.device) -> None:
    """Preload the torch kernels of a typical comparison. CUDA loads each on first use, which takes 0.2 s in all."""
    before, first, second = (torch.full((8,), value, dtype=torch.float32, device=device) for value in (0, 1, 1.0001))
    relate(first, second, CompareSpec(before, None, TOLERANCES["float32"]), ((1,), (1,)))


def widest_tolerance(roundings: Iterable[str], output: torch.dtype) -> float:
    """The loosest tolerance of these dtypes. FP8 inputs widen exactly, so they count as bf16 for other outputs."""
    own = tolerance_name(output)
    return max((TOLERANCES["bfloat16" if r == "float8" != own else r] for r in roundings), default=0.0)
