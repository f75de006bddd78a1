"""The store's records, as plain values."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Literal, get_args

from ferrule.store.transient import is_transient
from ferrule.triton_api.code import digest_of

# timed: measured. failed: cannot be compiled or launched. aborted: the compiler crashed or hung, which may not recur.
# rejected: gave a wrong result. fatal: ended a process. interrupted: from earlier releases, and ignored.
Status = Literal["timed", "failed", "aborted", "rejected", "interrupted", "fatal"]
STATUSES: tuple[Status, ...] = get_args(Status)
SUSPECT = ("rejected", "fatal")
# Begins the `search` of a winner that was not searched for: configs disagreed, and it is the first declared.
FIRST_DECLARED = "first of "
_UNVOTED = re.compile("it leaves part of .* unwritten that |it disagrees with ")


def to_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Family:
    """One kernel's code on one model of device. Its winners serve as seeds for each other's keys."""

    kernel: str
    code: str
    device: str
    compiler: str
    timer: str

    @functools.cached_property
    def id(self) -> str:
        return digest_of(*astuple(self))


@dataclass(frozen=True)
class Problem:
    """The identity of one tuning. The mappings are JSON text, by argument name."""

    family: Family
    key: str
    buckets: str
    dtypes: str
    constants: str
    subset: str = ""  # identifies the configs left to a call that the key's winner does not suit

    @functools.cached_property
    def id(self) -> str:
        return digest_of(self.family.id, self.key, self.buckets, self.dtypes, self.constants, self.subset)

    def narrowed(self, configs: Iterable[str]) -> "Problem":
        """The problem for calls that allow only these configs, and so need a separate winner within their key."""
        return replace(self, subset=digest_of(sorted(configs), self.constants))

    @classmethod
    def of_crashes(cls, family: Family) -> "Problem":
        """The keyless problem under which crashes are stored, since a crash bans a config for every key."""
        return cls(family, "{}", "{}", "{}", "{}", "incidents")


@dataclass(frozen=True)
class Timing:
    config: str  # JSON text
    status: Status
    median_us: float | None = None
    low_us: float | None = None  # the 20th and 80th percentiles
    high_us: float | None = None
    samples: int = 0
    reason: str = ""

    @property
    def lacked_a_vote(self) -> bool:
        """Whether this is a rejection that an earlier release could reach without a majority."""
        return self.status == "rejected" and bool(_UNVOTED.match(self.reason))

    @property
    def is_transient(self) -> bool:
        """Whether this records a transient error, which does not count against the config."""
        return self.status not in ("timed", "rejected") and (self.status == "interrupted" or is_transient(self.reason))


@dataclass(frozen=True)
class Winner:
    config: str
    search: str  # identifies the configs and the policy that it was chosen with
    checked: str  # how it was verified (tune/check_names.py), or ""

    @property
    def is_disputed(self) -> bool:
        return self.search.startswith(FIRST_DECLARED)

    def rivals(self, other: "Winner") -> bool:
        """Whether both come from the same search and verification, so that either would do."""
        return (self.search, self.checked) == (other.search, other.checked)


@dataclass(frozen=True)
class History:
    winner: Winner | None
    timings: dict[str, Timing]
    updated: float = field(default=0.0, compare=False)  # grows with every write, whatever the writer's clock

    def condemns(self, config: str) -> bool:
        timing = self.timings.get(config)
        return timing is not None and timing.status in SUSPECT and not timing.is_transient

    def over(self, base: "History | None") -> "History":
        """This history merged over `base`, whose rejections stay: a timing on other data does not clear a config."""
        if base is None:
            return self
        rejected = {name: each for name, each in base.timings.items() if each.status == "rejected"}
        upheld = {
            name: rejected[name] for name, each in self.timings.items() if name in rejected and each.status == "timed"
        }
        lasting = {name: each for name, each in upheld.items() if not each.lacked_a_vote}
        return replace(self, winner=self.winner or base.winner, timings=base.timings | self.timings | lasting)


@dataclass(frozen=True)
class FamilyResults:
    """A family's winners and verdicts, which a process reads once."""

    winners: dict[Problem, Winner] = field(default_factory=dict)
    verdicts: dict[Problem, list[Timing]] = field(default_factory=dict)  # the rejected and fatal timings
