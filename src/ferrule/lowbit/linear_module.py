"""`ferrule.quant.Linear`."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from ferrule.errors import ArgumentError, FerruleError, OperandError
from ferrule.lowbit.activation_formats import Parts
from ferrule.lowbit.checkpoint_readers import read_schema
from ferrule.lowbit.checkpoint_schema import OWNER, Field, Schema, sizes_of
from ferrule.lowbit.round_to_nearest import QUANTIZERS
from ferrule.lowbit.weight_formats import FP4Weight
from ferrule.quant.checks import FLOATS, check_dtype, check_tensor, chosen
from ferrule.torch_api.modules import load_pre_hooks

# Buffers are integers of their dtype's size, since `Module.to(dtype)` converts every floating-point buffer.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Multiply(torch.autograd.Function):
    """Saves neither the input nor a dequantized weight. The gradient passes straight through the input's rounding."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, schema: Schema, parts: Parts) -> torch.Tensor:
        ctx.weight, ctx.roles = schema.weight, tuple(parts)
        ctx.save_for_backward(*parts.values())
        rows = x.reshape(-1, x.shape[-1])
        if not rows.shape[0]:
            return x.new_empty((*x.shape[:-1], schema.weight.shape[0]))
        y = schema.weight.multiply(rows, parts, bias, schema.activations)
        # Autograd forbids in-place operators on a view that a Function returns.
        return y.view(*x.shape[:-1], y.shape[-1]).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = grad @ ctx.weight.dequantize(dict(zip(ctx.roles, ctx.saved_tensors, strict=True))).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            of_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
        return of_x, of_bias, None, None


class Linear(nn.Module):
    """A linear layer with a frozen low-bit weight. Make one with `from_checkpoint` or `from_linear`."""

    bias: nn.Parameter | None

    def __init__(self, tensors: Mapping[str, torch.Tensor], quantization_config: Mapping[str, Any]) -> None:
        super().__init__()
        self._schema = read_schema(tensors, quantization_config)
        self.quantization_config = copy.deepcopy(dict(quantization_config))
        self.out_features, self.in_features = self._schema.weight.shape[-2:]
        self._dtypes: dict[str, torch.dtype] = {}
        self.register_parameter("bias", None)
        device = tensors[self._schema.fields[0].name].device
        for field in self._schema.fields:
            self._assign(field, tensors[field.name], device)

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, torch.Tensor], quantization_config: Mapping[str, Any]) -> Self:
        """Takes one layer's tensors by their last names, and the dict from `config.json`. The tensors are copied."""
        return cls(tensors, quantization_config)

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: str) -> Self:
        """Rounds a plain layer's weight to "fp8", "int4" or "nvfp4"."""
        if not isinstance(linear, nn.Linear):
            raise ArgumentError(f"{OWNER}: 'linear' must be a torch.nn.Linear, not {type(linear).__name__}.")
        quantize = chosen(OWNER, "format", format.lower() if isinstance(format, str) else format, QUANTIZERS)
        check_tensor(OWNER, "weight", linear.weight, FLOATS)
        sizes_of({"weight": linear.weight}, "weight", 2)
        tensors, config = quantize(linear.weight.detach())
        layer = cls(tensors if linear.bias is None else {**tensors, "bias": linear.bias}, config)
        if layer.bias is not None:
            layer.bias.requires_grad_(linear.bias.requires_grad)
        return layer.train(linear.training)

    @property
    def qweight(self) -> torch.Tensor:
        """The packed weight, in its in-memory order. PEFT finds a layer's device by this name."""
        return self.get_buffer("_data")

    def forward(self, x: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        """`offsets` is for a weight of experts, and is as for `ferrule.matmul`."""
        parts, weight = self._parts(), self._schema.weight
        check_tensor(OWNER, "x", x, FLOATS, least_rank=1, device=parts["data"].device)
        if x.shape[-1] != self.in_features:
            raise OperandError(f"{OWNER}: 'x' has the shape {tuple(x.shape)}, but in_features is {self.in_features}.")
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if isinstance(weight, FP4Weight) and len(weight.shape) == 3:
            if offsets is None and x.ndim < 2:
                raise OperandError(f"{OWNER}: 'x' is a vector, but a weight of experts needs rows of tokens.")
            return weight.multiply_experts(x, parts, self.bias, offsets)
        if offsets is not None:
            raise ArgumentError(f"{OWNER}: offsets are for experts, but this is {self._schema.layer}.")
        if isinstance(weight, FP4Weight) and x.dtype != torch.float32:  # matmul has this gradient
            return weight.multiply(x, parts, self.bias, None)
        y: torch.Tensor = _Multiply.apply(x, self.bias, self._schema, parts)
        return y

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weight, as [out_features, in_features] or a stack of those for experts."""
        check_dtype(OWNER, "dtype", dtype, FLOATS)
        return self._schema.weight.dequantize(self._parts()).to(dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._schema.format}"

    def _parts(self) -> dict[str, torch.Tensor]:
        parts = {}
        for role, dtype in self._dtypes.items():
            if (bits := getattr(self, f"_{role}")).dtype != _BITS[dtype.itemsize]:
                raise OperandError(f"{OWNER}: the packed weight was converted, as by Module.type(). Use .to(dtype).")
            parts[role] = bits.view(dtype)
        return parts

    def _assign(self, field: Field, tensor: torch.Tensor, device: torch.device) -> None:
        """Stores a copy, so that a later `load_state_dict` never writes to the caller's tensor."""
        part = field.repack(tensor.detach()).to(device, memory_format=torch.contiguous_format, copy=True)
        if field.role == "bias":
            self.bias = nn.Parameter(part, requires_grad=self.bias is not None and self.bias.requires_grad)
        else:
            self._dtypes[field.role] = part.dtype
            self.register_buffer(f"_{field.role}", part.view(_BITS[part.dtype.itemsize]), persistent=False)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        parts = self._parts()
        for field in self._schema.fields:
            if field.role != "bias":
                destination[prefix + field.name] = field.restore(parts[field.role]).contiguous()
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
        parts = self._parts()
        for field, tensor in given:
            held = self.bias if field.role == "bias" else parts[field.role]
            assert held is not None
            if local_metadata.get("assign_to_params_buffers"):
                self._assign(field, tensor, tensor.device)
            elif field.role == "bias" or (held.dtype == tensor.dtype and (field.shape or held.shape == tensor.shape)):
                held.detach().copy_(field.repack(tensor.detach()))  # in place, so that CUDA graphs follow
            else:
                self._assign(field, tensor, held.device)
