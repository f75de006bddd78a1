"""Unlike calls in one launch plan, for any device."""

import torch

from ferrule import ops
from ferrule.codegen import combo
from ferrule.launch.plans import Launch, LaunchPlan

from .rows.operators import normed, running_total, total


def calls_on(device):
    torch.manual_seed(0)
    x, y = torch.randn(5, 300, device=device), torch.randn(70, 70, device=device).half()
    return [
        (ops.mul, (x, 2**40)),
        (total, (x, 1)),
        (running_total, (x, 1)),  # a scan's order of combining follows its warps, so it stays alone
        (ops.mul, (y, y.T)),
        (normed, (y, 1e-3, None, 1)),
    ]


def combined(calls):
    """The plan, its operands, and each call's outputs among them."""
    planned, operands, results = [], [], []
    for operator, arguments in calls:
        definition = operator._definition
        call = definition.infer(definition.bind(arguments, {}))
        results.append([new.allocate(call.device) for new in definition.layouts(call)])
        planned.append((definition, call, len(operands)))
        operands += [*call.inputs, *results[-1]]
    plan = LaunchPlan(len(operands))
    for definition, call, first in planned:
        definition.plan(call, 1, plan, plan.operands[first : first + len(call.values)])
    combo.combine(plan, [step for step in plan.steps if isinstance(step, Launch)])
    return plan, operands, results


def check(device):
    plan, operands, results = combined(calls := calls_on(device))
    assert [step.kernel.fn.__name__ for step in plan.steps if isinstance(step, Launch)] == [
        "running_total_row",
        "combo",
    ]
    plan.assemble()(*operands)
    for (operator, arguments), found in zip(calls, results, strict=True):
        expected = operator(*arguments)
        torch.testing.assert_close(found, list(expected) if isinstance(expected, tuple) else [expected])
