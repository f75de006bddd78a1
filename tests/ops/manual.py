"""Writes the table of docs/operators.md: `python -m tests.ops.manual`."""

import inspect
from pathlib import Path

from ferrule.ops.table import TABLE

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_MARK = "<!-- What follows is written by `python -m tests.ops.manual`. -->\n"


def _row(entry):
    forms = [f"`{name}`" for name in entry.aliases] + [f"`{entry.name}_`"] * bool(entry.inplace)
    forms += ["`out=`"] * ("out" in inspect.signature(entry.function).parameters)
    routable = "yes" if entry.overloads else "no"
    return f"| `{entry.name}` | `{entry.mirrors}` | {', '.join(forms)} | {routable} | {' '.join(entry.exceptions)} |"


def page():
    """The text above the mark stays as it is."""
    lines = [PAGE.read_text().partition(_MARK)[0] + _MARK, f"There are {len(TABLE)} operators."]
    for group in sorted({entry.group for entry in TABLE.values()}):
        lines += ["", f"### {group}", "", "| Operator | Mirrors | Also | Routable | Exceptions |", "|---" * 5 + "|"]
        lines += [_row(TABLE[name]) for name in sorted(TABLE) if TABLE[name].group == group]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
