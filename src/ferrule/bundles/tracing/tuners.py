"""A tuned kernel's launch on symbols: pruning, the winners to choose from, and a config for when there are none."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ferrule.bundles.tracing import winners
from ferrule.bundles.tracing.launches import with_constants
from ferrule.bundles.tracing.paths import current
from ferrule.bundles.tracing.refusal import Require
from ferrule.bundles.tracing.statements import BinaryLaunch, Block, Cases, statements
from ferrule.bundles.tracing.tracer import Tracer
from ferrule.errors import TuningError
from ferrule.launch import layers
from ferrule.launch.arguments import is_descriptor
from ferrule.store.records import Family
from ferrule.store.shipped import home_of
from ferrule.symbolic.expressions import FALSE, TRUE, Values, evaluate
from ferrule.symbolic.symbols import Unsigned, is_symbol, mapped, node_of, pinned, value_of
from ferrule.triton_api import Autotuner, Config
from ferrule.triton_api.binaries import compiler_build
from ferrule.tune.call import Call
from ferrule.tune.candidates import label, name_configs
from ferrule.tune.config_selector import ADVICE
from ferrule.tune.family_cache import FamilyCache
from ferrule.tune.options import options_of
from ferrule.tune.policies import race
from ferrule.tune.selector import is_deterministic
from ferrule.tune.tuning_key import Keys, family_code, inner_heuristics, timer_name

# Traces a launch of the layer beneath a tuner, given that layer, the grid and the arguments.
_Lower = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], None]


class Identity(NamedTuple):
    """A tuner's identity in the store. One rebuilt from a workload has the original's, as `_ferrule_identity`."""

    code: str
    home: str
    configs: dict[str, Config]
    keys: Keys


def _identity(call: Call) -> Identity:
    return getattr(call.tuner, "_ferrule_identity", None) or Identity(
        family_code(call.fn, inner_heuristics(call)),
        home_of(call.fn),
        name_configs(call.tuner.configs),
        Keys(list(call.tuner.keys), options_of(call.tuner).buckets),
    )


def _blank(leaf: Any) -> Any:
    if is_descriptor(leaf):
        leaf = copy.copy(leaf)
        leaf.base = _blank(leaf.base)
    elif hasattr(leaf, "data_ptr") and isinstance(leaf.dtype, torch.dtype):
        return torch.empty(0, dtype=leaf.dtype, device="meta")
    return leaf.node.kind(0) if is_symbol(leaf) or isinstance(leaf, Unsigned) else leaf


def _known(tracer: Tracer, blank: Call, identity: Identity) -> FamilyCache:
    if tracer.is_live:  # the live cache also has results that the store may not keep
        known: FamilyCache = layers.node_of(blank.tuner, layers.TUNER).selector(blank).known(blank)
        return known
    tracer.homes.add(identity.home)
    family = functools.partial(Family, blank.name, identity.code, tracer.model, compiler_build(tracer.target))
    by_events, by_bench = (
        tracer.family_cache(family(timer_name(own=own, on_gpu=True)), identity.home) for own in (False, True)
    )
    return by_bench if (by_bench.winners or by_bench.rule.named()) and not by_events.winners else by_events


def _has_symbols(value: Any) -> bool:
    return any(map(_has_symbols, value)) if isinstance(value, tuple) else is_symbol(value)


def _key(call: Call, keys: Keys) -> dict[str, Any]:
    """The bucketed values of the tuning key that a call from C++ can change."""

    def bucket(name: str) -> Any:
        value = mapped(lambda each: pinned(name, each) if isinstance(each, bool) else each, call.arguments[name])
        return winners.bucketed(keys.buckets[name].apply, value) if name in keys.buckets else value

    return {name: bucket(name) for name in keys.names if _has_symbols(call.arguments.get(name))}


def _shown(key: dict[str, Any], example: Values) -> str:
    return " ".join(f"{name}={mapped(lambda n: evaluate(node_of(n), example), value)}" for name, value in key.items())


def _allowed(call: Call, named: dict[str, Config]) -> dict[str, Config]:
    """The configs that pruning leaves. Triton skips a lone config, but a workload's may be one left by pruning."""
    if not call.is_pruned or (len(named) == 1 and not hasattr(call.tuner, "_ferrule_identity")):
        return named
    tuner = copy.copy(call.tuner)
    tuner.perf_model = None  # it only narrows a search
    configs = Call(tuner, call.args, call.kwargs, call.grid).allowed()
    if not configs:
        raise TuningError(f"{call.name}: pruning leaves no config")
    names = {id(config): name for name, config in named.items()}
    return {names[id(c)]: c for c in configs} if all(id(c) in names for c in configs) else name_configs(configs)


def _launch(lower: _Lower, call: Call, config: Config) -> None:
    own = Call(call.tuner, *with_constants(call.fn, call.args, call.kwargs), call.grid)  # its own descriptors
    own.check_conflicts(config)
    if config.pre_hook:
        config.pre_hook(own.seen_by_hooks(config))
    lower(call.tuner.fn, call.grid, own.args, {**own.kwargs, **config.all_kwargs()})


def _first_that_fits(tracer: Tracer, call: Call, blocks: Iterable[Block]) -> Block:
    failed = []
    for block in blocks:
        binary = next((each.binary for each in statements(block) if isinstance(each, BinaryLaunch)), None)
        if binary and not tracer.is_ahead:
            binary.finish()
        if binary and not binary.refusal:
            return block
        failed.append(block)
    if not failed:
        raise TuningError(f"{call.name}: each of its configs has given a wrong result for some key")
    return failed[0]


def launch_tuned(
    tracer: Tracer, lower: _Lower, tuner: Autotuner, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    call, path = Call(tuner, *with_constants(layers.base_function(tuner), args, kwargs), grid), current()
    identity = _identity(call)
    allowed = _allowed(call, identity.configs)
    if len(allowed) == 1:
        return _launch(lower, call, *allowed.values())

    def with_config(name: str, guide: Values | None = None) -> Block:
        return path.branch(functools.partial(_launch, lower, call, allowed[name]), guide)

    blank_keywords = {name: mapped(_blank, each) for name, each in call.kwargs.items()}
    blank = Call(tuner, mapped(_blank, call.args), blank_keywords, None, warmup=True)
    known = _known(tracer, blank, identity)
    # No key is known here, so the last resort is a config that has never been rejected.
    rule = known.rule
    resorts = [name for name in allowed if rule.trusts(name)] or [name for name in allowed if name in rule.fatal]
    if resorts:
        rule.announce_dispute(label(allowed[resorts[0]]), ADVICE)
    if is_deterministic() or rule.is_disputed():
        return path.first_of([_first_that_fits(tracer, call, map(with_config, resorts))])
    key = _key(call, identity.keys)
    nearest = winners.nearest(known, identity.keys.problem(blank, known.family), key, allowed, blank)
    tracer.has_winners |= bool(nearest.configs)
    for example in (each for each in path.examples() if evaluate(nearest.distance, each) != 0):
        tracer.untuned[f"{call.name} [{_shown(key, example)}] on {tracer.model}"] = None
        for name in allowed if tracer.is_ahead and options_of(tuner).policy.run is race else ():
            with_config(name, example)  # for its binary, which the search will want

    blocks = {name: with_config(name) for name in nearest.configs}
    # A winner may be unable to run a call far from its key.
    trusted = [block for name, block in blocks.items() if known.rule.trusts(name)]
    if blocks and not trusted and not resorts:
        last: Block = [Require(FALSE)]
    else:
        last = trusted[0] if trusted else _first_that_fits(tracer, call, map(with_config, resorts))
    if len(blocks) == len(trusted) <= 1:
        return path.first_of([last])
    cases = [(node_of(value_of(nearest.place) == place), block) for place, block in enumerate(blocks.values())]
    return path.first_of([[Cases([*cases, (TRUE, [Require(FALSE)])])], last])
