"""Captured graphs' schedules on disk, so that a later process neither traces nor schedules them again.

A file's name is a hash of all that tracing depends on, and then of the guards on sizes that it added. A file that
cannot be read or written is a miss.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ferrule.fusion import plain_data
from ferrule.fusion.schedules import Schedule
from ferrule.fusion.tangents import Absent
from ferrule.log import logger
from ferrule.settings import current
from ferrule.store.atomic import replacing
from ferrule.store.folder import cache_folder
from ferrule.torch_api import aot, graph_keys
from ferrule.triton_api import VERSION

MOST_FILES = 2048
MOST_BACKWARDS = 64


class Compiled(NamedTuple):
    convention: aot.Convention | None
    tangents: int  # that may be absent
    forward: Schedule
    backwards: dict[Absent, Schedule]
    unfused: tuple[Schedule, Schedule] | None  # the forward and the backward, from which further backwards are made
    fingerprint: int  # of the tensors that the forward saves


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def _source_digest() -> str:
    """A version number would miss edits to a checkout."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _drop_oldest(folder: Path) -> None:
    if len(files := list(folder.iterdir())) > MOST_FILES:
        for path in sorted(files, key=lambda each: each.stat().st_mtime)[: len(files) - MOST_FILES * 3 // 4]:
            path.unlink(missing_ok=True)


class Entry:
    """The place of one of Dynamo's graphs in the cache."""

    def __init__(self, key: str, sizes: graph_keys.Sizes) -> None:
        self._folder, self._key, self._sizes = cache_folder() / "graphs", key, sizes
        self._guards = ""

    def load(self) -> Compiled | None:
        """On a hit, the guards of the first trace become this capture's."""
        for path in self._files():
            try:
                checksum, _, text = path.read_text().partition("\n")
                if checksum != _digest(self._key + text):
                    raise ValueError("it is damaged")
                guards, data = json.loads(text)
                if self._sizes.meet(guards):
                    compiled: Compiled = plain_data.decode(data)
                    self._sizes.install(guards)
                    self._guards = guards
                    with contextlib.suppress(OSError):
                        path.touch()
                    return compiled
            except Exception as error:
                logger.debug("%s is not used: %s", path, error)
        return None

    def _files(self) -> list[Path]:
        try:
            return sorted(self._folder.glob(f"{self._key}-*.json"))
        except OSError:
            return []

    def take_guards(self) -> bool:
        """Call it once the graph is traced and scheduled. False if the guards cannot be stated."""
        self._guards = self._sizes.guards() or ""
        return bool(self._guards)

    def save(self, compiled: Compiled) -> None:
        try:
            text = json.dumps([self._guards, plain_data.encode(compiled)])
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(str(self._folder / f"{self._key}-{_digest(self._guards)}.json")) as file:
                file.write(f"{_digest(self._key + text)}\n{text}")
            _drop_oldest(self._folder)
        except Exception as error:
            logger.debug("A fused graph is not kept on disk: %s", error)


def entry_for(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Entry | None:
    """None for a graph whose meaning depends on more than its text, as with a custom operator's backward."""
    if current().disable_caches or not aot.are_plain(module, inputs):
        return None
    try:
        if (described := graph_keys.describe(module)) is None:
            return None
        halide = [each.version for each in distributions(name="halide")]  # importing it would take longer
        facts = described, _source_digest(), VERSION, current(), halide
        return Entry(_digest(repr(facts)), graph_keys.Sizes(module))
    except Exception as error:
        logger.debug("A fused graph has no key in the disk cache: %s", error)
        return None
