"""`ferrule.from_pretrained`."""

import os
from typing import Any

import torch

from ferrule.models.accelerating import accelerate, require_transformers

_SPREADS = "auto", "balanced", "balanced_low_0", "sequential"


def _only_device(device_map: Any) -> torch.device | None:
    if isinstance(device_map, dict):
        device_map = device_map.get("") if len(device_map) == 1 else None
    return None if device_map in (None, "disk", *_SPREADS) else torch.device(device_map)


def from_pretrained(name_or_path: str | os.PathLike[str], *, quantize: str | None = None, **options: Any) -> Any:
    """Loads a causal language model as transformers does, and accelerates it. `options` are transformers'.

    Low-bit layers become `quant.Linear`. `quantize` rounds a plain checkpoint to "fp8", "int4" or "nvfp4" as it loads.
    Without a `device_map`, the model goes to the current GPU if there is one.
    """
    require_transformers("ferrule.from_pretrained")
    from transformers import AutoModelForCausalLM
    from transformers.utils import is_accelerate_available

    from ferrule.models.lowbit_options import lowbit_options

    if not {"device_map", "distributed_config", "tp_plan"} & options.keys() and torch.cuda.is_available():
        options["device_map"] = torch.cuda.current_device()
    if "kernel_config" not in options:  # where the package kernels is installed, transformers would replace forwards
        options.setdefault("use_kernels", False)
    # transformers takes a device map only with the package accelerate, which a single device does not need.
    device = None if is_accelerate_available() else _only_device(options.get("device_map"))
    if device is not None:
        del options["device_map"]
    name = os.fspath(name_or_path)
    loaded = AutoModelForCausalLM.from_pretrained(name, **lowbit_options(name, quantize, device, options))
    model = loaded[0] if options.get("output_loading_info") else loaded
    accelerate(model if device is None else model.to(device))
    return loaded
