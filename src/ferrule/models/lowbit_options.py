"""Decides whether a load has low-bit layers, and gives the options under which transformers leaves them to ferrule."""

import copy
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file, find_adapter_config_file

from ferrule.errors import ArgumentError, UnsupportedError
from ferrule.lowbit.checkpoint_readers import has_reader
from ferrule.models.checkpoint import QUIET, first_lowbit_key, weight_files
from ferrule.models.lowbit_sources import OWNER, Rounded, Source, Stored
from ferrule.models.quantizer import LowBitRequest

_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_MODEL_OPTIONS: tuple[str, ...] = "dtype", "torch_dtype", "quantization_config"


def _base_of(name: str, hub: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model under an adapter, with its Hub options. A folder may also hold the model beside the adapter."""
    if Path(name, "config.json").exists() or not (adapter_file := find_adapter_config_file(name, **hub)):
        return name, hub
    base = json.loads(Path(adapter_file).read_text())["base_model_name_or_path"]
    return base, {key: each for key, each in hub.items() if key not in ("revision", "subfolder")}


def _read_config(name: str, options: dict[str, Any], hub: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A private copy of the config, and the other options. As in transformers, an option may name one of its fields."""
    others = {key: each for key, each in options.items() if key != "config"}
    if isinstance(config := options.get("config"), PreTrainedConfig):
        return copy.deepcopy(config), others
    fields = {key: each for key, each in others.items() if key not in (*_MODEL_OPTIONS, *_HUB_OPTIONS)}
    config, unused = AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **fields, **hub)
    used = fields.keys() - unused.keys() - {"code_revision", "trust_remote_code"}
    return config, {key: each for key, each in others.items() if key not in used}


def _stored_config(name: str, config: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """ModelOpt may keep its config in a file of its own."""
    if stored := getattr(config, "quantization_config", None):
        return dict(stored if isinstance(stored, dict) else stored.to_dict())
    file = cached_file(name, "hf_quant_config.json", **QUIET, **hub)
    return {"quant_method": "modelopt", **json.loads(Path(file).read_text())} if file else None


def _refuse_undescribed(name: str, config: Any, stored: Any, options: dict[str, Any], hub: dict[str, Any]) -> None:
    """transformers takes a low-bit tensor for a plain one, unless the config names a method that it knows."""
    stored = stored or getattr(config.get_text_config(), "quantization_config", None)
    if stored and (not isinstance(stored, dict) or AutoHfQuantizer.supports_quant_method(stored)):
        return
    try:
        key = first_lowbit_key(weight_files(name, config, options, hub))
    except pickle.UnpicklingError:  # transformers refuses such a file too, unless it is told to trust it
        return
    if key and stored:
        method = f"neither ferrule nor transformers knows the quant_method {stored.get('quant_method')!r}"
        raise UnsupportedError(f"{OWNER}: {key} is a low-bit tensor, but {method}.")
    if key:
        raise ArgumentError(
            f"{OWNER}: {key} is a low-bit tensor, but the config has no quantization_config. Pass a `config` that has "
            "the checkpoint's."
        )


def lowbit_options(name: str, quantize: str | None, device: torch.device | None, options: dict[str, Any]) -> Any:
    """For a load without low-bit layers these are `options`. `device` is for a load without a device map."""
    source: Source | None = None if quantize is None else Rounded(quantize)
    if options.get("quantization_config") or options.get("gguf_file"):
        if source:
            raise ArgumentError(f"{OWNER}: quantize cannot go with a quantization_config or a GGUF file.")
        return options
    name, hub = _base_of(name, {key: options[key] for key in _HUB_OPTIONS if key in options})
    config, others = _read_config(name, options, hub)
    stored = _stored_config(name, config, hub)
    if stored and source:
        raise ArgumentError(f"{OWNER}: {name} is quantized already, so quantize={quantize!r} cannot apply.")
    if stored and has_reader(stored):
        source = Stored(stored)
    if source is None:
        _refuse_undescribed(name, config, stored, options, hub)
        return options
    vars(config).pop("quantization_config", None)
    return {**others, "config": config, "quantization_config": LowBitRequest(source, device)}
