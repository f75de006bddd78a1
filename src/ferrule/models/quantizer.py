"""The hook into transformers' loading. It keeps low-bit modules out of the load, and then builds them one by one."""

import re
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from ferrule.lowbit.linear_module import Linear
from ferrule.lowbit.model_config import mark_as_loaded
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.lowbit_sources import Source

_METHOD = "ferrule"


class LowBitRequest(QuantizationConfigMixin):
    """`device` is for a load without a device map."""

    def __init__(self, source: Source, device: torch.device | None) -> None:
        self.quant_method, self.source, self.device = _METHOD, source, device

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


class _Placeholder(nn.Module):
    """Its buffer tells a device map the module's size, and afterwards tells which device the module got."""

    room: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
        # A parent's initializer may write to these.
        self.weight, self.bias = torch.empty(1, 1, device="meta"), torch.empty(1, device="meta")


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, dtype: torch.dtype, checkpoint_files: list[str], **others: Any) -> None:
        self._checkpoint, self._dtype = Checkpoint(checkpoint_files, model), dtype
        sizes = self.quantization_config.source.select(model, self._checkpoint)
        self._replaced = {name: model.get_submodule(name) for name in sizes}
        for name, size in sizes.items():
            model.set_submodule(name, _Placeholder(size))
            if model.all_tied_weights_keys.pop(f"{name}.weight", None):  # a head with low-bit weights of its own
                model.config.tie_word_embeddings = False
        prefix = re.escape(f"{model.base_model_prefix}.")
        ours = "|".join(re.escape(name).removeprefix(prefix) for name in sizes)
        self._ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), rf"^({prefix})?({ours})\.(?![kv]_scale$)"}

    def postprocess_model(self, model: Any, **others: Any) -> None:
        """Leaves no quantizer behind, so that the model saves, copies and converts as a plain one does."""
        request = self.quantization_config
        for name, module in logging.tqdm(self._replaced.items(), desc="Loading low-bit weights"):
            device = request.device or model.get_submodule(name).room.device
            del model.get_submodule(name).room
            like = torch.empty(0, dtype=self._dtype, device=device)
            model.set_submodule(name, request.source.build(self._checkpoint, name, module, like).eval())
        model._keys_to_ignore_on_load_unexpected = self._ignored
        del model.hf_quantizer
        model.config.quantization_config = request.source.saved_config(model)
        mark_as_loaded(model, Linear)
