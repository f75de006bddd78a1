"""Kinds of tensor, lazy flags, subclasses and storages, and trees of tensors."""

import operator
from collections.abc import Callable

import torch
from torch._subclasses import fake_tensor, functional_tensor
from torch.utils import _pytree

FakeTensorMode = fake_tensor.FakeTensorMode
unset_fake_temporarily = fake_tensor.unset_fake_temporarily

is_functional = torch._is_functional_tensor
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
has_storage = torch._C._has_storage
is_zero_tensor: Callable[[torch.Tensor], bool] = operator.methodcaller("_is_zerotensor")

is_batched = torch._C._functorch.is_legacy_batchedtensor  # as `is_grads_batched` makes them

neg_view = torch._neg_view
set_neg = torch._C._set_neg
set_conj = torch._C._set_conj
# Takes a tensor, a shape, strides and an offset from its first element. It skips the dispatcher and tracks no view.
reinterpret: Callable[..., torch.Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
make_subclass = torch.Tensor._make_subclass
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass

# Equal for all Python objects that stand for one storage, while it lives.
storage_id: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's view base, or else the tensor. A compiler's tensors know their base in inference mode too."""
    base = tensor._base if tensor._base is not None else getattr(tensor, "_inference_mode_base", None)
    return tensor if base is None else base


def is_functionalized(tensor: torch.Tensor) -> bool:
    """Whether a compiler is rewriting writes to this tensor as copies."""
    return isinstance(tensor, functional_tensor.FunctionalTensor)
