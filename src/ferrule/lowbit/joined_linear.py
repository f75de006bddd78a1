"""Several low-bit layers as one product: side by side, or stacked as experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.errors import ArgumentError
from ferrule.gemm import functors
from ferrule.gemm.function import matmul
from ferrule.gemm.quantized import Quantization
from ferrule.gemm.repacked import TILE_ROWS
from ferrule.lowbit import products
from ferrule.lowbit.checkpoint_schema import OWNER
from ferrule.lowbit.products import WEIGHT_ROLES, Packed, packed_of
from ferrule.op.torch_states import untraced


class Whole:
    """The joined tensors. Each layer refers to this, and clears it when the layer moves or loads."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.is_current, self.packed = False, None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy joins again. `torch.save` refuses these views, whose dtypes differ from the layers' buffers'."""
        return Whole, ()

    packed: Packed | None  # None if the layers cannot be one product


def _adjacent(tensors: list[Tensor]) -> Tensor:
    """Their concatenation, which is a view if they already lie one after another."""
    first, position = tensors[0], tensors[0].storage_offset()
    for each in tensors:
        if each.untyped_storage().data_ptr() != first.untyped_storage().data_ptr() or each.storage_offset() != position:
            return torch.cat(tensors)
        position += each.numel()
    shape = sum(map(len, tensors)), *first.shape[1:]
    return torch.cat(tensors) if first.is_meta else first.as_strided(shape, torch.empty(shape, device="meta").stride())


class JoinedLinear(nn.Module):
    """The layers keep working on their own: their tensors become slices of the joined ones, so none is held twice."""

    layers: Any  # a ModuleList of quant.Linear

    def __init__(self, layers: Sequence[Any], experts: int | None) -> None:
        """With `experts`, the layers are those of each expert in turn."""
        super().__init__()
        self.layers, self.experts = nn.ModuleList(layers), experts
        self._each = len(layers) // (experts or 1)
        self.in_features = layers[0].in_features
        self.out_features = sum(layer.out_features for layer in layers[: self._each])
        first = packed_of(layers[0])
        for at, each in enumerate(map(packed_of, layers)):
            wanted = layers[at % self._each].out_features, self.in_features
            if each.shape != wanted or each.format != first.format:
                raise ArgumentError(
                    f"{OWNER}: layer {at} has a {list(each.shape)} weight in {each.format}, but to be joined it needs "
                    f"{list(wanted)} in {first.format}."
                )
        self._whole = Whole()
        self._packed()

    def _suit_one_product(self, members: list[Packed]) -> bool:
        first = members[0]
        if not all(isinstance(each.layout, Quantization) for each in members):
            return False
        assert isinstance(first.layout, Quantization)
        unit = TILE_ROWS if first.layout.is_repacked else first.layout.block_rows

        def kind(packed: Packed) -> Any:
            parts = {role: (each.dtype, each.device) for role, each in packed.parts.items()}
            return packed.layout._replace(N=0), packed.activations, parts  # type: ignore[union-attr]

        # A stack leaves its input in 16 bits rather than scale it for each expert.
        of_input = [
            role for role in ("order", "input_scale", "input_zero")[: 1 if self.experts else 3] if role in first.parts
        ]
        return (
            all(kind(each) == kind(first) for each in members)
            and all(each.shape[0] % unit == 0 for at, each in enumerate(members, 1) if at % self._each)
            and (first.parts["data"].is_meta or all(
                torch.equal(each.parts[role], first.parts[role]) for each in members for role in of_input
            ))
        )  # fmt: skip

    @untraced
    @torch.inference_mode(False)  # or else the layers could no longer load in place
    def _join(self) -> None:
        members, whole = [packed_of(layer) for layer in self.layers], None
        first, stack = members[0], (self.experts,) if self.experts else ()
        roles = [role for role in WEIGHT_ROLES if role in first.parts] if self._suit_one_product(members) else []
        joined = {role: _adjacent([each.parts[role] for each in members]) for role in roles}
        slices = {role: joined[role].split([len(each.parts[role]) for each in members]) for role in roles}
        for at, layer in enumerate(self.layers):
            layer._become_part_of(self._whole, {role: slices[role][at] for role in roles})
        if roles and isinstance(first.layout, Quantization):
            parts = {**first.parts, **{role: each.unflatten(0, (*stack, -1)) for role, each in joined.items()}}
            shape, layout = (*stack, self.out_features, self.in_features), first.layout._replace(N=self.out_features)
            whole = Packed(
                first.format, shape, layout, None if stack and "input_scale" in parts else first.activations, parts
            )
        self._whole.is_current, self._whole.packed = True, whole

    def _packed(self) -> Packed | None:
        if not self._whole.is_current:
            self._join()
        return self._whole.packed

    @property
    def bias(self) -> Tensor | None:
        biases = [layer.bias for layer in self.layers]
        if (like := next((each for each in biases if each is not None), None)) is None:
            return None
        sizes = [layer.out_features for layer in self.layers]
        joined = torch.cat(
            [like.new_zeros(size) if each is None else each for each, size in zip(biases, sizes, strict=True)]
        )
        return joined.view(self.experts, -1) if self.experts else joined

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        joined = torch.cat([layer.dequantize(dtype) for layer in self.layers])
        return joined.unflatten(0, (self.experts, -1)) if self.experts else joined

    def forward(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        return self.multiply(x, offsets=offsets)

    def multiply(
        self, x: Tensor, *, offsets: Tensor | None = None, prologue: Any = None, prologue_operands: Sequence[Any] = (),
        epilogue: Any = None, operands: Sequence[Any] = (), out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """As `Linear.multiply`."""
        if (packed := self._packed()) is not None:
            return products.multiply(
                packed, x, self.bias, offsets, prologue, prologue_operands, epilogue, operands, out
            )
        x = products.checked_input(x, self.in_features, self.layers[0].qweight.device)
        x = x if prologue is None else functors.run_alone(prologue, x, prologue_operands).to(x.dtype)
        if self.experts:
            bias = self.bias if offsets is not None or self.bias is None else self.bias[:, None]
            y = matmul(x, self.dequantize(x.dtype).mT, bias=bias, offsets=offsets)
        else:
            y = torch.cat([layer.multiply(x, offsets=offsets) for layer in self.layers], -1)
        return products.finished(y, epilogue, operands, out)
