"""`ferrule.dispatch`."""

import dataclasses
import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from ferrule.backends.backend_selector import BackendSelector
from ferrule.backends.binding import Callback, Parameters
from ferrule.backends.dispatch_table import DispatchTable
from ferrule.backends.needs import read_needs
from ferrule.backends.race_key import RaceOptions, facts_of, read_options
from ferrule.backends.rules import AUTO, OPTIONS, Backend, BoundCall, Rules
from ferrule.errors import BackendError, SettingError
from ferrule.hardware import properties
from ferrule.launch.layers import native
from ferrule.locks import Lock

_Function = TypeVar("_Function", bound=Callable[..., Any])
_registering = Lock()


@dataclass(frozen=True)
class Explanation:
    backend: str | None  # None if the call would be refused
    reason: str
    fitting: tuple[str, ...]
    refusals: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{name}: {f'chosen, {self.reason}' if name == self.backend else 'fits'}" for name in self.fitting]
        return "\n".join([*lines, *(f"{name}: refused, {why}" for name, why in self.refusals.items())]) or self.reason


class Dispatched:
    """A callable over a set of rules. A subclass needs `native.choose_natively` for the fast path."""

    def __init__(self, declaration: Callable[..., Any], rules: Rules, options: RaceOptions | None = None) -> None:
        functools.update_wrapper(self, declaration)
        self._declaration, self._options = declaration, options
        self._install(rules)

    def _install(self, rules: Rules) -> None:
        selector = BackendSelector(rules, self._options, self._declaration) if self._options else None
        # A call reads only one of these attributes, once, and so never mixes old back ends with new.
        self._plan, self._decisions = (rules, selector), DispatchTable(rules, selector)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return native.run_chosen(self, args, kwargs)
        rules, selector = self._plan
        call = BoundCall(rules.parameters, args, kwargs)
        fitting, refusals = rules.sift(call)
        if not fitting:
            raise rules.refusal(call, refusals)
        name = fitting[0] if selector is None or len(fitting) == 1 else selector.traced(call, fitting)
        return rules.runner(name, fitting, call)(*args, **call.kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        rules = self._plan[0]
        return (
            f"<dispatched function {rules.name}: {', '.join(each.name for each in rules.backends) or 'no back ends'}>"
        )

    def __reduce__(self) -> str:
        return self._declaration.__qualname__  # copied and pickled by name, as a function is

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The back end that a call with these arguments would run, and the reason for each refusal. Nothing runs."""
        rules, selector = self._plan
        call = BoundCall(rules.parameters, args, kwargs)
        fitting, refusals = rules.sift(call)
        if not fitting:
            return Explanation(None, "no back end fits", (), refusals)
        name, reason = fitting[0], "the first that fits" if call.backend == AUTO else "as asked"
        if selector and len(fitting) > 1:
            facts = facts_of(selector.options.key, call.arguments)
            try:
                name, _, _, reason = selector.select(call.place, facts, fitting)
            except BackendError as error:
                return Explanation(None, "every back end that fits has been wrong", (), refusals | error.reasons)
        return Explanation(name, reason, tuple(fitting), refusals)


@native.choose_natively
class Dispatcher(Dispatched):
    """Takes the declaration's arguments, `backend=` and `skip_check=`."""

    @property
    def backends(self) -> tuple[str, ...]:
        """The back ends' names in order of registration, which is the order of preference."""
        return tuple(backend.name for backend in self._plan[0].backends)

    def supported(self, device: Any = None) -> tuple[str, ...]:
        """The back ends whose needs a device or a named target meets. Their checks may still refuse a call."""
        found = properties.device(device)
        return tuple(backend.name for backend in self._plan[0].backends if not backend.needs.unmet(found))

    def register(
        self,
        name: str,
        *,
        targets: str | Iterable[str] | None = None,
        features: str | Iterable[str] = (),
        min_cuda: str | None = None,
        check: Callable[..., Any] | None = None,
    ) -> Callable[[_Function], _Function]:
        """Decorator: add an implementation, after those that there are.

        targets   it runs on any one of these, as in "sm_90", "sm_100f", "sm_80+", "gfx942", "nvidia" or "cpu"
        features  it needs all of these, as in "tma"
        min_cuda  the oldest CUDA that torch may be built with, as in "12.9"
        check     takes the arguments that it names; returns True or None, or else a reason or False
        """
        parameters = self._plan[0].parameters
        if not isinstance(name, str) or name in ("", AUTO):
            raise SettingError(f"{parameters.owner}: a back end needs a name, as in register('triton'), not {name!r}.")
        needs = read_needs(f"{parameters.owner}, back end {name!r}", targets, features, min_cuda)
        callback = None if check is None else Callback(parameters, f"the check of {name!r}", check)

        def decorate(function: _Function) -> _Function:
            defaults = parameters.check_implementation(f"the back end {name!r}", function)
            with _registering:
                rules = self._plan[0]
                if name in self.backends:
                    raise SettingError(f"{rules.name} already has a back end {name!r}. Give this one another name.")
                added = Backend(name, function, needs, callback, defaults)
                self._install(dataclasses.replace(rules, backends=(*rules.backends, added)))
            return function

        return decorate


def _does_nothing(function: Any) -> bool:
    steps = [step for step in dis.get_instructions(function) if step.opname not in ("RESUME", "NOP")]
    returns_none = all(step.argval is None and step.opname.startswith(("LOAD_CONST", "RETURN")) for step in steps)
    return returns_none or function.__code__.co_names == ("NotImplementedError",)


def _declared(fn: Any) -> Parameters:
    if not inspect.isfunction(fn):
        raise SettingError(f"ferrule.dispatch goes directly above a plain function, but was given {fn!r}.")
    name = fn.__name__
    parameters = Parameters(name, inspect.signature(fn))
    if not _does_nothing(fn):
        raise SettingError(f"{name}: its body would never run. Leave `...` there, and add it with @{name}.register.")
    for parameter in parameters.names:
        if parameter in OPTIONS:
            raise SettingError(f"{name}: dispatch adds the keyword {parameter!r} itself. Remove that parameter.")
        if parameter in parameters.defaults and parameter not in parameters.keywords:
            raise SettingError(f"{name}: {parameter!r} has a default, which is passed by keyword. Move it after the /.")
    return parameters


def dispatch(
    fn: Callable[..., Any] | None = None,
    *,
    check: Callable[..., Any] | None = None,
    rank: Callable[..., Sequence[str]] | None = None,
    race: bool = False,
    key: Sequence[str] | None = None,
    strategy: Any = "log",
    writes: Sequence[str] | None = None,
    scratch: Sequence[str] = (),
    tolerance: float | None = None,
) -> Any:
    """Declare a function whose implementations are added with `.register`. Its own body stays empty.

    check      common to all back ends: takes the arguments that it names, and may return a reason to refuse them
    rank       takes the names that fit, then the arguments that it names; returns those to use, best first
    race       time those that fit, and remember the fastest. The rest are options of a race:
    key        the arguments whose sizes and values decide which calls share a winner; by default all
    strategy   their buckets, as for `ferrule.autotune`
    writes     the arguments that an implementation may change; by default all
    scratch    workspaces, which trials get copies of, and whose contents are not compared
    tolerance  the relative difference within which results agree; by default it follows the dtypes
    """

    def decorate(declaration: Callable[..., Any]) -> Dispatcher:
        parameters = _declared(declaration)
        if not isinstance(race, bool):
            raise SettingError(f"{parameters.owner}: race must be True or False, not {race!r}.")
        options = read_options(parameters, key, strategy, writes, scratch, tolerance)
        if not race and (scratch or strategy != "log" or any(each is not None for each in (key, writes, tolerance))):
            names = "key, strategy, writes, scratch and tolerance"
            raise SettingError(f"{parameters.owner}: {names} are options of a race. Pass race=True as well.")
        common = None if check is None else Callback(parameters, "the common check", check)
        ranking = None if rank is None else Callback(parameters, "the ranking function", rank, leading=1)
        return Dispatcher(declaration, Rules(parameters, (), common, ranking), options if race else None)

    return decorate if fn is None else decorate(fn)
