"""The kernels of cross entropy, on logits shaped [batch, classes, positions].

A row's loss is the sum of `-share * log_softmax(logits)` over its classes. A class index gives one class a *hard*
share, which is read through the index. Label smoothing and probabilities give every class a *soft* share, which is
summed in the same pass as the softmax's statistics. Both kinds include the class weights.
"""

# Triton cannot compile the annotation `float | None`.
# ruff: noqa: RUF013
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ferrule import math as fm
from ferrule.codegen.rows.stages import vector_map_of
from ferrule.ops import combines
from ferrule.ops.class_indices import take
from ferrule.ops.combines import add_exponentials, exponentials_of_vectors, one_exponential, quick_exp
from ferrule.ops.elementwise import FLOATS, Rules, make_kernel
from ferrule.ops.norms import _add_pairs, _scaled
from ferrule.ops.rows import make_reduction
from ferrule.ops.softmaxes import _peak_and_log


@triton.jit
def _capped(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        x = softcap * fm.tanh(x * (1 / softcap))
    return x


@triton.jit
def _soft_share(probability: tl.tensor, weight: tl.tensor, smoothing: tl.tensor, classes: tl.tensor) -> tl.tensor:
    share = smoothing / classes.to(smoothing.dtype)
    if probability is not None:
        share = share + (1 - smoothing) * probability
    return _scaled(share, weight)


@triton.jit
def _exponential(input: tl.tensor, softcap: float = None) -> tuple[tl.tensor, tl.tensor]:
    peak, total = one_exponential(_capped(input, softcap))
    return peak, total


@vector_map_of(_exponential)
@triton.jit
def _exponentials_of_vectors(input: tl.tensor, softcap: float = None) -> tuple[tl.tensor, tl.tensor]:
    peak, total = exponentials_of_vectors(_capped(input, softcap))
    return peak, total


@triton.jit
def _soft_term(
    input: tl.tensor,
    count: tl.tensor,
    smoothing: float,
    softcap: float = None,
    probability: tl.tensor = None,
    weight: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    peak, total = _exponential(input, softcap)
    share = _soft_share(probability, weight, smoothing, count).to(peak.dtype)
    return peak, total, tl.where(peak == float("-inf"), share * float("inf"), 0), share


@triton.jit
def _add_soft_terms(
    m: tl.tensor, s: tl.tensor, depth_a: tl.tensor, mass_a: tl.tensor,
    n: tl.tensor, t: tl.tensor, depth_b: tl.tensor, mass_b: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`mass` sums the shares, and `depth` sums share * (peak - logit). A sum of share * logit would cancel."""
    peak, total = add_exponentials(m, s, n, t)
    deepened = tl.where(m > n, mass_b, mass_a) * tl.abs(m - n)
    return peak, total, depth_a + depth_b + tl.where(tl.minimum(m, n) == float("-inf"), 0, deepened), mass_a + mass_b


@triton.jit
def _soft_results(
    peak: tl.tensor, total: tl.tensor, depth: tl.tensor, mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    peak, log = _peak_and_log(peak, total)
    return peak, log, mass, depth + mass * log


@triton.jit
def _counted(
    peak: tl.tensor, ignore_index: int, target: tl.tensor = None, target_weight: tl.tensor = None
) -> tl.tensor:
    """A row's part of the mean's denominator. `peak` gives only the shape and the dtype."""
    one = _scaled(tl.full(peak.shape, 1, peak.dtype), target_weight)
    if target is not None:
        one = tl.where(target == ignore_index, 0, one)
    return one


@triton.jit
def _row_loss(
    peak: tl.tensor,
    log: tl.tensor,
    smoothing: float,
    ignore_index: int,
    softcap: float = None,
    target: tl.tensor = None,
    target_weight: tl.tensor = None,
    picked: tl.tensor = None,
    soft_loss: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    if target is None:
        loss = soft_loss
    else:
        loss = _scaled(1 - smoothing, target_weight) * (peak - _capped(picked, softcap) + log)
        if soft_loss is not None:
            loss += soft_loss
        loss = tl.where(target == ignore_index, 0, loss)
    return loss, _counted(peak, ignore_index, target, target_weight)


@triton.jit
def _reduced(total: tl.tensor, denominator: tl.tensor, MEAN: tl.constexpr) -> tl.tensor:
    return fm.div(total, denominator) if MEAN else total


def _row_scale(
    peak: tl.tensor, grad: tl.tensor, ignore_index: int, target: tl.tensor = None, denominator: tl.tensor = None
) -> tl.tensor:
    """The gradient of a row's loss. `peak` gives only the shape and the dtype."""
    scale = grad.to(peak.dtype)
    if denominator is not None:
        scale = fm.div(scale, denominator)
    if target is not None:
        scale = tl.where(target == ignore_index, 0, scale)
    return scale


@triton.jit
def _before_cap(gradient: tl.tensor, capped: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        tanh = capped * (1 / softcap)
        gradient *= 1 - tanh * tanh
    return gradient


@triton.jit
def _hard_gradient(
    peak: tl.tensor,
    log: tl.tensor,
    input: tl.tensor,
    scale: tl.tensor,
    softcap: float = None,
    target_weight: tl.tensor = None,
) -> tl.tensor:
    """`_logit_gradient` without soft shares, as the last stage of the reduction that finds `peak` and `log`."""
    capped = _capped(input, softcap)
    return _before_cap(_scaled(quick_exp(capped - peak - log), target_weight), capped, softcap) * scale


def _logit_gradient(
    input: tl.tensor,
    peak: tl.tensor,
    log: tl.tensor,
    scale: tl.tensor,
    smoothing: float,
    classes: int,
    AT_TARGET: tl.constexpr,
    softcap: float = None,
    target_weight: tl.tensor = None,
    mass: tl.tensor = None,
    probability: tl.tensor = None,
    weight: tl.tensor = None,
) -> tl.tensor:
    capped = _capped(input, softcap)
    softmax = quick_exp(capped - peak - log)
    gradient = tl.zeros(input.shape, input.dtype)
    if probability is None:
        gradient = _scaled(1 - smoothing, target_weight) * (softmax - 1 if AT_TARGET else softmax)
    if mass is not None:
        gradient += softmax * mass - _soft_share(probability, weight, smoothing, classes).to(input.dtype)
    return _before_cap(gradient, capped, softcap) * scale


def _reduction(*stages: Any, outputs: int = 1) -> Any:
    return make_reduction("cross_entropy", *stages, outputs="COMPUTE_TYPE " * outputs, dtypes=FLOATS, out="casts")


def _kernel(scalar: Any, apart: str) -> Any:
    return make_kernel("cross_entropy_backward", scalar, Rules(dtypes=FLOATS, apart=apart))


_statistics = _reduction(add_exponentials, combines.NO_EXPONENTIALS, _exponential, _peak_and_log, outputs=2)
_soft_statistics = _reduction(_add_soft_terms, (*combines.NO_EXPONENTIALS, 0, 0), _soft_term, _soft_results, outputs=4)
_statistics_and_gradient = make_reduction(
    "cross_entropy",
    *(add_exponentials, combines.NO_EXPONENTIALS, _exponential, _peak_and_log, _hard_gradient),
    outputs="DEFAULT COMPUTE_TYPE COMPUTE_TYPE",
    dtypes=FLOATS,
)
_denominator = _reduction(combines.add, 0, _counted)
_loss = _reduction(_add_pairs, (0, 0), _row_loss, _reduced)
_scales = _kernel(_row_scale, "grad target denominator")
_gradient = _kernel(_logit_gradient, "peak log scale target_weight mass probability weight")


class Rows(NamedTuple):
    """Numbers for each row, [batch, 1, positions] in float32 or float64. None where the criterion needs none."""

    peak: Tensor
    log: Tensor  # of the sum of exp(logit - peak). Added to a large peak, it would be lost
    mass: Any  # the sum of the soft shares
    picked: Any  # the target's logit
    target_weight: Any
    soft_loss: Any = None

    def part(self, rows: slice) -> "Rows":
        return Rows(*(each if each is None else each[rows] for each in self))  # type: ignore[arg-type]


class Criterion(NamedTuple):
    """The checked arguments of a loss, and the steps that compute it."""

    target: Tensor  # contiguous int64 indices, [batch, 1, positions], or probabilities in the logits' shape
    weight: Tensor | None  # [1, classes, 1]
    ignore_index: int
    smoothing: float | None  # not 0, since a recorded plan can tell None from a float but not two floats apart
    softcap: float | None
    reduction: str

    @property
    def indices(self) -> Any:
        return None if self.target.is_floating_point() else self.target

    @property
    def probabilities(self) -> Any:
        return self.target if self.target.is_floating_point() else None

    @property
    def is_soft(self) -> bool:
        return self.smoothing is not None or self.probabilities is not None

    @property
    def _smoothing(self) -> float:
        return 0.0 if self.smoothing is None else self.smoothing

    def rows(self, peak: Tensor, log: Tensor, mass: Tensor, picked: Tensor | None = None) -> Rows:
        """Looks up the targets' weights, and allocates `picked` if it is needed and not given."""
        if self.indices is None:
            return Rows(peak, log, mass, None, None)
        picked, target_weight = peak.new_empty(peak.shape) if picked is None else picked, None
        if self.weight is not None:
            weights = self.weight.expand(peak.shape[0], self.weight.shape[1], peak.shape[2])
            target_weight = take(peak.new_empty(peak.shape), weights, self.target, self.ignore_index)
        return Rows(peak, log, mass if self.is_soft else None, picked, target_weight)

    def with_soft_loss(self, rows: Rows) -> Rows:
        return rows._replace(soft_loss=rows.peak.new_empty(rows.peak.shape)) if self.is_soft else rows

    def pick(self, rows: Rows, logits: Tensor) -> None:
        if self.indices is not None:
            take(rows.picked, logits, self.target, self.ignore_index)

    def measure(self, rows: Rows, logits: Tensor) -> None:
        """Fills `rows` in one pass over the logits."""
        self.pick(rows, logits)
        if self.is_soft:
            inputs = logits, self._smoothing, self.softcap, self.probabilities, self.weight
            _soft_statistics(*inputs, 1, True, out0=rows.peak, out1=rows.log, out2=rows.mass, out3=rows.soft_loss)
        else:
            _statistics(logits, self.softcap, 1, True, out0=rows.peak, out1=rows.log)

    def write_loss(self, out: Tensor, rows: Rows) -> None:
        dim, out = (1, out.view(rows.peak.shape)) if self.reduction == "none" else (None, out.view(1, 1, 1))
        options = self._smoothing, self.ignore_index, self.softcap
        terms = self.indices, rows.target_weight, rows.picked, rows.soft_loss
        _loss(rows.peak, rows.log, *options, *terms, self.reduction == "mean", dim, True, out=out)

    def denominator(self, rows: Rows) -> Any:
        if self.reduction != "mean":
            return None
        return _denominator(rows.peak, self.ignore_index, self.indices, rows.target_weight)

    def scales(self, rows: Rows, grad: Tensor, denominator: Tensor | None) -> Any:
        """The gradient of each row's loss. `grad` is 0-dim, or has the shape of the rows."""
        out = rows.peak.new_empty(rows.peak.shape)
        return _scales(rows.peak, grad, self.ignore_index, self.indices, denominator, out=out)

    def write_gradient(self, out: Tensor, logits: Tensor, rows: Rows, scales: Tensor, classes: int) -> None:
        """Right for every class but an index's, which `target_gradients` gives. `out` may be the logits."""
        inputs = logits, rows.peak, rows.log, scales, self._smoothing, classes, False, self.softcap
        weight = self.weight if self.is_soft else None
        _gradient(*inputs, rows.target_weight, rows.mass, self.probabilities, weight, out=out)

    def measure_and_differentiate(self, rows: Rows, logits: Tensor, scales: Tensor) -> None:
        """`measure`, and then `write_gradient` over the logits. Without soft shares, one kernel does both."""
        if self.is_soft:
            self.measure(rows, logits)
            self.write_gradient(logits, logits, rows, scales, logits.shape[1])
        else:
            self.pick(rows, logits)
            inputs = logits, self.softcap, scales, rows.target_weight
            _statistics_and_gradient(*inputs, 1, True, out0=logits, out1=rows.peak, out2=rows.log)

    def target_gradients(self, rows: Rows, scales: Tensor, classes: int) -> Any:
        inputs = rows.picked, rows.peak, rows.log, scales, self._smoothing, classes, True, self.softcap
        out = scales.new_empty(scales.shape)
        return _gradient(*inputs, rows.target_weight, rows.mass, None, rows.target_weight, out=out)
