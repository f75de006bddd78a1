"""`flashinfer.sampling`. Every sampler is deterministic, whatever `deterministic` says."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from ferrule import sampling
from ferrule.compat.flashinfer.missing import missing_names, refuse_options
from ferrule.errors import OperandError
from ferrule.quant.checks import INDICES, check_tensor, chosen

__all__ = [
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_sampling_from_probs",
]
__getattr__ = missing_names(__name__)

Word = int | Tensor | None
_ORDERS = {"top_k_first": False, "joint": True}


def _by_index(name: str, option: Any, scores: Tensor, indices: Tensor) -> Any:
    """A filter has a value for each input row, while a temperature has one for each index."""
    if name == "temperature" or not isinstance(option, Tensor):
        return option
    check_tensor("sampling", "indices", indices, INDICES, device=option.device)
    if option.shape != scores.shape[:1]:
        raise OperandError(
            f"sampling: {name!r} has the shape {tuple(option.shape)}. Pass a number, or one value for each of the "
            f"{len(scores)} input rows, also with indices."
        )
    return option[indices]


def _draw(
    sample: Callable[..., Tensor],
    scores: Tensor,
    indices: Tensor | None,
    randomness: tuple[Generator | None, Word, Word],
    check_nan: bool,
    others: dict[str, Any],
    **filters: Any,
) -> Tensor:
    """The tokens are int32, or have the dtype of `indices`."""
    refuse_options("sampling", others)
    if check_nan and scores.isnan().any():
        raise OperandError("The sampler's input has a NaN, and check_nan is set.")
    if indices is not None:
        filters = {name: _by_index(name, option, scores, indices) for name, option in filters.items()}
    (generator, seed, offset), dtype = randomness, torch.int32 if indices is None else indices.dtype
    return sample(scores, **filters, generator=generator, seed=seed, offset=offset, indices=indices, dtype=dtype)


def _both(top_k: Tensor | int, top_p: Tensor | float, order: str) -> dict[str, Any]:
    return {"top_k": top_k, "top_p": top_p, "joint": chosen("sampling", "filter_apply_order", order, _ORDERS)}


def softmax(
    logits: Tensor, temperature: Tensor | float | None = None, enable_pdl: bool | None = None, **others: Any
) -> Tensor:
    refuse_options("softmax", others)
    return sampling.softmax(logits, 1.0 if temperature is None else temperature)


def sampling_from_logits(
    logits: Tensor, indices: Tensor | None = None, deterministic: bool = True, generator: Generator | None = None,
    check_nan: bool = False, seed: Word = None, offset: Word = None, *, temperature: Tensor | float | None = None,
    **others: Any,
) -> Tensor:  # fmt: skip
    filters = {"temperature": 1.0 if temperature is None else temperature}
    return _draw(sampling.sample, logits, indices, (generator, seed, offset), check_nan, others, **filters)


def sampling_from_probs(
    probs: Tensor, indices: Tensor | None = None, deterministic: bool = True, generator: Generator | None = None,
    check_nan: bool = False, seed: Word = None, offset: Word = None, **others: Any,
) -> Tensor:  # fmt: skip
    return _draw(sampling.sample_from_probs, probs, indices, (generator, seed, offset), check_nan, others)


def top_k_sampling_from_probs(
    probs: Tensor, top_k: Tensor | int, indices: Tensor | None = None, deterministic: bool = True,
    generator: Generator | None = None, check_nan: bool = False, seed: Word = None, offset: Word = None, **others: Any,
) -> Tensor:  # fmt: skip
    return _draw(sampling.sample_from_probs, probs, indices, (generator, seed, offset), check_nan, others, top_k=top_k)


def top_p_sampling_from_probs(
    probs: Tensor, top_p: Tensor | float, indices: Tensor | None = None, deterministic: bool = True,
    generator: Generator | None = None, check_nan: bool = False, seed: Word = None, offset: Word = None, **others: Any,
) -> Tensor:  # fmt: skip
    return _draw(sampling.sample_from_probs, probs, indices, (generator, seed, offset), check_nan, others, top_p=top_p)


def min_p_sampling_from_probs(
    probs: Tensor, min_p: Tensor | float, indices: Tensor | None = None, deterministic: bool = True,
    generator: Generator | None = None, check_nan: bool = False, seed: Word = None, offset: Word = None, **others: Any,
) -> Tensor:  # fmt: skip
    return _draw(sampling.sample_from_probs, probs, indices, (generator, seed, offset), check_nan, others, min_p=min_p)


def top_k_top_p_sampling_from_logits(
    logits: Tensor, top_k: Tensor | int, top_p: Tensor | float, indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first", deterministic: bool = True, generator: Generator | None = None,
    check_nan: bool = False, seed: Word = None, offset: Word = None, *, temperature: Tensor | float | None = None,
    **others: Any,
) -> Tensor:  # fmt: skip
    filters = {"temperature": 1.0 if temperature is None else temperature, **_both(top_k, top_p, filter_apply_order)}
    return _draw(sampling.sample, logits, indices, (generator, seed, offset), check_nan, others, **filters)


def top_k_top_p_sampling_from_probs(
    probs: Tensor, top_k: Tensor | int, top_p: Tensor | float, indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first", deterministic: bool = True, generator: Generator | None = None,
    check_nan: bool = False, seed: Word = None, offset: Word = None, **others: Any,
) -> Tensor:  # fmt: skip
    filters = _both(top_k, top_p, filter_apply_order)
    return _draw(sampling.sample_from_probs, probs, indices, (generator, seed, offset), check_nan, others, **filters)
