"""`ferrule.quant.Linear`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from ferrule.errors import ArgumentError, FerruleError, OperandError
from ferrule.gemm.quantized import Quantization
from ferrule.lowbit import products
from ferrule.lowbit.activation_formats import Parts
from ferrule.lowbit.checkpoint_readers import read_schema
from ferrule.lowbit.checkpoint_schema import OWNER, Tensors, sizes_of
from ferrule.lowbit.joined_linear import JoinedLinear, Whole
from ferrule.lowbit.model_config import describe_when_saved
from ferrule.lowbit.products import Packed
from ferrule.lowbit.round_to_nearest import QUANTIZERS
from ferrule.lowbit.weight_stand_in import WeightStandIn
from ferrule.quant.checks import FLOATS, check_dtype, check_tensor, chosen
from ferrule.torch_api.modules import ConversionAware, load_pre_hooks

# Buffers are integers of their dtype's size, since `Module.to(dtype)` converts every floating-point buffer.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The parts that repacking leaves as they are.
_KEPT = "input_scale", "input_zero", "fp4_input_scale", "shape"


def _as_dtype(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Undoes an exact widening. A scale of one byte is held as its bits, or is a power of two."""
    if dtype.itemsize > 1:
        return part.to(dtype)
    return (part if part.itemsize == 1 else part.to(torch.float8_e8m0fnu)).view(dtype)


def _members(layers: Any) -> list["Linear"]:
    members: list[Any] = list(layers) if isinstance(layers, Sequence | nn.ModuleList) else []
    if not members or not all(isinstance(each, Linear) for each in members) or len({*members}) < len(members):
        raise ArgumentError(f"{OWNER}: joining takes a list of distinct quant.Linear layers, not {layers!r}.")
    return members


class Linear(ConversionAware, nn.Linear):
    """A linear layer with a frozen low-bit weight. Make one with `from_checkpoint` or `from_linear`.

    It is an `nn.Linear`, because PEFT finds the layers to adapt by that class.
    """

    bias: nn.Parameter | None  # type: ignore[assignment]
    _is_hf_initialized = True  # or transformers would reset the bias

    def __init__(self, tensors: Mapping[str, torch.Tensor], quantization_config: Mapping[str, Any]) -> None:
        nn.Module.__init__(self)
        describe_when_saved(Linear)
        self._schema = read_schema(tensors, quantization_config)
        self.quantization_config = copy.deepcopy(dict(quantization_config))
        self.out_features, self.in_features = self._schema.weight.shape[-2:]
        self._whole = Whole()  # the joined tensors that this layer was last a slice of
        self._dtypes: dict[str, torch.dtype] = {}
        self.register_parameter("bias", None)
        self._store(tensors, tensors[self._schema.fields[0].name].device, in_place=False)

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, torch.Tensor], quantization_config: Mapping[str, Any]) -> Self:
        """Takes one layer's tensors by their last names, and the dict from `config.json`. The tensors are copied."""
        return cls(tensors, quantization_config)

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: str) -> Self:
        """Rounds a plain layer's weight to "fp8", "int4" or "nvfp4"."""
        if not isinstance(linear, nn.Linear):
            raise ArgumentError(f"{OWNER}: 'linear' must be a torch.nn.Linear, not {type(linear).__name__}.")
        if isinstance(linear, Linear):
            raise ArgumentError(f"{OWNER}: 'linear' is quantized already, in {linear._schema.format}.")
        quantize = chosen(OWNER, "format", format.lower() if isinstance(format, str) else format, QUANTIZERS)
        check_tensor(OWNER, "weight", linear.weight, FLOATS)
        sizes_of({"weight": linear.weight}, "weight", 2)
        tensors, config = quantize(linear.weight.detach())
        layer = cls(tensors if linear.bias is None else {**tensors, "bias": linear.bias}, config)
        if layer.bias is not None:
            layer.bias.requires_grad_(linear.bias.requires_grad)
        return layer.train(linear.training)

    @staticmethod
    def join(layers: Sequence["Linear"]) -> JoinedLinear:
        """One product for layers that share an input and a format. Its result has their results side by side."""
        return JoinedLinear(_members(layers), None)

    @staticmethod
    def stack(experts: Sequence["Linear | Sequence[Linear]"]) -> JoinedLinear:
        """A weight of experts. Each is a layer, or several to be joined, such as its gate and its up projection."""
        each = [_members([one] if isinstance(one, Linear) else one) for one in experts]
        if len(counts := {len(layers) for layers in each}) != 1:
            raise ArgumentError(f"{OWNER}: a stack needs experts with equally many layers, not {sorted(counts)}.")
        return JoinedLinear(_members([layer for layers in each for layer in layers]), len(each))

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """It has the weight's shape and device, but no values: `dequantize` gives those."""
        return WeightStandIn(self._schema.weight.shape, self.qweight)

    @property
    def qweight(self) -> torch.Tensor:
        """The packed weight, in its in-memory order."""
        return self.get_buffer("_data")

    def forward(self, x: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        """`offsets` is for a weight of experts, and is as for `ferrule.matmul`."""
        return self.multiply(x, offsets=offsets)

    def multiply(
        self, x: torch.Tensor, *, offsets: torch.Tensor | None = None, prologue: Any = None,
        prologue_operands: Sequence[Any] = (), epilogue: Any = None, operands: Sequence[Any] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:  # fmt: skip
        """The forward, with these keywords of `ferrule.matmul`. Quantizing the input is fused into the prologue."""
        packed = self._packed()
        return products.multiply(packed, x, self.bias, offsets, prologue, prologue_operands, epilogue, operands, out)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weight, as [out_features, in_features] or a stack of those for experts."""
        check_dtype(OWNER, "dtype", dtype, FLOATS)
        return self._packed().dequantize(dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        """The checkpoint's names are no attributes, so `functional_call` or an assignment would change nothing."""
        fields = self._schema.fields if isinstance(value, torch.Tensor) and name != "bias" else ()
        if name == "weight" or any(name == field.name for field in fields):
            raise ArgumentError(f"{OWNER}: {name!r} is held repacked, and cannot be assigned. Use load_state_dict.")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        describe_when_saved(Linear)
        super().__setstate__(state)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._schema.format}"

    def _packed(self) -> Packed:
        parts = {}
        for role, dtype in self._dtypes.items():
            if (bits := getattr(self, f"_{role}")).dtype != _BITS[dtype.itemsize]:
                raise OperandError(f"{OWNER}: the packed weight was converted, as by Module.type(). Use .to(dtype).")
            parts[role] = bits if bits.dtype == dtype else bits.view(dtype)
        return Packed(self._schema.format, self._schema.weight.shape, self._layout, self._schema.activations, parts)

    def _become_part_of(self, whole: Whole, slices: Parts) -> None:
        """Replaces parts by equal slices of the joined tensors."""
        self._whole.clear()
        self._whole = whole
        for role, part in slices.items():
            if part.data_ptr() != self.get_buffer(f"_{role}").data_ptr():
                self._hold(role, part)

    def _hold(self, role: str, part: torch.Tensor) -> None:
        self._dtypes[role] = part.dtype
        self.register_buffer(f"_{role}", part.view(_BITS[part.dtype.itemsize]), persistent=False)

    def _before_conversion(self) -> None:
        self._whole.clear()

    def _store(self, tensors: Tensors, device: torch.device, *, in_place: bool) -> None:
        """Repacks a whole checkpoint into copies. Writing them in place lets CUDA graphs and joined layers follow."""
        weight = self._schema.weight
        plain = {field.role: field.repack(tensors[field.name].detach().to(device)) for field in self._schema.fields}
        if (bias := plain.pop("bias", None)) is not None:
            if in_place and self.bias is not None:
                self.bias.detach().copy_(bias)
            else:
                self.bias = nn.Parameter(bias.clone(), requires_grad=self.bias is not None and self.bias.requires_grad)
        self._plain_types = {role: (each.dtype, each.shape) for role, each in plain.items()}
        self._layout: Any = weight.quantization(plain) or weight
        parts = plain
        if isinstance(self._layout, Quantization):
            parts = {role: plain[role] for role in _KEPT if role in plain} | dict(weight.repack(plain, self._layout))
        held = self._packed().parts if in_place else {}
        for role in self._dtypes.keys() - parts.keys():
            del self._dtypes[role]
            delattr(self, f"_{role}")
        given = {each.untyped_storage().data_ptr() for each in tensors.values()}
        for role, part in parts.items():
            if role in held and (held[role].dtype, held[role].shape) == (part.dtype, part.shape):
                held[role].copy_(part)
            else:
                is_own = part.is_contiguous() and part.untyped_storage().data_ptr() not in given
                self._hold(role, part if is_own else part.clone(memory_format=torch.contiguous_format))
        self._whole.clear()

    def _checkpoint(self) -> dict[str, torch.Tensor]:
        """The checkpoint's tensors by their last names, without the bias."""
        weight, parts = self._schema.weight, self._packed().parts
        plain = parts if self._layout is weight else {**parts, **weight.restore(parts, self._layout)}
        tensors = {}
        for field in self._schema.fields:
            if field.role != "bias":
                dtype, shape = self._plain_types[field.role]
                tensors[field.name] = field.restore(_as_dtype(plain[field.role], dtype).reshape(shape)).contiguous()
        return tensors

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        tensors = self._checkpoint()
        for field in self._schema.fields:
            if field.role != "bias":
                destination[prefix + field.name] = tensors[field.name]
            elif self.bias is not None:
                destination[prefix + field.name] = self.bias if keep_vars else self.bias.detach()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in load_pre_hooks(self):
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        fields = {prefix + field.name: field for field in self._schema.fields}
        missing_keys += [key for key in fields if key not in state_dict]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in fields]
        given = [(field, state_dict[key]) for key, field in fields.items() if key in state_dict]
        try:
            for field, tensor in given:
                field.check(tensor, self._schema.layer, prefix)
        except FerruleError as error:
            error_msgs.append(str(error))
            return
        if given:
            tensors = {} if len(given) == len(fields) else self.state_dict()
            assigns = bool(local_metadata.get("assign_to_params_buffers"))
            device = given[0][1].device if assigns else self.qweight.device
            self._store(tensors | {field.name: tensor for field, tensor in given}, device, in_place=not assigns)
