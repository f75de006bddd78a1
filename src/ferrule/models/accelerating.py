"""`ferrule.accelerate`."""

from typing import TypeVar

from torch import nn

from ferrule.errors import ArgumentError

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model) -> _Model:
    """Speeds up the forward and backward of a transformers model, or of a wrapper around one such as PEFT's.

    The model is changed in place and returned. `model.ferrule` has `undo()` and `summary()`.
    """
    try:
        from transformers import PreTrainedModel
    except ImportError as error:
        raise ImportError("ferrule.accelerate needs transformers: pip install 'ferrule[models]'") from error
    from ferrule.models.acceleration import Acceleration
    from ferrule.models.overrides import outermost

    found = outermost(model, PreTrainedModel) if isinstance(model, nn.Module) else []
    if len(found) != 1:
        raise ArgumentError(
            f"ferrule.accelerate takes one transformers model, but this {type(model).__name__} holds {len(found)}. "
            "Pass each model by itself, or use ferrule.fuse for other modules."
        )
    acceleration = vars(found[0]).get("ferrule")
    if not (isinstance(acceleration, Acceleration) and acceleration.is_active):
        acceleration = Acceleration(found[0])
    acceleration.show_on(model)
    return model
