"""Records the calls that a function only forwards to a generated operator, so that routing can skip its frame."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule.codegen.operator import Operator

Function = Callable[..., Any]


class Direct(NamedTuple):
    """Covers calls whose only keyword, if any, is `selector`. The operator takes the positional arguments."""

    operators: dict[Any, Function]  # by that keyword's value, which is None if it is left out
    selector: str = ""
    in_place: bool = False  # whether the first argument is also `out=`


_known: dict[Function, Direct] = {}


def declare(function: Function, direct: Direct) -> None:
    _known[function] = direct


def direct_calls(function: Function) -> Direct:
    return Direct({None: function}) if isinstance(function, Operator) else _known.get(function, Direct({}))


def passes_to(operator: Function | dict[Any, Function], selector: str = "") -> Callable[[Function], Function]:
    """Declares that the function forwards to `operator`, or with a selector to one for each value of that keyword."""

    def decorate(function: Function) -> Function:
        declare(function, Direct(operator if isinstance(operator, dict) else {None: operator}, selector))
        return function

    return decorate
