"""The steps of `selector.py` that are specific to a kernel's configs: pruning, buckets, fit, and background sweeps."""

import contextlib
import dataclasses
import functools
import os
import time
from typing import Any

from ferrule import log
from ferrule.settings import current
from ferrule.store.shipped import home_of
from ferrule.triton_api import Autotuner, Config
from ferrule.triton_api.code import digest_of
from ferrule.triton_api.guards import Guard, all_hold
from ferrule.tune import fitting, startup
from ferrule.tune.background import BackgroundSweep
from ferrule.tune.bench import BlockingBench
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate, config_text, label, name_configs
from ferrule.tune.compile_fallback import CompileFallback
from ferrule.tune.config_cache import CacheKey, ConfigCache
from ferrule.tune.config_request import ConfigRequest, announce
from ferrule.tune.contest import Contest
from ferrule.tune.coordination import TuningLease
from ferrule.tune.crash_log import CrashLog
from ferrule.tune.family_cache import FamilyCache
from ferrule.tune.options import Options
from ferrule.tune.request import FOR_EVER, Selection
from ferrule.tune.selector import ADOPTED, Selector, is_deterministic
from ferrule.tune.sweep import NoConfigError, Sweep, SweepTask
from ferrule.tune.trials import Trials
from ferrule.tune.tuning_key import Keys, family_of

ADVICE = "Pass reference= to autotune to settle it, or verify=False if that is as intended."
# While a patient tuner sweeps, this many calls take the fast path between two that may run trials.
_USES_OF_A_PATIENT_STAND_IN = 7


class ConfigSelector(Selector[ConfigRequest]):
    """Lasts as long as the kernel's code, its configs and the store stay the same."""

    _UNTUNED = "an untuned config"
    _FIRST_BACKOFF = 0

    def __init__(self, tuner: Autotuner, options: Options) -> None:
        super().__init__()
        self.options = options
        self.keys = Keys(list(tuner.keys), options.buckets)
        self.cache = ConfigCache(tuner.cache)
        self._named = name_configs(tuner.configs)
        self._names = {id(config): name for name, config in self._named.items()}
        self._all_configs = digest_of(sorted(self._named))
        self._order = digest_of(list(self._named))
        self._verdicts: dict[str, Guard] = {}  # by GPU model: holds while `cache` reflects every verdict
        self._families: dict[str, FamilyCache] = {}
        self._sweeps: dict[CacheKey, BackgroundSweep] = {}
        self._binaries = CompileFallback(tuner.configs[0] if options.patience else None)

    def is_in_background(self) -> bool:
        return super().is_in_background() or bool(self.options.patience)

    def retire(self) -> None:
        self.cache.withdraw()
        for sweep in self._sweeps.values():
            sweep.cancel()

    def allowed(self, call: Call, keywords: dict[str, Any] | None = None) -> dict[str, Config]:
        if not call.is_pruned:
            return self._named
        configs = call.allowed(keywords)
        if all(id(config) in self._names for config in configs):
            return {self._names[id(config)]: config for config in configs}
        return name_configs(configs)

    def known(self, call: Call) -> FamilyCache:
        if call.device.model not in self._families:
            if call.device.target:
                startup.finish()
            options = self.options
            known = FamilyCache(family_of(call), home_of(call.fn), lambda: options.checked)
            self._families.setdefault(call.device.model, known)
        return self._families[call.device.model]

    def _name(self, config: Config) -> str:
        return self._names.get(id(config)) or config_text(config)

    def verdicts(self, call: Call) -> Guard:
        """Evict the winners that new verdicts made ineligible. The guard returned holds until the next verdict."""
        model, known = call.device.model, self.known(call)
        if model not in self._verdicts or not all_hold([self._verdicts[model]]):
            self._verdicts[model] = known.rule.guard()
            self.cache.forget(lambda key, config: key.model == model and not known.may_lend(self._name(config)))
        return self._verdicts[model]

    def select(self, call: Call, shape: object) -> Selection:
        """`shape` is equal for calls that need the same binaries."""
        selection = self._select(call, shape)
        self.known(call).rule.announce_dispute(label(selection.config), ADVICE)
        return selection

    def _select(self, call: Call, shape: object) -> Selection:
        started = time.perf_counter()
        self.verdicts(call)
        if is_deterministic():
            config = fitting.first_that_fits(call, self._untimed_order(call), repeatable=True)
            announce(call, self.keys.show(call), config, "deterministic", time.perf_counter() - started)
            return Selection(config)
        if current().mode != "frozen":
            self.keys.limit_variety(call, self.known(call).auto_bucketed)
        key = CacheKey(call.device.model, self.keys.key(call))
        # As in Triton, the winner for an exact key is not pruned again. A bucket's winner is.
        winner = self.cache.winner(key)
        if winner and not (self.keys.buckets and call.is_pruned) and self._binaries.suits(call, winner):
            return Selection(winner)
        return self._resolve(self._request(call, key, started, shape))

    def _untimed_order(self, call: Call) -> list[Config]:
        """`TuneRequest.ranked`, without the cost of a request while there are no verdicts."""
        rule = self.known(call).rule
        return self.request(call).ranked() if rule.has_verdicts or rule.fatal else list(self.allowed(call).values())

    def request(self, call: Call) -> ConfigRequest:
        """The request that this call would make on a cache miss."""
        return self._request(call, CacheKey(call.device.model, self.keys.key(call)), time.perf_counter())

    def _request(self, call: Call, key: CacheKey, started: float, shape: object = None) -> ConfigRequest:
        allowed, known = self.allowed(call), self.known(call)
        problem = self.keys.problem(call, known.family)
        return ConfigRequest(call.device, known, problem, allowed, self._named, started, call, self.keys, key, shape)

    def for_tracing(self, call: Call) -> list[Config] | None:
        """For a call on fake tensors with a static key: the configs in order of preference, or None if neither the
        mode nor the store decides. Nothing is compiled or run."""
        self.verdicts(call)
        request = self.request(call)
        known, allowed = request.known, request.allowed
        if pinned := self.cache.pinned(request.cache_key.key):
            return [pinned]
        if is_deterministic():
            return request.ranked()
        winner = None if known.rule.is_disputed() else self._cached(request)
        if winner and (not self.keys.buckets or winner in allowed.values()):
            return [winner]
        stored = known.history(request.problem).winner
        if known.rule.is_disputed():
            return request.ranked()
        if stored and stored.config in allowed and known.may_serve(request.problem, stored, exact=request.is_exact):
            return [allowed[stored.config]]
        if current().mode == "frozen":
            return [winner] if (winner := request.frozen_winner()) else request.preferred()
        return request.preferred() if known.rule.has_verdicts else None

    def search_name(self, request: ConfigRequest) -> str:
        # Within a bucket pruning varies from call to call, which is no reason to search again.
        same = self.keys.buckets or request.allowed is self._named
        return digest_of(self._all_configs if same else digest_of(sorted(request.allowed)), self.options.policy.name)

    def _identity(self, request: ConfigRequest) -> tuple[str, str, str]:
        return self.search_name(request), self.options.checked, self._order

    def _cached(self, request: ConfigRequest) -> Config | None:
        return self.cache.winner(request.cache_key)

    def _look_up(self, request: ConfigRequest) -> Selection | None:
        call, rule = request.call, request.known.rule
        if request.keys.buckets and len(rule.distrusted(request.allowed)) == len(request.allowed) > 1:
            return self._resolve(request.unbucketed())
        cached = self._cached(request)
        if not (winner := cached or self._stored(request)):
            return self._only_config(request) if len(request.allowed) == 1 and not self.options.reference else None
        allowed = any(winner is config or winner == config for config in request.allowed.values())
        if allowed and rule.is_disputed() and call.is_pruned:  # this call may allow an earlier config
            allowed = winner == fitting.first_that_fits(call, request.preferred())
        suits = allowed and self._binaries.suits(call, winner)
        if suits is None:
            return self._stand_in(request, winner)
        if suits:
            return Selection(winner) if cached else self._settle(request, winner, "store")
        if not request.problem.subset:
            return self._resolve(request.narrowed())
        return self._fallback(request, "the winner does not fit")

    def _stored(self, request: ConfigRequest) -> Config | None:
        history = self._history(request)
        stored = history.winner if history else request.known.winners.get(request.problem)
        if not stored and request.keys.automatic:
            stored = request.known.inherit(request.problem, record=bool(history))
        if winner := self._accepted(request, stored):
            timings = [(each, history.timings.get(name)) for name, each in request.allowed.items()] if history else []
            request.tell_triton(winner, timings, None)
        return winner

    def _only_config(self, request: ConfigRequest) -> Selection:
        kernel, [(name, config)] = request.call.name, request.allowed.items()
        if not request.known.rule.trusts(name):
            message = f"{kernel}: pruning leaves only {label(config)}, which has failed a check. It runs unchecked."
            log.warn_once(("only config", kernel, name), message)
        if request.keys.buckets:  # pruning may leave more configs for other values in the bucket
            request = request.narrowed()
            if self._cached(request):
                return Selection(config)
        return self._settle(request, config, "only config")

    def _fallback(
        self, request: ConfigRequest, why: str, uses: int = FOR_EVER, stored: Config | None = None
    ) -> Selection:
        if stored and self._binaries.suits(request.call, stored):
            request.announce(stored, "store")
            return Selection(stored)
        if self._binaries.must_not_wait(request.call):
            selection = self._stand_in(request)
            return selection if selection.general else Selection(selection.config, uses)
        config = fitting.first_that_fits(request.call, request.preferred())
        if why:
            source = "nearest" if any(config is seed for seed in request.seeds()) else "default"
            request.announce(config, f"{source} ({why})")
        return Selection(config, uses)

    def _stand_in(self, request: ConfigRequest, *first: Config) -> Selection:
        """A config for the time being, found without waiting for the compiler."""
        configs = [*first, *request.preferred()]
        config, general = self._binaries.select(request.call, configs, verifying=bool(self.options.checked))
        return Selection(config, _USES_OF_A_PATIENT_STAND_IN if self.options.patience else 0, general)

    def _must_postpone(self, request: ConfigRequest) -> str | None:
        return "" if request.call.warmup else "graph capture" if request.device.is_capturing() else None

    def _run_trials(self, request: ConfigRequest) -> Selection:
        rule = request.known.rule
        try:
            return super()._run_trials(request)
        except NoConfigError:
            if request.keys.buckets and rule.distrusted(request.allowed).difference(rule.fatal):
                return self._resolve(request.unbucketed())
            if not (banned := {name: config for name, config in request.allowed.items() if name in rule.fatal}):
                raise
            return self._fallback(dataclasses.replace(request, allowed=banned), "no other config is left")

    def _task(self, request: ConfigRequest) -> SweepTask:
        common, options = vars(super()._task(request)), self.options
        return SweepTask(**common, policy=options.policy, reference=options.reference, seeds=request.seeds())

    def _tune(self, request: ConfigRequest) -> Selection | None:
        for config in request.allowed.values():
            request.call.check_conflicts(config)
        with startup.head_start(request, self.options.policy):
            return super()._tune(request)

    def _benchmark(self, request: ConfigRequest, lease: TuningLease) -> tuple[Sweep, Candidate]:
        task = self._task(request)
        with (
            contextlib.closing(CrashLog(task.problem.family)) as crash_log,
            Trials(request.call, task.configs.values(), crash_log, verifying=bool(task.checked)) as trials,
        ):
            sweep = Sweep(task, request.call, lease.history, lease.record)
            return sweep, sweep.run(BlockingBench(trials))

    def _conclude(
        self, request: ConfigRequest, contest: Contest, winner: Candidate, source: str, seconds: float
    ) -> Selection:
        timings = [(each.config, each.timing) for each in contest.candidates]
        request.tell_triton(winner.config, timings, seconds)
        if contest.is_complete and request.keys.buckets and not request.known.rule.trusts(winner.text):
            request.known.learn(request.problem, (), contest.outcome)
            return Selection(winner.config, 0)  # it has passed at this size only
        return super()._conclude(request, contest, winner, source, seconds)

    def _settle(self, request: ConfigRequest, config: Config, source: str, seconds: float | None = None) -> Selection:
        if source == ADOPTED:
            request.tell_triton(config, [], None)
        self.verdicts(request.call)
        self.cache.keep(request.cache_key, config)
        startup.settle()
        return super()._settle(request, config, source, seconds)

    def _in_background(self, request: ConfigRequest) -> Selection:
        call, key = request.call, request.cache_key
        job = self._sweeps.get(key)
        if job is None or job.process != os.getpid():
            idle = dataclasses.replace(request, call=call.without_data())
            job = self._sweeps[key] = BackgroundSweep(self._task(request), functools.partial(self._accepted, idle))
            request.announce(self._stand_in(request).config, "untuned (background)")
        if job.outcome.done():
            if job.outcome.exception():
                return self._fallback(request, "background tuning stopped")
            if self._sweeps.pop(key, None) and not self._adopt(request, job.theirs) and job.found:
                selection = self._conclude(request, *job.found, "tuned (background)", job.seconds)
                if selection.uses != FOR_EVER:
                    return self._fallback(request, "", selection.uses)
            return self._resolve(request)
        selection = self._stand_in(request)
        verdicts = self.verdicts(call)
        job.lend(call, request.shape, request.elapsed)
        return selection if all_hold([verdicts]) else self._stand_in(request)
