"""A tuner's choice on symbols. As in frozen mode, a call takes the stored winner whose key is nearest to its own."""

import copy
import functools
import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ferrule.bundles.tracing.expressions import TRUE, Node, apply, evaluate
from ferrule.bundles.tracing.launches import Unsigned, mapped, pinned, with_constants
from ferrule.bundles.tracing.paths import current
from ferrule.bundles.tracing.statements import Block, Cases, Launch, statements
from ferrule.bundles.tracing.symbols import Symbol, is_symbol, node_of, real, select
from ferrule.launch import layers
from ferrule.launch.arguments import is_descriptor
from ferrule.store.records import Family, Problem
from ferrule.store.shipped import home_of
from ferrule.triton_api import Autotuner, Config
from ferrule.triton_api.binaries import compiler_build
from ferrule.tune import buckets, neighbours
from ferrule.tune.call import Call
from ferrule.tune.candidates import name_configs
from ferrule.tune.chooser import is_deterministic
from ferrule.tune.keys import Keys, family_code, inner_heuristics, timer_name
from ferrule.tune.neighbours import Neighbours
from ferrule.tune.options import Options
from ferrule.tune.policies import race

if TYPE_CHECKING:
    from ferrule.bundles.tracing.tracer import Tracer


class Identity(NamedTuple):
    """How the store knows a tuner. One that is rebuilt from a workload has the original's, as `_ferrule_identity`."""

    code: str
    home: str
    configs: dict[str, Config]
    keys: Keys


def _options(tuner: Autotuner) -> Options:
    return getattr(tuner, "_ferrule_options", None) or Options()


def _identity(call: Call) -> Identity:
    return getattr(call.tuner, "_ferrule_identity", None) or Identity(
        family_code(call.fn, inner_heuristics(call)),
        home_of(call.fn),
        name_configs(call.tuner.configs),
        Keys(list(call.tuner.keys), _options(call.tuner).buckets),
    )


def _blank(leaf: Any) -> Any:
    if is_descriptor(leaf):
        leaf = copy.copy(leaf)
        leaf.base = _blank(leaf.base)
    elif hasattr(leaf, "data_ptr") and isinstance(leaf.dtype, torch.dtype):
        return torch.empty(0, dtype=leaf.dtype, device="meta")
    return leaf.node.kind(0) if is_symbol(leaf) or isinstance(leaf, Unsigned) else leaf


def _known(tracer: "Tracer", blank: Call, identity: Identity) -> Neighbours:
    if tracer.is_live:  # it also knows what the store was not allowed to keep
        known: Neighbours = layers.node_of(blank.tuner, layers.TUNER).chooser(blank).known(blank)
        return known
    tracer.homes.add(identity.home)
    family = functools.partial(Family, blank.name, identity.code, tracer.model, compiler_build(tracer.target))
    by_events, by_bench = (
        tracer.neighbours(family(timer_name(own=own, on_gpu=True)), identity.home) for own in (False, True)
    )
    return by_bench if by_bench.winners and not by_events.winners else by_events


def _rounded_up(value: Any) -> Any:
    size = abs(value)
    return select(size == 0, 0, select(value < 0, -1, 1) * (1 << (size - 1).bit_length()))


_ON_SYMBOLS: dict[Callable[[Any], Any], Callable[[Any], Any]] = {
    buckets.log: _rounded_up,
    buckets.align32: lambda value: -(-value // 32) * 32,
}


def _bucketed(strategy: Callable[[Any], Any], value: Any) -> Any:
    if strategy not in _ON_SYMBOLS:
        return strategy(value)
    return mapped(
        lambda n: (
            _ON_SYMBOLS[strategy](n) if is_symbol(n) and n.node.kind is int else n if is_symbol(n) else strategy(n)
        ),
        value,
    )


def _gap(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, tuple) and isinstance(theirs, tuple | list) and len(ours) == len(theirs):
        return sum(map(_gap, ours, theirs))
    if not is_symbol(ours):
        return 0.0 if ours == theirs else neighbours.gap(ours, theirs)
    if not buckets.is_finite_number(theirs):
        return neighbours.FAR
    apart = abs(Symbol(apply("real_asinh", real(ours.node))) - math.asinh(theirs)) * (1 / math.log(2))
    return select(ours == theirs, 0.0, apart)


def _has_symbols(value: Any) -> bool:
    return any(map(_has_symbols, value)) if isinstance(value, tuple) else is_symbol(value)


def _nearest(
    known: Neighbours, problem: Problem, key: dict[str, Any], allowed: dict[str, Config]
) -> tuple[list[str], Node, Node]:
    """The winners to choose from, the index of the nearest one, and how far its key is."""
    rows = []
    for other, winner in known.nearest(problem):
        if winner.config in allowed and winner.config not in known.fatal:
            fixed = (pair for name, pair in neighbours.differences(problem, other).items() if name not in key)
            rows.append((sum(neighbours.gap(*pair) for pair in fixed), other, winner.config))
    rows = [row for row in rows if row[0] < min(row[0] for row in rows) + neighbours.FAR]
    rows.sort(key=lambda row: ((row[1].constants, row[1].subset) != (problem.constants, ""), row[1].key))
    names, index, least = list(dict.fromkeys(row[2] for row in rows)), 0, math.inf
    for distance, other, config in rows:
        theirs, rounding = json.loads(other.key), json.loads(other.buckets)
        for name, value in key.items():
            value = _bucketed(buckets.log, value) if neighbours.is_log(rounding.get(name)) else value
            distance += _gap(value, theirs.get(name))
        if config in known.suspects:  # it was wrong for some key, so it serves only its own
            distance = select(distance == 0, 0.0, math.inf)
        index, least = (
            select(distance < least, names.index(config), index),
            select(distance < least, distance * 1.0, least),
        )
    return names, node_of(select(least < math.inf, index, -1) if known.suspects else index), node_of(least)


def _allowed(call: Call, named: dict[str, Config]) -> dict[str, Config]:
    """A performance model only narrows a search."""
    if not call.is_pruned:
        return named
    tuner = copy.copy(call.tuner)
    tuner.perf_model = None
    configs, names = (
        Call(tuner, call.args, call.kwargs, call.grid).allowed(),
        {id(c): name for name, c in named.items()},
    )
    return {names[id(c)]: c for c in configs} if all(id(c) in names for c in configs) else name_configs(configs)


def launch_tuned(tracer: "Tracer", tuner: Autotuner, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    fn = layers.base_function(tuner)
    call = Call(tuner, *with_constants(fn, args, kwargs), grid)
    identity = _identity(call)
    allowed = _allowed(call, identity.configs) if len(identity.configs) > 1 else identity.configs
    if not allowed:
        raise ValueError(f"{call.name}: pruning leaves no config")

    def launch(config: Config) -> None:
        own = Call(tuner, *with_constants(fn, call.args, call.kwargs), grid)
        own.check_conflicts(config)
        if config.pre_hook:
            config.pre_hook(own.seen_by_hooks(config))
        tracer.lower(tuner.fn, grid, own.args, {**own.kwargs, **config.all_kwargs()})

    if len(allowed) == 1:
        return launch(*allowed.values())
    key = {name: call.arguments[name] for name in identity.keys.names if _has_symbols(call.arguments.get(name))}
    key = {
        name: mapped(lambda n, name=name: pinned(name, n) if isinstance(n, bool) else n, v) for name, v in key.items()
    }  # type: ignore[misc]
    strategies = identity.keys.buckets
    key = {name: _bucketed(strategies[name].apply, v) if name in strategies else v for name, v in key.items()}
    path = current()
    if path.is_replaying:
        return None
    blank = Call(tuner, mapped(_blank, call.args), {n: mapped(_blank, v) for n, v in call.kwargs.items()}, None, True)
    known = _known(tracer, blank, identity)
    names, index, distance = _nearest(
        known, identity.keys.problem(blank, known.family), key, {} if is_deterministic() else allowed
    )
    tracer.has_winners |= bool(names)
    for example in () if is_deterministic() else path.examples():
        if evaluate(distance, example) != 0:
            shown = " ".join(f"{n}={mapped(lambda x, e=example: evaluate(node_of(x), e), v)}" for n, v in key.items())  # type: ignore[misc]
            tracer.untuned[f"{call.name} [{shown}] on {tracer.model}"] = None
            if tracer.is_ahead and _options(tuner).policy.run is race:
                for config in allowed.values():
                    path.branch(functools.partial(launch, config), guide=example)

    def with_config(name: str) -> Block:
        return path.branch(functools.partial(launch, allowed[name]))

    blocks = [with_config(name) for name in names]
    cases = [(node_of(Symbol(index) == place), block) for place, block in enumerate(blocks)]
    # A winner may be unable to run a call far from its key. The last resort is one that was never wrong.
    trusted = [block for name, block in zip(names, blocks, strict=True) if name not in known.suspects]
    last = trusted[0] if trusted else _first_that_fits(tracer, map(with_config, known.least_suspect(allowed)))
    if len(names) == len(trusted) <= 1:
        return path.first_of(blocks or [last])
    return path.first_of([[Cases([*cases, (TRUE, path.branch(lambda: current().require(node_of(False))))])], last])


def _first_that_fits(tracer: "Tracer", blocks: Any) -> Block:
    first: Block | None = None
    for block in blocks:
        first = block if first is None else first
        binaries = [each.binary for each in statements(block) if isinstance(each, Launch)]
        for binary in () if tracer.is_ahead else binaries[:1]:
            binary.finish()
        if binaries and not binaries[0].refusal:
            found: Block = block
            return found
    if first is None:
        raise ValueError("every config has ended a process")
    return first
