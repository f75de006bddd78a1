"""`ferrule.accelerate`."""

from typing import TypeVar

from torch import nn

from ferrule.errors import ArgumentError

_Model = TypeVar("_Model", bound=nn.Module)


def require_transformers(owner: str) -> None:
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError(f"{owner} needs transformers: pip install 'ferrule[models]'") from error


def accelerate(model: _Model) -> _Model:
    """Speeds up the training and generation of a transformers model, or of a wrapper around one such as PEFT's.

    The model is changed in place and returned. `model.ferrule` has `undo()` and `summary()`.
    """
    require_transformers("ferrule.accelerate")
    from transformers import PreTrainedModel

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
