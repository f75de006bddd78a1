"""Tells which branches and values can occur, by trying numbers on the conditions that share one subject.

A wrong "no" only leaves a call without a variant, since every branch that is left out is checked for at run time.
"""

import itertools
from collections.abc import Iterable, Iterator

from ferrule.symbolic.expressions import Node, Values, evaluate, parts

_NEAR_POWERS = [(times << power) + step for power in range(7, 41) for times in (2, 3) for step in (-1, 0, 1)]
_USUAL = (*range(1, 194), *_NEAR_POWERS, 0, -1, -2, -16)
_MOST_CONSTANTS = 24


def _suggested(conditions: Iterable[Node]) -> Iterator[int]:
    found = {part.value for each in conditions for part in parts(each) if part.is_constant and part.kind is int}
    numbers = sorted(found, reverse=True)[:_MOST_CONSTANTS]
    combined = (mixed for a, b in itertools.combinations_with_replacement(numbers, 2) for mixed in (a + b, a * b))
    return (number + step for number in (*numbers, *combined) for step in (0, 1, -1))


class Sampler:
    def __init__(self, examples: list[Values]) -> None:
        self._examples = examples
        self._trials: dict[tuple[Node, int], Values] = {}

    def _witnesses(self, subject: Node, conditions: Iterable[Node]) -> Iterator[Values]:
        related = [each for each in conditions if each.subject is subject][::-1]  # the latest is the likeliest to fail
        seen = (evaluate(subject, example) for example in self._examples)
        numbers = (0, 1) if subject.kind is bool else itertools.chain(seen, _USUAL, _suggested(related))
        for number in numbers:
            if number is not None:
                trial = self._trials.setdefault((subject, number), {subject: number})
                if all(evaluate(each, trial) for each in related):
                    yield trial

    def is_possible(self, condition: Node, given: Iterable[Node]) -> bool:
        if condition.subject is None:
            return bool(condition.value)
        return condition.subject.kind is float or any(self._witnesses(condition.subject, [*given, condition]))

    def values(self, node: Node, given: Iterable[Node]) -> set[int] | None:
        """The values that the node takes for a positive subject. None if they cannot be listed."""
        if node.subject is None or float in (node.kind, node.subject.kind):
            return None
        trials = self._witnesses(subject := node.subject, given)
        return {evaluate(node, trial) for trial in trials if subject.kind is bool or trial[subject] > 0} - {None}
