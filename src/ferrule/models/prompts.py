"""The padded batch and the cache that transformers' `generate` has prepared, as a decoder takes them."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import GenerateDecoderOnlyOutput

from ferrule.decoder.model_families import Refusal
from ferrule.decoder.model_passes import Decoder
from ferrule.decoder.paged_cache import KVCache

CACHE = "cache" if "cache" in inspect.signature(GenerateDecoderOnlyOutput).parameters else "past_key_values"
_KNOWN_INPUTS = {CACHE, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


@dataclass(frozen=True)
class Prompt:
    """The tensors are on the host."""

    ids: Tensor  # [rows, columns], which end where the mask does
    mask: Tensor  # over the cached columns and the new ones
    past: int  # how many columns are cached
    steps: int  # the most tokens that may follow
    cache: Any  # transformers' cache, if the caller will see it

    def unpadded(self, columns: int) -> list[Tensor]:
        """Each row's tokens in the last columns."""
        return [row[kept] for row, kept in zip(self.ids[:, -columns:], self.mask[:, -columns:], strict=True)]

    def load_cache(self, pages: KVCache) -> None:
        if self.past:
            pages.load(((layer.keys, layer.values) for layer in self.cache.layers), self.mask[:, : self.past])

    def store_cache(self, pages: KVCache, steps: int) -> None:
        """As in transformers, the last token is not in the cache. An error leaves the cache as it was."""
        if self.cache is None:
            return
        mask = torch.cat([self.mask, self.mask.new_ones(len(self.mask), steps - 1)], 1)
        pairs, layers = list(pages.unload(mask)), self.cache.layers
        layers += [DynamicLayer() for _ in pairs[len(layers) :]]
        for layer, (keys, values) in zip(layers, pairs, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = mask.shape[1]


def _check_cache(cache: Any, decoder: Decoder, rows: int, width: int, past: int) -> None:
    """`width` is the most columns that the call can reach."""
    windows = [layer.attention.window for layer in decoder.architecture.layers]
    if len(cache.layers) != len(windows) and (cache.layers or cache.layer_class_to_replicate is not DynamicLayer):
        raise Refusal("the cache's layers are not the model's")
    for layer, window in zip(cache.layers or [DynamicLayer()] * len(windows), windows, strict=True):
        if type(layer) is DynamicSlidingWindowLayer:
            fits = layer.sliding_window == window and not getattr(layer, "record_past", False)
        else:
            fits = type(layer) is DynamicLayer and (window is None or width <= window)
        if not fits or layer.get_seq_length() != past:
            raise Refusal("the cache's layers are not the model's")
        if past and (len(layer.keys), layer.keys.dtype, layer.keys.device) != (rows, decoder.dtype, decoder.device):
            raise Refusal("the cache has another batch size, dtype or device")


def _read_mask(ids: Tensor, config: Any, inputs: dict[str, Any], past: int) -> Tensor:
    """With a cache, `ids` may be the whole sequence or only its new part."""
    if (mask := inputs.get("attention_mask")) is None:  # newer releases drop a mask of ones
        width = getattr(config, "_mask_length", past + ids.shape[1])
        mask = torch.ones(len(ids), width, dtype=torch.bool, device="cpu")
    mask = mask.cpu() != 0
    widths = ids.shape[1], past + ids.shape[1]
    if mask.ndim != 2 or len(mask) != len(ids) or mask.shape[1] not in widths or mask.shape[1] <= past:
        raise Refusal("the attention mask does not fit the prompt and the cache")
    if not mask[:, -1].all():
        raise Refusal("the padding is on the right")
    positions = inputs["position_ids"].cpu()
    if positions.shape not in (mask.shape, (1, mask.shape[1])) or (mask & (positions != mask.cumsum(1) - 1)).any():
        raise Refusal("position_ids do not count the tokens")
    return mask


def read_prompt(ids: Tensor, steps: int, config: Any, inputs: dict[str, Any], decoder: Decoder) -> Prompt:
    """Raises `Refusal` for whatever only transformers can run, or explain."""
    if unknown := [name for name, each in inputs.items() if name not in _KNOWN_INPUTS and _is_given(name, each)]:
        raise Refusal(f"{unknown[0]} was passed")
    cache: Any = inputs.get(CACHE)
    if not inputs["use_cache"]:
        raise Refusal("use_cache is off")
    if type(cache) is not DynamicCache or cache.offloading:
        raise Refusal("the cache is not a DynamicCache on the device")
    if ids.ndim != 2 or not ids.numel() or ids.dtype not in (torch.int32, torch.int64):
        raise Refusal("the prompt is not a matrix of token ids")
    ids, past = ids.to("cpu", torch.int64), cache.get_seq_length()
    if ids.min() < 0 or ids.max() >= min(len(decoder.architecture.embedding), decoder.vocab_size):
        raise Refusal("a token id is outside the vocabulary")
    mask = _read_mask(ids, config, inputs, past)
    width = mask.shape[1] + steps
    # transformers' window counts columns, and the decoder's counts tokens.
    slides = any((layer.attention.window or width) < width for layer in decoder.architecture.layers)
    if slides and (mask[:, :-1] & ~mask[:, 1:]).any():
        raise Refusal("padding lies between tokens, under a sliding window")
    is_seen = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    if is_seen:
        _check_cache(cache, decoder, len(ids), width, past)
    return Prompt(ids, mask, past, steps, cache if is_seen else None)


def _is_given(name: str, value: Any) -> bool:
    if name == "token_type_ids" and isinstance(value, Tensor):  # Gemma 3's processor marks text with zeros
        return bool(value.any())
    return bool(value) if isinstance(value, dict) else value is not None and value is not False
