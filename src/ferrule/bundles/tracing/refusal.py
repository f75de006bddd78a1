"""The statement by which a program, or a binary that does not compile, refuses a call."""

from dataclasses import dataclass

from ferrule.symbolic.expressions import Node


@dataclass(frozen=True)
class Require:
    """Unless the condition holds, the block refuses the call."""

    condition: Node
    why: str = ""  # empty where a later alternative gives the reason
    shown: Node | None = None  # an integer to name beside the reason
    is_limit: bool = False  # Python would have run such a call
    cause: BaseException | None = None
