"""A transformers model's `quantization_config`: what it says of one layer, and keeping it true when the model is saved.

transformers loads a checkpoint that its config does not describe with only a warning, and with wrong weights.
"""

import copy
import functools
import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from ferrule.errors import UnsupportedError
from ferrule.lowbit.checkpoint_schema import OWNER

Config = Mapping[str, Any]
_AS_LOADED = "_ferrule_lowbit_layers"
# transformers drops some scales of rounded experts, or all of their tensors, and only warns of an unknown quant_method.
# It does refuse an unknown status, and shows it in the error.
_EXPERTS_STATUS = "experts need ferrule.from_pretrained"


def _is_compressed_tensors(config: Config) -> bool:
    return str(config.get("quant_method")).lower() == "compressed-tensors"


def layer_config(config: Config, name: str) -> Config:
    """Applies what a config says about layers by name: GPTQ's overrides, and compressed-tensors' targets."""
    if overrides := config.get("dynamic"):
        found = (each for key, each in overrides.items() if re.match(key.removeprefix("+:"), name))
        return {**config, **next(found, {}), "dynamic": None}
    groups = config.get("config_groups")
    if _is_compressed_tensors(config) and isinstance(groups, Mapping) and len(groups) > 1:
        targets = [(target, key) for key, group in groups.items() for target in group.get("targets", ())]
        keys = [key for target, key in targets if target == name]
        keys += [key for target, key in targets if target.startswith("re:") and re.match(target[3:], name)]
        keys += [key for target, key in targets if target == "Linear"]
        if keys:
            return {**config, "config_groups": {keys[0]: groups[keys[0]]}}
    return config


def _lowbit_layers(model: nn.Module, kind: type[Any]) -> dict[str, Config]:
    return {name: each.quantization_config for name, each in model.named_modules() if isinstance(each, kind)}


def config_for(model: nn.Module, kind: type[Any]) -> dict[str, Any] | None:
    """A config for the model's layers of this class. None unless each has one scheme of compressed-tensors."""
    layers = _lowbit_layers(model, kind)
    schemes, targets = list[dict[str, Any]](), list[list[str]]()
    for name, config in layers.items():
        if not _is_compressed_tensors(config) or len(config["config_groups"]) != 1:
            return None
        [group] = config["config_groups"].values()
        scheme = {**group, "targets": ["Linear"], "format": group.get("format") or config.get("format")}
        if scheme not in schemes:
            schemes.append(scheme)
            targets.append([])
        targets[schemes.index(scheme)].append(name)
    if len(schemes) > 1:
        schemes = [scheme | {"targets": names} for scheme, names in zip(schemes, targets, strict=True)]
    formats = {scheme["format"] for scheme in schemes}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{at}": copy.deepcopy(scheme) for at, scheme in enumerate(schemes)},
        "ignore": [name for name, each in model.named_modules() if isinstance(each, nn.Linear) and name not in layers],
        "quantization_status": _EXPERTS_STATUS if any(".experts." in name for name in layers) else "compressed",
    }


def mark_as_loaded(model: nn.Module, kind: type[Any]) -> None:
    """Until its low-bit layers change, the model is saved with the config that it has now."""
    vars(model)[_AS_LOADED] = _lowbit_layers(model, kind)


def _config_to_save(model: Any, kind: type[Any]) -> Any:
    layers = _lowbit_layers(model, kind)
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapter or layers == vars(model).get(_AS_LOADED, {}):
        return model.config
    config = copy.deepcopy(model.config)
    stored = vars(config).pop("quantization_config", None)
    if not layers:  # all were replaced by plain ones
        return config
    if not hasattr(model, "hf_quantizer") and (described := config_for(model, kind)):
        stored = described
    else:
        for name, own in layers.items():
            if not isinstance(stored, Mapping) or layer_config(stored, name) != own:
                raise UnsupportedError(
                    f"{OWNER}: the model's config does not describe {name}, so its checkpoint would load with wrong "
                    "weights. Give all low-bit layers one config, and set `model.config.quantization_config` to it."
                )
    config.quantization_config = stored
    if isinstance(model.get_output_embeddings(), kind):
        config.tie_word_embeddings = False
    return config


@functools.cache
def _wrap_save_pretrained(model_class: Any, kind: Any) -> None:
    save = model_class.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        own, self.config = self.config, _config_to_save(self, kind)
        try:
            return save(self, *args, **kwargs)
        finally:
            self.config = own

    model_class.save_pretrained = save_pretrained


def describe_when_saved(kind: Any) -> None:
    """Wraps `save_pretrained` for all models, since a layer does not know its model, and transformers has no hook."""
    if transformers := sys.modules.get("transformers"):
        _wrap_save_pretrained(transformers.PreTrainedModel, kind)
