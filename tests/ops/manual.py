"""Writes the list in docs/reference/operators.md: `python -m tests.ops.manual`."""

import textwrap
from collections import defaultdict
from pathlib import Path

from ferrule.ops.table import TABLE

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "operators.md"
_MARK = "<!-- What follows is written by `python -m tests.ops.manual`. -->\n"


def _wrapped(text):
    indent = "  " if text.startswith("- ") else ""
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _group(title, entries):
    by_module = defaultdict(list)
    for entry in entries:
        aliases = f" ({_names(entry.aliases)})" if entry.aliases else ""
        by_module[entry.mirrors.rpartition(".")[0]].append(f"`{entry.name}`{'†' * bool(entry.inplace)}{aliases}")
    lists = " ".join(f"From `{module}`: {', '.join(names)}." for module, names in sorted(by_module.items()))
    return _wrapped(f"- **{title}.** {lists}")


def _exceptions(entries):
    """Each sentence appears once, after all the operators that have it."""
    names_of, sentences_of = defaultdict(list), defaultdict(list)
    for entry in entries:
        for sentence in entry.exceptions:
            names_of[sentence].append(entry.name)
    for sentence, names in names_of.items():
        sentences_of[tuple(names)].append(sentence)
    return [_wrapped(f"- {_names(names)}: {' '.join(sentences)}") for names, sentences in sentences_of.items()]


def page():
    """The text above the mark stays as it is."""
    entries = [TABLE[name] for name in sorted(TABLE)]
    groups = sorted({entry.group for entry in entries})
    unrouted = _names(entry.name for entry in entries if not entry.overloads)
    lines = [
        PAGE.read_text().partition(_MARK)[0] + _MARK,
        *(_group(title, [entry for entry in entries if entry.group == title]) for title in groups),
        "",
        _wrapped(f"Of these {len(entries)} operators, `ferrule.enable` can route all but {unrouted}."),
        "\n### Differences of single operators\n",
        *_exceptions(entries),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
