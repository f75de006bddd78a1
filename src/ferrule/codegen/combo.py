"""Combo kernels: unlike generated kernels that do not depend on each other share one launch.

The grid's second axis picks a member, which runs unchanged as a device function. The first axis is as long as the
longest member's, so this is for small kernels, whose idle programs cost less than a launch.
"""

import functools
from collections.abc import Sequence
from typing import Any

from ferrule.codegen import emit
from ferrule.launch.plans import Launch, LaunchPlan
from ferrule.symbolic.symbols import select
from ferrule.triton_api import JITFunction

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
        longest = select(programs > longest, programs, longest)
    options = _options(launches[0]) | {"num_warps": max(each.keywords["num_warps"] for each in launches)}
    return Launch(_kernel(tuple(each.kernel for each in launches)), (longest, len(launches)), tuple(arguments), options)


def combine(plan: LaunchPlan, launches: Sequence[Launch]) -> None:
    """Merges those of the plan's launches that can share one. It takes the place of its last member.

    The caller knows that they are independent of each other, and that no step among them needs their results.
    """
    groups: list[list[Launch]] = []
    for launch in (each for each in launches if getattr(each.kernel, "_ferrule_combinable", False)):
        for group in groups:
            count = sum(len(each.kernel.params) for each in (*group, launch))
            if _options(group[0]) == _options(launch) and count <= _MOST_ARGUMENTS:
                group.append(launch)
                break
        else:
            groups.append([launch])
    for group in (each for each in groups if len(each) > 1):
        plan.steps[max(map(plan.steps.index, group))] = _combined(group)
        plan.steps = [step for step in plan.steps if step not in group]
