"""A module's hooks, and the marks that sharding leaves on it."""

from typing import Any

from torch import nn
from torch.nn.modules import module as _module

REPLICATE = "_replicate_for_data_parallel"  # the method with which DataParallel copies a module
APPLY = "_apply"  # the method through which `.to()`, `.cpu()` and the like change a module's tensors


def member_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The live tables of a module's children, parameters and hooks on calls."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [module._modules, module._parameters, *hooks]


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's own table, in the order of the calls."""
    return module._forward_hooks


def load_pre_hooks(module: nn.Module) -> list[Any]:
    """The hooks that a module must call if it loads its own state."""
    return list(module._load_state_dict_pre_hooks.values())


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules. Dynamo does not guard on those."""
    return bool(_module._has_any_global_hook())


def global_hooks() -> list[dict[int, Any]]:
    """The tables that `has_global_hooks` reads."""
    return [each for name, each in vars(_module).items() if name.startswith("_global_") and isinstance(each, dict)]


def has_other_hooks(module: nn.Module) -> bool:
    """Whether any hook but the module's forward hooks sees its calls, counting the hooks on all modules."""
    own = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own) or has_global_hooks()


def survey(root: nn.Module, attributes: set[str]) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """The modules that have a hook or one of these instance attributes, and all parameters, in one quick walk."""
    marked, parameters, modules, seen = list[nn.Module](), list[Any](), list[Any]([root]), {id(None)}
    for module in modules:
        if id(module) not in seen:
            seen.add(id(module))
            state = vars(module)
            parameters += state["_parameters"].values()
            modules += state["_modules"].values()
            hooks = state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]
            if hooks or state["_backward_pre_hooks"] or not state.keys().isdisjoint(attributes):
                marked.append(module)
    return marked, [each for each in parameters if each is not None]


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """`parameters(recurse=False)`, in a tenth of the time."""
    return [each for each in module._parameters.values() if each is not None]


def is_sharded(module: nn.Module) -> bool:
    """Under FSDP and ZeRO a parameter looks plain during the forward, and may have no memory after it."""
    marks = ("_fsdp_flattened", "ds_id")
    managed = "_is_fsdp_managed_module" in vars(module)
    return managed or any(hasattr(each, mark) for each in own_parameters(module) for mark in marks)


class ConversionAware(nn.Module):
    """A module that is told before `.to()`, `.cpu()` and the like change its tensors."""

    def _before_conversion(self) -> None:
        raise NotImplementedError

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._before_conversion()
        return super()._apply(*arguments, **options)
