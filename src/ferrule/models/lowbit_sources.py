"""Where a model's low-bit modules come from: a low-bit checkpoint, or a plain one that is rounded as it is read."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ferrule.decoder.lowbit_experts import PROJECTIONS, STACKS, ExpertList, StackedExperts
from ferrule.decoder.model_families import ACTIVATIONS
from ferrule.errors import ArgumentError, FerruleError, OperandError, UnsupportedError
from ferrule.lowbit.linear_module import Linear
from ferrule.lowbit.model_config import config_for, layer_config
from ferrule.lowbit.round_to_nearest import QUANTIZERS
from ferrule.models.checkpoint import Checkpoint
from ferrule.quant.checks import chosen

OWNER = "ferrule.from_pretrained"
_ROUTERS = ".gate", ".router", ".shared_expert_gate"


class _Layer(NamedTuple):
    """What the model expects of one linear layer."""

    name: str
    shape: tuple[int, int]
    has_bias: bool

    def check(self, shape: tuple[int, ...], has_bias: bool) -> None:
        if shape != self.shape:
            sizes = f"{list(shape)} in the checkpoint, but {list(self.shape)} in the model"
            raise OperandError(f"{OWNER}: {self.name} is {sizes}.")
        if self.has_bias and not has_bias:
            raise OperandError(f"{OWNER}: the checkpoint has no bias for {self.name}.")


def _gate_of(module: Any) -> str | None:
    """`ferrule.moe`'s name for the activation. None unless this is a module of experts, with a gate that it has."""
    if type(module).__name__ == "GptOssExperts":
        return "clamped_swiglu" if (module.alpha, module.limit) == (1.702, 7.0) else None
    is_usual = getattr(getattr(module, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
    return ACTIVATIONS.get(type(module.act_fn).__name__) if is_usual and module.has_gate else None


def _expert_layers(name: str, experts: Any) -> list[list[_Layer]]:
    """Each expert's gate, up and down layers."""
    count, hidden, inner = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
    shapes = dict(zip(PROJECTIONS, ((inner, hidden), (inner, hidden), (hidden, inner)), strict=True))
    return [[_Layer(f"{name}.{at}.{key}", shapes[key], experts.has_bias) for key in shapes] for at in range(count)]


class Source(ABC):
    @abstractmethod
    def select(self, model: Any, checkpoint: Checkpoint) -> dict[str, int]:
        """The names of the modules to replace, each with the rough size of its replacement in bytes."""

    @abstractmethod
    def saved_config(self, model: nn.Module) -> dict[str, Any] | None:
        """The `quantization_config` of the loaded model."""

    @abstractmethod
    def _linear(self, layer: _Layer, tensors: dict[str, Tensor], like: Tensor) -> Linear: ...

    def _expert_tensors(self, checkpoint: Checkpoint, layer: _Layer, experts: Any) -> dict[str, Tensor]:
        return checkpoint.read(layer.name)

    def build(self, checkpoint: Checkpoint, name: str, module: Any, like: Tensor) -> nn.Module:
        """`module` is transformers', without data. `like` has the model's dtype and the module's device."""
        if (gate := _gate_of(module)) is None:
            layer = _Layer(name, (module.out_features, module.in_features), module.bias is not None)
            return self._linear(layer, checkpoint.read(name), like)
        experts = [
            [self._linear(each, self._expert_tensors(checkpoint, each, module), like) for each in layers]
            for layers in _expert_layers(name, module)
        ]
        return ExpertList(experts, gate)


class Stored(Source):
    """The tensors say which layers are low-bit, so no format's list of ignored layers has to be read."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def select(self, model: Any, checkpoint: Checkpoint) -> dict[str, int]:
        found, unclaimed = {}, checkpoint.lowbit_modules()
        for name, module in model.named_modules():
            if name in unclaimed and (type(module) is nn.Linear or _gate_of(module)):
                names = [name]
            elif f"{name}.0.down_proj" in unclaimed and _gate_of(module):
                names = [each.name for layers in _expert_layers(name, module) for each in layers]
            else:
                continue
            unclaimed.difference_update(names)
            found[name] = sum(each.nbytes for layer in names for each in checkpoint.read(layer).values())
        if unclaimed:
            raise UnsupportedError(
                f"{OWNER}: the checkpoint has low-bit tensors for {min(unclaimed)}, but the model has no linear layer "
                "or known kind of experts there. Load it with transformers."
            )
        return found

    def saved_config(self, model: nn.Module) -> dict[str, Any] | None:
        return dict(self._config)

    def _linear(self, layer: _Layer, tensors: dict[str, Tensor], like: Tensor) -> Linear:
        tensors = {key: each.to(like.device) for key, each in tensors.items()}
        try:
            linear = Linear.from_checkpoint(tensors, layer_config(self._config, layer.name))
        except FerruleError as error:
            raise type(error)(f"{OWNER}: cannot load {layer.name}. {error}") from None
        layer.check((linear.out_features, linear.in_features), linear.bias is not None)
        return linear

    def build(self, checkpoint: Checkpoint, name: str, module: Any, like: Tensor) -> nn.Module:
        if (gate := _gate_of(module)) is None or not (tensors := checkpoint.read(name)):
            return super().build(checkpoint, name, module, like)
        stacks = []
        for stack in STACKS:
            plain = getattr(module, stack)
            count, *shape = (plain.mT if module.is_transposed else plain).shape
            own = {key.removeprefix(f"{stack}_"): each for key, each in tensors.items() if key.startswith(stack)}
            stacks.append(self._linear(_Layer(f"{name}.{stack}", tuple(shape), module.has_bias), own, like))
            if len(own["scales"]) != count:
                raise OperandError(f"{OWNER}: {name} has {len(own['scales'])} experts, but the model has {count}.")
        return StackedExperts(stacks[0], stacks[1], gate, count)


class Rounded(Source):
    """Rounds every linear layer and expert, but for the head and the routers."""

    def __init__(self, format: str) -> None:
        self._format = format.lower() if isinstance(format, str) else format
        chosen(OWNER, "quantize", self._format, QUANTIZERS)

    def select(self, model: Any, checkpoint: Checkpoint) -> dict[str, int]:
        if lowbit := checkpoint.lowbit_modules():
            raise ArgumentError(
                f"{OWNER}: {min(lowbit)} is quantized already, so quantize={self._format!r} cannot apply."
            )
        found, head, bits = {}, model.get_output_embeddings(), 8 if self._format == "fp8" else 4.5
        for name, module in model.named_modules():
            if type(module) is nn.Linear:
                is_rounded = module is not head and not name.endswith(_ROUTERS) and checkpoint.has(name)
            else:
                is_rounded = bool(_gate_of(module)) and (checkpoint.has(name) or checkpoint.has(f"{name}.0.down_proj"))
            if is_rounded:
                found[name] = int(sum(each.numel() for each in module.parameters()) * bits / 8)
        if not found:
            raise UnsupportedError(f"{OWNER}: a {type(model).__name__} has no torch.nn.Linear to quantize.")
        return found

    def saved_config(self, model: nn.Module) -> dict[str, Any] | None:
        return config_for(model, Linear)

    def _linear(self, layer: _Layer, tensors: dict[str, Tensor], like: Tensor) -> Linear:
        layer.check(tuple(tensors["weight"].shape) if "weight" in tensors else (), "bias" in tensors)
        plain = nn.Linear(layer.shape[1], layer.shape[0], layer.has_bias, device="meta")
        for key, _ in list(plain.named_parameters()):
            setattr(plain, key, nn.Parameter(tensors[key].to(like).contiguous(), requires_grad=False))
        return Linear.from_linear(plain, self._format)

    def _expert_tensors(self, checkpoint: Checkpoint, layer: _Layer, experts: Any) -> dict[str, Tensor]:
        """Where one tensor holds all experts, these are views of it."""
        name, index, projection = layer.name.rsplit(".", 2)
        if not (stacks := checkpoint.read(name)):
            return checkpoint.read(layer.name)
        stack = STACKS[projection == "down_proj"]
        tensors = {"weight": (stacks[stack].mT if experts.is_transposed else stacks[stack])[int(index)]}
        if f"{stack}_bias" in stacks:
            tensors["bias"] = stacks[f"{stack}_bias"][int(index)]
        if projection == "down_proj":
            return tensors
        half = int(projection == "up_proj")
        return {key: x.chunk(2)[half] if experts.is_concatenated else x[half::2] for key, x in tensors.items()}
