"""Results to put in databases and files: plain ones, and random ones with awkward values."""

import io
import json

from ferrule.store import exchange
from ferrule.store.catalog import opened
from ferrule.store.current import location
from ferrule.store.database import Database
from ferrule.store.ordering import place_of
from ferrule.store.records import STATUSES, Family, History, Problem, Timing, Winner, to_json
from ferrule.store.tuning_results import ResultFilter

H100, A100 = "NVIDIA H100 80GB HBM3 (sm_90, 132 SMs)", "NVIDIA A100-SXM4-80GB (sm_80, 108 SMs)"


def family(kernel="matmul", code="c0de" * 8, device=H100, triton="3.6.0"):
    return Family(kernel, code, device, f"triton {triton} 0123456789abcdef", "events")


def problem(size=1024, **identity):
    return Problem(family(**identity), to_json({"M": size}), "{}", '{"a":"torch.float16"}', "{}")


def config(block):
    return to_json({"BLOCK": block, "num_warps": 4})


def history(winner=64, outcomes=None):
    """`outcomes` has a time or a status for each BLOCK."""
    timings = [
        Timing(config(block), outcome, reason=f"why it is {outcome}")
        if isinstance(outcome, str)
        else Timing(config(block), "timed", outcome, outcome - 0.5, outcome + 1.0, 24)
        for block, outcome in ({32: 20.0, 64: 10.0} if outcomes is None else outcomes).items()
    ]
    return History(winner and Winner(config(winner), "search", "peers"), {timing.config: timing for timing in timings})


_TEXTS = ["k", "K", "k2", "k10", "é", "核", "😀", 'a"b\\', "<b>", "a\nb", "%_", " ", "", "\u2028"]
_VALUES = [0, 1, 1.0, -0.0, True, None, 2**70, 1e-7, 0.1, "1", "\0", "\ud800", [], [1, [2.5]], {"is": "dtype"}, *_TEXTS]


def _mapping(rng):
    values = {rng.choice(_TEXTS): rng.choice(_VALUES) for _ in range(rng.randrange(3))}
    return to_json(values) if rng.random() < 0.9 else json.dumps(values, indent=1)


def random_problem(rng):
    names = Family(*(rng.choice(_TEXTS[:limit]) for limit in (len(_TEXTS), 2, 6, 2, 2)))
    return Problem(names, *(_mapping(rng) for _ in range(4)), rng.choice(["", "", "abc", "incidents"]))


def random_history(rng, configs=None):
    configs = configs or [_mapping(rng) for _ in range(6)]
    timings = {}
    for text in rng.sample(configs, rng.randrange(len(configs))):
        status = rng.choice([*STATUSES, "timed", "timed"])
        measured = status == "timed" or rng.random() < 0.3
        figures = [
            rng.choice([rng.random() * 10 ** rng.randint(-9, 20), 0.0, 3.0]) if measured else None for _ in "mlh"
        ]
        timings[text] = Timing(text, status, *figures, rng.choice([0, 7, 2**31 - 1]), rng.choice(_TEXTS))
    winner = Winner(rng.choice(configs), rng.choice(_TEXTS), rng.choice(["", "peers"]))
    return History(winner if rng.random() < 0.7 else None, timings)


def random_results(rng, count):
    return {random_problem(rng): random_history(rng) for _ in range(count)}


def store(results, where=None, updated=1.7e9):
    database = Database(where or location())
    database.overwrite({p: History(h.winner, h.timings, updated) for p, h in results.items()})
    database.engine.dispose()


def stored(where=None):
    with opened(where or location()) as catalog:
        return dict(catalog.results(ResultFilter()))


def exported(results):
    exchange.write(text := io.StringIO(), sorted(results.items(), key=lambda result: place_of(result[0])))
    return text.getvalue()
