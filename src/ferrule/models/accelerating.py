"""`ferrule.accelerate`."""

from typing import TypeVar

from torch import nn
from torch.torch_version import TorchVersion

from ferrule.errors import ArgumentError

_Model = TypeVar("_Model", bound=nn.Module)
_OLDEST_TRANSFORMERS = "5.17"


def require_transformers(owner: str) -> None:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(f"{owner} needs transformers: pip install 'ferrule[models]'") from error
    if TorchVersion(found := transformers.__version__.partition(".dev")[0]) < _OLDEST_TRANSFORMERS:
        raise ImportError(
            f"{owner} needs transformers {_OLDEST_TRANSFORMERS} or later, not {found}: pip install 'ferrule[models]'"
        )


def accelerate(model: _Model) -> _Model:
    """Speeds up the training and generation of a transformers model, or of a wrapper around one such as PEFT's.

    The model is changed in place and returned. `model.ferrule` has `undo()` and `summary()`.
    """
    require_transformers("ferrule.accelerate")
    from transformers import PreTrainedModel

    from ferrule.models.acceleration import Acceleration
    from ferrule.models.overrides import outermost

    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"ferrule.accelerate takes one transformers model, not a {type(model).__name__}. Pass a pipeline's or a "
            "trainer's `.model`, or load a model by name with ferrule.from_pretrained."
        )
    if len(found := outermost(model, PreTrainedModel)) != 1:
        raise ArgumentError(
            f"ferrule.accelerate takes one transformers model, but this {type(model).__name__} holds {len(found)}. "
            "Pass each model by itself, or use ferrule.fuse for other modules."
        )
    acceleration = vars(found[0]).get("ferrule")
    if not (isinstance(acceleration, Acceleration) and acceleration.is_active):
        acceleration = Acceleration(found[0])
    acceleration.show_on(model)
    return model
