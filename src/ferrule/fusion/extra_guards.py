"""Guards on what a captured function depends on and Dynamo takes for constant."""

import operator
import os
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from ferrule.bytecode import class_dict
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan
from ferrule.op.plan_cache import PlanCache
from ferrule.torch_api import capture, replacements
from ferrule.torch_api.autograd import DUAL_LEVEL, FORWARD_AD, in_forward_mode
from ferrule.torch_api.modules import global_hooks, has_global_hooks
from ferrule.triton_api.guards import Guard, all_hold, watch, watch_size


def _reason() -> str | None:
    if has_global_hooks():
        return "a hook is registered for all modules"
    if in_forward_mode():
        return "forward-mode differentiation is on"
    return (name := replacements.first_replaced()) and f"{name} has been replaced"


def _keep(table: PlanCache, key: bytes | None, answer: Any, guards: Iterable[Guard]) -> Any:
    """The table gives this answer with no Python, while the guards hold."""
    plan = LaunchPlan(0)
    plan.result = answer
    table.remember(key, native.Entry(plan.assemble(), tuple(guards)))
    return answer


class _Refusal(PlanCache):
    """Calling it tells why all calls have to run eagerly, or gives None."""

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guards = [watch(FORWARD_AD, DUAL_LEVEL), *map(watch_size, global_hooks())]
        for _, values, names in replacements.places():
            guards += [watch_size(values), *(watch(values, name) for name in names if name in values)]
        return _keep(self, key, _reason(), guards)

    trace = resolve


refusal = _Refusal((), {}, b"", (), 0)


def _environment_guards(code: CodeType) -> Iterator[Guard]:
    """On the variables that the code names, or on all if it names none."""
    if not {"environ", "getenv"}.isdisjoint(code.co_names):
        variables = vars(os.environ)["_data"]
        names = [os.fsencode(each) for each in code.co_consts if type(each) is str and each.isupper()]
        yield from (watch(variables, each) for each in names or variables)
        yield from [] if names else [watch_size(variables)]


class _Unchanged(PlanCache):
    """Calling it tells whether the methods and the environment variables that a graph has read are as they were."""

    def __init__(self, codes: list[CodeType]) -> None:
        super().__init__((), {}, b"", (), 0)
        self._names = {"forward", "__call__", *(name for code in codes for name in (code.co_name, *code.co_names))}
        self._guards = [guard for code in codes for guard in _environment_guards(code)]
        self._classes: set[type] = set()
        self.functions: list[FunctionType] = []  # that the graph has inlined, and that have defaults
        self.defaults: list[Any] = []
        self._codes = set(codes)

    def add(self, value: Any) -> None:
        """A class that lacks a method counts too, since it may come to override it."""
        self._add_function(value)
        classes = (value if isinstance(value, type) else type(value)).__mro__
        if classes[0] not in self._classes:
            self._classes.add(classes[0])
            tables = list(map(class_dict, classes))
            methods = {name for each in tables for name in self._names & each.keys() if _is_method(each[name])}
            self._guards += [watch(each, name) for each in tables for name in methods]
            self.forget()
            for member in (each.get(name) for each in tables for name in methods):
                self._add_function(getattr(member, "__func__", member))

    def _add_function(self, value: Any) -> None:
        if type(value) is FunctionType and value.__defaults__ and value.__code__ in self._codes:
            self.functions.append(value)
            self.defaults.append(value.__defaults__)

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return all_hold(self._guards) and _keep(self, key, True, self._guards)

    trace = resolve


def _is_method(member: Any) -> bool:
    return isinstance(member, FunctionType | property | staticmethod | classmethod)


def install() -> None:
    """Call it from the back end. It asks for a refusal too, which only the calls of `fuse` do beforehand."""
    if reason := refusal():
        capture.skip_frame(reason)
    capture.for_guarded_objects((unchanged := _Unchanged(capture.traced_code())).add)
    capture.build_all_guards()
    plan = LaunchPlan(1)
    defaults = plan.call(map, operator.attrgetter("__defaults__"), unchanged.functions)
    same_defaults = plan.call(all, plan.call(map, operator.is_, defaults, unchanged.defaults))
    plan.result = plan.call(all, (plan.call(operator.not_, plan.call(refusal)), plan.call(unchanged), same_defaults))
    capture.guard_on(plan.assemble(), "methods, defaults, global hooks and environment variables are as they were")
