"""`attention.paged`, as a definition for the operator layer."""

from collections.abc import Collection, Sequence
from typing import Any

from ferrule.attention import block_table_plan
from ferrule.attention.block_table_checks import NAME, NAMES, OPTIONS, OUT, Options, PagedCall, check
from ferrule.errors import OperandError
from ferrule.launch import signature
from ferrule.launch.layers import native
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op import registry
from ferrule.op.definition import Definition, Planning
from ferrule.op.sharding import Axes
from ferrule.symbolic.trace import Inexpressible


class Paged(Definition[PagedCall]):
    name = NAME
    shrinks = 1, 2  # the second without Hopper's kernel

    def __init__(self) -> None:
        self.handle = registry.register(self.name, self)
        kinds = bytes(signature.CONSTEXPR if at == OPTIONS else signature.INFERRED for at in range(len(NAMES)))
        super().__init__(NAMES, {}, kinds, (None,) * len(NAMES), OUT)
        self.key_alignment()  # Hopper's kernel needs aligned addresses

    def run(self, *operands: Any) -> Any:
        return native.run_operands(self, *operands, *[None] * (len(NAMES) - len(operands)))

    def fill(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
        return self.run(*arguments, *outputs)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return (*args, None, None)[: OUT + 1 + Options(*args[OPTIONS]).wants_lse]

    def infer(self, values: tuple[Any, ...]) -> PagedCall:
        return check(values)

    def aliasable(self, call: PagedCall, output: int) -> Collection[int]:
        """`out` may be the queries, row for row."""
        return [0] if output == 0 and call.problem.head_dim == call.problem.value_dim else []

    def axes(self, call: PagedCall) -> Axes:
        raise OperandError(f"{self.name} takes no DTensor. Pass each rank's part, from .to_local().")

    def fallback_plans(self, call: PagedCall) -> list[list[Planning]]:
        def refuse(plan: LaunchPlan, operands: list[Value]) -> None:
            if call.problem.positions != "NONE":
                raise Inexpressible("ALiBi and RoPE need a table from the host. Export the `run` of a planned wrapper")
            raise Inexpressible(f"{self.name} is exported only for calls that are planned like one of its examples")

        return [[refuse]]

    def plan(self, call: PagedCall, shrink: int, plan: LaunchPlan, operands: list[Value]) -> None:
        block_table_plan.add_steps(call, plan, operands, "its binary does not fit the GPU" * (shrink > 1))


PAGED = Paged()
HANDLE = PAGED.handle  # a separate global, since Dynamo cannot read attributes of a native table
