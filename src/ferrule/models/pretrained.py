"""`ferrule.from_pretrained`."""

import copy
import json
import os
import pickle
from pathlib import Path
from typing import Any

import torch

from ferrule.errors import ArgumentError, UnsupportedError
from ferrule.lowbit.round_to_nearest import QUANTIZERS
from ferrule.models.accelerating import accelerate, require_transformers
from ferrule.quant.checks import chosen

_OWNER = "ferrule.from_pretrained"
_METHODS = "awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4"
_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_MODEL_OPTIONS: tuple[str, ...] = "dtype", "torch_dtype", "quantization_config"
_SPREADS = "auto", "balanced", "balanced_low_0", "sequential"


def _only_device(device_map: Any) -> torch.device | None:
    if isinstance(device_map, dict):
        device_map = device_map.get("") if len(device_map) == 1 else None
    return None if device_map in (None, "disk", *_SPREADS) else torch.device(device_map)


def _stored_config(name: str, config: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """ModelOpt may keep its config in a file of its own."""
    from transformers.utils import cached_file

    from ferrule.models.checkpoint import QUIET

    if stored := getattr(config, "quantization_config", None):
        return dict(stored if isinstance(stored, dict) else stored.to_dict())
    file = cached_file(name, "hf_quant_config.json", **QUIET, **hub)
    return {"quant_method": "modelopt", **json.loads(Path(file).read_text())} if file else None


def _is_ours(stored: dict[str, Any]) -> bool:
    return str(stored.get("quant_method", "modelopt" if "quant_algo" in stored else "")).lower() in _METHODS


def _undescribed_key(name: str, config: Any, stored: Any, options: dict[str, Any], hub: dict[str, Any]) -> str | None:
    """A low-bit tensor that transformers would take for a plain one, since it knows of no method for it."""
    from transformers.quantizers import AutoHfQuantizer

    from ferrule.models.checkpoint import first_lowbit_key, weight_files

    stored = stored or getattr(config.get_text_config(), "quantization_config", None)
    if stored and (not isinstance(stored, dict) or AutoHfQuantizer.supports_quant_method(stored)):
        return None
    try:
        return first_lowbit_key(weight_files(name, config, options, hub))
    except pickle.UnpicklingError:  # transformers refuses such a file too, unless it is told to trust it
        return None


def _check_adapter_base(name: str, adapter_file: str, options: dict[str, Any], hub: dict[str, Any]) -> None:
    """transformers attaches an adapter only to layers that have a `weight`."""
    from transformers import AutoConfig

    base = name  # a folder may hold the model beside its adapter
    if not Path(name, "config.json").exists():
        base = json.loads(Path(adapter_file).read_text())["base_model_name_or_path"]
        hub = {key: each for key, each in hub.items() if key not in ("revision", "subfolder")}  # the adapter's
    if not hasattr(config := options.get("config"), "get_text_config"):
        config = AutoConfig.from_pretrained(config or base, trust_remote_code=options.get("trust_remote_code"), **hub)
    stored = _stored_config(base, config, hub)
    if _is_ours(stored or {}) or _undescribed_key(base, config, stored, options, hub):
        raise UnsupportedError(
            f"{_OWNER}: {name} is an adapter for the low-bit model {base}. Load that model first. Then take "
            "`config = peft.PeftConfig.from_pretrained(adapter)`, call "
            "`config._register_custom_module({ferrule.quant.Linear: peft.tuners.lora.Linear})`, and use "
            "`peft.PeftModel.from_pretrained(model, adapter, config=config)`."
        )


def _lowbit_options(name: str, quantize: str | None, device: torch.device | None, options: dict[str, Any]) -> Any:
    """The options under which transformers leaves the low-bit modules to ferrule, if there are any."""
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.utils import find_adapter_config_file

    from ferrule.models.lowbit_sources import Recognized, Rounded, Stored
    from ferrule.models.quantizer import LowBitRequest

    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    is_theirs = options.get("quantization_config") or options.get("gguf_file")
    adapter_file = None if is_theirs else find_adapter_config_file(name, **hub)
    if is_theirs or adapter_file:
        if quantize:
            raise ArgumentError(f"{_OWNER}: quantize cannot go with a quantization_config, a GGUF file or an adapter.")
        if adapter_file:
            _check_adapter_base(name, adapter_file, options, hub)
        return options
    others = {key: each for key, each in options.items() if key != "config"}
    if isinstance(config := options.get("config"), PreTrainedConfig):
        config = copy.deepcopy(config)
    else:  # options that name a field of the config change it, as in transformers
        kept = {key: others.pop(key) for key in _MODEL_OPTIONS if key in others}
        config, unused = AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **others)
        kept |= {key: others[key] for key in (*_HUB_OPTIONS, "code_revision", "trust_remote_code") if key in others}
        others = {key: each for key, each in others.items() if key in unused} | kept
    stored = _stored_config(name, config, hub)
    if stored and quantize:
        raise ArgumentError(f"{_OWNER}: {name} is quantized already, so quantize={quantize!r} cannot apply.")
    if quantize:
        source: Any = Rounded(quantize)
    elif stored and _is_ours(stored):
        source = Stored(stored)
    elif key := _undescribed_key(name, config, stored, options, hub):
        if stored:
            method = f"neither ferrule nor transformers knows the quant_method {stored.get('quant_method')!r}"
            raise UnsupportedError(f"{_OWNER}: {key} is a low-bit tensor, but {method}.")
        if options.get("config") is not None:  # it may have displaced the config that describes the tensors
            raise ArgumentError(
                f"{_OWNER}: {key} is a low-bit tensor, but the given config has no quantization_config. "
                "Leave out `config`, or give the checkpoint's own."
            )
        source = Recognized()
    else:
        return options
    vars(config).pop("quantization_config", None)
    return {**others, "config": config, "quantization_config": LowBitRequest(source, device)}


def from_pretrained(name_or_path: str | os.PathLike[str], *, quantize: str | None = None, **options: Any) -> Any:
    """Loads a causal language model as transformers does, and accelerates it. `options` are transformers'.

    Low-bit layers become `quant.Linear`. `quantize` rounds a plain checkpoint to "fp8", "int4" or "nvfp4" as it loads.
    Without a `device_map`, the model goes to the current GPU if there is one.
    """
    require_transformers(_OWNER)
    from transformers import AutoModelForCausalLM
    from transformers.utils import is_accelerate_available

    if quantize is not None:
        quantize = quantize.lower() if isinstance(quantize, str) else quantize
        chosen(_OWNER, "quantize", quantize, QUANTIZERS)
    if not {"device_map", "distributed_config", "tp_plan"} & options.keys() and torch.cuda.is_available():
        options["device_map"] = torch.cuda.current_device()
    if "kernel_config" not in options:  # where the package kernels is installed, transformers would replace forwards
        options.setdefault("use_kernels", False)
    # transformers takes a device map only with the package accelerate, which a single device does not need.
    device = None if is_accelerate_available() else _only_device(options.get("device_map"))
    if device is not None:
        del options["device_map"]
    name = os.fspath(name_or_path)
    loaded = AutoModelForCausalLM.from_pretrained(name, **_lowbit_options(name, quantize, device, options))
    model = loaded[0] if options.get("output_loading_info") else loaded
    accelerate(model if device is None else model.to(device))
    return loaded
