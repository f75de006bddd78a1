"""Which stored winner a call takes, as an expression of its key. As in frozen mode, it is that of the nearest key."""

import functools
import json
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from ferrule.store.records import Problem
from ferrule.symbolic.expressions import Node, apply
from ferrule.symbolic.symbols import Symbol, is_symbol, mapped, node_of, real, select
from ferrule.tune import buckets, distances
from ferrule.tune.buckets import Strategy
from ferrule.tune.call import Call
from ferrule.tune.family_cache import FamilyCache
from ferrule.tune.tuning_key import fixes_sizes


class Nearest(NamedTuple):
    configs: list[str]
    place: Node  # an index into `configs`, or -1
    distance: Node


def _log(value: Any) -> Any:
    size = abs(value)
    return select(size == 0, 0, select(value < 0, -1, 1) * (1 << (size - 1).bit_length()))


_ON_INTEGERS: dict[Strategy, Strategy] = {buckets.log: _log, buckets.align32: lambda value: -(-value // 32) * 32}


def _built_in(strategy: Strategy, value: Any) -> Any:
    if not is_symbol(value):
        return strategy(value)
    return _ON_INTEGERS[strategy](value) if value.node.kind is int else value


def bucketed(strategy: Strategy, value: Any) -> Any:
    return mapped(functools.partial(_built_in, strategy), value) if strategy in _ON_INTEGERS else strategy(value)


def _gap(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, tuple) and isinstance(theirs, tuple | list) and len(ours) == len(theirs):
        return sum(map(_gap, ours, theirs))
    if not is_symbol(ours):
        return 0.0 if ours == theirs else distances.gap(ours, theirs)
    if not buckets.is_finite_number(theirs):
        return distances.FAR
    apart = abs(Symbol(apply("real_asinh", real(ours.node))) - math.asinh(theirs)) * (1 / math.log(2))
    return select(ours == theirs, 0.0, apart)


def _candidates(
    known: FamilyCache, problem: Problem, varying: Collection[str], allowed: Collection[str], call: Call
) -> list[tuple[float, Problem, str]]:
    """(distance, problem, config) rows in tie-break order. The distance covers only values that no call changes."""
    rows = []
    for other, winner in known.winners.items():
        exact = other.constants == problem.constants and fixes_sizes(other, call.fn, call.arguments)
        if winner.config in allowed and known.may_serve(other, winner, exact=exact):
            fixed = (pair for name, pair in distances.differences(problem, other).items() if name not in varying)
            rows.append((math.fsum(distances.gap(*pair) for pair in fixed), other, winner.config))
    least = min((distance for distance, _, _ in rows), default=0.0)
    near = (row for row in rows if row[0] < least + distances.FAR)
    return sorted(near, key=lambda row: ((row[1].constants, row[1].subset) != (problem.constants, ""), row[1].key))


def nearest(known: FamilyCache, problem: Problem, key: dict[str, Any], allowed: Collection[str], call: Call) -> Nearest:
    """`key` has the values that are symbols, and `problem` the rest. Of the call's arguments, only the types count."""
    rows = _candidates(known, problem, key, allowed, call)
    configs, place, least = list(dict.fromkeys(config for _, _, config in rows)), -1, math.inf
    for distance, other, config in rows:
        theirs, rounding = json.loads(other.key), json.loads(other.buckets)
        for name, value in key.items():
            ours = bucketed(buckets.log, value) if distances.is_log(rounding.get(name)) else value
            distance += _gap(ours, theirs.get(name))
        if not known.rule.trusts(config):  # wrong for some key, so it serves only its own key
            distance = select(distance == 0, 0.0, math.inf)
        place = select(distance < least, configs.index(config), place)
        least = select(distance < least, distance, least)
    return Nearest(configs, node_of(place), node_of(least))
