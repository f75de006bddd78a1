"""The two loops of linear_cross_entropy, each of which holds one chunk of the logits at a time.

`forward` takes chunks of tokens. Each has whole rows, so it can turn them into their gradient at once, and multiply
that out before the incoming gradient is known: three GEMMs in all. `backward` serves where that would be wrong or too
large. It computes the logits again, a fourth GEMM, in chunks of classes.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule.gemm.function import matmul
from ferrule.op.recording import is_exporting
from ferrule.ops import reductions
from ferrule.ops.arithmetic import addcmul, mul
from ferrule.ops.class_indices import put
from ferrule.ops.loss_kernels import Criterion, Rows
from ferrule.ops.scatter_gather import add_rows
from ferrule.settings import current
from ferrule.symbolic import trace
from ferrule.symbolic.symbols import maximum, minimum
from ferrule.triton_api.host_math import cdiv

# The most chunks of tokens whose gradients are summed in bf16.
CHUNKS = 8
# GEMMs gain nothing from more tokens than this.
_MOST_TOKENS = 4096
# Elements to which rows are aligned, for cuBLAS.
_ALIGNMENT = 16
_CPU_BLOCK = 2048
# The bound on the logits' gradient in fp16, near the top of its range so that small probabilities do not underflow.
_FP16_BOUND = 2.0**14


def _aligned(count: int) -> int:
    return (count + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _slices(count: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, count)) for first in range(0, count, max(step, 1)))


def _multiply(out: Tensor, a: Tensor, b: Tensor, *, add: bool = False) -> None:
    """Writes `a @ b`, or adds it. `out` may be float32 for half factors."""
    options: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if options and not out.is_cuda:  # PyTorch has no such GEMM here, so the factors are widened a block at a time
        if not add:
            out.zero_()
        for inner in _slices(len(b), _CPU_BLOCK):
            wide = b[inner].float()
            for rows in _slices(len(a), _CPU_BLOCK):
                out[rows].addmm_(a[rows, inner].float(), wide)
    elif add:
        torch.addmm(out, a, b, **options, out=out)
    else:
        torch.mm(a, b, **options, out=out)


def _logits(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = input.new_empty(len(input), _aligned(len(weight)))[:, : len(weight)]
    if input.is_cuda and current().batch_invariant:  # cuBLAS chooses its order of summation by the number of rows
        matmul(input, weight.T, bias=bias, out=out)
        return out
    return torch.mm(input, weight.T, out=out) if bias is None else torch.addmm(bias, input, weight.T, out=out)


def _chunk_length(tokens: int, width: int, at_most_chunks: bool) -> int:
    """Each chunk moves the whole weight through memory, so a short input is cut into fewer."""
    length = maximum(cdiv(tokens, CHUNKS), minimum(width // 4, cdiv(tokens, 2)))
    return minimum(_aligned(length if at_most_chunks else minimum(length, _MOST_TOKENS)), tokens)


def _measure_in_export(criterion: Criterion, rows: Rows, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """C++ has neither cuBLAS nor loops. So this takes ferrule's GEMM, and at most CHUNKS chunks in one buffer."""
    (tokens, width), classes = input.shape, weight.shape[0]
    length = _chunk_length(tokens, width, True)
    buffer = input.new_empty(length, _aligned(classes)).narrow(1, 0, classes)

    def run(first: int) -> None:
        if first < tokens:
            chunk = slice(first, first + length)
            logits = buffer[: input[chunk].shape[0]]
            matmul(input[chunk], weight.T, bias=bias, out=logits, split_k=1)  # splitting would multiply the paths
            criterion._replace(target=criterion.target[chunk]).measure(rows.part(chunk), logits[..., None])

    for number in range(CHUNKS):
        trace.current().aside(functools.partial(run, number * length))


def _choose_seed(seed: Tensor, criterion: Criterion, denominator: Tensor | None, dtype: torch.dtype) -> None:
    """The incoming gradient that `forward` assumes. In fp16 it does the job of a GradScaler's scale."""
    seed.fill_(_FP16_BOUND if dtype == torch.float16 else 1)
    if dtype == torch.float16:
        if denominator is not None:
            seed.mul_(denominator)
        if criterion.weight is not None:
            seed.div_(criterion.weight.abs().amax())
        seed.masked_fill_((seed == 0) | ~seed.isfinite(), 1)


def _add_targets(
    d_input: Tensor,
    d_weight: Tensor,
    d_bias: Tensor,
    input: Tensor,
    weight: Tensor,
    terms: Tensor,
    criterion: Criterion,
) -> None:
    """Adds the targets' terms, which are by far the largest. They come last, so that they are rounded only once."""
    target = criterion.target.flatten()
    terms = terms.flatten().masked_fill_(target == criterion.ignore_index, 0)[:, None]
    target = target.clamp(0, len(weight) - 1)  # so an ignored row adds its 0 to some class
    if d_input.numel():
        addcmul(d_input, weight[target], terms, out=d_input)
    if d_weight.numel():
        add_rows(d_weight, target, mul(input, terms))
    if d_bias.numel():
        add_rows(d_bias[:, None], target, terms)


def forward(
    loss: Tensor, peak: Tensor, log: Tensor, mass: Tensor, picked: Tensor,
    seed: Tensor, d_input: Tensor, d_weight: Tensor, d_bias: Tensor,
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *arguments: Any,
) -> None:  # fmt: skip
    """Writes each gradient that has elements, for an incoming gradient of `seed`. `dtype` is that of the logits."""
    criterion, (tokens, width), classes = Criterion(*arguments), input.shape, weight.shape[0]
    input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    rows = criterion.with_soft_loss(criterion.rows(peak, log, mass, picked))
    differentiates = any(each.numel() for each in (d_input, d_weight, d_bias))
    if differentiates:
        denominator = criterion.denominator(rows)
        _choose_seed(seed, criterion, denominator, dtype)
        scales, zeros = criterion.scales(rows, seed, denominator), torch.zeros_like(peak)
        d_bias.zero_()

    def run(chunk: slice) -> None:
        """A function, so that its logits are freed before the next are made."""
        part, part_rows = criterion._replace(target=criterion.target[chunk]), rows.part(chunk)
        matrix = _logits(input[chunk], weight, bias)
        if differentiates:
            part.measure_and_differentiate(part_rows, logits := matrix[..., None], scales[chunk])
            put(logits, zeros[chunk], part.target, part.ignore_index)
        else:
            part.measure(part_rows, matrix[..., None])
        if d_input.numel():
            _multiply(d_input[chunk], matrix, weight)
        if d_weight.numel():
            _multiply(d_weight, matrix.T, input[chunk], add=chunk.start > 0)
        if d_bias.numel():
            d_bias.add_(reductions.sum(matrix, 0, dtype=d_bias.dtype))

    if is_exporting():
        _measure_in_export(criterion, rows, input, weight, bias)
    else:
        for chunk in _slices(tokens, _chunk_length(tokens, width, d_weight.dtype == torch.bfloat16)):
            run(chunk)
    if differentiates:
        terms = criterion.target_gradients(rows, scales, classes)
        _add_targets(d_input, d_weight, d_bias, input, weight, terms, criterion)
    criterion.write_loss(loss, rows)


def backward(
    d_input: Tensor, d_weight: Tensor, d_bias: Tensor, grad: Tensor,
    peak: Tensor, log: Tensor, mass: Tensor, picked: Tensor,
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *arguments: Any,
) -> None:  # fmt: skip
    """Writes each gradient that has elements. `d_input` is summed over the chunks, so it is float32 or float64."""
    criterion, classes, input = Criterion(*arguments), len(weight), input.to(dtype)
    rows = criterion.rows(peak, log, mass, picked)
    scales = criterion.scales(rows, grad, criterion.denominator(rows))
    at_targets = None if criterion.indices is None else criterion.target_gradients(rows, scales, classes)

    def run(chunk: slice) -> None:
        part = criterion._replace(
            target=criterion.target if at_targets is not None else criterion.target[:, chunk],
            weight=None if criterion.weight is None else criterion.weight[:, chunk],
        )
        weights = weight[chunk].to(dtype)
        matrix = _logits(input, weights, None if bias is None else bias[chunk].to(dtype))
        part.write_gradient(logits := matrix[..., None], logits, rows, scales, classes)
        if at_targets is not None:
            put(logits, at_targets, part.target, part.ignore_index, chunk.start)
        if d_input.numel():
            _multiply(d_input, matrix, weights, add=chunk.start > 0)
        if d_bias.numel():
            reductions.sum(matrix, 0, out=d_bias[chunk])
        if d_weight.numel():
            _multiply(d_weight[chunk], matrix.T, input)

    for chunk in _slices(classes, _aligned(cdiv(classes, 2 * CHUNKS))):
        run(chunk)
