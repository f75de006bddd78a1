"""Turns the names that a user gives into operators of the table."""

from collections.abc import Iterable

from ferrule.errors import SettingError, suggest
from ferrule.ops import table
from ferrule.routing.defaults import DEFAULT

Names = str | Iterable[str]


def _meanings() -> dict[str, list[str]]:
    """Maps each accepted name to its operators. An operator's name wins over a group's."""
    groups: dict[str, list[str]] = {}
    for entry in table.TABLE.values():
        groups.setdefault(entry.group.lower(), []).append(entry.name)
    operators = {name: [entry.name] for entry in table.TABLE.values() for name in (*entry.aliases, entry.name)}
    return {**groups, **operators, "default": DEFAULT, "all": list(table.TABLE)}


def select(option: str, names: Names) -> set[str]:
    meanings, found = _meanings(), set()
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if not isinstance(name, str):
            raise SettingError(f"{option} takes names of operators or groups, such as 'add', not {name!r}.")
        if (meaning := meanings.get(name, meanings.get(name.lower()))) is None:
            raise SettingError(f"{option}: there is no operator or group {name!r}. {suggest(name.lower(), meanings)}")
        found.update(meaning)
    return found
