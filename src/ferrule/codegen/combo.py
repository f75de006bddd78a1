"""Combo kernels: unlike generated kernels that do not depend on each other share one launch.

The grid's second axis picks a member, which runs unchanged as a device function. The first axis is as long as the
longest member's, so this is for small kernels, whose idle programs cost less than a launch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ferrule.codegen import emit
from ferrule.launch.plans import Call, Launch, LaunchPlan
from ferrule.op.definition import Definition
from ferrule.op.inference import Inferred
from ferrule.op.recording import is_exporting
from ferrule.op.rehearsal import replay
from ferrule.settings import current
from ferrule.symbolic.symbols import maximum
from ferrule.triton_api import JITFunction

MOST_PROGRAMS = 512  # one wave, which takes little longer than its launch
_MOST_ARGUMENTS = 400  # within the native launcher's limit, and CUDA's 4 KB


def _parameters(kernel: JITFunction) -> list[Any]:
    return [each for each in kernel.params if each.name != "PDL"]


@functools.lru_cache(maxsize=4096)
def _kernel(members: tuple[JITFunction, ...]) -> JITFunction:
    declared, unspecialized, calls = [], [], []
    for index, member in enumerate(members):
        names = {f"{each.name}_{index}": each for each in _parameters(member)}
        declared.append(f"programs_{index}: tl.int32")
        for name, each in names.items():
            annotation = "tl.constexpr" if each.is_constexpr else repr(each.annotation) if each.annotation else ""
            declared.append(f"{name}: {annotation}" if annotation else name)
        unspecialized += [f"programs_{index}", *(name for name, each in names.items() if each.do_not_specialize)]
        calls.append(list(names))
    text = emit.fill("combo", parameters=declared, unspecialized=unspecialized, calls=calls)
    return emit.define("combo", text, {f"member_{index}": each for index, each in enumerate(members)})


def _options(launch: Launch) -> dict[str, Any]:
    """The keywords that all members must share."""
    names = {each.name for each in _parameters(launch.kernel)} | {"num_warps"}
    return {name: value for name, value in launch.keywords.items() if name not in names}


def _combined(launches: Sequence[Launch]) -> Launch:
    arguments, longest = [], 0
    for launch in launches:
        [programs], rest = launch.grid, _parameters(launch.kernel)[len(launch.arguments) :]
        arguments += [programs, *launch.arguments, *(launch.keywords[each.name] for each in rest)]
        longest = maximum(programs, longest)
    options = _options(launches[0]) | {"num_warps": max(each.keywords["num_warps"] for each in launches)}
    return Launch(_kernel(tuple(each.kernel for each in launches)), (longest, len(launches)), tuple(arguments), options)


def _groups(launches: Sequence[Launch]) -> list[list[Launch]]:
    groups: list[list[Launch]] = []
    for launch in launches:
        for group in groups:
            count = sum(len(each.kernel.params) for each in (*group, launch))
            if _options(group[0]) == _options(launch) and count <= _MOST_ARGUMENTS:
                group.append(launch)
                break
        else:
            groups.append([launch])
    return groups


def _plan_of(definition: Definition[Any], call: Inferred) -> LaunchPlan | None:
    """The call's plan, if that is one launch of a kernel that can be a member, after conversions of its arguments."""
    if not call.has_work() or (call.device.type == "cpu" and current().cpu_backend != "interpreter"):
        return None
    plan = LaunchPlan(len(call.values))
    definition.plan(call, definition.shrinks[0], plan, plan.operands)
    *before, last = plan.steps
    if not isinstance(last, Launch) or not all(isinstance(each, Call) for each in before):
        return None
    is_combinable = isinstance(last.kernel, JITFunction) and getattr(last.kernel, "_ferrule_combinable", False)
    return plan if is_combinable and last.grid[0] <= MOST_PROGRAMS else None


@contextlib.contextmanager
def sharing_a_launch(is_wanted: bool = True) -> Iterator[Callable[..., None]]:
    """Gives `call(definition, *args, **kwargs)`, whose kernels have been launched by the end of the block.

    The calls must be independent, and be given new outputs on one device. They skip autograd and the dispatcher, and
    are planned each time, so this belongs in a recorded function.
    """
    shared, operands, launches = LaunchPlan(0), list[Any](), list[Any]()

    def call(definition: Definition[Any], *args: Any, **kwargs: Any) -> None:
        inferred = definition.infer(definition.bind(args, kwargs)) if is_wanted and not is_exporting() else None
        if inferred and (plan := _plan_of(definition, inferred)):
            operands.extend(inferred.values)
            launches.append(plan.steps.pop())
            shared.operands += plan.operands
            shared.steps += plan.steps
        else:
            definition(*args, **kwargs)

    yield call
    shared.steps += [_combined(group) if len(group) > 1 else group[0] for group in _groups(launches)]
    replay(shared, operands)
