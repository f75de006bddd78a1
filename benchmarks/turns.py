"""Times contenders in turns, so that neither a drift of the machine nor a place in the order favours one."""

import contextlib
import gc
import statistics
from collections.abc import Callable, Iterator, Sequence


def orders(names: Sequence[str], rounds: int) -> Iterator[list[str]]:
    """Each takes every place in turn. After a full rotation the order reverses, so that neighbours change too."""
    for index in range(rounds):
        cycle, start = divmod(index, len(names))
        order = [*names[start:], *names[:start]]
        yield order[::-1] if cycle % 2 else order


@contextlib.contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """A full collection takes longer than a turn, and would fall on whoever allocated last."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def sample(turn: Callable[[str], object], names: Sequence[str], rounds: int) -> dict[str, list]:
    """What `turn(name)` gives in each round."""
    samples = {name: [] for name in names}
    with _older_objects_frozen():
        for order in orders(names, rounds):
            for name in order:
                samples[name].append(turn(name))
    return samples


def ratio(times: list[float], reference: list[float]) -> str:
    """Taken within each round, which a slow spell touches as a whole."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(times, reference, strict=True)])
    return f"{median:.3f}x (quartiles {low:.3f} and {high:.3f}, of {len(times)} rounds)"
