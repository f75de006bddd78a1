"""The one order in which results are listed and exported, whatever the database and its collation."""

import contextlib
import functools
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from ferrule.errors import FerruleError
from ferrule.store.records import Problem


@functools.lru_cache(maxsize=4096)
def natural(text: str) -> str:
    """Sorts 128 before 1024."""
    return re.sub("[0-9]+", lambda digits: f"{len(digits[0]):04}{digits[0]}", text)


def place_of(problem: Problem) -> bytes:
    """Keys that differ only in shape come together, smallest first. A change here reorders every exported file."""
    family = problem.family
    parts = family.kernel, family.device, family.compiler, family.code, family.timer
    rest = problem.dtypes, problem.constants, problem.key, problem.buckets, problem.subset
    return "\0".join([*map(natural, parts + rest), problem.id]).encode()


def sorted_on_disk(items: Iterable[tuple[bytes, Any]]) -> Iterator[Any]:
    """Sort JSON values by their keys, in a temporary SQLite database that spills to disk past a few megabytes."""
    try:
        with contextlib.closing(sqlite3.connect("")) as spool:
            spool.execute("CREATE TABLE items (place BLOB, item TEXT)")
            spool.executemany("INSERT INTO items VALUES (?, ?)", ((place, json.dumps(item)) for place, item in items))
            for (item,) in spool.execute("SELECT item FROM items ORDER BY place"):
                yield json.loads(item)
    except sqlite3.Error as error:
        raise FerruleError(f"Cannot sort the results: {error}. Point TMPDIR at a folder with room.") from None
