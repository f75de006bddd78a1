"""The API that a policy uses: start compiles, collect timings, and watch the budget."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ferrule.compiler.pool import worker_limit
from ferrule.errors import TuningError
from ferrule.settings import current
from ferrule.triton_api import Config
from ferrule.tune.bench import Bench
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate, config_text, label
from ferrule.tune.lattice import bulkiest_first
from ferrule.tune.trials import Trials

_SCREENING_BATCH = 32
_NVIDIA_THREAD_REGISTERS = 255
_SPILLS = "more than max_spills"


class Search:
    """The argument of a policy.

    configs    the configs allowed for this call, in the order declared
    seeds      those of them that won for neighbouring keys, nearest first
    arguments  the call's arguments by name
    width      how many compiles can run at once
    """

    def __init__(
        self,
        call: Call,
        candidates: list[Candidate],
        seeds: list[Config],
        bench: Bench,
        report: Callable[[Sequence[Candidate]], None],
        *,
        own_timing: bool,
    ) -> None:
        self.configs: list[Config] = [candidate.config for candidate in candidates]
        self.seeds = seeds
        self.arguments: dict[str, Any] = call.passed
        self.width = worker_limit()
        self._call, self._bench, self._report, self._own_timing = call, bench, report, own_timing
        self._candidates = {id(candidate.config): candidate for candidate in candidates}
        self._pending: list[Candidate] = []
        self._spilling: list[Candidate] = []
        self._predicted_spills: list[Candidate] = []
        self._at_register_limit: dict[str, list[Candidate]] = {}  # those that spill there, by `warp_free_key`
        self._launches: dict[Any, Candidate] = {}
        self._ends = time.monotonic() + current().search_budget

    @property
    def time_left(self) -> float:
        """Seconds left of the `search_budget` setting. A policy may ignore it."""
        return self._ends + self._bench.waited() - time.monotonic()

    @property
    def pending(self) -> list[Config]:
        """The configs that were started, and that `collect` has not returned yet."""
        return [candidate.config for candidate in self._pending]

    def time(self, config: Config) -> float | None:
        """Median microseconds, infinity for a config that is out, or None if it has not been tried."""
        candidate = self._find(config)
        return candidate.time if candidate.timing or candidate.withheld or candidate in self._spilling else None

    def measure(self, configs: Iterable[Config]) -> list[float]:
        """Compile the configs in parallel and time each briefly. Known timings are reused."""
        wanted = list(configs)
        self.start(wanted)
        while any(self.time(config) is None for config in wanted):
            self.collect()
        return [self._find(config).time for config in wanted]

    def start(self, configs: Iterable[Config]) -> None:
        """Begin compiling the configs, without waiting."""
        wanted = dict.fromkeys(map(self._find, configs))
        new = [c for c in wanted if self.time(c.config) is None and c not in self._pending]
        in_turn = self._own_timing or len(new) <= self.width
        self._prepare(new if in_turn else map(self._find, bulkiest_first([c.config for c in new])))
        self._pending += new

    def collect(self, timeout: float | None = None) -> list[Config]:
        """Wait until some started configs have compiled, time those, and return them."""
        futures = [candidate.compilation.future for candidate in self._pending if candidate.compilation]
        if self._own_timing:  # a user's timer sees the configs in their order, as it does under Triton
            futures = futures[:1]
        if futures and all(candidate.compilation for candidate in self._pending):
            self._bench.await_any(futures, timeout)
        waiting = self._pending[:1] if self._own_timing else self._pending
        ready = [c for c in waiting if c.compilation is None or c.compilation.future.done()]
        ready = ready[: _SCREENING_BATCH if ready and ready[0].compilation else 1]
        self._pending = [candidate for candidate in self._pending if candidate not in ready]
        self._bench.each(Trials.load, [c for c in ready if not c.loaded and c.error is None])
        self._screen([candidate for candidate in ready if self._admit(candidate)])
        ready += self._drop_predicted_spills(ready)
        self._report(ready)
        return [candidate.config for candidate in ready]

    def _find(self, config: Config) -> Candidate:
        if id(config) in self._candidates:
            return self._candidates[id(config)]
        text = config_text(config) if isinstance(config, Config) else None
        for candidate in self._candidates.values():
            if candidate.text == text:
                return candidate
        shown = label(config) if text else repr(config)
        raise TuningError(f"{self._call.name}: the policy chose {shown}, which is not among search.configs.")

    def _prepare(self, candidates: Iterable[Candidate]) -> None:
        self._bench.each(Trials.prepare, [c for c in candidates if not c.prepared], on_device=False)

    def _precompile(self) -> None:
        """Start every compile, for a policy that asks for one config at a time."""
        self._prepare(candidate for candidate in self._candidates.values() if self.time(candidate.config) is None)

    def _load(self, candidate: Candidate) -> bool:
        """Wait for the candidate's binary and load it. Returns whether it can run."""
        self._prepare([candidate])
        if not candidate.loaded and candidate.error is None:
            if candidate.compilation:
                self._bench.await_any([candidate.compilation.future])
            self._bench.use(lambda trials: trials.load(candidate))
        return candidate.loaded and candidate.error is None

    def _admit(self, candidate: Candidate) -> bool:
        if not self._load(candidate):
            return False
        if candidate.binary and candidate.binary.n_spills > current().max_spills:
            self._spilling.append(candidate)
            return False
        return True

    def _drop_predicted_spills(self, loaded: list[Candidate]) -> list[Candidate]:
        """Drop pending configs that would spill heavily. Code that already spills at the register limit is worse on
        fewer warps, and takes the assembler many times longer."""
        for candidate in loaded:
            binary = candidate.binary
            full = binary and binary.metadata.target.backend == "cuda" and binary.n_regs >= _NVIDIA_THREAD_REGISTERS
            if binary and full and binary.n_spills and candidate.error is None:
                self._at_register_limit.setdefault(candidate.warp_free_key, []).append(candidate)
        dropped = []
        for candidate in self._pending:
            compiling = candidate.compilation and not candidate.compilation.future.done()
            if compiling and candidate not in self._predicted_spills and (reason := self._predicted_spill(candidate)):
                candidate.drop("failed", reason)
                candidate.abandon()
                dropped.append(candidate)
        self._predicted_spills += dropped
        self._pending = [candidate for candidate in self._pending if candidate not in dropped]
        return dropped

    def _predicted_spill(self, candidate: Candidate) -> str | None:
        for other in self._at_register_limit.get(candidate.warp_free_key, ()):
            ratio = other.config.num_warps / candidate.config.num_warps
            if other.binary and ratio > 1:
                spills = int((other.binary.n_regs + other.binary.n_spills) * ratio) - _NVIDIA_THREAD_REGISTERS
                if spills > current().max_spills:
                    return (
                        f"it would spill about {spills} registers, {_SPILLS}, "
                        f"since it spills {other.binary.n_spills} on {other.config.num_warps} warps"
                    )
        return None

    def _reopen_predicted_spills(self) -> list[Candidate]:
        """Reopen the configs that `_drop_predicted_spills` dropped, for when no other config can win."""
        reopened = [candidate for candidate in self._predicted_spills if not candidate.prepared]
        for candidate in reopened:
            candidate.timing = None
        return reopened

    def _time_anyway(self, candidate: Candidate) -> None:
        """Time the candidate, even if it was skipped for its spills."""
        if candidate.timing and candidate.error is None and _SPILLS in candidate.timing.reason:
            candidate.timing = None
        if candidate.timing is None and self._load(candidate):
            self._screen([candidate])

    def _screen(self, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            original = self._launches.setdefault(candidate.launch, candidate) if candidate.launch else candidate
            if original is not candidate:
                candidate.twin = original
        self._bench.each(Trials.first_run, [candidate for candidate in candidates if not candidate.twin])
        fresh = [candidate for candidate in candidates if candidate.timing is None and not candidate.twin]
        # A second sample guards against an outlier. It is taken if it is cheap or the config is a contender.
        for _ in range(2):
            for candidate, figures in zip(
                fresh, self._bench.sample(fresh, 1, careful=False) if fresh else [], strict=True
            ):
                candidate.measured(min([*candidate.samples, *figures]))
            best = min(candidate.time for candidate in self._candidates.values())
            fresh = [candidate for candidate in fresh if candidate.time < max(self._bench.cheap_us, 2 * best)]
        self._update_twins()

    def _update_twins(self) -> None:
        for candidate in self._candidates.values():
            if candidate.twin and candidate.twin.timing:
                candidate.transient = candidate.twin.transient
                candidate.timing = dataclasses.replace(candidate.twin.timing, config=candidate.text)

    def _settle_spills(self) -> None:
        """Configs that spill heavily are timed only if they are at least half of the usable configs."""
        spilling, self._spilling = self._spilling, []
        usable = sum(candidate.time < math.inf for candidate in self._candidates.values())
        if len(spilling) >= usable:
            self._screen(spilling)
        for candidate in spilling:
            if candidate.timing is None and candidate.binary:
                candidate.drop("failed", f"it spills {candidate.binary.n_spills} registers, {_SPILLS}")
        self._report(spilling)

    def _abandon(self) -> None:
        """Cancel the queued compiles that this search no longer needs."""
        for candidate in self._candidates.values():
            candidate.abandon()
        self._pending = []
