"""Runs an operator on each rank's part of its DTensors."""

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch

from ferrule.errors import OperandError
from ferrule.op.backward_rules import is_tracked
from ferrule.op.layout import contiguous_strides

# A label for each axis of a tensor, as in einsum. An axis whose label is None is never sharded.
Labels = tuple[Hashable | None, ...]


class Axes(NamedTuple):
    """A sharding rule: the tensors' shards along one label give the outputs' shards along that label."""

    inputs: Sequence[Labels]  # empty for a non-tensor
    outputs: Sequence[Labels]
    shapes: Sequence[Sequence[int]]  # of the whole outputs
    summed: Collection[Hashable] = ()  # labels that the outputs lack, and whose shards give partial sums


def is_dtensor(value: Any) -> bool:
    """Avoids importing DTensor's module, which takes half a second."""
    module = type(value) is not torch.Tensor and sys.modules.get("torch.distributed.tensor")
    return bool(module) and isinstance(value, getattr(module, "DTensor", ()))


def local_parts(values: Sequence[Any]) -> list[Any] | None:
    """This rank's part of each value, if elementwise work on them needs no communication and no gradient."""
    tensors = [each for each in values if isinstance(each, torch.Tensor) and (each.ndim or is_dtensor(each))]
    if not tensors or not all(map(is_dtensor, tensors)) or is_tracked(values):
        return None
    layouts = [(each.shape, each.device_mesh, each.placements) for each in cast(list[Any], tensors)]
    if any(each != layouts[0] for each in layouts) or any(each.is_partial() for each in layouts[0][2]):
        return None
    return [each.to_local() if is_dtensor(each) else each for each in values]


def broadcast_labels(shape: Sequence[int], whole: Sequence[int], labels: Labels) -> Labels:
    """The labels of a tensor that broadcasts to the shape `whole`, whose axes have `labels`."""
    first = len(whole) - len(shape)
    return tuple(
        label if size == full else None for size, full, label in zip(shape, whole[first:], labels[first:], strict=True)
    )


def _placement(labels: Labels, label: Hashable, model: Any) -> Any:
    """A tensor's placement on one mesh axis, along which `label` is sharded as the placement `model` says."""
    from torch.distributed.tensor import Replicate, Shard

    if label is None or label not in labels:
        return Replicate()
    return model if labels.index(label) == model.dim else Shard(labels.index(label))


def _split(tensors: list[tuple[Any, Labels]], mesh_axis: int, summed: Collection[Hashable], kept: set[Any]) -> Any:
    """The label to shard along this mesh axis, and a placement that shards it. The first tensor has priority."""
    from torch.distributed.tensor import Shard

    for tensor, labels in tensors:
        placement = tensor.placements[mesh_axis]
        label = labels[placement.dim] if hasattr(placement, "dim") else None
        if label is not None and (label in kept or label in summed):
            # FSDP2's strided shards have no equivalent for another axis.
            same_axis = all(each.index(label) == placement.dim for _, each in tensors if label in each)
            if type(placement) is Shard or same_axis:
                return label, placement
    return None, None


def _whole_strides(local: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    order = range(local.ndim) if local.is_contiguous() else local.dim_order()
    strides = dict(zip(order, contiguous_strides([shape[axis] for axis in order]), strict=True))
    return tuple(strides[axis] for axis in range(len(shape)))


def _mesh(name: str, values: Sequence[Any]) -> Any:
    mesh = next(each.device_mesh for each in values if is_dtensor(each))
    for value in values:
        if is_dtensor(value) and value.device_mesh != mesh:
            raise OperandError(f"{name}: one DTensor is on {mesh}, and another on {value.device_mesh}. Use one mesh.")
        if isinstance(value, torch.Tensor) and value.ndim and not is_dtensor(value):
            raise OperandError(
                f"{name}: a plain tensor of the shape {tuple(value.shape)} is mixed with DTensors. Make it one too."
            )
    return mesh


def call_on_shards(
    name: str,
    run: Callable[[list[Any], list[Any]], Sequence[torch.Tensor]],
    inputs: Sequence[Any],
    given: Sequence[Any],
    axes: Axes,
) -> list[Any]:
    """`run` takes this rank's inputs and outputs, and returns the outputs. `given` has None for each new output.

    Inputs are gathered or sharded to suit the first sharded tensor, and partial ones are reduced.
    """
    from torch.distributed.tensor import DTensor, Partial

    mesh = _mesh(name, [*inputs, *given])
    labelled = [*zip(given, axes.outputs, strict=True), *zip(inputs, axes.inputs, strict=True)]
    tensors = [(value, labels) for value, labels in labelled if is_dtensor(value)]
    kept = set.intersection(*map(set, axes.outputs))
    summed = axes.summed if all(each is None for each in given) else ()
    splits = [_split(tensors, axis, summed, kept) for axis in range(mesh.ndim)]

    def placed(labels: Labels) -> tuple[Any, ...]:
        return tuple(_placement(labels, *split) for split in splits)

    def with_partials(labels: Labels) -> tuple[Any, ...]:
        """Placements of an output or an input's gradient: Partial where the tensor lacks the sharded label."""
        return tuple(
            Partial() if label is not None and label not in labels else placement
            for (label, _), placement in zip(splits, placed(labels), strict=True)
        )

    def local(value: Any, labels: Labels) -> Any:
        if not is_dtensor(value):
            if not (isinstance(value, torch.Tensor) and value.requires_grad):
                return value
            value = DTensor.from_local(value, mesh, run_check=False)  # so that the ranks' gradients add up
        if value.placements != placed(labels):
            value = value.redistribute(mesh, placed(labels))
        return value.to_local(grad_placements=with_partials(labels))

    direct = [
        out is not None and is_dtensor(out) and out.placements == placed(labels)
        for out, labels in zip(given, axes.outputs, strict=True)
    ]
    parts = run(
        [local(value, labels) for value, labels in zip(inputs, axes.inputs, strict=True)],
        [out.to_local() if in_place else None for out, in_place in zip(given, direct, strict=True)],
    )
    results = []
    for part, out, in_place, labels, shape in zip(parts, given, direct, axes.outputs, axes.shapes, strict=True):
        if in_place:
            torch.autograd.graph.increment_version(out)
        else:
            new = DTensor.from_local(
                part, mesh, with_partials(labels), shape=torch.Size(shape), stride=_whole_strides(part, shape)
            )
            if is_dtensor(out) and not any(each.is_partial() for each in out.placements):
                new = new.redistribute(mesh, out.placements)
            out = new if out is None else out.copy_(new if is_dtensor(out) else part)
        results.append(out)
    return results
