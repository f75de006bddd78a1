"""What a checkpoint must hold for one layer, and the checks of its tensors and its config."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.errors import ArgumentError, OperandError, UnsupportedError
from ferrule.lowbit.activation_formats import Activations
from ferrule.lowbit.weight_formats import Weight
from ferrule.quant.checks import check_tensor, whole_number

OWNER = "quant.Linear"
Tensors = Mapping[str, torch.Tensor]
Convert = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Field:
    """One tensor of a checkpoint. `repack` gives its plain order, and `restore` is the exact inverse."""

    name: str
    role: str  # its name among the weight's parts
    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int, ...] | None  # None for a single value of rank 0 to 2
    repack: Convert = torch.detach
    restore: Convert = torch.detach
    values: tuple[int, ...] | range | None = None  # exactly these, or each in this range
    last_byte: int | None = None  # for scales of one byte: those after it are NaN or negative

    def check(self, tensor: torch.Tensor, layer: str, prefix: str = "") -> None:
        """`layer` describes the format and the sizes."""
        name = prefix + self.name
        check_tensor(OWNER, name, tensor, self.dtypes)
        if tensor.numel() != 1 or tensor.ndim > 2 if self.shape is None else tensor.shape != self.shape:
            wanted = "one value" if self.shape is None else self.shape
            raise OperandError(f"{OWNER}: {name!r} has the shape {tuple(tensor.shape)}, but {layer} needs {wanted}.")
        if self.last_byte and not tensor.is_meta and int(tensor.view(torch.uint8).max()) > self.last_byte:
            raise OperandError(f"{OWNER}: {name!r} holds a NaN or a negative scale, which {layer} cannot have.")
        if self.values is None or tensor.is_meta:
            return
        if isinstance(self.values, range):
            if (least := int(tensor.min())) not in self.values or int(tensor.max()) not in self.values:
                found = f"{least} to {int(tensor.max())}"
                raise OperandError(f"{OWNER}: {name!r} holds {found}, but {layer} needs 0 to {self.values[-1]}.")
        elif tuple(tensor.tolist()) != self.values:
            raise OperandError(f"{OWNER}: {name!r} holds {tensor.tolist()}, but {layer} needs {list(self.values)}.")


@dataclass(frozen=True)
class Schema:
    format: str  # in words, for messages
    weight: Weight
    fields: tuple[Field, ...]
    activations: Activations | None = None

    @property
    def layer(self) -> str:
        return f"a {list(self.weight.shape)} weight in {self.format}"

    def check(self, tensors: Tensors) -> None:
        names = [field.name for field in self.fields]
        for field in self.fields:
            field.check(required(tensors, field.name), self.layer)
            if field.role != "shape":  # compressed-tensors leaves it on the host
                check_tensor(OWNER, field.name, tensors[field.name], device=tensors[names[0]].device)
        if extra := [name for name in tensors if name not in names]:
            raise ArgumentError(f"{OWNER}: there is no use for {extra} in {self.layer}, which takes {names}.")


def required(tensors: Tensors, name: str) -> torch.Tensor:
    if name not in tensors:
        raise ArgumentError(f"{OWNER}: the config needs the tensor {name!r}, but there are only {list(tensors)}.")
    check_tensor(OWNER, name, tensors[name])
    return tensors[name]


def sizes_of(tensors: Tensors, name: str, *ranks: int) -> tuple[int, ...]:
    """The shape of the tensor that gives a layer its sizes."""
    shape = tuple(required(tensors, name).shape)
    if len(shape) not in ranks or 0 in shape:
        axes = " or ".join(map(str, ranks))
        raise OperandError(f"{OWNER}: {name!r} has the shape {shape}, but needs {axes} axes, none of them empty.")
    return shape


def section(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{OWNER}: {name} must be a dict, not {type(value).__name__}.")
    return value


def option(config: Mapping[str, Any], key: str, allowed: Collection[Any], default: Any = None) -> Any:
    """A config's value, in lower case. A null counts as absent."""
    given = default if config.get(key) is None else config[key]
    value = given.lower() if isinstance(given, str) else given
    if value not in list(allowed):
        known = " or ".join(map(repr, allowed))
        raise UnsupportedError(f"{OWNER}: the config's {key} is {given!r}, but ferrule reads only {known}.")
    return value


def group_size(config: Mapping[str, Any], in_features: int, default: int | None = None) -> int:
    size = config.get("group_size", default)
    return in_features if size == -1 else whole_number(OWNER, "the config's group_size, unless -1,", size, 1)


def block_size(config: Mapping[str, Any], key: str) -> tuple[int, int]:
    if not isinstance(block := config.get(key), list | tuple) or len(block) != 2:
        raise ArgumentError(f"{OWNER}: the config's {key} must be two whole numbers, not {block!r}.")
    rows, columns = (whole_number(OWNER, f"each size in the config's {key}", size, 1) for size in block)
    return rows, columns
