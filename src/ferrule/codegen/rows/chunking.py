"""Rewrites code for one block of a row as code for several, called chunks. A chunk's names end with its number."""

import re
from collections.abc import Sequence

_ROW_REDUCTION = re.compile(r"row_(sum|max)\((.*), mask\)")


def copies(text: str, names: str, chunks: int) -> list[str]:
    """The text for each chunk. `names` is a pattern for the variables that differ between chunks."""
    return [re.sub(rf"\b({names})\b", rf"\g<0>_{chunk}", text) for chunk in range(chunks)]


def function_in_chunks(
    parameters: Sequence[str], statements: Sequence[str], names: str, chunks: int
) -> tuple[list[str], list[str]]:
    """Each parameter and statement is repeated for each chunk, but a reduction takes all the chunks at once."""

    def listed(text: str) -> str:
        return ", ".join(copies(text, names, chunks))

    found: list[str] = []
    for statement in statements[:-1]:
        if not (reduction := _ROW_REDUCTION.search(statement)):
            found += copies(statement, names, chunks)
            continue
        target, _, value = statement.partition(" = ")
        first, *others = copies(target, names, chunks)
        value = value.replace(reduction[0], f"chunks_{reduction[1]}(({listed(reduction[2])}), ({listed('mask')}))")
        found += f"{first} = {value}", *(f"{each} = {first}" for each in others)
    found.append(f"return {listed(statements[-1].removeprefix('return '))}")
    return listed(", ".join(parameters)).split(", "), found
