"""A checkpoint's tensors by module, read one module at a time."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

# A module that has one of these tensors is low-bit.
_MARKS = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv"}
_STACKED_MARKS = ("_proj_blocks", "_proj_scale", "_proj_scale_inv", "_proj_weight_scale")
# The cache stays in the model's dtype. transformers reports these as unexpected.
_CACHE_SCALES = {"k_scale", "v_scale"}


def _readers(file: str) -> dict[str, Callable[[], Tensor]]:
    if file.endswith(".safetensors"):
        opened: Any = safe_open(file, framework="pt")
        return {key: functools.partial(opened.get_tensor, key) for key in opened.keys()}  # noqa: SIM118
    if file.endswith(".bin"):
        return {key: each.detach for key, each in torch.load(file, "cpu", mmap=True, weights_only=True).items()}
    return {}


class Checkpoint:
    """Modules go by the model's names, which for some models are not the files'."""

    def __init__(self, files: Iterable[str], model: Any) -> None:
        renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
        children = dict(model.named_children())
        self._modules: dict[str, dict[str, Callable[[], Tensor]]] = {}
        for file in files:
            for key, reader in _readers(str(file)).items():
                module, _, name = rename_source_key(key, renamings, [])[0].rpartition(".")
                if module.partition(".")[0] not in children:  # saved without the head
                    module = f"{model.base_model_prefix}.{module}"
                if name not in _CACHE_SCALES:
                    self._modules.setdefault(module, {})[name] = reader

    def has(self, module: str) -> bool:
        return module in self._modules

    def read(self, module: str) -> dict[str, Tensor]:
        """Tensors on the host that map the files, so that only the parts in use are in memory."""
        return {name: reader() for name, reader in self._modules.get(module, {}).items()}

    def lowbit_modules(self) -> set[str]:
        return {
            module
            for module, names in self._modules.items()
            if any(name in _MARKS or name.endswith(_STACKED_MARKS) for name in names)
        }
