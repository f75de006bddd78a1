"""A checkpoint's tensors by module, read one module at a time."""

import functools
import json
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils.hub import cached_file, cached_files

# A module that has one of these tensors is low-bit.
_MARKS = {"qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv"}
_STACKED_MARKS = ("_proj_blocks", "_proj_scale", "_proj_scale_inv", "_proj_weight_scale")
# So is a module whose weight has none of these dtypes, even if its scale is lost.
_PLAIN_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_WEIGHTS = {"weight", "gate_up_proj", "down_proj"}
# The cache stays in the model's dtype. transformers reports these as unexpected.
_CACHE_SCALES = {"k_scale", "v_scale"}
QUIET = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


def _readers(file: str) -> dict[str, Callable[[], Tensor]]:
    if file.endswith(".safetensors"):
        opened: Any = safe_open(file, framework="pt")
        return {key: functools.partial(opened.get_tensor, key) for key in opened.keys()}  # noqa: SIM118
    if file.endswith(".bin"):
        # Files of the old format cannot be mapped.
        tensors = torch.load(file, "cpu", mmap=zipfile.is_zipfile(file), weights_only=True)
        return {key: each.detach for key, each in tensors.items() if isinstance(each, Tensor)}
    return {}


def _is_lowbit(name: str, reader: Callable[[], Tensor]) -> bool:
    return name in _MARKS or name.endswith(_STACKED_MARKS) or (name in _WEIGHTS and reader().dtype not in _PLAIN_DTYPES)


def weight_files(name: str, config: Any, options: Mapping[str, Any], hub: Mapping[str, Any]) -> list[str]:
    """The files that transformers will load. If there are none, the load itself raises."""
    variant = f".{options['variant']}" if options.get("variant") else ""
    names = []
    for stem, suffix, unless in (("model", "safetensors", False), ("pytorch_model", "bin", True)):
        if options.get("use_safetensors") is not unless:
            names += [f"{stem}{variant}.{suffix}", f"{stem}.{suffix}.index{variant}.json"]
    explicit = getattr(config, "transformers_weights", None)
    hub = {**hub, "force_download": False}  # the load itself does that
    for each in [explicit] if explicit else names:
        if file := cached_file(name, each, **QUIET, **hub):
            if not each.endswith(".json"):
                return [file]
            shards = sorted({*json.loads(Path(file).read_text())["weight_map"].values()})
            return cached_files(name, shards, **hub) or []
    return []


def first_lowbit_key(files: Iterable[str]) -> str | None:
    found = (key for file in files for key, read in _readers(file).items() if _is_lowbit(key.rpartition(".")[2], read))
    return min(found, default=None)


class Checkpoint:
    """Modules are named as in the model, also where transformers renames the checkpoint's keys."""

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
        return {module for module, own in self._modules.items() if any(_is_lowbit(*each) for each in own.items())}
