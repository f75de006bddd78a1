"""Where a model's low-bit modules come from: a low-bit checkpoint, or a plain one that is rounded as it is read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.errors import FerruleError, OperandError, UnsupportedError
from ferrule.lowbit.linear_module import Linear
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.lowbit_experts import PROJECTIONS, STACKS, ExpertList, Gate, StackedExperts

OWNER = "ferrule.from_pretrained"
_ROUTERS = ".gate", ".router", ".shared_expert_gate"


@dataclass(frozen=True)
class Replacement:
    size: int  # in bytes, roughly
    build: Callable[[torch.device], nn.Module]


def _expert_sizes(experts: Any) -> tuple[int, int, int]:
    """E, H and I."""
    count, rows, columns = experts.down_proj.shape
    return (count, columns, rows) if experts.is_transposed else (count, rows, columns)


def _expert_layers(name: str, experts: Any) -> list[str]:
    return [f"{name}.{index}.{each}" for index in range(len(experts.down_proj)) for each in PROJECTIONS]


def _layer_config(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Applies what a config says about layers by name: GPTQ's overrides, and compressed-tensors' targets."""
    if overrides := config.get("dynamic"):
        found = (each for key, each in overrides.items() if re.match(key.removeprefix("+:"), name))
        return {**config, **next(found, {}), "dynamic": None}
    groups = config.get("config_groups")
    if config.get("quant_method") == "compressed-tensors" and isinstance(groups, Mapping) and len(groups) > 1:
        targets = [(target, key) for key, group in groups.items() for target in group.get("targets", ())]
        keys = [key for target, key in targets if target == name]
        keys += [key for target, key in targets if target.startswith("re:") and re.match(target[3:], name)]
        keys += [key for target, key in targets if target == "Linear"]
        if keys:
            return {**config, "config_groups": {keys[0]: groups[keys[0]]}}
    return config


def _check_layer(name: str, found: tuple[int, ...], wanted: tuple[int, ...], lacks_bias: bool) -> None:
    if found != wanted:
        raise OperandError(f"{OWNER}: {name} is {list(found)} in the checkpoint, but {list(wanted)} in the model.")
    if lacks_bias:
        raise OperandError(f"{OWNER}: the checkpoint has no bias for {name}.")


class Stored:
    """The tensors say which layers are low-bit, so no format's list of ignored layers has to be read."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def saved_config(self, model: nn.Module) -> dict[str, Any]:
        return dict(self.config)

    def replacements(self, model: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Replacement]:
        found, unclaimed = {}, checkpoint.lowbit_modules()
        for name, module in model.named_modules():
            is_known = type(module) is nn.Linear or Gate.of(module) is not None
            if is_known and (name in unclaimed or f"{name}.0.down_proj" in unclaimed):
                layers = [name] if name in unclaimed else _expert_layers(name, module)
                unclaimed.difference_update(layers)
                found[name] = Replacement(sum(map(checkpoint.size, layers)), self._builder(checkpoint, name, module))
        if unclaimed:
            raise UnsupportedError(
                f"{OWNER}: the checkpoint has low-bit tensors for {min(unclaimed)}, but the model has no linear layer "
                "or known kind of experts there. Load it with transformers."
            )
        return found

    def _linear(self, name: str, tensors: dict[str, Tensor], shape: tuple[int, int], has_bias: bool) -> Linear:
        try:
            layer = Linear.from_checkpoint(tensors, _layer_config(self.config, name))
        except FerruleError as error:
            raise type(error)(f"{OWNER}: cannot load {name}. {error}") from None
        _check_layer(name, (layer.out_features, layer.in_features), shape, has_bias and layer.bias is None)
        return layer

    def _builder(self, checkpoint: Checkpoint, name: str, module: Any) -> Callable[[torch.device], nn.Module]:
        def linear(device: torch.device) -> nn.Module:
            shape = module.out_features, module.in_features
            return self._linear(name, checkpoint.read(name, device), shape, module.bias is not None)

        if (gate := Gate.of(module)) is None:
            return linear
        count, hidden, inner = _expert_sizes(module)

        def stacked(device: torch.device) -> nn.Module:
            tensors, stacks = checkpoint.read(name, device), []
            for stack, shape in zip(STACKS, ((2 * inner, hidden), (hidden, inner)), strict=True):
                own = {key.removeprefix(f"{stack}_"): each for key, each in tensors.items() if key.startswith(stack)}
                stacks.append(self._linear(f"{name}.{stack}", own, shape, module.has_bias))
                _check_layer(f"the number of experts in {name}", (len(own["scales"]),), (count,), False)
            return StackedExperts(stacks[0], stacks[1], gate, count)

        def listed(device: torch.device) -> nn.Module:
            shapes, experts = ((inner, hidden), (inner, hidden), (hidden, inner)), [{} for _ in range(count)]
            for index, expert in enumerate(experts):
                for projection, shape in zip(PROJECTIONS, shapes, strict=True):
                    layer = f"{name}.{index}.{projection}"
                    expert[projection] = self._linear(layer, checkpoint.read(layer, device), shape, module.has_bias)
            return ExpertList(experts, gate)

        return stacked if checkpoint.names(name) else listed


class Rounded:
    """Rounds every linear layer and expert, but for the head and the routers."""

    def __init__(self, format: str) -> None:
        self.format = format

    def saved_config(self, model: nn.Module) -> dict[str, Any]:
        first = next(each for each in model.modules() if isinstance(each, Linear))
        plain = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
        return {**first.quantization_config, "ignore": plain, "quantization_status": "compressed"}

    def replacements(self, model: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Replacement]:
        found, head = {}, model.get_output_embeddings()
        for name, module in model.named_modules():
            if type(module) is nn.Linear:
                is_rounded = module is not head and not name.endswith(_ROUTERS) and "weight" in checkpoint.names(name)
            else:
                is_rounded = bool(Gate.of(module) and checkpoint.names(name) + checkpoint.names(f"{name}.0.down_proj"))
            if is_rounded:
                size = sum(each.numel() for each in module.parameters()) * (16 if self.format == "fp8" else 9) // 16
                found[name] = Replacement(size, self._builder(checkpoint, name, module, dtype))
        if not found:
            raise UnsupportedError(f"{OWNER}: a {type(model).__name__} has no torch.nn.Linear to quantize.")
        return found

    def _linear(self, name: str, tensors: dict[str, Tensor], shape: tuple[int, int], has_bias: bool) -> Linear:
        _check_layer(name, tuple(tensors["weight"].shape), shape, has_bias and "bias" not in tensors)
        plain = nn.Linear(shape[1], shape[0], has_bias, device="meta")
        for key, _ in list(plain.named_parameters()):
            setattr(plain, key, nn.Parameter(tensors[key], requires_grad=False))
        return Linear.from_linear(plain, self.format)

    def _builder(
        self, checkpoint: Checkpoint, name: str, module: Any, dtype: torch.dtype
    ) -> Callable[[torch.device], nn.Module]:
        host = torch.device("cpu")

        def rounded(
            name: str, tensors: dict[str, Tensor], shape: tuple[int, int], has_bias: bool, device: torch.device
        ) -> Linear:
            tensors = {key: each.to(device, dtype).contiguous() for key, each in tensors.items()}
            return self._linear(name, tensors, shape, has_bias)

        def linear(device: torch.device) -> nn.Module:
            shape = module.out_features, module.in_features
            return rounded(name, checkpoint.read(name, host), shape, module.bias is not None, device)

        if (gate := Gate.of(module)) is None:
            return linear
        count, hidden, inner = _expert_sizes(module)

        def listed(device: torch.device) -> nn.Module:
            stacks = checkpoint.read(name, host)
            shapes, experts = ((inner, hidden), (inner, hidden), (hidden, inner)), [{} for _ in range(count)]
            for index, expert in enumerate(experts):
                for projection, shape in zip(PROJECTIONS, shapes, strict=True):
                    layer = f"{name}.{index}.{projection}"
                    tensors = _unstacked(stacks, module, index, projection) if stacks else checkpoint.read(layer, host)
                    expert[projection] = rounded(layer, tensors, shape, module.has_bias, device)
            return ExpertList(experts, gate)

        return listed


def _unstacked(stacks: dict[str, Tensor], experts: Any, index: int, projection: str) -> dict[str, Tensor]:
    """One expert's layer, as views of the tensors that hold all of them."""
    stack = STACKS[projection == "down_proj"]
    tensors = {"weight": stacks[stack][index].T if experts.is_transposed else stacks[stack][index]}
    if f"{stack}_bias" in stacks:
        tensors["bias"] = stacks[f"{stack}_bias"][index]
    if projection == "down_proj":
        return tensors
    half = int(projection == "up_proj")
    return {key: each.chunk(2)[half] if experts.is_concatenated else each[half::2] for key, each in tensors.items()}
