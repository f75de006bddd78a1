"""A back end's requirements of a device: targets, features and a CUDA version."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.errors import DeviceError, SettingError, suggest
from ferrule.hardware.architectures import FEATURES, covers
from ferrule.hardware.properties import Properties, device
from ferrule.torch_api.constants import constant_when_traced


def _release(text: str) -> tuple[int, ...]:
    """A version as numbers, so that 12.10 comes after 12.3."""
    return tuple(map(int, text.split(".")[:2]))


@functools.lru_cache(maxsize=1024)
def _lack(found: Properties, targets: tuple[str, ...] | None, features: tuple[str, ...]) -> str:
    if targets is not None and not any(map(found.matches, targets)):
        return f"it is for {' or '.join(targets) or 'no target'}, not {found}"
    if lacking := [feature for feature in features if feature not in found.features]:
        return f"it needs {' and '.join(lacking)}, which {found} lacks"
    return ""


@constant_when_traced
def _unmet(place: Any, targets: tuple[str, ...] | None, features: tuple[str, ...], min_cuda: str | None) -> str:
    found = device(place)
    if lack := _lack(found, targets, features):
        return lack
    # For a named target with no device, the CUDA version is not known.
    installed = torch.version.cuda if found.model and found.vendor == "nvidia" else None
    if min_cuda and installed and _release(installed) < _release(min_cuda):
        return f"it needs CUDA {min_cuda}, but torch was built with {installed}"
    return ""


@dataclass(frozen=True)
class Needs:
    targets: tuple[str, ...] | None = None  # any one of them
    features: tuple[str, ...] = ()  # all of them
    min_cuda: str | None = None

    def unmet(self, place: Any) -> str:
        """The requirement that the device fails, or "". Without requirements, no device is queried."""
        if self.targets is None and not self.features and not self.min_cuda:
            return ""
        return _unmet(place, self.targets, self.features, self.min_cuda)


def _names(owner: str, option: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise SettingError(f"{owner}: {option} must be a name or a list of names, not {value!r}.")
    return names


def read_needs(owner: str, targets: Any, features: Any, min_cuda: Any) -> Needs:
    needs = Needs(None if targets is None else _names(owner, "targets", targets), _names(owner, "features", features))
    if needs.targets == ():
        raise SettingError(f"{owner}: targets is empty, so it could never run. Leave it out to allow every device.")
    for target in needs.targets or ():
        try:
            covers(target, "cpu", "cpu")
        except DeviceError as error:
            raise SettingError(f"{owner}: {error} Vendors are 'nvidia', 'amd' and 'cpu'.") from None
    for feature in needs.features:
        if feature not in FEATURES:
            raise SettingError(f"{owner}: {feature!r} is not a feature. {suggest(feature, FEATURES)}")
    if min_cuda is not None and not (isinstance(min_cuda, str) and re.fullmatch(r"\d+\.\d+", min_cuda)):
        raise SettingError(f"{owner}: min_cuda must be text such as '12.9', not {min_cuda!r}.")
    return Needs(needs.targets, needs.features, min_cuda)
