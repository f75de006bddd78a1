"""The states of a process in which nothing may be captured, and on which Dynamo does not guard."""

import operator
from typing import Any

from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan
from ferrule.op.plan_cache import PlanCache
from ferrule.torch_api import capture, replacements
from ferrule.torch_api.autograd import DUAL_LEVEL, FORWARD_AD, in_forward_mode
from ferrule.torch_api.modules import global_hooks, has_global_hooks
from ferrule.triton_api.guards import watch, watch_size


def _reason() -> str | None:
    if has_global_hooks():
        return "a hook is registered for all modules"
    if in_forward_mode():
        return "forward-mode differentiation is on"
    return (name := replacements.first_replaced()) and f"{name} has been replaced"


class _Refusal(PlanCache):
    """Calling it tells why calls have to run eagerly, or gives None. Native guards keep the answer."""

    def resolve(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guards = [watch(FORWARD_AD, DUAL_LEVEL), *map(watch_size, global_hooks())]
        for _, values, names in replacements.places():
            guards += [watch_size(values), *(watch(values, name) for name in names if name in values)]
        plan = LaunchPlan(0)
        plan.result = _reason()
        self.remember(key, native.Entry(plan.assemble(), tuple(guards)))
        return plan.result

    trace = resolve


refusal = _Refusal((), {}, b"", (), 0)


def guard_graph() -> None:
    """For `torch.compile`, whose calls do not ask first as those of `fuse` do."""
    if reason := refusal():
        capture.skip_frame(reason)
    plan = LaunchPlan(1)
    plan.result = plan.call(operator.not_, plan.call(refusal))
    capture.guard_on(plan.assemble(), "ferrule has no reason to run eagerly")
