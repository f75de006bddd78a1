"""The custom ops by which compilers, dispatch modes and fake tensors see every operator.

`ferrule::call` returns new tensors. It states their layout, so it stays right whatever strides a compiler gives its
inputs. `ferrule::call_out` writes the tensors that it is given. It records the write for autograd, and decomposes
into `ferrule::write`, or `ferrule::write_stateful` if the operator also reads state outside the graph.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.errors import OperandError
from ferrule.op import backward_rules, registry
from ferrule.op.backward_rules import Backward
from ferrule.op.inference import New
from ferrule.op.packing import dtype_name, pack, positions_of, unpack
from ferrule.op.registry import Registered
from ferrule.op.views import from_bases, to_bases

_ARGUMENTS = "str handle, str form, Tensor[] tensors, SymInt[] integers"
_LAYOUTS = "SymInt[] sizes, SymInt[] strides, str dtypes, Device device"
_library = torch.library.Library("ferrule", "DEF")
_library.define(f"call({_ARGUMENTS}, {_LAYOUTS}) -> Tensor[]")
_library.define(f"call_out({_ARGUMENTS}, Tensor(a!)[] outputs, bool stateful) -> ()")
_WRITE = f"({_ARGUMENTS}, Tensor(a!)[] bases, SymInt[] views) -> ()"
_library.define(f"write{_WRITE}", tags=(torch.Tag.needs_exact_strides,))
# Inductor's own CUDA graphs would go on replaying the first state.
_library.define(f"write_stateful{_WRITE}", tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe))


def _layouts(outputs: Sequence[New]) -> tuple[list[int], list[int], str]:
    """The outputs' concatenated sizes and strides, and for each a word with its dtype and rank, as in "float32:2"."""
    sizes = [size for each in outputs for size in each.shape]
    strides = [stride for each in outputs for stride in each.with_strides().strides or ()]
    return sizes, strides, " ".join(f"{dtype_name(each.dtype)}:{len(each.shape)}" for each in outputs)


def _allocate(*arguments: Any) -> list[torch.Tensor]:
    sizes, strides, dtypes, device = arguments[-4:]
    outputs, start = [], 0
    for name, rank in (word.split(":") for word in dtypes.split()):
        axes = slice(start, start := start + int(rank))
        outputs.append(New(sizes[axes], getattr(torch, name), strides[axes]).allocate(device))
    return outputs


def fill(handle: str, form: str, tensors: list[Any], integers: list[int], outputs: list[torch.Tensor]) -> None:
    registry.find(handle).fill(unpack(form, tensors, integers), outputs)


def _compute(handle: str, form: str, tensors: list[Any], integers: list[int], *layouts: Any) -> list[torch.Tensor]:
    outputs = _allocate(*layouts)
    fill(handle, form, tensors, integers, outputs)
    return outputs


def record(
    definition: Registered,
    arguments: Sequence[Any],
    outputs: Sequence[torch.Tensor | New],
    device: torch.device,
    stateful: bool = False,
) -> list[torch.Tensor]:
    """Makes the call through PyTorch's dispatcher. Returns all outputs, including the given ones."""
    registry.find(definition.handle)
    packed = definition.handle, *pack(arguments)
    new = [each for each in outputs if isinstance(each, New)]
    if len(new) == len(outputs) and not stateful:
        results: list[torch.Tensor] = torch.ops.ferrule.call.default(*packed, *_layouts(new), device)
        return results
    results = [each.allocate(device) if isinstance(each, New) else each for each in outputs]
    torch.ops.ferrule.call_out.default(*packed, results, stateful)
    return results


class _MissingBackward:
    """An operator that raises when it runs, so that a compiler can trace a backward that may never run."""

    name, backward = "backward", None

    def __init__(self) -> None:
        self.handle = registry.register("missing_backward", self)

    def fill(self, arguments: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        name, is_write, *grads = arguments
        # A compiled backward passes zeros for the outputs that the loss did not use.
        if is_write or any(each.float().any() for each in grads):
            raise OperandError(
                f"{name} has no backward{' for a tensor that it writes' * is_write}, but a gradient has to pass "
                "through it. Detach its inputs, or run it under torch.no_grad(). An operator of your own takes a rule "
                "as backward=."
            )
        for output in outputs:
            output.zero_()


_MISSING = _MissingBackward()


def refusal(name: str, is_write: bool = False) -> Backward:
    """The rule of an operator that has none."""

    def refuse(grads: Sequence[Any], inputs: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        outputs = [New(inputs[position].shape, inputs[position].dtype) for position in wanted]
        return record(_MISSING, (name, is_write, *grads), outputs, grads[0].device)

    return Backward(refuse, lambda wanted: ())


def backward_of(definition: Registered) -> Backward:
    return definition.backward or refusal(definition.name)


def _save(ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
    handle, ctx.form, tensors, integers = inputs[:4]
    backward, floats = backward_of(registry.find(handle)), positions_of(ctx.form, "float")

    def rule(grads: Sequence[Any], saved: Sequence[Any], wanted: tuple[int, ...]) -> Sequence[Any]:
        values = [x.item() if at in floats and isinstance(x, torch.Tensor) else x for at, x in enumerate(saved)]
        return backward.rule(grads, values, wanted)

    arguments = unpack(ctx.form, tensors, integers, read_floats=False)
    backward_rules.save(ctx, dataclasses.replace(backward, rule=rule), arguments, output)
    # PyTorch takes an empty list for a list of tensors, and expects a list of gradients for it.
    ctx.no_gradients = [[] if isinstance(each, list) and not each else None for each in inputs[3:]]


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    positions = positions_of(ctx.form, "tensor", "float")
    wanted = tuple(position for position, needed in zip(positions, ctx.needs_input_grad[2], strict=True) if needed)
    found = backward_rules.input_gradients(ctx, grads, wanted)
    return None, None, [found[position] for position in positions], *ctx.no_gradients


def _mark_without_backward(name: str, written: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    """Makes a backward through any of `written` raise."""
    tracked = [each for each in (*inputs, *written) if each.requires_grad]
    for tensor in (each for each in written if each.is_floating_point()):
        nothing = New((0, *tensor.shape), tensor.dtype)
        allocate = functools.partial(lambda new, device, *_: new.allocate(device), nothing, tensor.device)
        backward_rules.record_write(
            name, tensor, backward_rules.Differentiable.apply(allocate, refusal(name, True), *tracked)
        )


def _call_out(
    handle: str, form: str, tensors: list[Any], integers: list[int], outputs: list[Any], stateful: bool
) -> None:
    if backward_rules.is_tracked([*tensors, *outputs]):
        _mark_without_backward(registry.find(handle).name, outputs, tensors)
    write = torch.ops.ferrule.write_stateful if stateful else torch.ops.ferrule.write
    with torch.no_grad():
        write.default(handle, form, tensors, integers, *to_bases(outputs))


def _write(handle: str, form: str, tensors: list[Any], integers: list[int], bases: list[Any], views: list[int]) -> None:
    fill(handle, form, tensors, integers, from_bases(bases, views))


_library.impl("call", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("ferrule::call", _allocate, lib=_library)
torch.library.register_autograd("ferrule::call", _backward, setup_context=_save, lib=_library)
_library.impl("call_out", _call_out, "CompositeImplicitAutograd")
for _name in ("write", "write_stateful"):
    _library.impl(_name, _write, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ferrule::{_name}", lambda *arguments: None, lib=_library)
