"""The one table of operators. `ferrule.ops`, routing, the tests and the manual are all made from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ferrule.errors import SettingError
from ferrule.ops.autocast_rules import with_autocast


@dataclass(frozen=True)
class Entry:
    """One operator. Each callable raises a `FerruleError` for a bad or unsupported call, before it writes anything."""

    name: str
    group: str  # a heading of the manual
    mirrors: str  # such as "torch.add"
    function: Callable[..., Any]  # with the signature of PyTorch's function
    # By names such as "add.Tensor" and "relu.default". Each is a Python kernel, to be called with grad mode off.
    overloads: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    exceptions: Sequence[str] = ()  # sentences on how it differs from PyTorch's
    inplace: Callable[..., Any] | None = None  # `ferrule.ops.NAME_`
    aliases: Sequence[str] = ()

    def functions(self) -> dict[str, Callable[..., Any]]:
        """The functions that this entry adds to `ferrule.ops`, by name."""
        names = (self.name, *self.aliases)
        found = dict.fromkeys(names, with_autocast(self.name, self.function))
        return found | {f"{name}_": self.inplace for name in names if self.inplace}


TABLE: dict[str, Entry] = {}


def register(entry: Entry) -> Entry:
    if entry.name in TABLE:
        raise SettingError(f"The operator {entry.name} is registered twice.")
    TABLE[entry.name] = entry
    return entry
