"""The public functions, their checks and their launches."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from ferrule.codegen import pdl
from ferrule.errors import ArgumentError, OperandError
from ferrule.op.handwritten import Eager, Handwritten
from ferrule.op.inference import New
from ferrule.op.random_keys import draw_key
from ferrule.quant.checks import FLOATS, INDICES, check_dtype, check_tensor, is_whole_number
from ferrule.quant.reference import uses_torch
from ferrule.sampling import sorted_reference
from ferrule.sampling.drawing import draw_tokens
from ferrule.sampling.sorted_reference import Option
from ferrule.sampling.summaries import normalize_rows, summarize_groups
from ferrule.symbolic.symbols import as_float, is_symbol, minimum, pinned
from ferrule.triton_api.host_math import cdiv, next_power_of_2

# A row's summary fits one program's registers, and a group fits a tile.
_MOST_GROUPS, _SMALLEST_GROUP, _SUMMARY_TILE, _DRAWING_TILE = 2048, 32, 4096, 8192
MAX_VOCABULARY = _MOST_GROUPS * _SUMMARY_TILE
# The tile's elements for each warp of the drawing kernel.
_ELEMENTS_OF_A_WARP = 512
# An odd multiplier, so that the offsets of one seed all have different keys.
_OFFSET_STEP = 0x5851F42D4C957F2D


def _summarize(scores: Tensor, temperature: Option, group: int, probs: bool) -> tuple[Tensor, tuple[Any, ...], int]:
    """Returns the summaries, the scores with their strides, and the number of groups that a summary has room for."""
    rows, vocabulary = scores.shape
    groups = pinned("the number of groups", next_power_of_2(cdiv(vocabulary, group)))
    summaries, matrix = scores.new_empty((rows, 2, groups), dtype=torch.float32), (scores, *scores.stride())
    tile = min(_SUMMARY_TILE, group * groups)
    summarize_groups[(rows * cdiv(vocabulary, tile),)](
        summaries, matrix, temperature, vocabulary, probs, group, groups, tile, **_launch_options(scores)
    )
    return summaries, matrix, groups


def _launch_options(scores: Tensor) -> dict[str, Any]:
    """Without fused multiply-adds, the maximum's mass is exactly 1, and every pass finds the same masses."""
    return {"PDL": False, "enable_fp_fusion": False, **pdl.options(scores.device)}


def _launch_sample(out: Tensor, scores: Tensor, key: Tensor, *arguments: Any) -> None:
    temperature, top_k, top_p, min_p, joint, probs, in_torch = arguments
    rows, vocabulary = scores.shape
    if rows == 0:
        return
    if in_torch:
        sorted_reference.sample(out, scores, key, (temperature, top_k, top_p, min_p), joint, probs)
        return
    group = pinned("the group's size", max(next_power_of_2(cdiv(vocabulary, _MOST_GROUPS)), _SMALLEST_GROUP))
    summaries, matrix, groups = _summarize(scores, temperature, group, probs)
    lists, tile = scores.new_empty((rows, groups), dtype=torch.int32), min(_DRAWING_TILE, group * groups)
    draw_tokens[(rows,)](
        *(out, summaries, lists, matrix, key, temperature, top_k, top_p, min_p, vocabulary),
        *(joint, probs, group, groups, tile),
        num_warps=max(tile // _ELEMENTS_OF_A_WARP, 1),
        **_launch_options(scores),
    )


def _launch_softmax(out: Tensor, logits: Tensor, temperature: Option, in_torch: bool) -> None:
    rows, vocabulary = logits.shape
    if rows == 0:
        return
    if in_torch:
        sorted_reference.softmax(out, logits, temperature)
        return
    summaries, matrix, groups = _summarize(logits, temperature, _SUMMARY_TILE, False)
    normalize_rows[(rows * cdiv(vocabulary, _SUMMARY_TILE),)](
        out, summaries, matrix, temperature, vocabulary, groups, _SUMMARY_TILE, **_launch_options(logits)
    )


_SAMPLE = Handwritten("sampling.sample", _launch_sample)
_SOFTMAX = Handwritten("sampling.softmax", _launch_softmax)


def _sampled(dtype: torch.dtype, scores: Tensor, *arguments: Any) -> Tensor:
    return _SAMPLE([New(scores.shape[:1], dtype)], scores, *arguments)[0]


_SAMPLED = Eager(_SAMPLE.name, _sampled, 10)


def _check_scores(owner: str, name: str, scores: Any) -> None:
    check_tensor(owner, name, scores, FLOATS)
    if scores.ndim != 2 or not 0 < scores.shape[1] <= MAX_VOCABULARY:
        raise OperandError(
            f"{owner}: {name!r} has the shape {tuple(scores.shape)}. It must be [rows, vocabulary], with a vocabulary "
            f"of 1 to {MAX_VOCABULARY}."
        )


def _per_row(owner: str, name: str, option: Tensor, scores: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    check_tensor(owner, name, option, dtypes, device=scores.device)
    if option.shape != scores.shape[:1]:
        raise OperandError(
            f"{owner}: {name!r} has the shape {tuple(option.shape)}. Pass a number, or one value for each of the "
            f"{scores.shape[0]} rows."
        )
    return option.contiguous()


def _real(owner: str, name: str, option: Any, scores: Tensor, most: float = 1.0) -> Option:
    if type(option) is float and 0 <= option <= most:
        return option
    if isinstance(option, Tensor):
        return _per_row(owner, name, option, scores, (*FLOATS, torch.float64))
    if not isinstance(option, (float, numbers.Real)) or not 0 <= as_float(option) <= most:
        raise ArgumentError(f"{owner}: {name} must be a number from 0 to {most:g} or a tensor, not {option!r}.")
    return as_float(option)


def _count(owner: str, top_k: Any, scores: Tensor) -> Tensor | int:
    if type(top_k) is int and -1 <= top_k <= MAX_VOCABULARY:
        return top_k
    if isinstance(top_k, Tensor):
        return _per_row(owner, "top_k", top_k, scores, INDICES)
    if not is_whole_number(top_k) or top_k < -1:
        raise ArgumentError(f"{owner}: top_k must be a whole number or a tensor, not {top_k!r}. 0 and -1 keep all.")
    return minimum(top_k if is_symbol(top_k) else int(top_k), MAX_VOCABULARY)


def _word(owner: str, name: str, value: Any, device: torch.device) -> Tensor:
    """A seed or an offset, as one int64."""
    if is_whole_number(value):
        return torch.full((), (int(value) + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=device)
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{owner}: {name} must be a whole number or a tensor, not {value!r}.")
    check_tensor(owner, name, value, (torch.int64, torch.uint64), device=device)
    if value.numel() != 1:
        raise OperandError(f"{owner}: {name!r} must have one element, but has the shape {tuple(value.shape)}.")
    word: Tensor = value.view(torch.int64).reshape(())
    return word


def _key(owner: str, device: torch.device, generator: Any, seed: Any, offset: Any) -> Tensor:
    if seed is None and offset is None:
        return draw_key(owner, device, generator)
    if seed is None or generator is not None:
        raise ArgumentError(f"{owner}: pass either a generator, or a seed with an optional offset.")
    key = _word(owner, "seed", seed, device)
    return key if offset is None else torch.add(key, _word(owner, "offset", offset, device), alpha=_OFFSET_STEP)


def _draw(
    owner: str,
    name: str,
    scores: Tensor,
    options: tuple[Any, ...],
    randomness: tuple[Any, ...],
    indices: Tensor | None,
    joint: bool,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    _check_scores(owner, name, scores)
    check_dtype(owner, "dtype", dtype, INDICES)
    scores = scores.detach() if scores.requires_grad else scores
    if indices is not None:
        check_tensor(owner, "indices", indices, INDICES, device=scores.device)
        if indices.ndim != 1:
            raise OperandError(f"{owner}: 'indices' must be a vector, but has the shape {tuple(indices.shape)}.")
        scores = scores.index_select(0, indices)
    temperature, top_k, top_p, min_p = options
    options = (
        _real(owner, "temperature", temperature, scores, math.inf),
        _count(owner, top_k, scores),
        _real(owner, "top_p", top_p, scores),
        _real(owner, "min_p", min_p, scores),
    )
    flags = bool(joint), name == "probs", uses_torch(owner, backend, scores)
    key = _key(owner, scores.device, *randomness)
    tensors = [scores, key, *[each for each in options if type(each) not in (float, int)]]
    tokens: Tensor = _SAMPLED(tensors, dtype, scores, key, *options, *flags)
    return tokens


def sample(
    logits: Tensor,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
    *,
    generator: torch.Generator | None = None,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    indices: Tensor | None = None,
    joint: bool = False,
    dtype: torch.dtype = torch.int64,
    backend: str = "auto",
) -> Tensor:
    """One token for each row of `logits`. Each option is a number or one for each row, applied in this order.

    temperature   divides the logits; 0 takes the first maximum
    top_k         keeps the k highest; 0 keeps all
    top_p         keeps the fewest of the highest whose probabilities reach p
    min_p         keeps those with at least this share of the highest probability
    seed, offset  fix the random numbers, in place of a generator
    indices       the row of `logits` for each token; options then have one value for each index
    joint         top-p measures the probabilities before top-k
    """
    options, randomness = (temperature, top_k, top_p, min_p), (generator, seed, offset)
    return _draw("sample", "logits", logits, options, randomness, indices, joint, dtype, backend)


def sample_from_probs(
    probs: Tensor,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
    *,
    generator: torch.Generator | None = None,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    indices: Tensor | None = None,
    joint: bool = False,
    dtype: torch.dtype = torch.int64,
    backend: str = "auto",
) -> Tensor:
    """As `sample`, from probabilities. A row need not add up to 1."""
    options, randomness = (1.0, top_k, top_p, min_p), (generator, seed, offset)
    return _draw("sample_from_probs", "probs", probs, options, randomness, indices, joint, dtype, backend)


def softmax(logits: Tensor, temperature: Tensor | float = 1.0, *, backend: str = "auto") -> Tensor:
    """The float32 probabilities that `sample` filters. At temperature 0 the maxima share all the probability."""
    _check_scores("softmax", "logits", logits)
    temperature = _real("softmax", "temperature", temperature, logits, math.inf)
    return _SOFTMAX([New(logits.shape, torch.float32)], logits, temperature, uses_torch("softmax", backend, logits))[0]
