"""An operator advances the version of what it writes, and so does the dispatcher. One of the two is taken back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_set_versions = torch._C._autograd._unsafe_set_version_counter


def keeping_versions(function: Callable[..., Any], written: Sequence[int | str]) -> Callable[..., Any]:
    """`written` has positions and keywords. An inference tensor has no version."""

    def in_place(*args: Any, **kwargs: Any) -> Any:
        target = args[0]
        if target.is_inference():
            return function(*args, **kwargs)
        version = target._version
        result = function(*args, **kwargs)
        _set_versions((target,), (version,))
        return result

    def anywhere(*args: Any, **kwargs: Any) -> Any:
        given = [kwargs.get(at) if isinstance(at, str) else args[at] for at in written]
        targets = tuple([each for each in given if each is not None and not each.is_inference()])
        versions = tuple([each._version for each in targets])
        result = function(*args, **kwargs)
        _set_versions(targets, versions)
        return result

    return function if not written else in_place if list(written) == [0] else anywhere
